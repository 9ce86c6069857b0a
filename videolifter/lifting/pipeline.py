"""Trains one chunk: builds fragments, merges them hierarchically, and refines globally.

It needs only torch. `scene_builder` applies it to each chunk of a scene.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from videolifter.lifting.checkpointing import load_or_compute
from videolifter.lifting.chunks.checkpoints import decode_overlap, encode_overlap
from videolifter.lifting.chunks.gaussian_store import GaussianStore
from videolifter.lifting.chunks.overlap import (
    create_joint_model,
    find_overlap,
    remove_background_gaussians,
    remove_floaters,
)
from videolifter.lifting.fragments.builder import Fragment, partition_by_overlap, partition_evenly
from videolifter.lifting.fragments.seeding import count_detail_seeds
from videolifter.lifting.hierarchy.executor import MergeExecutor
from videolifter.lifting.hierarchy.merging import (
    Node,
    concatenate_nodes,
    create_leaf,
    optimise_node,
)
from videolifter.lifting.hierarchy.remote import RemoteExecutor
from videolifter.lifting.hierarchy.tree import MergeTree
from videolifter.lifting.optimisation.budgets import PresetBudget
from videolifter.lifting.optimisation.deadline import Deadline
from videolifter.lifting.optimisation.exposure import normalise_exposure
from videolifter.lifting.optimisation.global_refinement import GlobalRefinement
from videolifter.lifting.optimisation.scene_probe import probe_scene
from videolifter.lifting.optimisation.schedule import SH_DEGREE, Schedule
from videolifter.lifting.refinement_checkpoints import refine_with_checkpoints
from videolifter.lifting.settings import MethodSettings
from videolifter.lifting.training_set import TrainingSet
from videolifter.priors import Prior
from videolifter.progress import Note, Progress
from videolifter.splatting import GaussianModel, Gaussians, estimate_max_gaussians
from videolifter.support.checkpoints import CheckpointStore

MIN_MEMORY_LIMIT = 50_000
"""Gaussians that are trained however little memory is reported free."""


class LiftedChunk(NamedTuple):
    gaussians: Gaussians
    replaced_indices: np.ndarray
    """The stored Gaussians that `gaussians` replace."""
    counts: dict[str, int]
    """The fragment, Gaussian and step counts, by report key."""


@dataclass(frozen=True)
class ChunkTrainer:
    """Its methods also optimise the poses and gains of `training_set`, in place."""

    prior: Prior
    budget: PresetBudget
    settings: MethodSettings
    progress: Progress
    deadline: Deadline
    _: KW_ONLY
    checkpoints: CheckpointStore = field(default_factory=CheckpointStore)
    remote_executor: RemoteExecutor | None = None
    max_gaussians: int | None = None
    """The maximum number of Gaussians that the chunk adds to the scene."""
    gaussian_count: int | None = None
    """The number of Gaussians that the chunk adds to the scene, instead of the preset's."""
    step_count: int | None = None
    """The number of steps of the chunk's global refinement, instead of the preset's."""
    has_neighbours: bool = False

    def lift_chunk(
        self,
        training_set: TrainingSet,
        store: GaussianStore | None = None,
        prefix: Node | None = None,
    ) -> LiftedChunk:
        """Train the chunk. `store` holds earlier chunks, and `prefix` a stream's merged node."""
        root, schedule = self.merge_fragments(training_set, prefix)
        store = GaussianStore() if store is None else store
        return self.refine_globally(training_set, schedule, root, store)

    def refine_chunk(
        self, training_set: TrainingSet, gaussians: Gaussians, store: GaussianStore
    ) -> LiftedChunk:
        """Run global refinement from the trained `gaussians`, which may have any SH degree.

        `store` holds the rest of the scene, which they are already aligned with. It does not hold
        `gaussians`, so they count as added by the chunk.
        """
        schedule = self._create_schedule(training_set, retained_count=len(gaussians))
        gaussians = gaussians.to(training_set.device)
        origin_frames = torch.zeros_like(gaussians.opacity_logits, dtype=torch.int32)
        root = Node(gaussians, range(training_set.frame_count), [], origin_frames)
        return self.refine_globally(training_set, schedule, root, store)

    def merge_fragments(
        self, training_set: TrainingSet, prefix: Node | None = None
    ) -> tuple[Node, Schedule]:
        """Build the fragments, merge them, and return the root: an unrefined scene."""
        detail_count = count_detail_seeds(training_set.views, self.budget.min_seed_error)
        schedule = replace(self._create_schedule(training_set), detail_count=detail_count)
        with self.progress.time_stage("merge fragments", 1) as advance_progress:

            def report_progress(nodes: list[Node], fraction: float) -> None:
                advance_progress(fraction)
                self._send_preview(training_set, lambda: concatenate_nodes(nodes).gaussians)

            fragments = self._partition_frames(training_set, schedule)
            schedule = replace(schedule, fragment_count=len(fragments))
            checkpoints = self.checkpoints.create_scope("tree")
            executor = MergeExecutor(training_set, schedule, checkpoints, self.remote_executor)
            tree = MergeTree(executor, self.prior, fragments, report_progress, prefix)
            return tree.merge_leaves(tree.build_leaves()), schedule

    def refine_globally(
        self, training_set: TrainingSet, schedule: Schedule, root: Node, store: GaussianStore
    ) -> LiftedChunk:
        """Optimise `root` on all views, together with the Gaussians of `store` that it overlaps."""
        with self.progress.time_stage("polish", 1) as advance_progress:

            def report_progress(model: GaussianModel, fraction: float) -> None:
                advance_progress(fraction)
                self._send_preview(training_set, model.get_gaussians)

            compute_overlap = partial(find_overlap, store, training_set, root.gaussians)
            overlap = load_or_compute(
                self.checkpoints, "seam", compute_overlap, encode_overlap, decode_overlap
            )
            model = create_joint_model(store, overlap, training_set, schedule, root)
            schedule = replace(schedule, shared_count=len(overlap.shared_gaussians))
            schedule = self._fit_schedule(training_set, schedule, model)
            prune_model = partial(remove_background_gaussians, training_set=training_set)
            refinement = GlobalRefinement(
                training_set, schedule, model, prune_model if self.has_neighbours else None
            )
            del model  # a checkpoint may replace it
            model = refine_with_checkpoints(
                refinement, training_set, self.checkpoints, self.deadline, report_progress
            )
        self._report_memory_limit(schedule, model)
        model.select_gaussians((~model.get_frozen_mask()).nonzero()[:, 0])
        gaussians = model.get_gaussians()
        del model, refinement  # frees the tables before the Gaussians are copied
        if not training_set.has_replay_views:  # replay views already determine the exposure
            gaussians = normalise_exposure(training_set.views, gaussians)
        gaussians = gaussians.to("cpu")
        if len(overlap.unaffected_views):
            unaffected_maps = store.occlusion_maps.select_views(overlap.unaffected_views)
            gaussians = remove_floaters(gaussians, unaffected_maps)
        counts = {
            "fragments": schedule.fragment_count,
            "merged_gaussians": len(root.gaussians),
            "planned_steps": schedule.step_count,
        }
        return LiftedChunk(gaussians, overlap.shared_gaussians, counts)

    def _fit_schedule(
        self, training_set: TrainingSet, schedule: Schedule, model: GaussianModel
    ) -> Schedule:
        """Return `schedule` for the content of `model` and the deadline, and report its time."""
        schedule, seconds_per_cost = probe_scene(training_set, schedule, model)
        seconds = seconds_per_cost * sum(schedule.estimate_stage_costs(model.trainable_count))
        self.deadline.report_estimate(seconds)
        return self.deadline.fit_refinement(schedule, seconds)

    def _report_memory_limit(self, schedule: Schedule, model: GaussianModel) -> None:
        added_count = model.trainable_count - schedule.shared_count
        if schedule.memory_limit is not None and added_count > 0.97 * schedule.memory_limit:
            text = (
                f"Free memory limited training to {schedule.memory_limit:,} Gaussians, so the "
                "scene has less detail than requested. Free some memory, and run refine."
            )
            self.progress.record_note(Note(text, "memory_limited"))

    def _create_schedule(self, training_set: TrainingSet, retained_count: int = 0) -> Schedule:
        memory_limit = estimate_max_gaussians(training_set.device, SH_DEGREE)
        # Low memory must not prune a finished scene.
        memory_limit = max(memory_limit, MIN_MEMORY_LIMIT, retained_count)
        limits = memory_limit, self.max_gaussians, self.gaussian_count
        width, height = training_set.image_size
        return Schedule(
            self.settings,
            self.budget,
            pixel_count=width * height,
            view_count=training_set.frame_count,
            fragment_count=1,
            max_gaussians=min(limit for limit in limits if limit is not None),
            memory_limit=memory_limit,
            retained_count=retained_count,
            requested_count=self.gaussian_count,
            requested_steps=self.step_count,
            has_neighbours=self.has_neighbours,
        )

    def _partition_frames(self, training_set: TrainingSet, schedule: Schedule) -> list[Fragment]:
        if self.budget.fragment_length:
            return partition_evenly(training_set.frame_count, self.budget.fragment_length)

        def build_trial_leaf() -> Node:
            forked_set, view_index = training_set.fork_state(), training_set.frame_count // 2
            leaf = create_leaf(
                forked_set,
                schedule,
                self.prior,
                Fragment(range(view_index, view_index + 1), view_index),
            )
            return optimise_node(forked_set, schedule, leaf)

        # With a time limit, `max_count` depends on a timing that would differ in a resumed run.
        max_count = load_or_compute(
            self.checkpoints,
            "fragments",
            lambda: self.deadline.limit_fragment_count(schedule.max_fragments, build_trial_leaf),
            encode_value=lambda count: {"most": np.array(count)},
            decode_value=lambda arrays: int(arrays["most"]),
        )
        return partition_by_overlap(training_set, max_count)

    def _send_preview(
        self, training_set: TrainingSet, get_gaussians: Callable[[], Gaussians]
    ) -> None:
        self.progress.send_preview(lambda: get_gaussians().to("cpu"), training_set.initial_cameras)
