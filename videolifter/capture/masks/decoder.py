"""Decodes one mask image, in any of the encodings that editors and segmentation tools write."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

from videolifter.capture.images.bit_depth import measure_bit_depth, scale_to_uint8
from videolifter.capture.images.reader import is_16_bit_colour, open_image, read_16_bit_colour
from videolifter.errors import VideoLifterError

_LIMITED_RANGE_LEVELS = {0, 16, 235, 255}
_LIMITED_RANGE_BLACK = range(8, 33)
_MAX_SMALL_ID = 16
_MAX_GREY_CHROMA = 16
_MIN_MIDTONE_FRACTION_OF_IMAGE, _MIN_MIDTONE_FRACTION_OF_FOREGROUND = 0.02, 0.4


def read_mask(path: Path, uses_alpha: Callable[[], bool] = lambda: False) -> np.ndarray:
    """Return the upright (H, W) bool mask at `path`, true for the visible pixels.

    `uses_alpha` returns whether other masks of the set have transparent pixels. It is called only
    for an opaque image that is ambiguous without that.
    """
    with open_image(path) as image:
        values, alpha = _decode_channels(image, path)
    if alpha is not None:
        is_opaque = alpha > alpha.max() // 2
        # Black pixels on a partly transparent white layer are hidden too.
        return is_opaque & (values > 127) if _is_bilevel(values[is_opaque]) else is_opaque
    keep_mask = _threshold_mask(values)
    if (keep_mask is None or not keep_mask.any()) and uses_alpha():
        return np.ones(values.shape, bool)
    if keep_mask is None:
        raise VideoLifterError(
            f"{path} has continuous tones and no transparency, so it is not a mask. "
            "Save it black where pixels are hidden and white elsewhere, or with an alpha channel.",
            "invalid_mask",
        )
    return keep_mask


def has_transparent_pixels(path: Path) -> bool:
    with open_image(path) as image:
        return image.has_transparency_data and _decode_channels(image, path)[1] is not None


def _decode_channels(image: Image.Image, path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the channel maximum of `image`, and its alpha unless it is entirely opaque."""
    if is_16_bit_colour(image):
        pixels = read_16_bit_colour(image, path)
        if pixels.shape[2] == 3 or pixels[..., 3].min() == pixels[..., 3].max() > 0:
            return pixels[..., :3].max(2), None
        image = Image.fromarray(scale_to_uint8(pixels, measure_bit_depth(pixels)))
    image = ImageOps.exif_transpose(image)
    if _has_id_palette(image):
        return 255 * (np.asarray(image) > 0).astype(np.uint8), None
    if image.mode.startswith(("I", "F")):  # `convert` would clip these
        values = np.nan_to_num(np.asarray(image))
        if image.mode == "F" and values.max() <= 1:
            values = np.rint(255 * values)
        return values.clip(0, 65535).astype(np.uint16), None
    if image.mode in ("1", "L") and not image.has_transparency_data:
        return np.asarray(image.convert("L")), None
    red, green, blue, alpha = cv2.split(np.asarray(image.convert("RGBA")))
    return np.maximum(np.maximum(red, green), blue), None if alpha.min() == 255 else alpha


def _has_id_palette(image: Image.Image) -> bool:
    """Return whether the palette indices of `image` are object ids with a non-black id 0.

    A PNG optimiser orders its palette arbitrarily, so grey levels, two colours, and images that
    contain black are read by colour.
    """
    if image.mode != "P" or image.has_transparency_data:
        return False
    palette = np.reshape(image.getpalette() or [], (-1, 3))
    is_black = palette.max(1) < _LIMITED_RANGE_BLACK.stop
    colours, ids = np.unique(palette[~is_black], axis=0), np.asarray(image)
    if len(colours) <= 2 or np.ptp(colours, axis=1).max() <= _MAX_GREY_CHROMA or is_black[0]:
        return False
    if is_black.take(ids, mode="clip").any():
        return False
    return bool(ids.max() <= _MAX_SMALL_ID) or _is_label_image(ids)


def _threshold_mask(values: np.ndarray) -> np.ndarray | None:
    """Return true where `values` are not background, or None if they resemble a photograph."""
    min_value, max_value = int(values.min()), int(values.max())
    if min_value in _LIMITED_RANGE_BLACK and max_value in _LIMITED_RANGE_BLACK:
        return np.zeros(values.shape, bool)
    if min_value > max_value / 2 or (
        0 < min_value < _LIMITED_RANGE_BLACK.start and max_value < 128
    ):
        return np.ones(values.shape, bool)  # all white, or object ids without a background
    if not np.count_nonzero((values > min_value) & (values < max_value)):
        return values > min_value
    if min_value == 0 and (max_value <= _MAX_SMALL_ID or _is_label_image(values)):
        return values > 0
    contrast = max_value - min_value
    midtone_count = np.count_nonzero(
        (values > min_value + contrast / 4) & (values < max_value - contrast / 4)
    )
    if midtone_count > max(
        _MIN_MIDTONE_FRACTION_OF_IMAGE * values.size,
        _MIN_MIDTONE_FRACTION_OF_FOREGROUND * np.count_nonzero(values > min_value + contrast / 16),
    ):
        return None
    return values > min_value + contrast // 2


def _is_label_image(values: np.ndarray) -> bool:
    """Return whether most levels in `values` fill regions, unlike blur or JPEG edge artefacts."""
    levels = np.flatnonzero(np.bincount(values.ravel()))
    is_flat = cv2.morphologyEx(values, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) == 0
    flat_level_count = int(np.count_nonzero(np.bincount(values[is_flat])))
    return 2 * flat_level_count > len(levels) and not set(levels.tolist()) <= _LIMITED_RANGE_LEVELS


def _is_bilevel(values: np.ndarray) -> bool:
    """Return whether 8-bit `values` include black and white, and under 5% of other levels."""
    black_count, white_count = np.count_nonzero(values == 0), np.count_nonzero(values == 255)
    return bool(black_count and white_count and black_count + white_count > 0.95 * values.size)
