"""Multi-view stereo without weights: a plane sweep, semi-global smoothing, then refinement."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from videolifter.priors.interface import DepthMap, Window
from videolifter.priors.sky import find_sky
from videolifter.priors.stereo_matching import StereoMatcher, find_subpixel_minimum
from videolifter.priors.stereo_refinement import refine_depth
from videolifter.support.image_ops import (
    apply_box_blur,
    compute_pixel_indices,
    fill_holes,
    resize_images,
)

SWEEP_PIXELS = 12_000
PLANE_COUNT = 56
NEAR_MARGIN = 1.4
SKY_INVERSE_DEPTH_FRACTION = 0.01
"""The sky's maximum inverse depth, as a fraction of the nearest plane's."""
SLANT_PENALTY, JUMP_PENALTY = 0.12, 1.2
ANCHOR_WEIGHT = 0.5


class PlaneSweep:
    thread_safe = True

    def estimate(self, window: Window) -> DepthMap:
        height, width = window.images.shape[-2:]
        downscale = max(1.0, math.sqrt(height * width / SWEEP_PIXELS))
        intrinsics = window.cameras[0].intrinsics
        matcher = StereoMatcher(window, downscale)
        planes = _create_planes(window.anchors[:, 2])
        costs = matcher.compute_costs(planes[:, None, None])
        aggregated_costs = _aggregate_costs(
            costs + _compute_anchor_costs(window, planes, costs.shape), matcher.grey
        )
        plane_index = find_subpixel_minimum(aggregated_costs)
        confidence = _compute_confidence(costs, aggregated_costs, plane_index)
        is_tracked = torch.zeros_like(confidence, dtype=torch.bool)
        is_tracked[compute_pixel_indices(window.anchors, intrinsics, *confidence.shape)] = True
        sky_mask = find_sky(resize_images(window.images[0], *confidence.shape), is_tracked).float()
        confidence = confidence * apply_box_blur(confidence, 2)
        confidence = ((confidence + 0.3 * is_tracked) * (1 - sky_mask)).clamp(1e-4, 1)
        plane_spacing = planes[1] - planes[0]
        inverse_depth = fill_holes(planes[0] + plane_spacing * plane_index, confidence)
        inverse_depth, confidence = refine_depth(window, inverse_depth, confidence, plane_spacing)
        sky_mask = resize_images(sky_mask, *confidence.shape) > 0.5
        sky_inverse_depth = torch.minimum(SKY_INVERSE_DEPTH_FRACTION * planes[-1], 0.5 * planes[0])
        inverse_depth = inverse_depth.clamp(planes[0], planes[-1]).masked_fill(
            sky_mask, sky_inverse_depth
        )
        return DepthMap(1 / inverse_depth, confidence.masked_fill(sky_mask, 1))


def _create_planes(anchor_depths: Tensor) -> Tensor:
    """Return inverse depths that span those of the tracked points, with a margin at each end."""
    min_inverse_depth, max_inverse_depth = (
        (1 / anchor_depths).quantile(anchor_depths.new_tensor([0.01, 0.99])).tolist()
    )
    return torch.linspace(
        0.4 * min_inverse_depth,
        NEAR_MARGIN * max_inverse_depth,
        PLANE_COUNT,
        device=anchor_depths.device,
    )


def _compute_anchor_costs(window: Window, planes: Tensor, shape: torch.Size) -> Tensor:
    indices = compute_pixel_indices(window.anchors, window.cameras[0].intrinsics, *shape[1:])
    distances = (planes[:, None] - 1 / window.anchors[:, 2]).abs() / (planes[1] - planes[0])
    costs = planes.new_zeros(shape)
    costs[:, indices[0], indices[1]] = ANCHOR_WEIGHT * distances.clamp(max=4)
    return costs


def _aggregate_costs(costs: Tensor, grey: Tensor) -> Tensor:
    """Apply semi-global matching (Hirschmüller, 2008) along rows and columns, bidirectionally."""
    row_costs = _aggregate_scanlines(costs.permute(2, 0, 1), grey.T).permute(1, 2, 0)
    return (_aggregate_scanlines(costs.transpose(0, 1), grey).transpose(0, 1) + row_costs) / 4


def _aggregate_scanlines(costs: Tensor, grey: Tensor) -> Tensor:
    """Sum the minimum-cost paths from both ends of the first axis of (L, D, M) costs."""
    path_costs, grey = (torch.cat([tensor, tensor.flip(0)], -1) for tensor in (costs, grey))
    # Depth discontinuities coincide with image edges.
    jump_penalties = SLANT_PENALTY + JUMP_PENALTY / (1 + 15 * grey.diff(dim=0).abs())
    lines = path_costs.unbind()
    for previous_line, line, jump_penalty in zip(lines, lines[1:], jump_penalties, strict=False):
        transition_costs = previous_line - previous_line.amin(0)
        slant_costs = transition_costs + SLANT_PENALTY
        transition_costs[1:].clamp_(max=slant_costs[:-1])
        transition_costs[:-1].clamp_(max=slant_costs[1:])
        line += transition_costs.clamp_(max=jump_penalty)
    forward_costs, backward_costs = path_costs.chunk(2, -1)
    return forward_costs + backward_costs.flip(0)


def _compute_confidence(costs: Tensor, aggregated_costs: Tensor, plane_index: Tensor) -> Tensor:
    """Return a confidence from the match cost and its margin over non-adjacent planes."""
    match_cost = costs.gather(0, plane_index.round().long()[None])[0]
    distinctiveness = 1 - (match_cost + 0.05) / (costs.mean(0) + 0.05)
    is_distant = (
        torch.arange(len(costs), device=costs.device)[:, None, None] - plane_index
    ).abs() > 4
    margin = aggregated_costs.where(is_distant, torch.inf).amin(0) - aggregated_costs.amin(0)
    return ((distinctiveness - 0.1) / 0.25).clamp(0, 1) * ((margin - 0.1) / 0.3).clamp(0, 1)
