"""Detects points that are fixed in the image, such as those on a logo or a dashboard."""

from __future__ import annotations

import numpy as np

_MAX_OVERLAY_FRACTION = 0.35


def detect_overlay_points(
    displacements: np.ndarray, tolerance: float, point_count: int
) -> np.ndarray:
    """Return a mask of the (N, 2) `displacements` that are shorter than `tolerance`.

    The mask is all false if they are at least 35% of `point_count`: the camera is then static.
    """
    is_static = np.linalg.norm(displacements, axis=1) < tolerance
    return is_static & (is_static.sum() < _MAX_OVERLAY_FRACTION * point_count)
