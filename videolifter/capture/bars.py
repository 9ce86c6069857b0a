"""Detects and crops the black bars and blurred fill that editors and screen recorders add.

They are static while the scene moves, so they would corrupt tracking and be modelled as Gaussians
in front of every camera.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from videolifter.capture.core import limits
from videolifter.capture.core.frame_listing import FrameListing, list_frames
from videolifter.capture.core.frame_ops import crop_frame, resample_frame, resample_image
from videolifter.capture.core.frame_source import (
    Frame,
    FrameSource,
    compute_reduced_size,
    get_masks,
)
from videolifter.capture.fill import find_sharp_range, measure_columns
from videolifter.geometry import Intrinsics

_MAX_BLACK_LEVEL = 24  # compression causes ringing inside the bars
_MIN_CONTENT_FRACTION = 0.25  # a line of a bar may cross a logo
_MIN_STRAIGHT_EDGE_FRACTION = 0.5
_MIN_VISIBLE_BAR_FRACTION = 0.5
_MAX_PREVIEW_SIDE = 960
_SAMPLE_COUNT = 16
_THUMBNAIL_SIZE = (64, 64)
_MIN_MOTION_LEVELS = 3
_FADED_IN_LEVEL = 128
_MAX_FADE_IN_FRAMES = 60


class CropBox(NamedTuple):
    """The region of an input frame inside its bars, in pixels."""

    left: int
    top: int
    width: int
    height: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)

    def crop_intrinsics(self, intrinsics: Intrinsics) -> Intrinsics:
        cx, cy = intrinsics.cx - self.left, intrinsics.cy - self.top
        return replace(intrinsics, width=self.width, height=self.height, cx=cx, cy=cy)

    def uncrop_intrinsics(self, intrinsics: Intrinsics, size: tuple[int, int]) -> Intrinsics:
        cx, cy = intrinsics.cx + self.left, intrinsics.cy + self.top
        return replace(intrinsics, width=size[0], height=size[1], cx=cx, cy=cy)


class CroppedFrameSource:
    def __init__(self, frame_source: FrameSource, crop_box: CropBox) -> None:
        self._frame_source, self._crop_box, self.masks = (
            frame_source,
            crop_box,
            get_masks(frame_source),
        )
        self.size, self.count = (crop_box.width, crop_box.height), frame_source.count

    def iter_frames(
        self, size: tuple[int, int] | None = None, indices: Collection[int] | None = None
    ) -> Iterator[Frame]:
        for frame in self._frame_source.iter_frames(None, indices):
            yield resample_frame(crop_frame(frame, self._crop_box.slices), size)

    def list_frames(self) -> FrameListing:
        return replace(
            list_frames(self._frame_source), crop=(self._frame_source.size, self._crop_box)
        )


def detect_crop_box(frame_source: FrameSource) -> CropBox | None:
    """Return the region inside the black bars or blurred fill, or None if there are none.

    Pixels that masks hide count as unknown, so the box does not depend on their values.
    """
    previews = frame_source.iter_frames(compute_reduced_size(frame_source.size, _MAX_PREVIEW_SIDE))
    first_frame = next(previews)
    crop_box = _find_black_bars(frame_source, first_frame)
    if crop_box is not None:  # the bars may surround a video that has fill
        frame_source = CroppedFrameSource(frame_source, crop_box)
        previews = frame_source.iter_frames(
            compute_reduced_size(frame_source.size, _MAX_PREVIEW_SIDE)
        )
        first_frame = next(previews)
    inner_box = _find_fill(frame_source, chain([first_frame], previews))
    if crop_box is None or inner_box is None:
        return crop_box or inner_box
    return inner_box._replace(left=crop_box.left + inner_box.left, top=crop_box.top + inner_box.top)


def _find_fill(frame_source: FrameSource, previews: Iterator[Frame]) -> CropBox | None:
    """Return the region inside blurred fill, or None if the first bright preview has no fill."""
    for preview in islice(previews, _MAX_FADE_IN_FRAMES):
        if preview.pixels[..., 1].max() >= _FADED_IN_LEVEL:
            break
    if _find_sharp_box([_extract_green_and_visibility(preview)]) is None:
        return None
    samples = [
        _extract_green_and_visibility(frame)
        for frame in _sample_frames(frame_source, preview.index)
    ]
    crop_box = _find_sharp_box(samples)
    if crop_box is None:
        return None
    # Without motion, two straight scene edges are indistinguishable from seams.
    thumbnails = [resample_image(green[crop_box.slices], _THUMBNAIL_SIZE) for green, _ in samples]
    return crop_box if np.ptp(thumbnails, 0).mean() >= _MIN_MOTION_LEVELS else None


def _extract_green_and_visibility(frame: Frame) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the green channel of `frame`, and its visibility mask if it has a mask."""
    return frame.pixels[..., 1].copy(), None if frame.mask is None else frame.mask == 255


def _find_sharp_box(samples: list[tuple[np.ndarray, np.ndarray | None]]) -> CropBox | None:
    left, width = find_sharp_range(measure_columns(*sample) for sample in samples)
    top, height = find_sharp_range(
        measure_columns(green.T, None if is_visible is None else is_visible.T)
        for green, is_visible in samples
    )
    return None if (height, width) == samples[0][0].shape else CropBox(left, top, width, height)


def _sample_frames(frame_source: FrameSource, first_index: int) -> Iterator[Frame]:
    frame_count = frame_source.count or limits.MAX_FRAMES
    stride = max(1, (frame_source.count or 500) // _SAMPLE_COUNT)
    return frame_source.iter_frames(None, range(first_index, first_index + frame_count, stride))


def _find_black_bars(frame_source: FrameSource, first_frame: Frame) -> CropBox | None:
    if not any(
        line_statistics[0, [0, -1]].max() < _MIN_CONTENT_FRACTION
        for line_statistics in _measure_lines(first_frame)
    ):
        return None
    column_statistics, row_statistics = (
        np.zeros((3, frame_source.size[0])),
        np.zeros((3, frame_source.size[1])),
    )
    for frame in _sample_frames(frame_source, first_frame.index):
        column_statistics, row_statistics = map(
            np.maximum, (column_statistics, row_statistics), _measure_lines(frame)
        )
        if (
            min(column_statistics[0, 0], row_statistics[0, 0]) >= _MIN_CONTENT_FRACTION
        ):  # a fade-in, not bars
            return None
    (left, width), (top, height) = (
        _find_content_range(*column_statistics),
        _find_content_range(*row_statistics),
    )
    return None if (width, height) == frame_source.size else CropBox(left, top, width, height)


def _measure_lines(frame: Frame) -> list[np.ndarray]:
    """Return the arguments of `_find_content_range`: (3, W) for columns and (3, H) for rows."""
    is_content, measurements = frame.pixels[..., 1] > _MAX_BLACK_LEVEL, []
    for axis in 0, 1:
        content_counts = is_content.sum(axis)
        hidden_counts = 0 * content_counts if frame.mask is None else (frame.mask < 255).sum(axis)
        fraction_bounds = np.stack([content_counts, content_counts + hidden_counts]) / max(
            1, content_counts.max()
        )
        measurements.append(
            np.vstack([fraction_bounds, 1 - hidden_counts / is_content.shape[axis]])
        )
    return measurements


def _find_content_range(
    content_fractions: np.ndarray, max_content_fractions: np.ndarray, visible_fractions: np.ndarray
) -> tuple[int, int]:
    """Return the start and length of the lines between two bars, or of all lines.

    Bars have equal widths and straight edges, unlike a dark background. `content_fractions` is
    each line's count of non-black pixels relative to the highest count, and
    `max_content_fractions` the same if every hidden pixel is non-black.
    """
    line_count, content_lines = (
        len(content_fractions),
        np.flatnonzero(content_fractions >= _MIN_CONTENT_FRACTION),
    )
    if len(content_lines) < limits.MIN_SIDE:
        return 0, line_count
    leading_width, trailing_width = int(content_lines[0]), int(line_count - 1 - content_lines[-1])
    bar_width, tolerance = min(leading_width, trailing_width), 2 + 0.005 * line_count
    if (
        not bar_width
        or max_content_fractions[content_lines[[1, -2]]].min() < _MIN_STRAIGHT_EDGE_FRACTION
    ):
        return 0, line_count
    is_straight = content_fractions[content_lines[[1, -2]]].min() >= _MIN_STRAIGHT_EDGE_FRACTION
    if is_straight and abs(leading_width - trailing_width) <= tolerance:
        return leading_width, line_count - leading_width - trailing_width
    # A mask over an edge of the content widens that bar, so the narrower bar is mirrored.
    surplus_lines = np.r_[
        bar_width:leading_width, line_count - trailing_width : line_count - bar_width
    ]
    black_line_count = np.count_nonzero(
        max_content_fractions[surplus_lines] < _MIN_CONTENT_FRACTION
    )
    has_visible_bar = visible_fractions[[0, -1]].max() >= _MIN_VISIBLE_BAR_FRACTION
    if has_visible_bar and black_line_count <= tolerance:
        return bar_width, line_count - 2 * bar_width
    return 0, line_count
