"""Converts an array, a torch tensor or a PIL image to an RGB or RGBA integer array."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from videolifter.capture.core.frame_ops import split_alpha
from videolifter.capture.images.bit_depth import MAX_BIT_DEPTH, scale_to_uint8
from videolifter.capture.images.profiles import apply_profile
from videolifter.errors import VideoLifterError

_CHANNEL_COUNTS = (1, 3, 4)
_FLOAT_RANGE_TOLERANCE = 0.05  # resampled floats overshoot [0, 1] slightly


def convert_to_rgb(image: Any, source_name: object) -> np.ndarray:
    """Return `image`, an array, tensor or PIL image, as RGB. Transparent pixels become black."""
    return split_alpha(convert_to_uint8(image, source_name))[0]


def convert_to_uint8(image: Any, source_name: object, bit_depth: int = MAX_BIT_DEPTH) -> np.ndarray:
    """Return `image` as (H, W, 3 or 4) uint8. `bit_depth` is the range of uint16 values."""
    pixels = convert_to_array(image, source_name)
    return scale_to_uint8(pixels, bit_depth) if pixels.dtype == np.uint16 else pixels


def convert_to_array(image: Any, source_name: object) -> np.ndarray:
    """Return `image`, an array, tensor or PIL image, as (H, W, 3 or 4) uint8 or uint16."""
    if isinstance(image, Image.Image):
        image = _convert_pillow_image(image, source_name)
    elif hasattr(image, "detach"):
        image = image.detach().cpu()
        image = image.float() if image.is_floating_point() else image
    pixels = _convert_to_integers(
        _move_channels_last(_parse_array(image, source_name), source_name), source_name
    )
    return np.repeat(pixels, 3, 2) if pixels.shape[2] == 1 else pixels


def _convert_pillow_image(image: Image.Image, source_name: object) -> np.ndarray:
    image = ImageOps.exif_transpose(image)
    if image.mode == "F":
        return np.asarray(image)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip instead of scaling
        return np.asarray(image).astype(np.uint16)
    if not image.has_transparency_data:
        return apply_profile(image, source_name)
    image = image.convert("RGBA")
    return np.dstack([apply_profile(image, source_name), image.getchannel("A")])


def _parse_array(image: Any, source_name: object) -> np.ndarray:
    with suppress(ValueError):  # NumPy's error for a ragged sequence
        if (pixels := np.asarray(image)).dtype != object:
            return pixels
    if image is None:
        problem = "is None, as OpenCV returns for a file it cannot read and after the last frame"
    elif isinstance(image, tuple) and len(image) == 2:
        problem = "is a pair, such as `(ok, frame)` from OpenCV's `read()`, not the frame itself"
    else:
        problem = f"is a value of type {type(image).__name__}, not an image"
    raise VideoLifterError(
        f"{source_name} {problem}. Pass each frame as an H x W x 3 array in RGB order; "
        "OpenCV's order is BGR.",
        "invalid_argument",
    )


def _move_channels_last(pixels: np.ndarray, source_name: object) -> np.ndarray:
    if pixels.ndim == 2:
        return pixels[..., None]
    if pixels.ndim == 3 and pixels.shape[2] in _CHANNEL_COUNTS:
        return pixels
    if pixels.ndim == 3 and pixels.shape[0] in _CHANNEL_COUNTS:
        return np.moveaxis(pixels, 0, 2)
    raise VideoLifterError(
        f"{source_name} has shape {pixels.shape}. Pass each frame as H x W x 3.", "invalid_argument"
    )


def _convert_to_integers(pixels: np.ndarray, source_name: object) -> np.ndarray:
    if pixels.dtype in (np.uint8, np.uint16):
        return pixels
    if pixels.dtype.kind != "f":
        raise VideoLifterError(
            f"{source_name} has type {pixels.dtype}, whose value range is ambiguous. "
            "Pass uint8, uint16, or floats from 0 to 1.",
            "invalid_argument",
        )
    min_value, max_value = pixels.min(initial=0), pixels.max(initial=0)
    if not (min_value >= -_FLOAT_RANGE_TOLERANCE and max_value <= 1 + _FLOAT_RANGE_TOLERANCE):
        raise VideoLifterError(
            f"{source_name} has floats from {min_value:.3g} to {max_value:.3g}. "
            "Scale them to the range 0 to 1, or pass uint8.",
            "invalid_argument",
        )
    return np.rint(pixels.clip(0, 1) * 255).astype(np.uint8)
