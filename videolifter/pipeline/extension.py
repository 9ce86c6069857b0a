"""Appends the result for a new input to an existing result of the same scene."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from itertools import count
from pathlib import PurePosixPath
from typing import TypeVar

import numpy as np

from videolifter.geometry import Camera
from videolifter.scene.reconstruction import UnposedFrame, concatenate_reconstructions
from videolifter.scene.report import InputRecord, Report
from videolifter.scene.result import TrackResult

_AnyFrame = TypeVar("_AnyFrame", Camera, UnposedFrame)


def append_input[AnyResult: TrackResult](
    existing_result: TrackResult, new_result: AnyResult
) -> AnyResult:
    """Return `existing_result` extended by `new_result`, which has one input and the merged scene.

    Both have the same coordinates. The existing frames are unchanged. The new ones follow them,
    and are renumbered or renamed only where they would collide.
    """
    if len(new_result.inputs) != 1:
        raise ValueError(f"new_result must have 1 input, not {len(new_result.inputs)}")
    existing_frames, new_frames = _list_frames(existing_result), _list_frames(new_result)
    index_offset = max(0, existing_frames[-1].index + 1 - new_frames[0].index)
    time_offset = _compute_time_offset(existing_frames, new_frames)
    prefix = _choose_name_prefix(existing_frames, new_frames, len(existing_result.inputs) + 1)

    def renumber_frame(frame: _AnyFrame) -> _AnyFrame:
        return replace(
            frame,
            index=frame.index + index_offset,
            name=prefix + frame.name,
            timestamp=frame.timestamp + time_offset,
        )

    renumbered_reconstruction = replace(
        new_result.path,
        cameras=list(map(renumber_frame, new_result.path.cameras)),
        unposed=list(map(renumber_frame, new_result.path.unposed)),
    )
    reconstruction = concatenate_reconstructions(existing_result.path, renumbered_reconstruction)
    new_record = _build_input_record(new_result, index_offset, time_offset, prefix)
    return replace(
        new_result,
        path=reconstruction,
        report=_merge_reports(existing_result, new_result.typed_report, new_record).to_dict(),
        source=existing_result.source,
        later_sources=(
            *(record.source for record in existing_result.inputs[1:]),
            new_result.source,
        ),
        input_files=tuple(record.files for record in (*existing_result.inputs, *new_result.inputs)),
        exposure_gains=existing_result.exposure_gains
        | {index + index_offset: gain for index, gain in new_result.exposure_gains.items()},
        thumbnails=existing_result.thumbnails
        | {index + index_offset: jpeg for index, jpeg in new_result.thumbnails.items()},
    )


def _list_frames(result: TrackResult) -> list[Camera | UnposedFrame]:
    return sorted([*result.cameras, *result.unposed], key=lambda frame: frame.index)


def _compute_time_offset(
    existing_frames: list[Camera | UnposedFrame], new_frames: list[Camera | UnposedFrame]
) -> float:
    timestamps = [frame.timestamp for frame in new_frames]
    overlap_seconds = max(frame.timestamp for frame in existing_frames) - min(timestamps)
    return (
        0.0
        if overlap_seconds < 0
        else overlap_seconds + (float(np.median(np.diff(timestamps))) or 1.0)
    )


def _choose_name_prefix(
    existing_frames: list[Camera | UnposedFrame],
    new_frames: list[Camera | UnposedFrame],
    input_number: int,
) -> str:
    """Return a prefix that keeps names unique as JPEG files on a case-insensitive file system."""

    def get_name_keys(frames: list[Camera | UnposedFrame], prefix: str = "") -> set[str]:
        names = (PurePosixPath(prefix + frame.name.lower()) for frame in frames)
        return {str(name.parent / name.stem) for name in names}

    used_keys = get_name_keys(existing_frames)
    if used_keys.isdisjoint(get_name_keys(new_frames)):
        return ""
    prefixes = (f"input{number}/" for number in count(input_number))
    return next(
        prefix for prefix in prefixes if used_keys.isdisjoint(get_name_keys(new_frames, prefix))
    )


def _build_input_record(
    result: TrackResult, index_offset: int = 0, time_offset: float = 0.0, prefix: str = ""
) -> InputRecord:
    frames = _list_frames(result)
    return replace(
        result.typed_report.input_records[0],
        first_index=frames[0].index + index_offset,
        last_index=frames[-1].index + index_offset,
        index_offset=index_offset,
        time_offset=time_offset,
        name_prefix=prefix,
    )


def accumulate_run(report: Report, new_report: Report) -> Report:
    """Return `report` with the timings and notes of the later run `new_report` added."""
    stage_seconds: defaultdict[str, float] = defaultdict(float, report.seconds or {})
    for stage, duration in (new_report.seconds or {}).items():
        stage_seconds[stage] += duration
    return replace(
        report,
        seconds={stage: round(duration, 2) for stage, duration in stage_seconds.items()},
        total_seconds=round((report.total_seconds or 0) + (new_report.total_seconds or 0), 2),
        notes=[*(report.notes or []), *(new_report.notes or [])],
    )


def _merge_reports(
    existing_result: TrackResult, new_report: Report, new_record: InputRecord
) -> Report:
    """Accumulate timings, notes and frames. Other fields stay those of the first input."""
    report = existing_result.typed_report
    frames_used = report.frames_used
    if new_report.frames_used is not None:
        new_indices = (index + new_record.index_offset for index in new_report.frames_used)
        frames_used = [*(frames_used or []), *new_indices]
    return replace(
        accumulate_run(report, new_report),
        inputs=[*(report.inputs or [_build_input_record(existing_result)]), new_record],
        frames_used=frames_used,
    )
