"""Reduces the submaps of a map to one, and filters out its unreliable poses."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from videolifter.geometry import Similarity
from videolifter.tracking.frontend.feature_database import FeatureDatabase
from videolifter.tracking.frontend.features import Matches
from videolifter.tracking.frontend.tracks import Tracks
from videolifter.tracking.sfm.loop_closure import close_loops, filter_matches, relocalise_keyframes
from videolifter.tracking.sfm.mapper import MIN_INLIER_COUNT
from videolifter.tracking.sfm.sparse_map import (
    MAIN_SUBMAP,
    MAX_ERROR_PIXELS,
    NO_SUBMAP,
    SparseMap,
    SparseMapState,
)

# Pose graph optimisation leaves errors of a few pixels, which must not be classified as outliers.
COARSE_ERROR_PIXELS = 3 * MAX_ERROR_PIXELS
_MAX_RECOVERY_ROUNDS = 4
_RELIABLE_OBSERVATION_COUNT, _MIN_MATCH_INLIER_RATIO = 50, 0.6


def find_largest_submap(sparse_map: SparseMap, database: FeatureDatabase) -> int:
    """Return the id of the submap with the most frames, including non-keyframes."""
    keyframe_ids = np.array(list(database.features))
    frame_counts = np.diff(keyframe_ids, append=len(database.frames))
    submap_ids = sparse_map.submap_ids[keyframe_ids]
    is_registered = submap_ids != NO_SUBMAP
    if not is_registered.any():
        return NO_SUBMAP
    return int(np.bincount(submap_ids[is_registered], frame_counts[is_registered]).argmax())


def merge_submaps(
    sparse_map: SparseMap, database: FeatureDatabase, matches: Matches, seed: int
) -> None:
    """Close loops from `matches`, make the largest submap the main one, and exclude the rest."""
    accepted_matches = close_loops(sparse_map, database, matches, seed)
    exclude_frames(sparse_map, sparse_map.submap_ids != find_largest_submap(sparse_map, database))
    tracks = Tracks(database, accepted_matches | sparse_map.tracks.matches)
    sparse_map.replace_tracks(tracks, MAIN_SUBMAP, COARSE_ERROR_PIXELS)


def exclude_frames(sparse_map: SparseMap, mask: np.ndarray) -> None:
    """Mark the frames in `mask` as unmerged, and move the others to the main submap.

    This invalidates the points.
    """
    is_registered = sparse_map.submap_ids != NO_SUBMAP
    sparse_map.unmerged_submap_ids = np.where(
        is_registered & mask, sparse_map.submap_ids + 1, NO_SUBMAP
    )
    sparse_map.submap_ids = np.where(is_registered & ~mask, MAIN_SUBMAP, NO_SUBMAP)


def rebuild_with_unmerged_submaps(
    state: SparseMapState, database: FeatureDatabase, noise: float
) -> SparseMap:
    """Rebuild the finalised map `state` with its unmerged submaps, so merging can be retried."""
    columns = dict(state.frame_columns)
    is_unregistered = columns["submap_ids"] == NO_SUBMAP
    columns["submap_ids"] = np.where(
        is_unregistered, columns["unmerged_submap_ids"], columns["submap_ids"]
    )
    state = replace(state, frame_columns=columns)
    return SparseMap.from_state(state, database, noise, database.sequential_matches)


def recover_keyframes(
    sparse_map: SparseMap, database: FeatureDatabase, loop_matches: Matches, seed: int
) -> None:
    """Relocalise unregistered keyframes, and keep only the matches consistent with the poses."""
    sequential_matches = database.sequential_matches
    # A submap that was rejected as a whole must not be registered frame by frame.
    unmerged_ids = set(np.flatnonzero(sparse_map.unmerged_submap_ids != NO_SUBMAP).tolist())
    matches = sequential_matches | _exclude_pairs(loop_matches, unmerged_ids)
    inlier_matches = filter_matches(sparse_map, database, matches)
    # Loop matches may correct a pose that sequential matches left unreliable.
    if len(unreliable_ids := _find_unreliable_keyframes(sparse_map, database, inlier_matches)):
        sparse_map.deregister_frames(unreliable_ids)
        inlier_matches = _exclude_pairs(inlier_matches, set(unreliable_ids.tolist()))
    for _ in range(_MAX_RECOVERY_ROUNDS):
        # Loop matches are subject to perceptual aliasing, so they need twice as many inliers.
        registered_count = relocalise_keyframes(
            sparse_map, database, matches, MAIN_SUBMAP, 2 * MIN_INLIER_COUNT, seed
        )
        registered_count += relocalise_keyframes(
            sparse_map, database, sequential_matches, MAIN_SUBMAP, MIN_INLIER_COUNT, seed
        )
        if not registered_count:
            break
        unverified_matches = {
            pair: indices for pair, indices in matches.items() if pair not in inlier_matches
        }
        inlier_matches |= filter_matches(sparse_map, database, unverified_matches)
        tracks = Tracks(database, sequential_matches | inlier_matches)
        sparse_map.replace_tracks(tracks, MAIN_SUBMAP, 2 * MAX_ERROR_PIXELS)
    sparse_map.replace_tracks(Tracks(database, inlier_matches), MAIN_SUBMAP)


def filter_keyframes(sparse_map: SparseMap, database: FeatureDatabase) -> None:
    """Deregister the keyframes of `sparse_map` whose poses are unreliable."""
    for _ in range(_MAX_RECOVERY_ROUNDS):
        unreliable_ids = _find_unreliable_keyframes(sparse_map, database, sparse_map.tracks.matches)
        if not len(unreliable_ids):
            break
        sparse_map.deregister_frames(unreliable_ids)


def normalise_reconstruction(sparse_map: SparseMap, database: FeatureDatabase) -> None:
    """Filter the keyframes, then transform to the first camera's axes and a median depth of 1."""
    filter_keyframes(sparse_map, database)
    if len(frame_ids := sparse_map.get_frame_ids(MAIN_SUBMAP)):
        first_pose = sparse_map.get_pose(frame_ids[0])
        scale = 1 / float(np.median(sparse_map.depths[frame_ids]))
        transform = Similarity(scale, first_pose.rotation, scale * first_pose.translation)
        sparse_map.merge_submap(MAIN_SUBMAP, MAIN_SUBMAP, transform)


def _exclude_pairs(matches: Matches, frame_ids: set[int]) -> Matches:
    return {pair: indices for pair, indices in matches.items() if frame_ids.isdisjoint(pair)}


def _find_unreliable_keyframes(
    sparse_map: SparseMap, database: FeatureDatabase, inlier_matches: Matches
) -> np.ndarray:
    """Return the keyframes that have too few inliers, or are inconsistent with other frames."""
    tracks, is_registered = sparse_map.tracks, sparse_map.submap_ids == MAIN_SUBMAP
    # Two views fit at any scale, so only tracks with three views test a pose.
    has_three_views = (
        np.bincount(tracks.track_ids, is_registered[tracks.frame_ids])[tracks.track_ids] > 2
    )
    has_three_inliers = np.bincount(tracks.track_ids, sparse_map.is_inlier)[tracks.track_ids] > 2
    inlier_counts, test_counts, pass_counts = (
        np.bincount(tracks.frame_ids[mask], minlength=len(is_registered))
        for mask in (
            sparse_map.is_inlier,
            has_three_views,
            has_three_inliers & sparse_map.is_inlier,
        )
    )
    min_pass_counts = np.minimum(MIN_INLIER_COUNT, 0.2 * test_counts)
    fails_tracks = (test_counts > 2 * MIN_INLIER_COUNT) & (pass_counts < min_pass_counts)
    # A pose from few points may be offset along a repetitive pattern, and then fails its matches.
    match_counts, inlier_match_counts = np.zeros((2, len(is_registered)))
    for pair, keypoint_pairs in database.sequential_matches.items():
        if is_registered[list(pair)].all():
            match_counts[list(pair)] += len(keypoint_pairs)
            inlier_match_counts[list(pair)] += len(inlier_matches.get(pair, ()))
    fails_matches = inlier_match_counts < _MIN_MATCH_INLIER_RATIO * match_counts
    fails_matches &= pass_counts < _RELIABLE_OBSERVATION_COUNT
    is_unreliable = (inlier_counts < MIN_INLIER_COUNT) | fails_tracks | fails_matches
    return np.flatnonzero(is_registered & is_unreliable)
