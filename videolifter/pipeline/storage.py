"""Saves a result to an output directory, and loads it."""

from __future__ import annotations

import os
from base64 import b64decode, b64encode
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from videolifter.errors import VideoLifterError
from videolifter.formats.cameras.colmap import MODEL_FILES, read_model, write_model
from videolifter.formats.cameras.realestate import write_realestate
from videolifter.formats.cameras.tum import write_tum
from videolifter.formats.migration import extract_thumbnails, migrate_report
from videolifter.formats.project import (
    make_relative_path,
    predates_project_file,
    read_project,
    resolve_relative_path,
    write_project,
)
from videolifter.formats.report import REPORT_FILE, read_report
from videolifter.formats.report_page import render_report_page
from videolifter.formats.result_directory import (
    CAMERA_FILE,
    MODEL_DIRECTORY,
    PAGE_FILE,
    SCENE_FILE,
    TRAJECTORY_FILE,
    ReplacePolicy,
    find_modified_files,
    finish_interrupted_save,
    remove_checkpoints,
    report_stale_checkpoints,
    write_directory,
)
from videolifter.progress import Event, Note, Progress, issue_warning
from videolifter.scene.inputs import InputFiles
from videolifter.scene.privacy import redact_report
from videolifter.scene.reconstruction import SparseReconstruction, UnposedFrame
from videolifter.scene.result import Result, TrackResult
from videolifter.support.staging import CHECKPOINT_DIRECTORY_NAME, is_empty_directory

TRACK_RESULT_FILES = (
    PAGE_FILE,
    TRAJECTORY_FILE,
    *(f"{MODEL_DIRECTORY}/{name}" for name in MODEL_FILES),
)
"""The files of a saved `TrackResult`, besides the report and the project file."""
RESULT_FILES = (SCENE_FILE, *TRACK_RESULT_FILES)
"""The files of a saved `Result`, besides the report and the project file."""


def save_result(result: TrackResult, directory: str | os.PathLike[str], *, overwrite: bool) -> None:
    """Implement `TrackResult.save`."""
    directory = Path(directory).expanduser()
    write_result(result, directory, "unmodified" if overwrite else "nothing")
    report_stale_checkpoints(directory, issue_warning)


def write_result(
    result: TrackResult,
    directory: Path,
    replace_policy: ReplacePolicy,
    invocation: dict[str, Any] | None = None,
    with_camera_file: bool = False,
) -> None:
    """Write `result` atomically. A command's `invocation` is recorded in the project file."""
    posed_frames = [
        {
            "index": camera.index,
            "name": camera.name,
            "timestamp": camera.timestamp,
            "sharpness": sharpness,
        }
        for camera, sharpness in zip(result.cameras, result.path.sharpness.tolist(), strict=True)
    ]
    frame_fields = {
        "frames_not_posed": [asdict(frame) for frame in result.unposed],
        "frames_posed": posed_frames,
    }
    input_paths = (
        path for record in result.inputs for path in (record.source, *record.files.paths.values())
    )
    report = redact_report(result.report, [directory, *filter(None, input_paths)])

    def write_files(staging_directory: Path) -> None:
        _write_public_files(replace(result, report=report), staging_directory)
        write_project(
            staging_directory, _build_project(result, directory) | {"invocation": invocation}
        )
        # An earlier camera file would no longer match the cameras.
        if with_camera_file or CAMERA_FILE in (read_report(directory) or {}).get("files", ()):
            write_realestate(staging_directory / CAMERA_FILE, result.cameras)

    document = report | {"metric": result.metric} | frame_fields
    write_directory(directory, write_files, document, replace_policy)
    remove_checkpoints(directory, result.checkpoint_ids)


def load(
    folder: str | os.PathLike[str], progress: Callable[[Event], None] | None = None
) -> Result | TrackResult:
    """Read a saved result: a `Result`, or a `TrackResult` if it has only cameras.

    A COLMAP model that differs from its checksums raises. Any other file, such as a `scene.ply`
    that was cleaned up in an editor, gives the warning `result_modified`.
    """
    directory = Path(folder).expanduser()
    document = read_result_report(directory)
    _verify_checksums(directory, progress)
    try:
        report = migrate_report(document)
        file_names = report.pop("files")
        reconstruction = _read_reconstruction(
            directory, report.pop("frames_posed"), report.pop("frames_not_posed")
        )
        report.pop("metric", None)
        private_fields = _read_private_fields(directory, document)
        if SCENE_FILE not in file_names:
            return TrackResult(reconstruction, report, **private_fields)

        from videolifter.formats.splats.ply import read_ply  # torch is slow to import

        return Result(reconstruction, report, read_ply(directory / SCENE_FILE), **private_fields)
    except (OSError, KeyError, TypeError) as error:
        raise VideoLifterError(
            f"The result in {directory} is incomplete ({error}). "
            "Copy the whole directory, or run again.",
            "result_damaged",
        ) from error


def read_result_report(directory: Path) -> dict[str, Any]:
    """Return the report of the result in `directory`. Raise if it is missing or corrupt."""
    finish_interrupted_save(directory)
    report = read_report(directory)
    if report is None or "frames_posed" not in report:
        if (
            report is None
            and (directory / REPORT_FILE).exists()
            and (directory / MODEL_DIRECTORY).is_dir()
        ):
            raise VideoLifterError(
                f"{directory / REPORT_FILE} is damaged. Copy it again.", "result_damaged"
            )
        raise VideoLifterError(_explain_missing_result(directory, report), "result_not_found")
    return report


def _write_public_files(result: TrackResult, directory: Path) -> None:
    write_model(directory / MODEL_DIRECTORY, result.path, result.input_boundaries)
    write_tum(directory / TRAJECTORY_FILE, result.cameras)
    (directory / PAGE_FILE).write_bytes(render_report_page(result))
    if isinstance(result, Result):
        from videolifter.formats.splats.ply import write_ply  # torch is slow to import

        with (directory / SCENE_FILE).open("wb") as file:
            write_ply(file, result.gaussians)
    if result.embedded_source:
        name, content = result.embedded_source
        (directory / name).write_bytes(content)


def _build_project(result: TrackResult, directory: Path) -> dict[str, Any]:
    inputs: list[dict[str, Any]] = [
        {
            "source": make_relative_path(directory, record.source),
            "paths": {
                name: make_relative_path(directory, path)
                for name, path in record.files.paths.items()
            },
            "digests": record.files.digests,
        }
        for record in result.inputs
    ]
    if result.embedded_source:
        inputs[0]["source"] = result.embedded_source[0]
    gains = {index: list(map(float, gain)) for index, gain in result.exposure_gains.items()}
    thumbnails = {str(index): b64encode(jpeg).decode() for index, jpeg in result.thumbnails.items()}
    return {"inputs": inputs, "exposure_gains": gains, "thumbnails": thumbnails}


def _verify_checksums(directory: Path, progress: Callable[[Event], None] | None) -> None:
    for name in find_modified_files(directory):
        problem = "differs from its checksum" if (directory / name).exists() else "is missing"
        if name.startswith(MODEL_DIRECTORY):
            raise VideoLifterError(
                f"The result in {directory} is damaged: {name} {problem}. "
                "Copy the whole directory again, or repeat its command with --overwrite.",
                "result_damaged",
            )
        text = f"{name} {problem}: it was edited or damaged after it was saved."
        Progress(progress).send_note(Note(text, "result_modified"))


def _explain_missing_result(directory: Path, report: dict[str, Any] | None) -> str:
    advice = "Pass the directory that a result was saved to."
    if report is not None:
        return f"{directory} holds scores, or the results of many clips. {advice}"
    if not directory.is_dir():
        return f"{directory} {'is a file' if directory.exists() else 'does not exist'}. {advice}"
    if (directory / CHECKPOINT_DIRECTORY_NAME).exists() and not (directory / REPORT_FILE).exists():
        return (
            f"{directory} holds no result yet: its run is in progress or was interrupted. "
            "Wait for it, or run the same command again to resume it."
        )
    if is_empty_directory(directory):
        return f"{directory} holds no result: it is empty, or its run has not finished. {advice}"
    return f"{directory} is not a VideoLifter result: it has no VideoLifter {REPORT_FILE}. {advice}"


def _read_private_fields(directory: Path, document: dict[str, Any]) -> dict[str, Any]:
    """Return the `TrackResult` fields that the project file holds."""
    project = read_project(directory)
    records = project.get("inputs", [{}])
    sources = [
        resolve_relative_path(directory, project, record.get("source")) for record in records
    ]
    input_files = []
    for record in records:
        paths = {
            name: resolve_relative_path(directory, project, path)
            for name, path in record.get("paths", {}).items()
        }
        input_files.append(
            InputFiles(
                {name: path for name, path in paths.items() if path}, record.get("digests", {})
            )
        )
    gains = project.get("exposure_gains", {})
    return {
        "source": sources[0],
        "later_sources": tuple(sources[1:]),
        "input_files": tuple(input_files),
        "exposure_gains": {int(index): tuple(gain) for index, gain in gains.items()},
        "thumbnails": _read_thumbnails(directory, document, project),
    }


def _read_thumbnails(
    directory: Path, document: dict[str, Any], project: dict[str, Any]
) -> dict[int, bytes]:
    # Users delete the page to remove the frames, which a later save must not restore.
    if not (directory / PAGE_FILE).is_file():
        return {}
    if predates_project_file(document):
        return extract_thumbnails(directory / PAGE_FILE)
    return {int(index): b64decode(data) for index, data in project.get("thumbnails", {}).items()}


def _read_reconstruction(
    directory: Path, posed_frames: list[dict[str, Any]], unposed_frames: list[dict[str, Any]]
) -> SparseReconstruction:
    model = read_model(directory / MODEL_DIRECTORY)
    frames_by_index = {frame["index"]: frame for frame in posed_frames}
    return SparseReconstruction(
        cameras=[
            replace(camera, timestamp=frames_by_index[camera.index]["timestamp"])
            for camera in model.cameras
        ],
        observations=model.observations,
        sharpness=np.array(
            [frames_by_index[camera.index]["sharpness"] for camera in model.cameras]
        ),
        points=model.points,
        colours=model.colours,
        unposed=[UnposedFrame(**frame) for frame in unposed_frames],
    )
