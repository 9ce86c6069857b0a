"""Relocalises keyframes in an existing scene, and aligns their map to it with a pose graph."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from videolifter.errors import VideoLifterError
from videolifter.geometry import Camera, Rigid, Similarity
from videolifter.tracking.estimators.pose_graph import (
    Sim3Edges,
    Sim3Poses,
    concatenate_edges,
    optimise_pose_graph,
)
from videolifter.tracking.estimators.robust_pose import estimate_absolute_pose
from videolifter.tracking.frontend.feature_database import FeatureDatabase
from videolifter.tracking.frontend.features import MIN_MATCH_COUNT
from videolifter.tracking.loops.candidates import (
    are_consistent,
    compute_correction,
    find_consensus_set,
    is_plausible_drift,
)
from videolifter.tracking.relocalisation.reference_views import ReferenceFeatures
from videolifter.tracking.sfm.finalisation import COARSE_ERROR_PIXELS
from videolifter.tracking.sfm.loop_closure import compute_covisibility_edges
from videolifter.tracking.sfm.sparse_map import NO_SUBMAP, SparseMap

_MIN_INLIERS_TO_ALIGN, _MIN_SIMILARITY = 40, 0.6
# The distance, in scene depths, below which two views are treated as the same viewpoint.
_SAME_VIEW_DISTANCE = 0.15
# Odometry counts each point in many edges, and relocalisations must outweigh it nonetheless.
_RELOCALISATION_WEIGHT = 5

_OVERLAP_HINT = (
    "Start or end the new input on a view that the scene already has, from about the same "
    "position and in similar lighting."
)
NO_OVERLAP_MESSAGE = f"No frame of the new input matches the existing scene. {_OVERLAP_HINT}"
_ALIASING_MESSAGE = (
    "Some features of the new input match the existing scene, but their surroundings differ, so "
    f"the input is treated as a different location. {_OVERLAP_HINT}"
)


@dataclass(frozen=True, eq=False)
class Relocalisation:
    """The pose of one keyframe in the existing scene, according to one reference view."""

    frame_id: int
    reference: ReferenceFeatures
    keypoint_pairs: np.ndarray
    """(M, 2) inlier matches."""
    camera: Camera
    depth: float
    """The keyframe's median depth, in the scene's unit."""
    similarity_score: float
    distance: float
    """From the reference view, in units of `depth`."""


def relocalise_keyframe(
    sparse_map: SparseMap,
    database: FeatureDatabase,
    frame_id: int,
    reference: ReferenceFeatures,
    keypoint_pairs: np.ndarray,
    seed: int,
) -> Relocalisation | None:
    """Estimate a pose from the (M, 2) `keypoint_pairs` of a keyframe and `reference`."""
    points, has_point = sparse_map.get_keypoint_points(frame_id, keypoint_pairs[:, 0])
    if has_point.sum() < MIN_MATCH_COUNT:
        return None
    # Rendered depth is much less accurate than the map's, so it only determines the scale.
    points = sparse_map.get_pose(frame_id).transform_points(points[has_point])
    keypoint_pairs, intrinsics = keypoint_pairs[has_point], reference.camera.intrinsics
    rays = intrinsics.compute_rays(reference.features.pixels[keypoint_pairs[:, 1]])
    estimate = estimate_absolute_pose(rays, points, COARSE_ERROR_PIXELS / intrinsics.fx, seed)
    if estimate.inlier_count < MIN_MATCH_COUNT:
        return None
    depth_ratios = (
        reference.keypoint_depths[keypoint_pairs[:, 1]]
        / estimate.pose.transform_points(points)[:, 2]
    )
    scale = np.median(depth_ratios[estimate.inlier_mask])
    reference_from_frame = Rigid(estimate.pose.rotation, scale * estimate.pose.translation)
    cam_from_world = reference_from_frame.compute_inverse() @ reference.camera.cam_from_world
    camera = Camera(sparse_map.intrinsics, cam_from_world)
    return Relocalisation(
        frame_id,
        reference,
        keypoint_pairs[estimate.inlier_mask],
        camera,
        scale * sparse_map.depths[frame_id],
        reference.measure_similarity(camera, database.thumbnails[frame_id]),
        float(np.linalg.norm(estimate.pose.translation) / sparse_map.depths[frame_id]),
    )


def align_to_scene(
    sparse_map: SparseMap, relocalisations: list[Relocalisation]
) -> tuple[Sim3Poses, list[Relocalisation]]:
    """Return poses in the scene's coordinates, and the accepted `relocalisations`.

    Only the poses of submaps with an accepted relocalisation are meaningful.
    """
    if not relocalisations:
        raise VideoLifterError(NO_OVERLAP_MESSAGE, "too_little_overlap")
    # The scene is an extra node of the pose graph, and each relocalisation is an edge from it.
    scene_node = len(sparse_map.submap_ids)
    scene_depth = float(np.median([relocalisation.depth for relocalisation in relocalisations]))
    poses = Sim3Poses(
        np.concatenate([sparse_map.rotations, np.eye(3)[None]]),
        np.concatenate([sparse_map.centres, np.zeros((1, 3))]),
        np.append(sparse_map.depths, scene_depth),
    )
    candidates = Sim3Edges(
        np.array([(scene_node, relocalisation.frame_id) for relocalisation in relocalisations]),
        np.array(
            [relocalisation.camera.cam_from_world.rotation for relocalisation in relocalisations]
        ),
        np.array([relocalisation.camera.centre for relocalisation in relocalisations])
        / scene_depth,
        np.log([relocalisation.depth / scene_depth for relocalisation in relocalisations]),
        np.array([float(len(relocalisation.keypoint_pairs)) for relocalisation in relocalisations]),
    )
    # A path through the scene node accumulates no drift.
    identities = np.tile(np.eye(3), (len(candidates), 1, 1))
    zero_length_edges = replace(candidates, rotations=identities, offsets=0 * candidates.offsets)
    scores = np.array([relocalisation.similarity_score for relocalisation in relocalisations])
    # Over a wide baseline, occlusion and depth errors lower the score of a correct pose too.
    score_weights = 1 / np.array(
        [_SAME_VIEW_DISTANCE**2 + relocalisation.distance**2 for relocalisation in relocalisations]
    )
    submap_ids = np.append(sparse_map.submap_ids, NO_SUBMAP)
    is_aligned = np.zeros(scene_node + 1, bool)
    odometry, error_message = compute_covisibility_edges(sparse_map), NO_OVERLAP_MESSAGE
    is_accepted, is_examined = np.zeros((2, len(candidates)), bool)
    while True:
        pending_rows = np.flatnonzero(~is_examined)
        rows = find_consensus_set(candidates, poses, submap_ids[candidates.pairs], pending_rows)
        inlier_count = candidates.weights[rows].sum()
        if inlier_count < MIN_MATCH_COUNT:
            break
        is_examined[rows], frame_id = True, relocalisations[rows[0]].frame_id
        if not is_aligned[frame_id] and inlier_count < _MIN_INLIERS_TO_ALIGN:
            continue
        if np.average(scores[rows], weights=score_weights[rows]) < _MIN_SIMILARITY:
            error_message = _ALIASING_MESSAGE
            continue
        best_edge = candidates[rows[:1]]
        if not is_aligned[frame_id]:
            submap_mask = submap_ids == submap_ids[frame_id]
            poses = poses.transform_frames(submap_mask, compute_correction(best_edge, poses))
            is_aligned |= submap_mask
        elif not is_plausible_drift(
            best_edge, concatenate_edges(odometry, zero_length_edges[is_accepted]), poses
        ):
            continue
        is_accepted[rows] = True
        weights = _RELOCALISATION_WEIGHT * candidates.weights[is_accepted]
        accepted_edges = replace(candidates[is_accepted], weights=weights)
        poses = optimise_pose_graph(poses, concatenate_edges(odometry, accepted_edges))
        is_accepted |= is_aligned[candidates.pairs[:, 1]] & are_consistent(candidates, poses)
        is_examined |= is_accepted
    if not is_accepted.any():
        raise VideoLifterError(error_message, "too_little_overlap")
    scale, rotation = scene_depth / poses.depths[scene_node], poses.rotations[scene_node]
    scene_from_graph = Similarity(scale, rotation, -scale * rotation @ poses.centres[scene_node])
    poses = poses.transform_frames(np.ones(scene_node + 1, bool), scene_from_graph)
    frame_poses = Sim3Poses(*(column[:scene_node] for column in vars(poses).values()))
    return frame_poses, list(compress(relocalisations, is_accepted))
