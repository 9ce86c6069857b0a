"""The frame listing of a saved result's input, for pairing files with it after the run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from videolifter.capture import open_frame_source
from videolifter.capture.core.frame_listing import FrameLabel, FrameListing, list_frames
from videolifter.errors import VideoLifterError
from videolifter.geometry import format_frame_name
from videolifter.scene.report import InputRecord

if TYPE_CHECKING:
    from videolifter.scene.result import TrackResult


def list_frame_labels(result: TrackResult) -> list[FrameLabel]:
    """Return the labels of the posed and the unposed frames, in index order."""
    labels = [FrameLabel(camera.index, camera.name, camera.timestamp) for camera in result.cameras]
    return sorted(
        labels + [FrameLabel(frame.index, frame.name, frame.timestamp) for frame in result.unposed]
    )


def list_result_frames(result: TrackResult, input_index: int) -> FrameListing:
    """Return the listing of input `input_index`, with its own indices, names and timestamps."""
    report, source = result.typed_report, result.inputs[input_index].source
    record = report.input_records[input_index]
    withheld_names = report.withheld_names if input_index == 0 else None
    return list_recorded_frames(list_frame_labels(result), record, source, withheld_names)


def list_recorded_frames(
    frames: Sequence[FrameLabel],
    record: InputRecord,
    source: Path | None = None,
    withheld_names: Mapping[int, str] | None = None,
) -> FrameListing:
    """Return the listing of the input `record`, given the `frames` of the entire result."""
    input_frames = sorted(
        FrameLabel(
            frame.index - record.index_offset,
            frame.name.removeprefix(record.name_prefix),
            frame.timestamp - record.time_offset,
        )
        for frame in frames
        if record.contains_frame(frame.index)
    )
    names = {frame.index: frame.name for frame in input_frames}
    names |= withheld_names or {}
    selected_indices, settings = range(min(names), max(names) + 1), record.settings
    has_start, has_end = bool(settings.start), settings.end is not None
    # Only the input has the trimmed frames and the image paths.
    if source and (has_start or has_end or source.is_dir()):
        with suppress(VideoLifterError):
            all_frames = list_frames(open_frame_source(source)).frames
            if names.items() <= {frame.index: frame.name for frame in all_frames}.items():
                return FrameListing(all_frames, selected_indices)
    if all(name == format_frame_name(index) for index, name in names.items()):
        names, has_start = (
            {index: format_frame_name(index) for index in range(selected_indices.stop)},
            False,
        )
    indices = sorted(names)
    known_times = [(frame.index, frame.timestamp) for frame in input_frames]
    if known_times[0][0] > 0:
        known_times.insert(0, (0, 0.0))
    timestamps = np.interp(
        indices, [index for index, _ in known_times], [timestamp for _, timestamp in known_times]
    )
    labels = [
        FrameLabel(i, names[i], timestamp)
        for i, timestamp in zip(indices, timestamps.tolist(), strict=True)
    ]
    return FrameListing(labels, selected_indices, not (has_start or has_end))
