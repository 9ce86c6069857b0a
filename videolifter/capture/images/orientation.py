"""The EXIF orientation of an image, and its application to pixels that have no tag of their own."""

from __future__ import annotations

import numpy as np
from PIL import ExifTags, Image

TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
_FLIPPED_AXES = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}  # after transposing


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation of the unloaded `image`, or 1 if it has no valid one."""
    # Pillow decodes an entire PNG to find tags that follow its pixels.
    if image.format == "PNG" and "exif" not in image.info:
        return 1
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return orientation if orientation in range(1, 9) else 1


def apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Return the upright copy of (H, W, ...) stored `pixels`."""
    if orientation in TRANSPOSED_ORIENTATIONS:
        pixels = pixels.swapaxes(0, 1)
    return np.ascontiguousarray(np.flip(pixels, _FLIPPED_AXES.get(orientation, ())))
