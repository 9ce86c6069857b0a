"""Samples a few evenly spaced runs of downscaled frames from an input of any length and size."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

import numpy as np

from videolifter.capture import (
    Frame,
    FrameInput,
    FrameSource,
    compute_reduced_size,
    open_frame_source,
)
from videolifter.capture.bars import detect_crop_box
from videolifter.capture.core.frame_ops import crop_frame
from videolifter.errors import VideoLifterError
from videolifter.progress import NoteCallback

MAX_IMAGE_SIDE = 416
RUN_FRAMES = 25

_MIN_LONGER_SIDE = 64
_MAX_RUNS = 6
_MAX_FRAME_RATE = 32
_MAX_DECODED_PIXELS = 1e9  # above this, seeking is faster than decoding every frame
_SEEKABLE_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm")


def sample_runs(
    source: FrameInput, on_note: NoteCallback, start: float | None, end: float | None
) -> list[list[Frame]]:
    """Return runs of consecutive frames of `source`, without bars. A short one is one run."""
    frame_source = open_frame_source(source, on_note, start, end)
    if max(frame_source.size) < _MIN_LONGER_SIDE:
        raise VideoLifterError(
            f"The frame size {frame_source.size[0]}x{frame_source.size[1]} is too small to "
            "distinguish motion from noise. The longer side must be at least "
            f"{_MIN_LONGER_SIDE} pixels.",
            "limit_exceeded",
        )
    reduced_size = compute_reduced_size(frame_source.size, MAX_IMAGE_SIDE)
    first_frames = list(islice(frame_source.iter_frames(reduced_size), 5))
    frame_period = (first_frames[-1].timestamp - first_frames[0].timestamp) / (
        len(first_frames) - 1
    )
    stride = math.ceil(1 / (frame_period * _MAX_FRAME_RATE))
    frame_count = frame_source.count or sum(1 for _ in frame_source.iter_frames((2, 2)))
    run_length = RUN_FRAMES * stride
    if frame_count <= _MAX_RUNS * run_length:
        offsets, run_length = [0], _MAX_RUNS * run_length
    else:
        offsets = np.linspace(0, frame_count - run_length, _MAX_RUNS).astype(int).tolist()

    runs: list[list[Frame]] = [[] for _ in offsets]
    if len(runs) > 1 and _should_seek(source, frame_source, frame_count):
        for run, offset in zip(runs, offsets, strict=True):
            start_seconds = first_frames[0].timestamp + offset * frame_period
            with suppress(VideoLifterError):  # the header may overstate the frame count
                frames = open_frame_source(source, start=start_seconds, end=end).iter_frames(
                    reduced_size
                )
                run += islice(frames, 0, run_length, stride)
    else:
        first_indices = first_frames[0].index + np.array(offsets)
        requested_indices = [
            index
            for first_index in first_indices
            for index in range(first_index, first_index + run_length, stride)
        ]
        for frame in frame_source.iter_frames(reduced_size, requested_indices):
            runs[np.searchsorted(first_indices, frame.index, "right") - 1].append(frame)
    return _crop_black_bars([run for run in runs if len(run) > 1] or [first_frames])


def _should_seek(source: FrameInput, frame_source: FrameSource, frame_count: int) -> bool:
    return (
        isinstance(source, str | os.PathLike)
        and Path(source).suffix.lower() in _SEEKABLE_SUFFIXES
        and frame_count * math.prod(frame_source.size) > _MAX_DECODED_PIXELS
    )


def _crop_black_bars(runs: list[list[Frame]]) -> list[list[Frame]]:
    try:
        crop_box = detect_crop_box(open_frame_source([frame.pixels for frame in chain(*runs)]))
    except VideoLifterError:  # a narrow frame is below the minimum size once downscaled
        return runs
    if crop_box is None:
        return runs
    return [[crop_frame(frame, crop_box.slices) for frame in run] for run in runs]
