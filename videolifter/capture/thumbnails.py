"""Thumbnails of a few frames, recorded during streaming so that they need no extra decoding."""

from __future__ import annotations

import io
from collections.abc import Collection, Iterator

import numpy as np
from PIL import Image

from videolifter.capture.core.frame_listing import FrameListing, list_frames
from videolifter.capture.core.frame_ops import resample_image
from videolifter.capture.core.frame_source import (
    Frame,
    FrameSource,
    compute_reduced_size,
    get_masks,
)

_MAX_THUMBNAIL_COUNT = 12
_MAX_THUMBNAIL_SIDE = 480


class ThumbnailFrameSource:
    """Wraps a frame source, and records evenly spaced thumbnails during the first pass."""

    def __init__(self, frame_source: FrameSource) -> None:
        self._frame_source, self.masks = frame_source, get_masks(frame_source)
        self.size, self.count = frame_source.size, frame_source.count
        self.thumbnails: dict[int, bytes] = {}
        """JPEG files by frame index."""

    def iter_frames(
        self, size: tuple[int, int] | None = None, indices: Collection[int] | None = None
    ) -> Iterator[Frame]:
        is_first_pass, stride = not self.thumbnails, 1
        for position, frame in enumerate(self._frame_source.iter_frames(size, indices)):
            if is_first_pass and position % stride == 0:
                thumbnail = resample_image(
                    frame.pixels, compute_reduced_size(self.size, _MAX_THUMBNAIL_SIDE)
                )
                self.thumbnails[frame.index] = encode_jpeg(thumbnail)
                if len(self.thumbnails) > _MAX_THUMBNAIL_COUNT:
                    self.thumbnails, stride = dict(list(self.thumbnails.items())[::2]), 2 * stride
            yield frame

    def list_frames(self) -> FrameListing:
        return list_frames(self._frame_source)


def encode_jpeg(pixels: np.ndarray) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=88)
    return file.getvalue()


def decode_jpeg(data: bytes) -> np.ndarray:
    return np.asarray(Image.open(io.BytesIO(data), formats=["JPEG"]).convert("RGB"))
