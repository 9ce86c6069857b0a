"""Connects a chunk to the stored scene, without the stored scene's frames.

The stored Gaussians that are visible in the chunk's views are retrained with it. Some earlier views
are replayed: each one's current rendering is its training image, which preserves that rendering.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from videolifter.geometry.clipping import NEAR_PLANE_FRACTION
from videolifter.lifting.chunks.gaussian_store import GaussianStore
from videolifter.lifting.chunks.occlusion_maps import OcclusionMaps, compute_bounding_spheres
from videolifter.lifting.hierarchy.alignment import estimate_relative_gain, render_overlapping_views
from videolifter.lifting.hierarchy.merging import Node, fit_node
from videolifter.lifting.hierarchy.visibility import COVERED_ALPHA
from videolifter.lifting.optimisation.densification import subsample_gaussians
from videolifter.lifting.optimisation.schedule import SH_DEGREE, Schedule
from videolifter.lifting.training_set import TrainingSet
from videolifter.splatting import (
    GaussianModel,
    Gaussians,
    accumulate_sh_weights,
    render_record,
    view_records,
)
from videolifter.splatting.ordering import compute_morton_order

_MAX_PROBE_VIEWS = 60
"""The size of the sample of views for tests that are run on every Gaussian."""
_MAX_SAMPLED_SPHERES, _MAX_FLOATER_CANDIDATES, _MAX_BACKGROUND_CANDIDATES = 8000, 2000, 100
_MIN_BACKGROUND_SCALE = 0.3
"""A background Gaussian's standard deviation, as a fraction of the viewing distance."""
_MAX_BACKGROUND_VISIBILITY = 0.03
_MIN_AFFECTED_FRACTION = 0.08
"""The fraction of an earlier view's image that may change before the view needs replaying."""


class ChunkOverlap(NamedTuple):
    """Indices into a `GaussianStore` and into its occlusion maps."""

    shared_gaussians: np.ndarray
    """Visible in the chunk's views."""
    replay_views: np.ndarray
    context_gaussians: np.ndarray
    """Visible in the replay views only. They are rendered, but frozen."""
    unaffected_views: np.ndarray
    """The earlier views that no replay view represents."""


def find_overlap(
    store: GaussianStore, training_set: TrainingSet, root_gaussians: Gaussians
) -> ChunkOverlap:
    empty_indices = np.zeros(0, int)
    if not (len(store.occlusion_maps.records) if store.has_detached_gaussians else len(store)):
        return ChunkOverlap(empty_indices, empty_indices, empty_indices, empty_indices)
    views, stored_maps = training_set.views, store.occlusion_maps
    if store.has_detached_gaussians:  # the root already has the Gaussians that the chunk sees
        shared_indices = empty_indices
    else:
        probe_records = views.records[_select_probe_views(training_set)]
        shared_indices = store.find_visible_indices(
            OcclusionMaps.from_model(
                GaussianModel(root_gaussians), probe_records, training_set.image_size
            )
        )
    trainable_spheres = torch.cat(
        [_sample_spheres(root_gaussians), _sample_spheres(store.load_gaussians(shared_indices))]
    )
    coverage = stored_maps.estimate_coverage(trainable_spheres)
    # Bounded, because every view of a long sequence may contain the same sky.
    affected_views = np.argsort(-coverage, kind="stable")[: 2 * views.spare_capacity]
    affected_views = np.sort(affected_views[coverage[affected_views] > _MIN_AFFECTED_FRACTION])
    replay_count = int(np.ceil(np.sqrt(coverage[affected_views]).sum()))
    replay_views = sample_evenly(affected_views, min(views.spare_capacity, replay_count))
    replay_maps = stored_maps.select_views(sample_evenly(replay_views, _MAX_PROBE_VIEWS))
    context_indices = np.setdiff1d(store.find_visible_indices(replay_maps), shared_indices)
    unaffected_views = np.setdiff1d(np.arange(len(coverage)), affected_views)
    return ChunkOverlap(shared_indices, replay_views, context_indices, unaffected_views)


def create_joint_model(
    store: GaussianStore,
    overlap: ChunkOverlap,
    training_set: TrainingSet,
    schedule: Schedule,
    root: Node,
) -> GaussianModel:
    """Return a model of `root` and the stored Gaussians of `overlap`, and add its replay views."""
    stored_gaussians = [
        store.load_gaussians(indices).to(training_set.device)
        for indices in (overlap.shared_gaussians, overlap.context_gaussians)
        if len(indices)
    ]
    if store.has_detached_gaussians:
        root_gaussians = root.gaussians.convert_to_degree(SH_DEGREE)
        _add_replay_views(training_set, store, overlap, [root_gaussians, *stored_gaussians])
        added_gaussians = _select_contributors(root_gaussians, training_set, schedule.max_gaussians)
    else:
        if stored_gaussians:
            reference = GaussianModel(stored_gaussians[0])
            # Within one input the exposure may drift, as from indoors to outdoors, and the scene's
            # colours drift with it.
            if store.has_existing_scene:
                root = _match_exposure(reference, training_set, root, schedule.tree_stride)
            root = fit_node(training_set, schedule, reference, root)
            _add_replay_views(training_set, store, overlap, stored_gaussians)
        added_indices = subsample_gaussians(root.gaussians, schedule.max_gaussians)
        added_gaussians = root.gaussians[added_indices]
    gaussians = Gaussians.concatenate_subsets(
        [added_gaussians.convert_to_degree(SH_DEGREE), *stored_gaussians]
    )
    morton_order = compute_morton_order(gaussians.means)
    model = GaussianModel(gaussians[morton_order])
    model.freeze_gaussians(morton_order >= len(gaussians) - len(overlap.context_gaussians))
    return model


def remove_background_gaussians(model: GaussianModel, training_set: TrainingSet) -> None:
    """Remove very large Gaussians behind the surfaces, so that the surfaces must become opaque.

    Another chunk may prune such a Gaussian, or render it through its own surfaces.
    """
    gaussians, views = model.get_gaussians(), training_set.views
    probe_records = views.records[sample_evenly(np.arange(len(views)), _MAX_PROBE_VIEWS // 3)]
    near_plane = np.median(view_records.get_near_planes(probe_records))
    min_scale = _MIN_BACKGROUND_SCALE * near_plane / NEAR_PLANE_FRACTION
    candidate_indices = _find_largest_gaussians(gaussians)[:_MAX_BACKGROUND_CANDIDATES]
    candidate_indices = candidate_indices[
        gaussians.log_scales[candidate_indices].amax(1).exp() > min_scale
    ]
    keep_mask = torch.ones(model.count, dtype=torch.bool, device=model.device)
    keep_mask[candidate_indices] = False
    surface_model = GaussianModel(gaussians[keep_mask].convert_to_degree(0))
    occlusion_maps = OcclusionMaps.from_model(surface_model, probe_records, training_set.image_size)
    del surface_model  # frees its tables before the model is rebuilt
    for candidate_index in candidate_indices[:, None]:
        visible_fraction = occlusion_maps.compute_visible_fraction(
            gaussians[candidate_index].to("cpu")
        )
        keep_mask[candidate_index] = visible_fraction > _MAX_BACKGROUND_VISIBILITY
    model.select_gaussians((keep_mask | model.get_frozen_mask()).nonzero()[:, 0])


def remove_floaters(gaussians: Gaussians, occlusion_maps: OcclusionMaps) -> Gaussians:
    """Remove the large Gaussians, distant in this chunk, that occlude other chunks' views."""
    largest_indices = _find_largest_gaussians(gaussians)
    keep_mask = torch.ones(len(gaussians), dtype=torch.bool)
    keep_mask[largest_indices[occlusion_maps.find_floaters(gaussians[largest_indices])]] = False
    return gaussians[keep_mask]


def sample_evenly(values: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced `values`, including the first and the last."""
    positions = np.linspace(0, len(values) - 1, min(max_count, len(values)))
    return values[positions.round().astype(int)]


def _select_probe_views(training_set: TrainingSet) -> list[int]:
    return sample_evenly(np.arange(training_set.frame_count), _MAX_PROBE_VIEWS).tolist()


def _select_contributors(
    gaussians: Gaussians, training_set: TrainingSet, max_count: int
) -> Gaussians:
    """Return the `max_count` trained `gaussians` with the largest blending weights."""
    if len(gaussians) <= max_count:
        return gaussians
    cameras = map(training_set.get_camera, _select_probe_views(training_set))
    near_plane = float(view_records.get_near_planes(training_set.views.records).min())
    weight_sums, _ = accumulate_sh_weights(gaussians, cameras, 0, near_plane)
    return gaussians[weight_sums[:, 0].topk(max_count).indices]


def _match_exposure(
    reference: GaussianModel, training_set: TrainingSet, root: Node, stride: int
) -> Node:
    """Move the colour ratio between `root` and `reference` into the views' gains."""
    views, model = training_set.views, GaussianModel(root.gaussians)
    probe_views = _select_probe_views(training_set)
    if not (pairs := render_overlapping_views(reference, model, views, probe_views, stride)):
        return root
    gain = estimate_relative_gain(pairs)
    views.divide_gains(gain.cpu().numpy(), include_priors=True)
    return replace(root, gaussians=root.gaussians.apply_gain(gain))


def _add_replay_views(
    training_set: TrainingSet,
    store: GaussianStore,
    overlap: ChunkOverlap,
    gaussian_subsets: list[Gaussians],
) -> None:
    """Append the replay views of `overlap`, with renderings of `gaussian_subsets` as images."""
    if not len(overlap.replay_views):
        return
    stored_model = GaussianModel(Gaussians.concatenate_subsets(gaussian_subsets))
    replay_maps = store.occlusion_maps.select_views(overlap.replay_views)
    records = view_records.resize_records(replay_maps.records, training_set.intrinsics)

    def render_images() -> Iterator[Tensor]:
        for record in records:
            colour, _, alpha = render_record(
                stored_model, np.array(record), training_set.intrinsics
            )
            # Over black, as the scene was fitted. Dividing by alpha would brighten it.
            planes = torch.cat([colour.permute(2, 0, 1), (alpha > COVERED_ALPHA)[None]])
            yield (255 * planes).round().clamp(0, 255).byte()

    training_set.views.append_views(records, render_images())


def _find_largest_gaussians(gaussians: Gaussians) -> Tensor:
    """Return the indices of the `gaussians` that are large enough to affect a distant chunk.

    `_MAX_FLOATER_CANDIDATES` bounds their number, so that all views can be tested.
    """
    candidate_count = min(len(gaussians), _MAX_FLOATER_CANDIDATES)
    return gaussians.log_scales.amax(1).topk(candidate_count).indices


def _sample_spheres(gaussians: Gaussians) -> Tensor:
    return compute_bounding_spheres(gaussians[:: len(gaussians) // _MAX_SAMPLED_SPHERES + 1])
