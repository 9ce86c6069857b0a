"""The radial distortion polynomial. `r2` is the squared radius of a ray at depth 1."""

from __future__ import annotations

import numpy as np


def compute_radial_distortion[T: (float, np.ndarray)](r2: T, k1: float, k2: float) -> T:
    """Return k1 r² + k2 r⁴. Distortion scales the ray by 1 plus this value."""
    return r2 * (k1 + r2 * k2)


def compute_distorted_radius_derivative(r2: np.ndarray, k1: float, k2: float) -> np.ndarray:
    """Return the derivative of the distorted radius r (1 + k1 r² + k2 r⁴) with respect to r."""
    return 1 + r2 * (3 * k1 + 5 * r2 * k2)
