"""The hierarchical aligner's operations: create a leaf, and merge two adjacent nodes.

Each modifies only its own views, so operations on disjoint views can run concurrently.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from videolifter.geometry import Similarity
from videolifter.lifting.fragments.builder import Fragment, build_fragment
from videolifter.lifting.hierarchy.alignment import estimate_alignment
from videolifter.lifting.hierarchy.pose_registration import register_views
from videolifter.lifting.hierarchy.visibility import find_duplicates
from videolifter.lifting.optimisation.densification import select_top_gaussians
from videolifter.lifting.optimisation.optimiser import optimise_model
from videolifter.lifting.optimisation.schedule import Schedule
from videolifter.lifting.training_set import TrainingSet
from videolifter.priors import Prior
from videolifter.splatting import GaussianModel, Gaussians
from videolifter.splatting.ordering import compute_morton_order


@dataclass(frozen=True, eq=False)
class Node:
    gaussians: Gaussians
    views: range
    keyframes: list[int]
    origin_frames: Tensor
    """(N,) the index of the frame that seeded each Gaussian, whose pose updates it follows."""
    last_transform: Similarity | None = None
    """The alignment that was applied to the last view. It must also be applied to later views."""

    def __getitem__(self, index: Tensor) -> Node:
        return replace(
            self, gaussians=self.gaussians[index], origin_frames=self.origin_frames[index]
        )

    def to(self, device: torch.device | str) -> Node:
        return replace(
            self, gaussians=self.gaussians.to(device), origin_frames=self.origin_frames.to(device)
        )


def create_leaf(
    training_set: TrainingSet,
    schedule: Schedule,
    prior: Prior,
    fragment: Fragment,
    mask: Tensor | None = None,
) -> Node:
    gaussians = build_fragment(training_set, fragment.keyframe, prior, schedule.seed_count, mask)
    frame_index = training_set.initial_cameras[fragment.keyframe].index
    origin_frames = torch.full_like(gaussians.opacity_logits, frame_index, dtype=torch.int32)
    return Node(gaussians, fragment.views, [fragment.keyframe], origin_frames)


def merge_nodes(
    training_set: TrainingSet, schedule: Schedule, reference: Node, incoming: Node
) -> Node:
    incoming = _transform_node(training_set, incoming, reference.last_transform)
    incoming = fit_node(training_set, schedule, GaussianModel(reference.gaussians), incoming)
    return optimise_node(training_set, schedule, concatenate_nodes([reference, incoming]))


def fit_node(
    training_set: TrainingSet, schedule: Schedule, reference: GaussianModel, incoming: Node
) -> Node:
    """Return `incoming` aligned with `reference`, without the Gaussians that duplicate it."""
    if schedule.settings.aligns_nodes:
        incoming = _align_node(training_set, schedule, reference, incoming)
    if schedule.settings.uses_visibility_masks:
        model, stride = GaussianModel(incoming.gaussians), schedule.tree_stride
        is_duplicate = find_duplicates(
            reference, model, training_set.views, incoming.keyframes, stride
        )
        incoming = incoming[~is_duplicate]
    return incoming


def concatenate_nodes(nodes: list[Node]) -> Node:
    return Node(
        Gaussians.concatenate_subsets([node.gaussians for node in nodes]),
        range(nodes[0].views.start, nodes[-1].views.stop),
        [keyframe for node in nodes for keyframe in node.keyframes],
        torch.cat([node.origin_frames for node in nodes]),
        nodes[-1].last_transform,
    )


def optimise_node(training_set: TrainingSet, schedule: Schedule, node: Node) -> Node:
    # Seeded by the node's view range, so that the result is independent of execution order.
    rng = np.random.default_rng([schedule.settings.seed, node.views.start, node.views.stop])
    node, fragment_count = node[compute_morton_order(node.gaussians.means)], len(node.keyframes)
    model, stage = GaussianModel(node.gaussians), schedule.create_node_stage(fragment_count)
    optimise_model(model, training_set.views, node.views, stage, rng)
    node = replace(node, gaussians=model.get_gaussians())
    if fragment_count > 1:
        max_count = schedule.compute_node_size(fragment_count)
        return node[select_top_gaussians(model, max_count)]
    return node


def _align_node(
    training_set: TrainingSet, schedule: Schedule, reference: GaussianModel, incoming: Node
) -> Node:
    views, stride = training_set.views, schedule.tree_stride
    offsets = np.linspace(0, len(incoming.views) - 1, 5).round().astype(int)
    probe_views = sorted({incoming.views[offset] for offset in [*offsets, offsets[1] // 2]})
    transform = estimate_alignment(
        reference, GaussianModel(incoming.gaussians), views, probe_views, stride
    )
    incoming = _transform_node(training_set, incoming, transform)
    if step_count := schedule.budget.registration_steps:
        register_views(reference, views, incoming.views[:4], step_count)
    return incoming


def _transform_node(training_set: TrainingSet, node: Node, transform: Similarity | None) -> Node:
    if transform is None:
        return node
    training_set.transform_views(node.views, transform)
    last_transform = transform @ (node.last_transform or Similarity())
    gaussians = node.gaussians.apply_similarity(transform)
    return replace(node, gaussians=gaussians, last_transform=last_transform)
