"""A frame source for arrays that the caller passes or generates."""

from __future__ import annotations

import tempfile
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from videolifter.capture.core import limits
from videolifter.capture.core.frame_listing import FrameLabel, FrameListing
from videolifter.capture.core.frame_ops import (
    resample_frame,
    split_alpha,
)
from videolifter.capture.core.frame_source import Frame, TimeRange, select_frame_indices
from videolifter.capture.images.bit_depth import (
    measure_bit_depth,
    report_bit_depth,
    select_bit_depth,
)
from videolifter.capture.images.conversion import (
    convert_to_array,
    convert_to_uint8,
)
from videolifter.errors import VideoLifterError
from videolifter.geometry import format_frame_name
from videolifter.progress import NoteCallback, ignore_event


def _validate_frame(image: Any, index: int, expected_size: tuple[int, int] | None) -> np.ndarray:
    """Return `image` as RGB or RGBA. Raise if it exceeds a limit or is not `expected_size`."""
    limits.check_max_frame_count(index + 1, "The input")
    source_name = f"Frame {index}"
    pixels = convert_to_array(image, source_name)
    size = pixels.shape[1], pixels.shape[0]
    limits.check_size(size, source_name)
    limits.check_same_size(size, expected_size or size, source_name)
    return pixels


class FrameSpool:
    """Stores the frames of a one-shot iterable in a temporary file, to bound memory use."""

    def __init__(self, images: Iterable[Any] = ()) -> None:
        self._file = tempfile.TemporaryFile(prefix="videolifter-", buffering=0)  # noqa: SIM115
        self.close = weakref.finalize(self, self._file.close)
        self._offsets, self._size = [0], (0, 0)
        self._dtypes: list[np.dtype] = []
        self.bit_depths: set[int] = set()
        """The distinct values of `measure_bit_depth` over the frames."""
        for image in images:
            self.append(image)

    def append(self, image: Any) -> None:
        pixels = _validate_frame(image, len(self), self._size if self else None)
        try:
            self._file.seek(self._offsets[-1])
            np.ascontiguousarray(pixels).tofile(self._file)
        except OSError as error:
            raise VideoLifterError(
                f"Cannot store the frames in {tempfile.gettempdir()} ({error}). "
                "Set TMPDIR to a disk with more free space, or pass a video file.",
                "os_error",
            ) from error
        self._offsets.append(self._offsets[-1] + pixels.nbytes)
        self._size = pixels.shape[1], pixels.shape[0]
        self._dtypes.append(pixels.dtype)
        self.bit_depths.add(measure_bit_depth(pixels))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        start_offset, end_offset = self._offsets[index : index + 2]
        frame_bytes = np.memmap(self._file, np.uint8, "r", start_offset, end_offset - start_offset)
        return frame_bytes.view(self._dtypes[index]).reshape(self._size[1], self._size[0], -1)


class ArrayFrameSource:
    def __init__(
        self,
        images: list[Any] | FrameSpool,
        time_range: TimeRange,
        timestamps: Sequence[float] = (),
        record_note: NoteCallback = ignore_event,
        is_complete: bool = False,
    ) -> None:
        """Validate `images`. `is_complete` is true if no frames follow them in the input."""
        self._is_complete = is_complete
        self._timestamps = timestamps or range(len(images))
        size = None
        bit_depths = set() if isinstance(images, list) else images.bit_depths
        for index, image in enumerate(images if isinstance(images, list) else []):
            pixels = _validate_frame(image, index, size)
            size = pixels.shape[1::-1]
            bit_depths.add(measure_bit_depth(pixels))
        limits.check_frame_count(len(images), "The input")
        self._images, self._indices = images, time_range.compute_indices(len(images))
        limits.check_frame_count(
            len(self._indices), time_range.describe_source("The input", "frame {:g}")
        )
        height, width, _ = convert_to_array(images[0], "Frame 0").shape
        self.size = width, height
        self.count: int | None = len(self._indices)
        self._bit_depth = select_bit_depth(bit_depths)
        report_bit_depth(self._bit_depth, record_note)

    def iter_frames(
        self, size: tuple[int, int] | None = None, indices: Collection[int] | None = None
    ) -> Iterator[Frame]:
        for index in select_frame_indices(self._indices, indices):
            pixels, alpha = split_alpha(
                convert_to_uint8(self._images[index], f"Frame {index}", self._bit_depth)
            )
            frame = Frame(
                index, format_frame_name(index), float(self._timestamps[index]), pixels, alpha
            )
            yield resample_frame(frame, size)

    def list_frames(self) -> FrameListing:
        labels = [
            FrameLabel(index, format_frame_name(index), float(timestamp))
            for index, timestamp in enumerate(self._timestamps)
        ]
        return FrameListing(labels, self._indices, self._is_complete)
