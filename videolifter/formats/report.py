"""`report.json`, which describes a run and marks its directory as a result."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from videolifter.errors import VideoLifterError

REPORT_FILE = "report.json"

_FORMAT = "videolifter"
# 1 has one input and 2 has several. From 3, paths are in the project file.
FORMAT_VERSION = 3


def write_report(directory: Path, contents: dict[str, Any]) -> None:
    document = {"format": _FORMAT, "format_version": FORMAT_VERSION} | contents
    text = json.dumps(document, indent=1, default=lambda numpy_value: numpy_value.tolist())
    (directory / REPORT_FILE).write_text(text + "\n")


def read_report(directory: Path) -> dict[str, Any] | None:
    """Return the `contents` of `write_report`, or None if `directory` has no VideoLifter report."""
    try:
        document = json.loads((directory / REPORT_FILE).read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return None
    if not isinstance(document, dict) or document.pop("format", None) != _FORMAT:
        return None
    version = document.pop("format_version", None)
    if version not in range(1, FORMAT_VERSION + 1):
        raise VideoLifterError(
            f"{directory} has a result in format {version}, and this release reads formats "
            f"1 to {FORMAT_VERSION}. Upgrade VideoLifter.",
            "version_mismatch",
        )
    return document
