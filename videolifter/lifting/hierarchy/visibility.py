"""Visibility masks: the pixels of an image that a node explains, by alpha, depth and colour."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from videolifter.splatting import GaussianModel, Views, render_view, view_records
from videolifter.support.image_ops import apply_box_blur

COVERED_ALPHA, OPAQUE_ALPHA = 0.7, 0.9
DEPTH_TOLERANCE = 0.05
"""The maximum relative difference between two depths of one surface."""
ERROR_MARGIN = 0.03
"""Mean absolute errors that differ by less than this count as equal."""
MIN_UNEXPLAINED_ERROR = 0.06


class _ViewMaps(NamedTuple):
    """Per-pixel maps of a model in one view, or their values at some pixels."""

    depth: Tensor
    error: Tensor
    alpha: Tensor

    def sample_pixels(self, pixel_indices: Tensor) -> _ViewMaps:
        return _ViewMaps(*torch.stack(self).flatten(1)[:, pixel_indices])


def find_duplicates(
    reference: GaussianModel,
    incoming: GaussianModel,
    views: Views,
    keyframes: Sequence[int],
    stride: int,
) -> Tensor:
    """Return a mask of the incoming Gaussians that `reference` matches in depth and error.

    Each of the incoming node's `keyframes` votes on the Gaussians that are visible in it.
    """
    means = incoming.get_gaussians().means
    votes = means.new_zeros(len(means))
    for view_index in keyframes:
        reference_maps = _render_maps(reference, views, view_index, stride)
        if not reference_maps.alpha.any():
            continue
        indices, depths, pixel_indices = _project_means(means, views, view_index, stride)
        incoming_samples = _render_maps(incoming, views, view_index, stride).sample_pixels(
            pixel_indices
        )
        reference_samples = reference_maps.sample_pixels(pixel_indices)
        tolerance = DEPTH_TOLERANCE * depths
        is_on_surface = (reference_samples.alpha > OPAQUE_ALPHA) & (
            (reference_samples.depth - depths).abs() < tolerance
        )
        is_explained = is_on_surface & (
            reference_samples.error < incoming_samples.error + ERROR_MARGIN
        )
        votes[indices] += (depths < incoming_samples.depth + tolerance) * (2 * is_explained - 1)
    return votes > 0


def find_unexplained_pixels(
    model: GaussianModel, views: Views, view_index: int, stride: int
) -> Tensor:
    """Return an (H, W) mask that is 1 where `model` is transparent or has a large error."""
    maps = _render_maps(model, views, view_index, stride)
    has_large_error = maps.error > (3 * maps.error.median()).clamp(min=MIN_UNEXPLAINED_ERROR)
    weights = views.get_foreground(view_index, stride)[3] / 255
    return ((maps.alpha < COVERED_ALPHA) | has_large_error) * weights


def _render_maps(model: GaussianModel, views: Views, view_index: int, stride: int) -> _ViewMaps:
    rendering = render_view(model, views, view_index, stride)
    colour = rendering.colour * rendering.colour.new_tensor(views.gains[view_index])
    image = views.get_foreground(view_index, stride) / 255
    error = (colour.permute(2, 0, 1) - rendering.alpha * image[:3]).abs().mean(0)
    return _ViewMaps(rendering.surface_depth, apply_box_blur(error * image[3], 2), rendering.alpha)


def _project_means(
    means: Tensor, views: Views, view_index: int, stride: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the indices of the `means` in the view's frustum, their depths and pixel indices."""
    intrinsics, record = views.intrinsics.subsample_pixels(stride), views.records[view_index]
    rotation = means.new_tensor(view_records.get_rotations(record))
    translation = means.new_tensor(view_records.get_translations(record))
    x, y, z = rotation @ means.T + translation[:, None]
    x, y = intrinsics.fx * x / z + intrinsics.cx, intrinsics.fy * y / z + intrinsics.cy
    in_frustum = (z > 0) & (x >= 0) & (x < intrinsics.width) & (y >= 0) & (y < intrinsics.height)
    indices = in_frustum.nonzero()[:, 0]
    return indices, z[indices], y[indices].long() * intrinsics.width + x[indices].long()
