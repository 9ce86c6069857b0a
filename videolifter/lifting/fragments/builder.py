"""The fragment builder: short frame ranges, each seeded from the dense depth of its keyframe."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from videolifter.lifting.fragments.seeding import seed_gaussians
from videolifter.lifting.training_set import TrainingSet
from videolifter.priors import DepthMap, Prior, Window
from videolifter.splatting import Gaussians
from videolifter.support.image_ops import compute_pixel_indices

STEREO_SOURCE_TARGETS = ((-1, 3.0), (1, 3.0), (-1, 7.0), (1, 7.0))
"""For each source view: its direction in time from the keyframe, and its ideal parallax (°)."""
MAX_SOURCE_OFFSET = 40
"""The maximum distance, in views, from a keyframe to a stereo source view."""
MIN_DEPTH_PIXELS, DEPTH_PIXELS_PER_SEED = 48_000, 12


@dataclass(frozen=True)
class Fragment:
    views: range
    keyframe: int


def partition_by_overlap(training_set: TrainingSet, max_count: int) -> list[Fragment]:
    """Return at most `max_count` fragments whose views are all similar to their keyframe."""
    tolerance = 1.0
    while len(fragments := _partition_views(training_set, tolerance)) > max_count:
        tolerance *= 1.25
    return fragments


def partition_evenly(view_count: int, fragment_length: int) -> list[Fragment]:
    """Return fragments of `fragment_length` views, each with its keyframe first (the paper's)."""
    starts = range(0, view_count, fragment_length)
    return [
        Fragment(range(start, min(start + fragment_length, view_count)), start) for start in starts
    ]


def _partition_views(training_set: TrainingSet, tolerance: float) -> list[Fragment]:
    view_count = training_set.frame_count

    def find_last_similar_view(view_index: int) -> int:
        later_views = range(
            view_index + 1, min(view_index + round(MAX_SOURCE_OFFSET * tolerance), view_count)
        )
        is_similar = training_set.compute_overlap(view_index, later_views).view_distance < tolerance
        return view_index + int(is_similar.cumprod().sum())

    fragments, first_view = [], 0
    while first_view < view_count:
        keyframe = find_last_similar_view(first_view)
        last_view = find_last_similar_view(keyframe)
        if last_view == view_count - 1:
            keyframe = (first_view + last_view) // 2
        fragments.append(Fragment(range(first_view, last_view + 1), keyframe))
        first_view = last_view + 1
    return fragments


def build_fragment(
    training_set: TrainingSet,
    keyframe: int,
    prior: Prior,
    seed_count: int,
    mask: Tensor | None = None,
) -> Gaussians:
    """Return about `seed_count` Gaussians for the keyframe, minus those outside (H, W) `mask`."""
    window = replace(
        create_stereo_window(training_set, keyframe),
        max_depth_pixels=max(MIN_DEPTH_PIXELS, DEPTH_PIXELS_PER_SEED * seed_count),
    )
    depth_map = _scale_to_anchors(prior.estimate(window), window)
    if mask is None:
        mask = training_set.views.get_foreground(keyframe)[3] / 255
    return seed_gaussians(window.images[0], mask, depth_map, window.cameras[0], seed_count)


def select_stereo_views(training_set: TrainingSet, keyframe: int) -> list[int]:
    """Return `keyframe`, then source views on both sides of it, at short and long baselines."""
    stop_view = min(training_set.frame_count, keyframe + MAX_SOURCE_OFFSET)
    candidate_views = np.arange(max(0, keyframe - MAX_SOURCE_OFFSET), stop_view)
    candidate_views = candidate_views[candidate_views != keyframe]
    visible_fraction, parallax = training_set.compute_overlap(keyframe, candidate_views.tolist())
    source_views: list[int] = []
    for direction, ideal_parallax in STEREO_SOURCE_TARGETS[: len(candidate_views)]:
        parallax_penalty = 1 + np.log((parallax + 1e-3) / ideal_parallax) ** 2
        scores = (visible_fraction + 1e-3) ** 2 / parallax_penalty
        direction_weights = np.where(np.sign(candidate_views - keyframe) == direction, 1, 0.2)
        scores *= direction_weights * ~np.isin(candidate_views, source_views)
        source_views.append(int(candidate_views[scores.argmax()]))
    return [keyframe, *source_views]


def create_stereo_window(training_set: TrainingSet, keyframe: int) -> Window:
    stereo_views = select_stereo_views(training_set, keyframe)
    cameras = [training_set.get_camera(view_index) for view_index in stereo_views]
    pixels, depths = cameras[0].project(training_set.get_points(keyframe))
    images = (
        torch.stack(
            [training_set.views.get_foreground(view_index)[:3] for view_index in stereo_views]
        )
        / 255
    )
    anchors = images.new_tensor(np.column_stack([pixels, depths]))
    return Window(images, cameras, anchors, training_set.distorted_intrinsics)


def _scale_to_anchors(depth_map: DepthMap, window: Window) -> DepthMap:
    indices = compute_pixel_indices(
        window.anchors, window.cameras[0].intrinsics, *depth_map.depth.shape
    )
    scale = (window.anchors[:, 2] / depth_map.depth[indices]).median()
    return DepthMap(depth_map.depth * scale, depth_map.confidence)
