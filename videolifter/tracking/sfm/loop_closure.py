"""Merges submaps and closes loops, accepting the loop candidates that drift can explain."""

from __future__ import annotations

from itertools import compress

import numpy as np
from scipy.sparse import csr_array, triu

from videolifter.geometry import Similarity
from videolifter.tracking.estimators.pose_graph import (
    Sim3Edges,
    concatenate_edges,
    optimise_pose_graph,
)
from videolifter.tracking.estimators.robust_pose import (
    compute_angular_errors,
    compute_epipolar_errors,
    estimate_absolute_pose,
)
from videolifter.tracking.frontend.feature_database import FeatureDatabase
from videolifter.tracking.frontend.features import Matches
from videolifter.tracking.loops.candidates import (
    are_consistent,
    compute_correction,
    find_consensus_set,
    is_plausible_drift,
)
from videolifter.tracking.loops.continuity import is_motion_continuous
from videolifter.tracking.loops.perceptual_aliasing import find_aliased_segment
from videolifter.tracking.sfm.mapper import MIN_INLIER_COUNT
from videolifter.tracking.sfm.sparse_map import MAX_ERROR_PIXELS, NO_SUBMAP, SparseMap

# Matches that contradict continuous motion come from a shot boundary or from perceptual
# aliasing, so they need more inliers.
_MIN_LOOP_INLIERS, _MIN_INLIERS_ACROSS_DISCONTINUITY = 40, 200


def close_loops(
    sparse_map: SparseMap, database: FeatureDatabase, matches: Matches, seed: int
) -> Matches:
    """Correct the poses of `sparse_map`, but not its points. Return the accepted `matches`."""
    measurements = {
        pair: measurement
        for pair, keypoint_pairs in matches.items()
        if (measurement := _measure_edge(sparse_map, database, pair, keypoint_pairs, seed))
        is not None
    }
    if not measurements:
        return {}
    candidates = concatenate_edges(*(edge for edge, _ in measurements.values()))
    odometry = compute_covisibility_edges(sparse_map)
    is_accepted, is_examined = np.zeros(len(candidates), bool), np.zeros(len(candidates), bool)
    while True:
        poses = sparse_map.get_sim3_poses()
        submap_pairs = sparse_map.submap_ids[candidates.pairs]
        is_same_submap = submap_pairs[:, 0] == submap_pairs[:, 1]
        is_accepted |= is_same_submap & are_consistent(candidates, poses)
        pending_rows = np.flatnonzero(~is_accepted & ~is_examined)
        rows = find_consensus_set(candidates, poses, submap_pairs, pending_rows)
        consensus_edges = candidates[rows]
        if consensus_edges.weights.sum() < _MIN_LOOP_INLIERS:
            break
        is_examined[rows] = True
        accepted_edges = concatenate_edges(odometry, candidates[is_accepted])
        target_id, source_id = submap_pairs[rows[0]]
        correction = compute_correction(candidates[rows[:1]], poses)
        if not is_same_submap[rows[0]]:
            if not (
                any(
                    tuple(pair) in database.sequential_matches
                    for pair in consensus_edges.pairs.tolist()
                )
                or consensus_edges.weights.sum() >= _MIN_INLIERS_ACROSS_DISCONTINUITY
                or _is_merge_continuous(sparse_map, target_id, source_id, correction)
            ):
                continue
            sparse_map.merge_submap(source_id, target_id, correction)
        elif not is_plausible_drift(candidates[rows[:1]], accepted_edges, poses):
            continue
        edges = concatenate_edges(accepted_edges, consensus_edges)
        optimised_poses = optimise_pose_graph(sparse_map.get_sim3_poses(), edges)
        if (
            not is_same_submap[rows[0]]
            or are_consistent(consensus_edges, optimised_poses).mean() > 0.5
        ):
            sparse_map.set_sim3_poses(optimised_poses)
            continue
        frame_ids = sparse_map.get_frame_ids(target_id)
        is_aliased = find_aliased_segment(
            poses, frame_ids, accepted_edges, consensus_edges, correction
        )
        if is_aliased is not None:
            sparse_map.set_sim3_poses(poses.transform_frames(is_aliased, correction))
            odometry = odometry[~odometry.crosses_cut(is_aliased)]
            is_examined |= is_accepted & candidates.crosses_cut(is_aliased)
            is_accepted &= ~candidates.crosses_cut(is_aliased)
    if is_accepted.any():
        edges = concatenate_edges(odometry, candidates[is_accepted])
        sparse_map.set_sim3_poses(optimise_pose_graph(sparse_map.get_sim3_poses(), edges))
    return {pair: measurements[pair][1] for pair in compress(measurements, is_accepted)}


def filter_matches(sparse_map: SparseMap, database: FeatureDatabase, matches: Matches) -> Matches:
    """Return the `matches` that are consistent with the current poses."""
    inlier_matches, focal = {}, sparse_map.intrinsics.fx
    for pair, keypoint_pairs in matches.items():
        first_id, second_id = pair
        if sparse_map.submap_ids[first_id] == sparse_map.submap_ids[second_id] != NO_SUBMAP:
            rays = _get_match_rays(sparse_map, database, pair, keypoint_pairs)
            second_from_first = (
                sparse_map.get_pose(second_id) @ sparse_map.get_pose(first_id).compute_inverse()
            )
            is_inlier = (
                compute_epipolar_errors(*rays, second_from_first) * focal < 1.5 * MAX_ERROR_PIXELS
            )
            # A repetitive pattern is ambiguous along the epipolar line, unless the depth is known.
            for pair_index in (0, 1):
                points, has_point = sparse_map.get_keypoint_points(
                    pair[pair_index], keypoint_pairs[:, pair_index]
                )
                camera_points = sparse_map.get_pose(pair[1 - pair_index]).transform_points(
                    points[has_point]
                )
                angles = compute_angular_errors(camera_points, rays[1 - pair_index][has_point])
                is_inlier[has_point] &= angles * focal < 5 * MAX_ERROR_PIXELS
            if is_inlier.sum() >= max(MIN_INLIER_COUNT, 0.5 * len(is_inlier)):
                inlier_matches[pair] = keypoint_pairs[is_inlier]
    return inlier_matches


def relocalise_keyframes(
    sparse_map: SparseMap,
    database: FeatureDatabase,
    matches: Matches,
    submap_id: int,
    min_inlier_count: int,
    seed: int,
) -> int:
    """Register keyframes with `min_inlier_count` PnP inliers in the submap; return their count."""
    correspondences: dict[int, list[tuple[np.ndarray, np.ndarray]]] = {}
    for pair, keypoint_pairs in matches.items():
        for pair_index in (0, 1):
            query_id, reference_id = pair[pair_index], pair[1 - pair_index]
            if (
                sparse_map.submap_ids[query_id] == NO_SUBMAP
                and sparse_map.submap_ids[reference_id] == submap_id
            ):
                points, has_point = sparse_map.get_keypoint_points(
                    reference_id, keypoint_pairs[:, 1 - pair_index]
                )
                correspondences.setdefault(query_id, []).append(
                    (keypoint_pairs[has_point, pair_index], points[has_point])
                )
    registered_count, intrinsics = 0, sparse_map.intrinsics
    for frame_id, batches in correspondences.items():
        keypoint_indices, points = map(np.concatenate, zip(*batches, strict=True))
        rays = intrinsics.compute_rays(database.features[frame_id].pixels[keypoint_indices])
        estimate = estimate_absolute_pose(rays, points, 2 * MAX_ERROR_PIXELS / intrinsics.fx, seed)
        inlier_count = len(np.unique(keypoint_indices[estimate.inlier_mask]))
        if inlier_count < min_inlier_count:
            continue
        depth = estimate.compute_median_distance(points)
        sparse_map.register_frame(frame_id, submap_id, estimate.pose, depth)
        frame_ids, poses = sparse_map.get_frame_ids(submap_id), sparse_map.get_sim3_poses()
        if (
            inlier_count >= _MIN_INLIERS_ACROSS_DISCONTINUITY
            or is_motion_continuous(poses, frame_ids, frame_ids == frame_id).all()
        ):
            registered_count += 1
        else:
            sparse_map.deregister_frames(np.array([frame_id]))
    return registered_count


def compute_covisibility_edges(sparse_map: SparseMap) -> Sim3Edges:
    """Return the relative poses of all pairs of frames of `sparse_map` that share points."""
    tracks = sparse_map.tracks
    rows = np.flatnonzero(sparse_map.is_inlier)
    row_weights = np.where(sparse_map.is_triangulated[tracks.track_ids[rows]], 1, 0.1)
    shape = (len(sparse_map.submap_ids), tracks.track_count)
    visibility = csr_array((row_weights, (tracks.frame_ids[rows], tracks.track_ids[rows])), shape)
    covisibility = triu(visibility @ visibility.T, 1).tocoo()
    pairs = np.stack(covisibility.coords, 1)
    weights = np.minimum(covisibility.data, 3 * sparse_map.pnp_inlier_counts[pairs].min(1) + 3)
    return sparse_map.get_sim3_poses().compute_edges(pairs, weights)


def _measure_edge(
    sparse_map: SparseMap,
    database: FeatureDatabase,
    pair: tuple[int, int],
    keypoint_pairs: np.ndarray,
    seed: int,
) -> tuple[Sim3Edges, np.ndarray] | None:
    """Return the Sim(3) edge that `keypoint_pairs` imply between two frames, and its inliers."""
    if (sparse_map.submap_ids[list(pair)] == NO_SUBMAP).any():
        return None
    (first_points, has_first_point), (second_points, has_second_point) = (
        sparse_map.get_keypoint_points(frame_id, keypoint_pairs[:, pair_index])
        for pair_index, frame_id in enumerate(pair)
    )
    if (has_first_point & has_second_point).sum() < 5:
        return None
    if (
        (first_points == second_points).all(1) & has_first_point & has_second_point
    ).sum() >= _MIN_LOOP_INLIERS:
        return None  # The map's tracks already contain these matches.
    first_id, second_id = pair
    first_local_points = (
        sparse_map.get_pose(first_id).transform_points(first_points) / sparse_map.depths[first_id]
    )
    second_local_points = (
        sparse_map.get_pose(second_id).transform_points(second_points)
        / sparse_map.depths[second_id]
    )
    first_rays, second_rays = _get_match_rays(sparse_map, database, pair, keypoint_pairs)
    tolerance = 2 * MAX_ERROR_PIXELS / sparse_map.intrinsics.fx
    estimate = estimate_absolute_pose(
        second_rays[has_first_point], first_local_points[has_first_point], tolerance, seed
    )
    scale_rows = np.flatnonzero(has_first_point)[
        estimate.inlier_mask & has_second_point[has_first_point]
    ]
    if estimate.inlier_count < 12 or len(scale_rows) < 5:
        return None
    second_from_first = estimate.pose
    scale = np.median(
        second_from_first.transform_points(first_local_points[scale_rows])[:, 2]
        / second_local_points[scale_rows, 2]
    )
    edge = Sim3Edges(
        np.array([pair]),
        second_from_first.rotation[None],
        second_from_first.compute_inverse().translation[None],
        np.log([scale]),
        np.array([float(estimate.inlier_count)]),
    )
    return edge, keypoint_pairs[
        compute_epipolar_errors(first_rays, second_rays, second_from_first) < tolerance
    ]


def _get_match_rays(
    sparse_map: SparseMap,
    database: FeatureDatabase,
    pair: tuple[int, int],
    keypoint_pairs: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    pixels = [
        database.features[frame_id].pixels[keypoint_pairs[:, pair_index]]
        for pair_index, frame_id in enumerate(pair)
    ]
    first_rays, second_rays = sparse_map.intrinsics.compute_rays(np.array(pixels))
    return first_rays, second_rays


def _is_merge_continuous(
    sparse_map: SparseMap, target_id: int, source_id: int, target_from_source: Similarity
) -> bool:
    is_source = sparse_map.submap_ids == source_id
    poses = sparse_map.get_sim3_poses().transform_frames(is_source, target_from_source)
    frame_ids = np.flatnonzero(is_source | (sparse_map.submap_ids == target_id))
    return bool(is_motion_continuous(poses, frame_ids, is_source[frame_ids]).all())
