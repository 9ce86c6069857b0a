"""Reduces a scene's SH degree, transforms it, and measures its visibility in the input views."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from videolifter.capture.core.frame_source import compute_reduced_size
from videolifter.formats.splats.packing import ViewStatistics, iter_row_batches
from videolifter.geometry import Camera, Similarity
from videolifter.splatting import Gaussians, accumulate_sh_weights

_MAX_VIEW_SIZE_PIXELS = 480
_UNOBSERVED_WEIGHT_FRACTION = 0.005
_COVARIANCE_REGULARISATION = 0.03  # the weight of errors in unobserved view directions


def reduce_sh_degree(
    gaussians: Gaussians, cameras: list[Camera], degree: int, near_plane: float
) -> Gaussians:
    """Drop the SH bands above `degree`, and add their mean over `cameras` to the DC term."""
    visibility = measure_visibility(gaussians, cameras, gaussians.degree, near_plane)
    harmonics = gaussians.harmonics[:, : (degree + 1) ** 2].clone()
    padding = gaussians.harmonics.shape[1] - harmonics.shape[1]
    harmonics[:, 0] = visibility.compensate_dc(
        gaussians.harmonics, lambda rows: F.pad(harmonics[rows, 1:], (0, 0, 0, padding))
    )
    return replace(gaussians, harmonics=harmonics)


def transform_gaussians(gaussians: Gaussians, new_from_old: Similarity) -> Gaussians:
    """Apply `new_from_old` in batches, so that the result is the only copy of the CPU scene."""
    transformed = Gaussians.allocate_tensors(len(gaussians), gaussians.degree)
    for rows in iter_row_batches(len(gaussians)):
        batch_tensors = gaussians[rows].apply_similarity(new_from_old).get_tensors()
        for tensor, batch_tensor in zip(transformed.get_tensors(), batch_tensors, strict=True):
            tensor[rows] = batch_tensor
    return transformed


def measure_visibility(
    gaussians: Gaussians, cameras: list[Camera], degree: int, near_plane: float
) -> ViewStatistics:
    """Return each Gaussian's blending weight in `cameras`, and its mean SH basis up to `degree`."""
    weighted_sums, basis_samples = accumulate_sh_weights(
        gaussians, _downscale_cameras(cameras), degree, near_plane
    )
    # A Gaussian outside `cameras` may be visible in novel views, in proportion to its opacity.
    min_weights = (
        _UNOBSERVED_WEIGHT_FRACTION
        * weighted_sums[:, 0].mean()
        * gaussians.opacity_logits.sigmoid()
        + 1e-9
    )
    weights = weighted_sums[:, 0].clamp(min=0) + min_weights
    return ViewStatistics(
        weights,
        weighted_sums[:, 1:].div_(weights[:, None]),
        _compute_basis_covariance(basis_samples),
    )


def _downscale_cameras(cameras: list[Camera]) -> Iterator[Camera]:
    """Yield low-resolution pinhole cameras that cover the views of `cameras`."""
    for intrinsics, camera_group in groupby(cameras, lambda camera: camera.intrinsics):
        reduced_size = compute_reduced_size(
            (intrinsics.width, intrinsics.height), _MAX_VIEW_SIZE_PIXELS
        )
        pinhole = intrinsics.resized(*reduced_size).compute_pinhole_cover()
        yield from (replace(camera, intrinsics=pinhole) for camera in camera_group)


def _compute_basis_covariance(basis_samples: Tensor) -> Tensor:
    """Return the covariance of (V, M, K) weighted SH basis values; column 0 is the weight."""

    def compute_second_moment(weighted_sums: Tensor) -> Tensor:
        return weighted_sums[:, 1:].T @ (
            weighted_sums[:, 1:] / weighted_sums[:, :1].clamp(min=1e-9)
        )

    covariance = compute_second_moment(basis_samples.flatten(0, 1)) - compute_second_moment(
        basis_samples.sum(0)
    )
    covariance = covariance / (covariance.diagonal().mean() + 1e-9)
    return (covariance + _COVARIANCE_REGULARISATION * torch.eye(len(covariance))).float()
