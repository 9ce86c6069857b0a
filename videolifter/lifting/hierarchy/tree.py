"""The merge tree: processes one level at a time, and the nodes of each level concurrently."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from videolifter.lifting.fragments.builder import Fragment, select_stereo_views
from videolifter.lifting.hierarchy.executor import MergeExecutor
from videolifter.lifting.hierarchy.gap_filling import fill_gap, find_largest_gaps
from videolifter.lifting.hierarchy.jobs import NodeJob, NodeResult
from videolifter.lifting.hierarchy.merging import (
    Node,
    concatenate_nodes,
    create_leaf,
    merge_nodes,
    optimise_node,
)
from videolifter.priors import PlaneSweep, Prior
from videolifter.priors.sparse import SparsePoints


class MergeTree:
    def __init__(
        self,
        executor: MergeExecutor,
        prior: Prior,
        fragments: Sequence[Fragment],
        on_progress: Callable[[list[Node], float], None],
        prefix: Node | None = None,
    ) -> None:
        """Create a tree with a leaf for each of `fragments`.

        `on_progress` receives the current level's finished nodes, and a progress increment.
        `prefix` was built from the first views of a stream, and replaces their fragments.
        """
        self._executor, self._prior, self._on_progress = executor, prior, on_progress
        self._training_set, self._settings = executor.training_set, executor.schedule.settings
        self._last_prefix_keyframe = -1 if prefix is None else prefix.keyframes[-1]
        self._fragments = [
            fragment for fragment in fragments if fragment.views.start > self._last_prefix_keyframe
        ]
        self._prefix: list[NodeResult] = []
        if prefix is not None:
            frame_count = self._training_set.frame_count
            views = range(self._fragments[0].views.start if self._fragments else frame_count)
            view_state = self._training_set.get_state(views)
            self._prefix.append(NodeResult(replace(prefix, views=views), view_state))
        self._level_count = 1
        if self._settings.uses_merge_tree:
            merge_level_count = (len(self._fragments) - 1).bit_length() + len(self._prefix)
            self._level_count = 2 + merge_level_count + self._settings.uses_visibility_masks

    def build_leaves(self) -> list[NodeResult]:
        """Seed each fragment from the prior's depth for its keyframe."""
        jobs = [
            self._create_seed_job("seeds", fragment.keyframe, create_leaf, fragment=fragment)
            for fragment in self._fragments
        ]
        return self._run_seed_jobs(jobs)

    def merge_leaves(self, leaves: list[NodeResult]) -> Node:
        """Return the root, and leave the training set with the root's view state."""
        if not self._settings.uses_merge_tree:
            return concatenate_nodes([result.node for result in self._prefix + leaves])
        level_results = self._run_level([_create_job(optimise_node, leaf) for leaf in leaves])
        while len(level_results) > 1:
            pairs = zip(level_results[::2], level_results[1::2], strict=False)
            unpaired_results = level_results[len(level_results) // 2 * 2 :]
            level_results = (
                self._run_level([_create_job(merge_nodes, *pair) for pair in pairs])
                + unpaired_results
            )
        level_results = self._prefix + level_results
        if len(level_results) > 1:
            level_results = self._run_level([_create_job(merge_nodes, *level_results)])
        root, view_state = level_results[0]
        self._training_set.set_state(root.views, view_state)
        return self._fill_gaps(root) if self._settings.uses_visibility_masks else root

    def _fill_gaps(self, root: Node) -> Node:
        training_set, first_keyframe = self._training_set, self._last_prefix_keyframe
        keyframes = [
            first_keyframe,
            *(keyframe for keyframe in root.keyframes if keyframe > first_keyframe),
            training_set.frame_count,
        ]
        stride = self._executor.schedule.tree_stride
        gaps = find_largest_gaps(training_set.views, root.gaussians, keyframes, stride)
        jobs = [
            self._create_seed_job("gap", view_index, fill_gap, view_index=view_index, gap_mask=mask)
            for view_index, mask in gaps.items()
        ]
        results = self._run_seed_jobs(jobs, [root])
        filled_root = concatenate_nodes([root, *(result.node for result in results)])
        return replace(
            root, gaussians=filled_root.gaussians, origin_frames=filled_root.origin_frames
        )

    def _create_seed_job(
        self, name_prefix: str, keyframe: int, create_node: Callable[..., Node], **arguments: object
    ) -> NodeJob:
        create_node = partial(create_node, prior=self._prior, **arguments)
        views = select_stereo_views(self._training_set, keyframe)
        return NodeJob(f"{name_prefix}-{keyframe}", create_node, views)

    def _run_seed_jobs(
        self, jobs: list[NodeJob], preview_nodes: Sequence[Node] = ()
    ) -> list[NodeResult]:
        # A learned prior is large and multithreaded, and one that reads files would not find them
        # on another machine.
        is_thread_safe = getattr(self._prior, "thread_safe", False)
        allows_remote = type(self._prior) in (PlaneSweep, SparsePoints)
        return self._run_level(jobs, is_thread_safe, allows_remote, preview_nodes)

    def _run_level(
        self,
        jobs: list[NodeJob],
        is_thread_safe: bool = True,
        allows_remote: bool = True,
        preview_nodes: Sequence[Node] = (),
    ) -> list[NodeResult]:
        level_results: list[NodeResult] = []
        for result in self._executor.run_jobs(jobs, is_thread_safe, allows_remote):
            level_results.append(result)
            nodes = [*preview_nodes, *(level_result.node for level_result in level_results)]
            self._on_progress(nodes, 1 / (self._level_count * len(jobs)))
        return level_results


def _create_job(create_node: Callable[..., Node], *children: NodeResult) -> NodeJob:
    views = range(children[0].node.views.start, children[-1].node.views.stop)
    return NodeJob(f"node-{views.start}-{views.stop}", create_node, views, children)
