"""The frame type, and the interface that every input format implements."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import numpy as np

if TYPE_CHECKING:
    from videolifter.capture.masks.masked_source import MaskSet

_TIMESTAMP_TOLERANCE = 1e-6  # a timestamp is a rounded fraction


@dataclass(frozen=True, eq=False)
class Frame:
    index: int
    name: str
    timestamp: float
    pixels: np.ndarray
    """(H, W, 3) uint8 sRGB, upright, premultiplied by `alpha`."""
    alpha: np.ndarray | None = None
    """(H, W) uint8, 0 where the frame is transparent. None if this frame is entirely opaque."""
    mask: np.ndarray | None = None
    """(H, W) uint8, below 255 where a user's mask hides any of the pixel. None without masks."""


@runtime_checkable
class FrameSource(Protocol):
    """Frames in time order, which can be streamed any number of times."""

    size: tuple[int, int]
    """Width and height of an upright input frame."""

    count: int | None
    """An estimate of the frame count, for progress bars; a video's header may be wrong."""

    def iter_frames(
        self, size: tuple[int, int] | None = None, indices: Collection[int] | None = None
    ) -> Iterator[Frame]:
        """Yield all frames or those at `indices`, in order, resampled to `size` if not None."""
        ...


def get_masks(frame_source: FrameSource) -> MaskSet | None:
    """Return the masks that `frame_source` applies. A wrapper copies this to its own `masks`."""
    return getattr(frame_source, "masks", None)


@dataclass(frozen=True)
class TimeRange:
    """The timestamps from `start` up to but not including `end`."""

    start: float = 0.0
    end: float = math.inf

    @classmethod
    def from_bounds(cls, start: float | None, end: float | None) -> TimeRange:
        return cls(start or 0.0, math.inf if end is None else end)

    def __contains__(self, timestamp: float) -> bool:
        return self.start <= timestamp + _TIMESTAMP_TOLERANCE < self.end

    def compute_indices(self, frame_count: int) -> range:
        """Return the indices in this range, for frames whose timestamps are their indices."""
        return range(math.ceil(self.start), math.ceil(min(self.end, frame_count)))

    def describe_source(self, source_name: object, time_format: str) -> str:
        """Return `source_name` with this range, as the subject of an error message."""
        if self == FULL_TIME_RANGE:
            return f"{source_name}"
        end_text = "its end" if self.end == math.inf else time_format.format(self.end)
        return f"{source_name}, from {time_format.format(self.start)} to {end_text},"


FULL_TIME_RANGE = TimeRange()


def compute_reduced_size(size: tuple[int, int], max_side: float) -> tuple[int, int]:
    """Return `size` scaled down, never up, so that neither side exceeds `max_side`."""
    scale = min(1.0, max_side / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def has_same_aspect_ratio(
    size: Sequence[int], other_size: Sequence[int], tolerance: float = 0.02
) -> bool:
    """Return whether `size` and `other_size` have equal aspect ratios, within `tolerance`.

    The default allows for rounding to integer sizes.
    """
    return abs(size[0] * other_size[1] / (size[1] * other_size[0]) - 1) <= tolerance


def select_frame_indices(available_indices: range, indices: Collection[int] | None) -> list[int]:
    """Return the sorted `indices` that are in `available_indices`, or all of those for None."""
    if indices is None:
        return list(available_indices)
    return sorted({int(i) for i in indices if int(i) in available_indices})
