"""Converts a map of keyframes into a reconstruction of all frames."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from scipy.spatial.transform import Rotation, Slerp

from videolifter.geometry import Camera, Intrinsics
from videolifter.scene.reconstruction import Observations, SparseReconstruction, UnposedFrame
from videolifter.tracking.estimators.bundle_adjustment import Bundle, adjust_bundle
from videolifter.tracking.estimators.grouped_statistics import find_runs
from videolifter.tracking.frontend.feature_database import FeatureDatabase
from videolifter.tracking.sfm.sparse_map import MAX_ERROR_PIXELS, SparseMap

_MIN_CORNER_COUNT = 10
_BATCH_FRAME_COUNT = 100


def register_non_keyframes(
    sparse_map: SparseMap, database: FeatureDatabase, submap_id: int
) -> None:
    """Estimate the poses of the frames between keyframes, with `submap_id`'s points fixed."""
    keyframe_ids = sparse_map.get_frame_ids(submap_id)
    non_keyframe_ids = np.setdiff1d(np.arange(len(database.frames)), list(database.features))
    slerp = Slerp(keyframe_ids, Rotation.from_matrix(sparse_map.rotations[keyframe_ids]))
    for start_index in range(0, len(non_keyframe_ids), _BATCH_FRAME_COUNT):
        frame_ids = non_keyframe_ids[start_index : start_index + _BATCH_FRAME_COUNT]
        clamped_frame_ids = frame_ids.clip(keyframe_ids[0], keyframe_ids[-1])
        sparse_map.rotations[frame_ids] = slerp(clamped_frame_ids).as_matrix()
        for coordinates in sparse_map.centres.T:
            coordinates[frame_ids] = np.interp(
                clamped_frame_ids, keyframe_ids, coordinates[keyframe_ids]
            )
        bundle, _ = _build_corner_bundle(sparse_map, database, frame_ids, submap_id)
        for cauchy_scale in (10, MAX_ERROR_PIXELS / 3):
            bundle = adjust_bundle(
                bundle, len(frame_ids), 6, refine_points=False, cauchy_scale=cauchy_scale
            )
        sparse_map.rotations[frame_ids] = bundle.rotations
        sparse_map.centres[frame_ids] = bundle.centres
        is_inlier = bundle.compute_errors() < MAX_ERROR_PIXELS
        inlier_counts = np.bincount(bundle.camera_indices, is_inlier, len(frame_ids))
        observation_counts = np.bincount(bundle.camera_indices, minlength=len(frame_ids))
        is_registered = inlier_counts >= np.maximum(_MIN_CORNER_COUNT, 0.4 * observation_counts)
        sparse_map.submap_ids[frame_ids[is_registered]] = submap_id


def assemble_reconstruction(
    sparse_map: SparseMap,
    database: FeatureDatabase,
    submap_id: int,
    intrinsics: Intrinsics,
    unposed_reasons: Mapping[int, str],
) -> SparseReconstruction:
    """Return the reconstruction of `submap_id`. `intrinsics` are the map's, at the input size."""
    frame_ids = sparse_map.get_frame_ids(submap_id).tolist()
    inlier_observations = [
        _get_inlier_observations(sparse_map, database, i, submap_id) for i in frame_ids
    ]
    used_track_ids = np.unique(np.concatenate([track_ids for track_ids, _ in inlier_observations]))
    cameras, observations = [], []
    for frame_id, (track_ids, pixels) in zip(frame_ids, inlier_observations, strict=True):
        frame, pose = database.frames[frame_id], sparse_map.get_pose(frame_id)
        input_pixels = pixels / database.size * (intrinsics.width, intrinsics.height)
        observations.append(Observations(np.searchsorted(used_track_ids, track_ids), input_pixels))
        cameras.append(Camera(intrinsics, pose, frame.index, frame.name, frame.timestamp))
    unposed_frames = [
        UnposedFrame(frame.index, frame.name, frame.timestamp, unposed_reasons[frame_id])
        for frame_id, frame in enumerate(database.frames)
        if sparse_map.submap_ids[frame_id] != submap_id
    ]
    sharpness = np.array([database.frames[frame_id].sharpness for frame_id in frame_ids])
    points = sparse_map.points[used_track_ids]
    colours = _extract_colours(sparse_map, database)[used_track_ids]
    return SparseReconstruction(cameras, observations, sharpness, points, colours, unposed_frames)


def _extract_colours(sparse_map: SparseMap, database: FeatureDatabase) -> np.ndarray:
    """Return each track's colour in the last keyframe that observes it."""
    tracks = sparse_map.tracks
    colours = np.zeros((tracks.track_count, 3), np.uint8)
    for frame_id, thumbnail in database.thumbnails.items():
        rows = tracks.get_frame_rows(frame_id)
        positions = tracks.pixels[rows] / database.size
        colours[tracks.track_ids[rows]] = sample_thumbnail(thumbnail, positions)
    return colours


def sample_thumbnail(thumbnail: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return the RGB of `thumbnail` at (N, 2) `positions`, as fractions of the frame's size."""
    x, y = (positions.clip(0, 0.999) * thumbnail.shape[1::-1]).astype(int).T
    return thumbnail[y, x, :3]


def _get_inlier_observations(
    sparse_map: SparseMap, database: FeatureDatabase, frame_id: int, submap_id: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the inlier track ids and pixels of `frame_id`; only triangulated ones if enough."""
    if frame_id in database.features:
        rows = sparse_map.tracks.get_frame_rows(frame_id)
        track_ids, pixels = sparse_map.tracks.track_ids[rows], sparse_map.tracks.pixels[rows]
        keep_mask = sparse_map.is_inlier[rows]
    else:
        bundle, track_ids = _build_corner_bundle(
            sparse_map, database, np.array([frame_id]), submap_id
        )
        pixels, keep_mask = bundle.pixels, bundle.compute_errors() < MAX_ERROR_PIXELS
    if (keep_mask & sparse_map.is_triangulated[track_ids]).sum() >= _MIN_CORNER_COUNT:
        keep_mask &= sparse_map.is_triangulated[track_ids]
    return track_ids[keep_mask], pixels[keep_mask]


def _build_corner_bundle(
    sparse_map: SparseMap, database: FeatureDatabase, frame_ids: np.ndarray, submap_id: int
) -> tuple[Bundle, np.ndarray]:
    """Return a bundle of the corners in `frame_ids` that have a point, and its track ids."""
    frames = [database.frames[frame_id] for frame_id in frame_ids]
    track_ids = np.concatenate([frame.corner_ids for frame in frames])
    camera_indices = np.repeat(np.arange(len(frames)), [len(frame.corner_ids) for frame in frames])
    pixels = np.concatenate([frame.corner_pixels for frame in frames])
    weights = np.concatenate([frame.corner_weights for frame in frames])
    order = np.argsort(track_ids, kind="stable")
    order = order[sparse_map.point_submap_ids[track_ids[order]] == submap_id]
    starts, point_indices = find_runs(track_ids[order])
    track_ids = track_ids[order[starts]]
    bundle = Bundle(
        sparse_map.intrinsics, sparse_map.rotations[frame_ids], sparse_map.centres[frame_ids],
        sparse_map.points[track_ids], camera_indices[order], point_indices,
        pixels[order], weights[order],
    )  # fmt: skip
    return bundle, track_ids
