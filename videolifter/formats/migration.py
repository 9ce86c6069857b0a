"""Converts the report of a format 1 or 2 result to the current report and project file."""

from __future__ import annotations

import re
from base64 import b64decode
from pathlib import Path
from typing import Any

from videolifter.progress import read_notes, serialise_notes

# These formats store no note codes. Their texts are fixed, since no release writes them any more.
_SCALE_NOTE = re.compile(
    "^The unit is now a metre|^Took the depth maps|^The metric depth and|give a surer scale"
)
_THUMBNAIL = re.compile(r'data-frame="(\d+)" src="data:image/jpeg;base64,([^"]*)"')


def extract_project(report: dict[str, Any]) -> dict[str, Any]:
    """Return the project file's contents from `report`, where formats 1 and 2 store paths."""
    return {
        "inputs": [{"source": record.get("input")} for record in report.get("inputs", [report])]
    }


def migrate_report(report: dict[str, Any]) -> dict[str, Any]:
    """Return `report` in the current layout. A current report is returned unchanged."""
    report = _remove_input_path(report)
    if "inputs" in report:
        report["inputs"] = [_remove_input_path(record) for record in report["inputs"]]
    if "scale" in report and "notes" not in report["scale"]:
        notes = [note for note in read_notes(report) if _SCALE_NOTE.search(note.text)]
        report["scale"] = {**report["scale"], **serialise_notes(notes)}
    return report


def extract_thumbnails(page_path: Path) -> dict[int, bytes]:
    """Return the JPEG thumbnails by frame index, which formats 1 and 2 store in `page_path`."""
    text = page_path.read_text("utf-8", "replace")
    return {int(index): b64decode(data) for index, data in _THUMBNAIL.findall(text)}


def _remove_input_path(record: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in record.items() if key != "input"}
