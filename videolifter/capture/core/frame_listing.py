"""The index, name and timestamp of every frame of an input, without pixels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from videolifter.capture.core.frame_source import FrameSource
from videolifter.geometry import format_frame_name


class FrameLabel(NamedTuple):
    index: int  # type: ignore[assignment]
    name: str
    timestamp: float
    path: Path | None = None
    """The absolute path of the image file, if the frame has one."""


@dataclass(frozen=True, eq=False)
class FrameListing:
    frames: Sequence[FrameLabel]
    """The full input in time order, including the frames outside `start` and `end`."""
    selected_indices: range
    """The frame indices between `start` and `end`."""
    is_complete: bool = True
    """False where more frames may follow, as in a stream."""
    crop: tuple[tuple[int, int], tuple[int, int, int, int]] | None = None
    """For a cropped source: the input's size, and the crop's left, top, width and height."""

    @property
    def has_generated_names(self) -> bool:
        """True for a video or arrays, whose frame names are generated from the indices."""
        return all(
            frame.path is None and frame.name == format_frame_name(frame.index)
            for frame in self.frames
        )


def list_frames(frame_source: FrameSource) -> FrameListing:
    """Return the listing of the full input. A source without `list_frames` is decoded for it."""
    if hasattr(frame_source, "list_frames"):
        return frame_source.list_frames()
    frames = [
        FrameLabel(frame.index, frame.name, frame.timestamp)
        for frame in frame_source.iter_frames((2, 2))
    ]
    return FrameListing(frames, range(frames[0].index, frames[-1].index + 1))
