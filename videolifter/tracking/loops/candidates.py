"""Verifies loop candidates: pose graph edges measured from matches, and not yet accepted."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra
from scipy.spatial.transform import Rotation

from videolifter.geometry import Similarity
from videolifter.tracking.estimators.pose_graph import Sim3Edges, Sim3Poses

# Residuals are in radians, scene depths and log scale.
_MAX_RESIDUALS = np.array([np.radians(4), 0.1, 0.15])
_DRIFT_PER_DEPTH_TRAVELLED = np.array([np.radians(3), 0.2, 0.1])
_MAX_DRIFT = np.array([np.radians(35), np.inf, 1.2])
# An edge adds this path length, in scene depths, divided by the number of its points.
_WEAK_EDGE_PENALTY = 20


def are_consistent(edges: Sim3Edges, poses: Sim3Poses, tolerance_scale: float = 1) -> np.ndarray:
    """Return a mask of the `edges` whose residuals under `poses` are within tolerance."""
    return (edges.compute_residuals(poses) < tolerance_scale * _MAX_RESIDUALS).all(1)


def compute_correction(edge: Sim3Edges, poses: Sim3Poses) -> Similarity:
    """Return the transform of the second frame that makes the residual of one `edge` zero."""
    first_id, second_id = edge.pairs[0]
    rotation = (edge.rotations[0] @ poses.rotations[first_id]).T @ poses.rotations[second_id]
    scale = float(np.exp(edge.log_scales[0]) * poses.depths[first_id] / poses.depths[second_id])
    centre = (
        poses.centres[first_id]
        + poses.depths[first_id] * edge.offsets[0] @ poses.rotations[first_id]
    )
    return Similarity(scale, rotation, centre - scale * rotation @ poses.centres[second_id])


def _append_transformed_copy(poses: Sim3Poses, transform: Similarity) -> Sim3Poses:
    duplicated_poses = Sim3Poses(
        *(np.concatenate([column, column]) for column in vars(poses).values())
    )
    return duplicated_poses.transform_frames(np.repeat([False, True], len(poses.depths)), transform)


def find_consensus_set(
    candidates: Sim3Edges, poses: Sim3Poses, submap_pairs: np.ndarray, pending_rows: np.ndarray
) -> np.ndarray:
    """Return the `pending_rows` of greatest total weight that are consistent with one correction.

    The first row is the candidate that the correction was computed from.
    """
    best_rows = pending_rows[:0]
    remaining_rows = pending_rows[np.argsort(-candidates.weights[pending_rows], kind="stable")]
    for _ in range(20):
        if not len(remaining_rows):
            break
        rows = remaining_rows[
            (submap_pairs[remaining_rows] == submap_pairs[remaining_rows[0]]).all(1)
        ]
        correction = compute_correction(candidates[rows[:1]], poses)
        extended_poses = _append_transformed_copy(poses, correction)
        edges = replace(candidates[rows], pairs=candidates.pairs[rows] + [0, len(poses.depths)])
        inlier_rows = rows[are_consistent(edges, extended_poses, 1.5)]
        best_rows = max(best_rows, inlier_rows, key=lambda subset: candidates.weights[subset].sum())
        remaining_rows = remaining_rows[~np.isin(remaining_rows, inlier_rows)]
    return best_rows


def is_plausible_drift(candidate: Sim3Edges, accepted_edges: Sim3Edges, poses: Sim3Poses) -> bool:
    """Return whether drift along the shortest path between its frames explains `candidate`."""
    first_id, second_id = candidate.pairs[0]
    lengths = (
        np.linalg.norm(accepted_edges.offsets, axis=1) + _WEAK_EDGE_PENALTY / accepted_edges.weights
    )
    angles = Rotation.from_matrix(accepted_edges.rotations).magnitude()
    graph = csr_array((lengths + angles, tuple(accepted_edges.pairs.T)), (len(poses.depths),) * 2)
    path_length = dijkstra(graph, directed=False, indices=first_id)[second_id]
    max_residuals = np.minimum(
        _MAX_RESIDUALS + _DRIFT_PER_DEPTH_TRAVELLED * path_length, _MAX_DRIFT
    )
    return bool((candidate.compute_residuals(poses) < max_residuals).all())
