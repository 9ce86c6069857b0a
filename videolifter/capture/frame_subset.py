"""A subset of the frames of another frame source."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from videolifter.capture.core.frame_listing import FrameListing, list_frames
from videolifter.capture.core.frame_source import Frame, FrameSource, get_masks


class FrameSubset:
    """The frames at `indices`, resampled to `size`, with their original indices and labels."""

    def __init__(
        self, frame_source: FrameSource, indices: Iterable[int], size: tuple[int, int] | None = None
    ) -> None:
        self._frame_source, self._indices = frame_source, frozenset(indices)
        self.size, self.masks = size or frame_source.size, get_masks(frame_source)
        self.count: int | None = len(self._indices)

    def iter_frames(
        self, size: tuple[int, int] | None = None, indices: Collection[int] | None = None
    ) -> Iterator[Frame]:
        selected_indices = self._indices if indices is None else self._indices.intersection(indices)
        return self._frame_source.iter_frames(size or self.size, selected_indices)

    def list_frames(self) -> FrameListing:
        return list_frames(self._frame_source)
