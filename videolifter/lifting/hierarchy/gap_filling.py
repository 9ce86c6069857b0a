"""Seeds the regions that no keyframe covers, using the visibility masks of the other frames."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor

from videolifter.lifting.fragments.builder import Fragment
from videolifter.lifting.hierarchy.merging import Node, create_leaf
from videolifter.lifting.hierarchy.visibility import find_unexplained_pixels
from videolifter.lifting.optimisation.schedule import Schedule
from videolifter.lifting.training_set import TrainingSet
from videolifter.priors import Prior
from videolifter.splatting import GaussianModel, Gaussians, Views
from videolifter.support.image_ops import resize_images

MIN_GAP_FRACTION = 0.02
"""The unexplained fraction of an image above which another depth map is estimated."""
MAX_PROBE_VIEWS = 5
"""The number of views that are tested between two keyframes."""


def find_largest_gaps(
    views: Views, gaussians: Gaussians, keyframes: Sequence[int], stride: int
) -> dict[int, Tensor]:
    """Return the view with the largest gap between each two `keyframes`, and its strided mask."""
    model, largest_gaps = GaussianModel(gaussians), []
    for previous_keyframe, next_keyframe in pairwise(keyframes):
        spacing = (next_keyframe - previous_keyframe - 1) // MAX_PROBE_VIEWS + 1
        masks = {
            view_index: find_unexplained_pixels(model, views, view_index, stride)
            for view_index in range(previous_keyframe + 1, next_keyframe, spacing)
        }
        gaps = [
            (view_index, mask.cpu())
            for view_index, mask in masks.items()
            if mask.mean() > MIN_GAP_FRACTION
        ]
        if gaps:
            largest_gaps.append(max(gaps, key=lambda gap: float(gap[1].mean())))
    return dict(largest_gaps)


def fill_gap(
    training_set: TrainingSet, schedule: Schedule, prior: Prior, view_index: int, gap_mask: Tensor
) -> Node:
    """Return a leaf that is seeded from `view_index`, inside `gap_mask` only."""
    width, height = training_set.image_size
    mask = resize_images(gap_mask.to(training_set.device), height, width)
    return create_leaf(
        training_set, schedule, prior, Fragment(range(view_index, view_index + 1), view_index), mask
    )
