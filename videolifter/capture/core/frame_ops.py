"""Resampling, cropping and alpha premultiplication of frames."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from PIL import Image

from videolifter.capture.core.frame_source import Frame


def split_alpha(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Return new arrays for `Frame.pixels` and `Frame.alpha` from (H, W, 3 or 4) uint8."""
    if pixels.shape[2] == 3 or pixels[..., 3].min(initial=255) == 255:
        return np.array(pixels[..., :3], order="C"), None
    premultiplied = (pixels[..., :3].astype(np.uint16) * pixels[..., 3:] + 127) // 255
    return premultiplied.astype(np.uint8, order="C"), np.array(pixels[..., 3], order="C")


def resample_frame(frame: Frame, size: tuple[int, int] | None) -> Frame:
    return _map_planes(frame, lambda plane: resample_image(plane, size))


def crop_frame(frame: Frame, slices: tuple[slice, slice]) -> Frame:
    return _map_planes(frame, lambda plane: np.ascontiguousarray(plane[slices]))


def _map_planes(frame: Frame, transform: Callable[[np.ndarray], np.ndarray]) -> Frame:
    alpha, mask = (
        None if plane is None else transform(plane) for plane in (frame.alpha, frame.mask)
    )
    return replace(frame, pixels=transform(frame.pixels), alpha=alpha, mask=mask)


def resample_image(pixels: np.ndarray, size: tuple[int, int] | None) -> np.ndarray:
    if size is None or size == (pixels.shape[1], pixels.shape[0]):
        return pixels
    return np.array(Image.fromarray(pixels).resize(size, Image.Resampling.HAMMING))
