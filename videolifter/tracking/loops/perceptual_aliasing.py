"""Finds a map segment that is offset by a period of a repetitive structure, such as a colonnade.

The false edges are numerous and mutually consistent, so pose graph optimisation cannot correct it.
"""

from __future__ import annotations

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from videolifter.geometry import Similarity
from videolifter.tracking.estimators.pose_graph import Sim3Edges, Sim3Poses
from videolifter.tracking.loops.continuity import sum_boundary_accelerations

# The cut may outweigh the loop candidates by this factor, since a pattern matches itself well.
_MAX_CUT_WEIGHT_RATIO = 3
_MIN_ACCELERATION_RATIO = 2
_INFINITE_CAPACITY = 1 << 24


def find_aliased_segment(
    poses: Sim3Poses,
    frame_ids: np.ndarray,
    accepted_edges: Sim3Edges,
    candidates: Sim3Edges,
    correction: Similarity,
) -> np.ndarray | None:
    """Return a mask of the frames to apply `correction` to, or None if no segment is aliased.

    The mask includes the second frame of each of `candidates`. Matches alone do not show whether
    the map or the candidates are aliased. But a true correction reduces the acceleration along
    `frame_ids`, and a false one increases it.
    """
    if len(np.intersect1d(*candidates.pairs.T)):
        return None
    segment_mask, cut_weight = _compute_minimum_cut(accepted_edges, candidates, len(poses.depths))
    if cut_weight > _MAX_CUT_WEIGHT_RATIO * candidates.weights.sum():
        return None
    original_acceleration, corrected_acceleration = (
        sum_boundary_accelerations(hypothesis, frame_ids, segment_mask[frame_ids])
        for hypothesis in (poses, poses.transform_frames(segment_mask, correction))
    )
    return (
        segment_mask
        if _MIN_ACCELERATION_RATIO * corrected_acceleration < original_acceleration
        else None
    )


def _compute_minimum_cut(
    edges: Sim3Edges, candidates: Sim3Edges, frame_count: int
) -> tuple[np.ndarray, int]:
    """Separate the first from the second frames of `candidates` by a minimum cut of `edges`.

    Return a mask of the partition with the second frames, and the weight of the cut.
    """
    source, sink = frame_count, frame_count + 1
    first_ids, second_ids = map(np.unique, candidates.pairs.T)
    terminal_pairs = [(source, frame_id) for frame_id in second_ids] + [
        (sink, frame_id) for frame_id in first_ids
    ]
    terminal_capacities = [_INFINITE_CAPACITY] * len(terminal_pairs)
    capacities = np.append(np.ceil(edges.weights), terminal_capacities).astype(np.int32)
    pairs = np.concatenate([edges.pairs, terminal_pairs])
    graph = csr_array((capacities, tuple(pairs.T)), (frame_count + 2,) * 2)
    graph = graph + graph.T
    flow_result = maximum_flow(graph, source, sink)
    reachable_nodes = breadth_first_order(
        graph - flow_result.flow > 0, source, return_predecessors=False
    )
    return np.isin(np.arange(frame_count), reachable_nodes), flow_result.flow_value
