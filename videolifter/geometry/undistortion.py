"""The map from the pixels of a pinhole image to those of a distorted image."""

from __future__ import annotations

from functools import cached_property

import cv2
import numpy as np

from videolifter.geometry.camera import Intrinsics


class UndistortionMap:
    """Resamples images that were taken with `intrinsics` onto the pixel grid of `pinhole`."""

    def __init__(self, intrinsics: Intrinsics, pinhole: Intrinsics) -> None:
        self._intrinsics, self._pinhole = intrinsics, pinhole
        self.rays = pinhole.compute_rays(pinhole.compute_pixel_centres())
        """(H, W, 3) the ray of each pinhole pixel, at depth 1."""
        self.source_pixels = intrinsics.project(self.rays)
        """(H, W, 2) the x and y of each pinhole pixel in the distorted image."""

    @property
    def in_bounds(self) -> np.ndarray:
        """(H, W) whether the source pixel is inside the distorted image."""
        size = self._intrinsics.width, self._intrinsics.height
        return np.asarray(((self.source_pixels > 0) & (self.source_pixels < size)).all(-1))

    def undistort_image(self, image: np.ndarray, interpolation: int) -> np.ndarray:
        """Return `image` on the pinhole's grid, using an OpenCV `interpolation` flag.

        Border pixels are replicated. If the intrinsics are equal, `image` itself is returned.
        """
        if self._pinhole == self._intrinsics:
            return image
        x, y = self._opencv_maps
        return cv2.remap(image, x, y, interpolation, borderMode=cv2.BORDER_REPLICATE)

    @cached_property
    def _opencv_maps(self) -> np.ndarray:
        """(2, H, W) in OpenCV's convention, where the first pixel's centre is (0, 0)."""
        return np.moveaxis(self.source_pixels - 0.5, -1, 0).astype(np.float32, order="C")
