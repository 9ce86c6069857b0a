"""Bilinear image sampling, with pixel centres at half-integer coordinates."""

from __future__ import annotations

import cv2
import numpy as np


def sample_bilinear(image: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Sample an (H, W) or (H, W, C) image at (N, 2) or (N, M, 2) `pixels`, clamped to its border.

    N and M must be below 32,767.
    """
    grid = (pixels - 0.5).astype(np.float32).reshape(len(pixels), -1, 2)
    values = cv2.remap(
        image, grid[..., 0], grid[..., 1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
    )
    return values.reshape(*pixels.shape[:-1], *image.shape[2:])
