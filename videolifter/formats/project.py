"""The private project file: a result's input paths, digests, exposure gains and thumbnails."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from videolifter.formats.migration import extract_project
from videolifter.formats.report import read_report
from videolifter.scene.report import Report
from videolifter.support.digests import compute_checksum

PROJECT_FILE = ".videolifter-project.json"


def write_project(directory: Path, project: dict[str, Any]) -> None:
    (directory / PROJECT_FILE).write_text(json.dumps(project) + "\n")


def predates_project_file(report: dict[str, Any]) -> bool:
    """Return whether `report` has the layout of format 1 or 2."""
    return "input" in report and PROJECT_FILE not in report.get("files", {})


def read_project(directory: Path) -> dict[str, Any]:
    """Return the project file in `directory`, or {} if it is absent, unreadable or corrupt."""
    report = read_report(directory) or {}
    if predates_project_file(report):
        return extract_project(report)
    try:
        if compute_checksum(directory / PROJECT_FILE) != report.get("files", {}).get(PROJECT_FILE):
            return {}
        return json.loads((directory / PROJECT_FILE).read_bytes())
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return {}


def record_directory(staging: Path, directory: Path) -> None:
    """Add the absolute path of `directory` to the project file that is staged for it."""
    project = json.loads((staging / PROJECT_FILE).read_bytes())
    write_project(staging, project | {"directory": str(directory.resolve())})


def read_sources(directory: Path) -> list[Path | None]:
    """Return the absolute path of each input of the result in `directory`, or None if unknown."""
    report, project = read_report(directory) or {}, read_project(directory)
    records = project.get("inputs") or [{}] * len(Report.from_dict(report).input_records)
    return [resolve_relative_path(directory, project, record.get("source")) for record in records]


def make_relative_path(directory: Path, path: Path | None) -> str | None:
    """Return `path` relative to `directory`, which stays valid when both are moved together."""
    return os.path.relpath(path.resolve(), directory.resolve()) if path else None


def resolve_relative_path(
    directory: Path, project: dict[str, Any], relative_path: str | None
) -> Path | None:
    """Resolve `relative_path` against `directory`, or if missing, against the saved directory."""
    if not relative_path:
        return None
    path = os.path.normpath(directory.resolve() / relative_path)
    if "directory" in project and not os.path.exists(path):
        path = os.path.normpath(Path(project["directory"], relative_path))
    return Path(path)
