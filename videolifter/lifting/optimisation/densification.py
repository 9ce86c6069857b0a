"""Densification and pruning under a budget."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from videolifter.splatting import GaussianModel, Gaussians
from videolifter.splatting.gaussians import convert_quats_to_matrices

MAX_SPLIT_FRACTION = 0.7
"""The fraction of the Gaussians that one densification may split."""
TURNOVER_FRACTION = 0.05
"""The fraction that each densification prunes, so that the budget moves to where it is needed."""
COVERAGE_WEIGHT = 0.02
"""Retains uniform and saturated surfaces, such as the sky, which have no gradient."""
MIN_COVERAGE_PIXELS, MIN_OPACITY = 0.1, 0.02


def densify_gaussians(
    model: GaussianModel,
    max_count: int,
    min_split_score: float = 0,
    min_count: int = 0,
    turnover_fraction: float = TURNOVER_FRACTION,
) -> None:
    """Prune the least important, and split the highest scores above `min_split_score`.

    At most `max_count` remain, and lower scores are split too until there are `min_count`. Every
    view must have been trained on since the statistics were reset. Frozen Gaussians are unchanged,
    and are not counted.
    """
    indices = select_top_gaussians(model, max_count, turnover_fraction)
    scores = compute_split_scores(model, indices)
    split_count = min(
        max_count - len(indices),
        int(len(indices) * MAX_SPLIT_FRACTION),
        max(int((scores >= min_split_score).sum()), min_count - len(indices)),
    )
    parents = indices[scores.topk(split_count, sorted=False).indices].sort().values
    children = _split_gaussians(model.get_geometry(parents))
    # Children take their parent's position, which preserves the spatial order without a sort.
    copy_counts = model.get_frozen_mask().long().index_fill(0, indices, 1).index_fill(0, parents, 2)
    second_children = copy_counts.cumsum(0)[parents] - 1
    model.select_gaussians(torch.repeat_interleave(copy_counts))
    model.replace_geometry(torch.cat([second_children - 1, second_children]), children)


def select_top_gaussians(
    model: GaussianModel, max_count: int, pruned_fraction: float = 0
) -> Tensor:
    """Return the indices of the at most `max_count` most important trainable Gaussians.

    Negligible ones are omitted, and then at least `pruned_fraction` of the others.
    """
    statistics = model.get_stats()
    view_counts = statistics.visible_count.clamp(min=1)
    has_coverage = statistics.coverage / view_counts > MIN_COVERAGE_PIXELS
    is_candidate = has_coverage & (model.get_opacities() > MIN_OPACITY) & ~model.get_frozen_mask()
    indices = is_candidate.nonzero()[:, 0]
    removal_costs = statistics.sensitivity + COVERAGE_WEIGHT * statistics.coverage
    importance = (removal_costs / view_counts.sqrt())[indices]
    count = min(max_count, math.ceil(len(indices) * (1 - pruned_fraction)))
    return indices[importance.topk(count, sorted=False).indices]


def compute_split_scores(model: GaussianModel, indices: Tensor) -> Tensor:
    """Return the mean score per view, weighted toward Gaussians that many views see."""
    statistics = model.get_stats()
    view_counts = statistics.visible_count[indices].clamp(min=1)
    return statistics.split_score[indices] / (view_counts * view_counts.mean()).sqrt()


def subsample_gaussians(gaussians: Gaussians, max_count: int) -> Tensor:
    """Return at most `max_count` evenly spaced indices, without using statistics."""
    sample_count = min(max_count, len(gaussians))
    return (
        torch.arange(sample_count, device=gaussians.means.device)
        * len(gaussians)
        // max(1, sample_count)
    )


def _split_gaussians(parents: Gaussians) -> Gaussians:
    """Return two children along each parent's longest axis, which together approximate it."""
    max_log_scales, longest_axes = parents.log_scales.max(1)
    axis_mask = torch.nn.functional.one_hot(longest_axes, 3).to(max_log_scales)
    offsets = (convert_quats_to_matrices(parents.quats_wxyz) * axis_mask[:, None]).sum(2)
    offsets *= 0.75 * max_log_scales.exp()[:, None]
    log_factors = math.log(0.9) * (1 - axis_mask) + math.log(0.62) * axis_mask
    opacity = 0.8 * parents.opacity_logits.sigmoid()
    child = replace(
        parents, log_scales=parents.log_scales + log_factors, opacity_logits=opacity.logit(1e-4)
    )
    return Gaussians.concatenate_subsets(
        [replace(child, means=child.means + sign * offsets) for sign in (1, -1)]
    )
