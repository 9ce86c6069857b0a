"""Selects the frame source for a path, a list of paths or an iterable of arrays."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from videolifter.capture.clip_discovery import (
    exclude_live_photo_videos,
    is_clip_directory,
    list_videos,
    locate_frames,
)
from videolifter.capture.core import limits
from videolifter.capture.core.frame_source import FrameSource, TimeRange
from videolifter.capture.core.read_errors import build_read_error
from videolifter.capture.pairing.frame_names import exclude_auxiliary_images
from videolifter.errors import VideoLifterError
from videolifter.progress import Note, NoteCallback, ignore_event

FrameInput = str | os.PathLike[str] | Iterable[Any] | FrameSource

_SIDECAR_SUFFIXES = (".aae", ".xmp")  # edits and metadata, which a wildcard lists with the images


def open_frame_source(
    source: FrameInput,
    record_note: NoteCallback = ignore_event,
    start: float | None = None,
    end: float | None = None,
) -> FrameSource:
    """Open a video, a directory of images, a list of image paths or an iterable of frames.

    `record_note` receives recoverable problems, such as a truncated video. `start` and `end` select
    frames by timestamp; those keep their indices and names in the full input. A frame source is
    returned unchanged.
    """
    if isinstance(source, FrameSource):
        return source
    time_range = TimeRange.from_bounds(start, end)
    if isinstance(source, str | os.PathLike):
        return _open_path(source, record_note, time_range)
    if not isinstance(source, Iterable):
        raise VideoLifterError(
            f"Cannot read frames from a value of type {type(source).__name__}. "
            "Pass a path, a list of paths or an iterable of H x W x 3 arrays.",
            "invalid_argument",
        )
    iterator = iter(source)
    first_items = list(islice(iterator, 1))
    items = chain(first_items, iterator)
    if first_items and isinstance(first_items[0], str | os.PathLike):
        return _open_paths(list(islice(items, limits.MAX_FRAMES + 1)), record_note, time_range)

    from videolifter.capture.arrays import ArrayFrameSource, FrameSpool

    shape = getattr(source, "shape", None)
    if shape is not None and (len(shape) < 3 or (len(shape) == 3 and min(shape[::2]) <= 4)):
        raise VideoLifterError(
            f"An array of shape {tuple(shape)} is at most a single frame. "
            "Pass N x H x W x 3 frames of a moving camera.",
            "too_few_frames",
        )
    is_in_memory = isinstance(source, list | tuple | np.ndarray)
    selected_items = islice(items, None if end is None else math.ceil(end))
    images = list(selected_items) if is_in_memory else FrameSpool(selected_items)
    return ArrayFrameSource(
        images, time_range, record_note=record_note, is_complete=len(images) < time_range.end
    )


def split_into_clips(source: FrameInput) -> list[FrameInput]:
    """Return the items of `source` if it lists videos or directories, or else `[source]`."""
    paths = list(source) if isinstance(source, list | tuple) else []
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        return [source]
    from videolifter.capture.images.reader import is_image

    image_flags = (is_image(Path(path)) and not Path(path).is_dir() for path in paths)
    return [source] if any(image_flags) else _exclude_sidecars(paths)


def _exclude_sidecars(paths: list[Any]) -> list[Any]:
    """Return `paths` without sidecars, or unchanged if all are, so that the error names one."""
    return [path for path in paths if Path(path).suffix.lower() not in _SIDECAR_SUFFIXES] or paths


def _open_paths(paths: list[Any], record_note: NoteCallback, time_range: TimeRange) -> FrameSource:
    from videolifter.capture.images.reader import ImageFrameSource, check_format_supported

    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise VideoLifterError(
            "The frames mix paths with other values. Pass only one kind.", "invalid_argument"
        )
    limits.check_max_frame_count(len(paths), "The list")
    paths = _exclude_sidecars(paths)
    if len(paths) == 1:
        return _open_path(paths[0], record_note, time_range)
    image_paths = exclude_live_photo_videos([_validate_input_path(path) for path in paths])
    check_format_supported(image_paths)
    return ImageFrameSource(
        _select_colour_images(image_paths, record_note), "The list", time_range, record_note
    )


def _open_path(
    source: str | os.PathLike[str], record_note: NoteCallback, time_range: TimeRange
) -> FrameSource:
    # Readers are imported on demand, so that arrays need neither FFmpeg nor image codecs.
    from videolifter.capture.images.reader import ImageFrameSource, check_format_supported, is_image

    path = _validate_input_path(source)
    if path.is_dir():
        return ImageFrameSource(_list_frame_paths(path, record_note), path, time_range, record_note)
    check_format_supported([path])
    if is_image(path):
        return ImageFrameSource([path], path, time_range, record_note)

    from videolifter.capture.video.decoder import VideoFrameSource

    return VideoFrameSource(path, record_note, time_range)


def _list_frame_paths(directory: Path, record_note: NoteCallback) -> list[Path]:
    from videolifter.capture.images.reader import list_images

    try:
        if not is_clip_directory(directory) and (video_paths := list_videos(directory)):
            raise VideoLifterError(
                f"{directory} is a directory of videos, such as {video_paths[0].name}, not of "
                "frames. Specify the video files, or a directory that contains only frames.",
                "unsupported_format",
            )
        image_paths = list_images(locate_frames(directory))
    except OSError as error:
        raise build_read_error(directory, error) from error
    return _select_colour_images(image_paths, record_note)


def _select_colour_images(paths: list[Path], record_note: NoteCallback) -> list[Path]:
    colour_paths = exclude_auxiliary_images(paths)
    if excluded_count := len(paths) - len(colour_paths):
        record_note(
            Note(
                f"Excluded {excluded_count} depth, mask or normal images from the frames.",
                "input_adjusted",
            )
        )
    return colour_paths


def _validate_input_path(source: str | os.PathLike[str]) -> Path:
    name = os.fspath(source)
    path = Path(os.path.expanduser(name))
    if not name or not path.exists():
        advice = (
            "Only local files are read; download it first" if "://" in name else "Check the path"
        )
        raise VideoLifterError(
            f"{name or 'An empty path'} does not exist. {advice}.", "input_not_found"
        )
    if not path.is_dir() and not path.is_file():
        raise VideoLifterError(
            f"{path} is a pipe or a device. Save the video to a file first.", "unsupported_format"
        )
    if path.is_file() and path.stat().st_size == 0:
        raise VideoLifterError(
            f"{path} is empty. Copy it again from the recording device.", "input_damaged"
        )
    return path
