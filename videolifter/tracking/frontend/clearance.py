"""Excludes features from masked and transparent pixels, and from the borders of masked regions."""

from __future__ import annotations

import cv2
import numpy as np

from videolifter.capture.core.frame_source import Frame


def measure_clearance(frame: Frame, working_size: tuple[int, int]) -> np.ndarray:
    """Return (H, W) uint8 at `working_size`: the radius in pixels of the largest usable patch.

    That is the distance to the nearest hidden pixel, up to 255. It is 0 on transparent pixels,
    which need no margin, since a silhouette moves with its object.
    """
    clearance = np.full(working_size[::-1], 255, np.uint8)
    if frame.mask is not None and frame.mask.min() < 255:
        is_visible = (cv2.resize(frame.mask, working_size) == 255).view(np.uint8)
        distances = cv2.distanceTransform(is_visible, cv2.DIST_L2, 3)
        clearance = np.minimum(distances, 255).astype(np.uint8)
    if frame.alpha is not None:
        clearance[cv2.resize(frame.alpha, working_size) < 128] = 0
    return clearance


def get_clearance(clearance: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return `clearance` at (N, 2) `positions`, where the first pixel's centre is (0, 0)."""
    max_position = np.array(clearance.shape[::-1]) - 1
    x, y = np.nan_to_num(positions).clip(0, max_position).round().astype(int).T
    return clearance[y, x]
