"""Selects the cameras of a saved result that belong to one of its inputs."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from videolifter.capture.core.frame_listing import FrameLabel, FrameListing
from videolifter.capture.core.frame_source import has_same_aspect_ratio
from videolifter.capture.pairing.rule import match_identical_frames
from videolifter.errors import VideoLifterError
from videolifter.formats.project import read_sources
from videolifter.formats.report import read_report
from videolifter.geometry import Camera
from videolifter.pipeline.inputs.recorded_frames import list_recorded_frames
from videolifter.scene.report import InputRecord, Report


def select_input_cameras(
    directory: Path,
    cameras: list[Camera],
    listing: FrameListing,
    size: tuple[int, int],
    source: Path | None,
) -> tuple[list[Camera], dict[int, int]]:
    """Return the input's `cameras`, and their rows by position in `listing` for equal frames.

    The inputs of one result may have equal frame names, as all videos do.
    """
    report_values = read_report(directory) or {}
    report = Report.from_dict(report_values)
    frames = [
        FrameLabel(frame["index"], frame["name"], frame["timestamp"])
        for frame in (*report_values["frames_posed"], *report_values["frames_not_posed"])
    ]
    selected_cameras: list[Camera] = []
    rows: dict[int, int] = {}
    for record in _find_input_records(directory, report, frames, listing, size, source):
        recorded_listing = list_recorded_frames(
            frames, record, withheld_names=report.withheld_names
        )
        rows_by_index = {}
        for camera in cameras:
            if record.contains_frame(camera.index):
                rows_by_index[camera.index - record.index_offset] = len(selected_cameras)
                name = camera.name.removeprefix(record.name_prefix)
                selected_cameras.append(replace(camera, name=name))
        for position in match_identical_frames(listing, recorded_listing):
            if (index := listing.frames[position].index) in rows_by_index:
                rows[position] = rows_by_index[index]
    return selected_cameras, rows


def _find_input_records(
    directory: Path,
    report: Report,
    frames: list[FrameLabel],
    listing: FrameListing,
    size: tuple[int, int],
    source: Path | None,
) -> list[InputRecord]:
    """Return the records of `report` for `source`: several if it was added in several ranges."""
    records = report.input_records
    source_matches = [
        record
        for record, recorded_source in zip(records, read_sources(directory), strict=False)
        if source and recorded_source == source.resolve()
    ]
    if source_matches or not any(record.name_prefix for record in records):
        return source_matches or records
    frame_matches = [
        record
        for record in records
        if has_same_aspect_ratio(record.frame_size or size, size)
        and match_identical_frames(listing, list_recorded_frames(frames, record))
    ]
    if len(frame_matches) != 1:
        raise VideoLifterError(
            f"{directory} has {len(records)} inputs, and {len(frame_matches)} of them match the "
            "frames, not 1. Specify the input by the path that the result records.",
            "pairing_failed",
        )
    return frame_matches
