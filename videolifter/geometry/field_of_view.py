"""Conversion from a field of view to a focal length."""

from __future__ import annotations

import numpy as np


def convert_fov_to_focal(fov_radians: float, side_length: float) -> float:
    """Return the focal length at which `side_length` spans `fov_radians`, in the same unit."""
    return float(side_length / 2 / np.tan(fov_radians / 2))
