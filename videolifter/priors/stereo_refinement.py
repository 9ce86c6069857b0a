"""Refines a coarse depth map level by level, with checks that the source views agree on it."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from videolifter.priors.interface import Window
from videolifter.priors.stereo_matching import StereoMatcher, find_subpixel_minimum
from videolifter.support.image_ops import apply_box_blur, resize_images

FIRST_LEVEL_RADII, LATER_LEVEL_RADII = (12, 4), (4,)
"""The distances in pixels from which a neighbour's depth is tried. The sweep blurs edges most."""
PROPAGATION_MARGIN = 0.03
"""How much a neighbour's depth must lower the cost."""
OFFSET_PENALTY = 0.004


def refine_depth(
    window: Window, inverse_depth: Tensor, confidence: Tensor, plane_spacing: Tensor
) -> tuple[Tensor, Tensor]:
    """Return `inverse_depth` and `confidence` with about `window.max_depth_pixels` pixels."""
    image_pixels, coarse_pixels = math.prod(window.images.shape[-2:]), inverse_depth.numel()
    scale = max(1.0, math.sqrt(min(image_pixels, window.max_depth_pixels) / coarse_pixels))
    level_count = max(1, round(math.log2(scale)))
    for level in range(1, level_count + 1):
        level_scale = scale ** (level / level_count)
        matcher = StereoMatcher(window, math.sqrt(image_pixels / coarse_pixels) / level_scale)
        inverse_depth, confidence = (
            resize_images(values, *matcher.grey.shape) for values in (inverse_depth, confidence)
        )
        for radius in FIRST_LEVEL_RADII if level == 1 else LATER_LEVEL_RADII:
            inverse_depth = _propagate_depth(matcher, inverse_depth, radius)
        inverse_depth, confidence = _sweep_offsets(
            matcher, inverse_depth, confidence, plane_spacing / level_scale
        )
    return inverse_depth, confidence


def _propagate_depth(matcher: StereoMatcher, inverse_depth: Tensor, radius: int) -> Tensor:
    """Take a neighbour's depth where it matches better, which moves depth edges to image edges."""
    height, width = inverse_depth.shape
    padded = F.pad(inverse_depth[None], (radius,) * 4, mode="replicate")[0]
    origins = [(1, 1), (0, 1), (2, 1), (1, 0), (1, 2)]
    candidates = torch.stack(
        [padded[row * radius :, column * radius :][:height, :width] for row, column in origins]
    )
    costs = matcher.compute_costs(candidates)
    costs[0] -= PROPAGATION_MARGIN
    return _apply_median_filter(candidates.gather(0, costs.min(0, keepdim=True).indices)[0])


def _sweep_offsets(
    matcher: StereoMatcher, inverse_depth: Tensor, confidence: Tensor, spacing: Tensor
) -> tuple[Tensor, Tensor]:
    """Sweep offsets of the surface, so that slanted surfaces match like fronto-parallel ones."""
    offsets = torch.arange(-2, 3, device=inverse_depth.device)[:, None, None]
    baseline_costs = matcher.compute_baseline_costs(inverse_depth + spacing * offsets)
    costs = apply_box_blur(baseline_costs.mean(0), 1) + OFFSET_PENALTY * offsets.square()
    offset_index = find_subpixel_minimum(costs)
    # A depth is consistent if it beats chance at every baseline, each with its own source views.
    worst_cost = baseline_costs.amax(0).gather(0, offset_index.round().long()[None])[0]
    cost_ratio = apply_box_blur(worst_cost + 0.1, 1) / apply_box_blur(
        matcher.out_of_bounds_cost + 0.07, 1
    )
    consistency = ((0.95 - cost_ratio) / 0.2).clamp(0, 1)
    step = spacing * torch.maximum(confidence, consistency) * (offset_index - 2)
    return _apply_median_filter(inverse_depth + step), torch.lerp(confidence, consistency, 0.3)


def _apply_median_filter(values: Tensor) -> Tensor:
    """Return the median of three along the columns, then along the rows."""

    def compute_median(before: Tensor, centre: Tensor, after: Tensor) -> Tensor:
        return centre.clamp(torch.minimum(before, after), torch.maximum(before, after))

    padded = F.pad(values[None], (1, 1, 1, 1), mode="replicate")[0]
    rows = compute_median(padded[:-2], padded[1:-1], padded[2:])
    return compute_median(rows[:, :-2], rows[:, 1:-1], rows[:, 2:])
