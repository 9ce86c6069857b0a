"""The parts of a photometric Gauss-Newton step: Jacobians, robust weights and normal equations.

They accept NumPy arrays and torch tensors, so node alignment stays on its device and frame
localisation stays in NumPy.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor


def compute_point_gradients[Array: (np.ndarray, Tensor)](
    image_gradients: Array, focal_lengths: Array, rays: Array
) -> Array:
    """Return the (..., 3) derivatives of image samples by their camera-space points, at z = 1.

    `image_gradients` are (..., 2) per pixel, `focal_lengths` is (fx, fy), and `rays` are (..., 3)
    with z = 1. At any other depth, divide the result by z.
    """
    xy_gradients = image_gradients * focal_lengths
    z_gradients = -(xy_gradients * rays[..., :2]).sum(-1)
    return _get_array_module(rays).concatenate([xy_gradients, z_gradients[..., None]], -1)


def compute_pose_jacobian[Array: (np.ndarray, Tensor)](
    point_gradients: Array, points: Array, translation_scales: Array | float = 1.0
) -> Array:
    """Return the (..., 6) derivatives by a translation and a rotation vector of `points`.

    If `points` are rays with z = 1, `translation_scales` are their (..., 1) inverse depths.
    """
    array_module = _get_array_module(points)
    rotation_jacobian = array_module.linalg.cross(points, point_gradients)
    return array_module.concatenate([point_gradients * translation_scales, rotation_jacobian], -1)


def compute_cauchy_weights[Array: (np.ndarray, Tensor)](residuals: Array) -> Array:
    """Return the IRLS weights of the Cauchy loss, for `residuals` in standard deviations."""
    return 1 / (1 + residuals * residuals)


def compute_huber_weights[Array: (np.ndarray, Tensor)](residuals: Array, threshold: float) -> Array:
    """Return the IRLS weights of the Huber loss, which is linear above `threshold`."""
    return 1 / (abs(residuals) / threshold).clip(min=1)


def solve_normal_equations[Array: (np.ndarray, Tensor)](
    jacobian: Array, residuals: Array, weights: Array, rcond: float | None = None
) -> np.ndarray:
    """Return the (P,) `x` that minimises `sum(weights * (jacobian @ x - residuals) ** 2)`.

    `jacobian` is (N, P). Singular values below `rcond` times the largest are treated as zero.
    """
    weighted_transpose = jacobian.T * weights
    hessian = _convert_to_numpy(weighted_transpose @ jacobian)
    gradient = _convert_to_numpy(weighted_transpose @ residuals)
    return np.linalg.lstsq(hessian, gradient, rcond=rcond)[0]


def _get_array_module(array: np.ndarray | Tensor) -> Any:
    return torch if isinstance(array, Tensor) else np


def _convert_to_numpy(array: np.ndarray | Tensor) -> np.ndarray:
    return array.cpu().numpy() if isinstance(array, Tensor) else array
