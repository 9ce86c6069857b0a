"""Registers a map in an existing scene, and refines its poses and intrinsics to fit the overlap.

Keyframes are relocalised against similar reference views. Pose graph optimisation aligns the map to
the accepted relocalisations, and bundle adjustment refines it with the reference cameras fixed.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

from videolifter.errors import VideoLifterError
from videolifter.tracking.estimators.pose_graph import Sim3Poses
from videolifter.tracking.estimators.robust_pose import compute_angular_errors
from videolifter.tracking.frontend.features import MIN_MATCH_COUNT, match_features
from videolifter.tracking.frontend.tracks import Tracks
from videolifter.tracking.loops.retrieval import retrieve_cross_pairs
from videolifter.tracking.relocalisation.overlap import (
    NO_OVERLAP_MESSAGE,
    Relocalisation,
    align_to_scene,
    relocalise_keyframe,
)
from videolifter.tracking.relocalisation.reference_views import (
    ReferenceFeatures,
    ReferenceView,
    extract_reference_features,
)
from videolifter.tracking.sfm.finalisation import (
    COARSE_ERROR_PIXELS,
    exclude_frames,
    filter_keyframes,
    rebuild_with_unmerged_submaps,
)
from videolifter.tracking.sfm.fixed_observations import FixedObservations
from videolifter.tracking.sfm.loop_closure import filter_matches
from videolifter.tracking.sfm.reconstructor import SfmSolution
from videolifter.tracking.sfm.sparse_map import MAIN_SUBMAP, MAX_ERROR_PIXELS, NO_SUBMAP, SparseMap

_NEAREST_VIEW_COUNT, _MAX_VIEW_DISTANCE = 2, 0.6
# For each round: the maximum match error in pixels, the adjustment's tolerance, and its iterations.
# The first round uses the inliers of the accepted relocalisations, regardless of their error.
_REFINEMENT_ROUNDS = ((None, 60, 6), (8, COARSE_ERROR_PIXELS, 5), (4, MAX_ERROR_PIXELS, 12))
# A depth is encoded as an observation by a virtual stereo camera, at this baseline in scene depths.
_VIRTUAL_BASELINE = 0.3
# The cost in pixels of a 100% depth error, and a weight that accounts for the blur of rendering.
_DEPTH_WEIGHT, _RENDER_WEIGHT = 0.5, 0.6

_ViewPair = tuple[int, int]
"""A keyframe id and the index of a reference view."""
_ViewMatches = tuple[int, ReferenceFeatures, np.ndarray]
"""A keyframe id, a reference view, and (M, 2) pairs of their keypoint indices."""


def register_solution(
    solution: SfmSolution, reference_views: Iterable[ReferenceView], executor: Executor, seed: int
) -> SfmSolution:
    """Return `solution` in the coordinates of `reference_views`. Raise if they do not overlap."""
    references = extract_reference_features(reference_views, executor)
    registration = _Registration(solution, references, executor, seed)
    return replace(solution, sparse_map=registration.register_map())


class _Registration:
    def __init__(
        self,
        solution: SfmSolution,
        references: list[ReferenceFeatures],
        executor: Executor,
        seed: int,
    ) -> None:
        self._database, self._prior = solution.database, solution.prior.unfix_principal_point()
        # Submaps that do not overlap each other may each overlap the scene.
        self._map = rebuild_with_unmerged_submaps(
            solution.sparse_map.get_state(), solution.database, solution.noise
        )
        self._verified_matches = solution.sparse_map.tracks.matches
        self._references = [reference for reference in references if reference.coarse_depth.any()]
        self._executor, self._seed = executor, seed
        self._reference_matches: dict[_ViewPair, np.ndarray] = {}
        self._relocalisations: list[Relocalisation] = []

    def register_map(self) -> SparseMap:
        sparse_map, database = self._map, self._database
        frame_ids = np.flatnonzero(sparse_map.submap_ids != NO_SUBMAP).tolist()
        query_features = [database.features[frame_id] for frame_id in frame_ids]
        reference_features = [reference.features for reference in self._references]
        pairs = retrieve_cross_pairs(query_features, reference_features, self._seed)
        self._relocalise_pairs(
            [(frame_ids[query_index], reference_index) for query_index, reference_index in pairs]
        )
        sequential_matches = filter_matches(sparse_map, database, database.sequential_matches)
        tracks = Tracks(database, sequential_matches | self._verified_matches)
        poses, accepted_relocalisations = align_to_scene(sparse_map, self._relocalisations)
        self._relocalise_pairs(self._find_nearest_views(poses, accepted_relocalisations))
        poses, accepted_relocalisations = align_to_scene(sparse_map, self._relocalisations)
        sparse_map.set_sim3_poses(poses)
        exclude_frames(sparse_map, ~self._get_aligned_mask(accepted_relocalisations))
        initial_matches = [
            (relocalisation.frame_id, relocalisation.reference, relocalisation.keypoint_pairs)
            for relocalisation in accepted_relocalisations
        ]
        for max_error, tolerance, max_iterations in _REFINEMENT_ROUNDS:
            sparse_map.replace_tracks(tracks, MAIN_SUBMAP, min(tolerance, 2 * COARSE_ERROR_PIXELS))
            matches = initial_matches if max_error is None else self._filter_matches(max_error)
            sparse_map.fixed_observations = self._build_fixed_observations(matches)
            sparse_map.adjust_global_bundle(MAIN_SUBMAP, max_iterations, self._prior, tolerance)
        filter_keyframes(sparse_map, database)
        if not (sparse_map.submap_ids == MAIN_SUBMAP).any():
            raise VideoLifterError(NO_OVERLAP_MESSAGE, "too_little_overlap")
        return sparse_map

    def _relocalise_pairs(self, pairs: list[_ViewPair]) -> None:
        def relocalise_pair(pair: _ViewPair) -> Relocalisation | None:
            frame_id, reference = pair[0], self._references[pair[1]]
            matches = match_features(self._database.features[frame_id], reference.features)
            reference_indices = matches[:, 1]
            has_depth = reference.keypoint_depths[reference_indices] > 0
            self._reference_matches[pair] = matches = matches[has_depth]
            return relocalise_keyframe(
                self._map, self._database, frame_id, reference, matches, self._seed
            )

        pairs = [pair for pair in pairs if pair not in self._reference_matches]
        self._relocalisations += filter(None, self._executor.map(relocalise_pair, pairs))

    def _get_aligned_mask(self, accepted_relocalisations: list[Relocalisation]) -> np.ndarray:
        """Return a mask of the keyframes whose submap is in `accepted_relocalisations`."""
        submap_ids = self._map.submap_ids
        return np.isin(
            submap_ids,
            submap_ids[[relocalisation.frame_id for relocalisation in accepted_relocalisations]],
        )

    def _find_nearest_views(
        self, poses: Sim3Poses, accepted_relocalisations: list[Relocalisation]
    ) -> list[_ViewPair]:
        """Pair each aligned keyframe with the reference views nearest in position and direction."""
        is_aligned = self._get_aligned_mask(accepted_relocalisations)
        depth, frame_ids = np.median(poses.depths[is_aligned]), np.flatnonzero(is_aligned).tolist()
        cameras = [reference.camera for reference in self._references]
        tree = KDTree(
            [[*camera.centre / depth, *camera.cam_from_world.rotation[2]] for camera in cameras]
        )
        queries = np.c_[poses.centres[is_aligned] / depth, poses.rotations[is_aligned, 2]]
        distances, nearest_indices = tree.query(queries, _NEAREST_VIEW_COUNT)
        return [
            (frame_ids[query_index], int(nearest_indices[query_index, neighbour_rank]))
            for query_index, neighbour_rank in np.argwhere(distances < _MAX_VIEW_DISTANCE)
        ]

    def _filter_matches(self, max_error: float) -> Iterator[_ViewMatches]:
        """Yield the matches whose error under the current poses is below `max_error` pixels."""
        sparse_map, intrinsics = self._map, self._map.intrinsics
        for (frame_id, view_index), matches in sorted(self._reference_matches.items()):
            if sparse_map.submap_ids[frame_id] != MAIN_SUBMAP:
                continue
            reference = self._references[view_index]
            # Either depth may be the less accurate one, so the smaller of both errors is used.
            scene_points = reference.unproject_keypoints(matches[:, 1])
            map_points, has_point = sparse_map.get_keypoint_points(frame_id, matches[:, 0])
            rays = intrinsics.compute_rays(self._database.features[frame_id].pixels[matches[:, 0]])
            errors = compute_angular_errors(
                sparse_map.get_pose(frame_id).transform_points(scene_points), rays
            )
            centre = reference.camera.centre
            reference_errors = compute_angular_errors(
                map_points[has_point] - centre, scene_points[has_point] - centre
            )
            errors[has_point] = np.minimum(errors[has_point], reference_errors)
            if (is_inlier := errors * intrinsics.fx < max_error).sum() >= MIN_MATCH_COUNT:
                yield frame_id, reference, matches[is_inlier]

    def _build_fixed_observations(self, view_matches: Iterable[_ViewMatches]) -> FixedObservations:
        tracks = self._map.tracks
        observations: dict[ReferenceFeatures, set[tuple[int, int]]] = {}
        for frame_id, reference, matches in view_matches:
            rows = tracks.get_keypoint_rows(frame_id, matches[:, 0])
            for keypoint_index, row in zip(matches[rows >= 0, 1], rows[rows >= 0], strict=True):
                observations.setdefault(reference, set()).add(
                    (keypoint_index, tracks.track_ids[row])
                )
        if sum(map(len, observations.values())) < MIN_MATCH_COUNT:
            raise VideoLifterError(NO_OVERLAP_MESSAGE, "too_little_overlap")
        columns = [
            _build_stereo_observations(reference, 2 * index, *np.transpose(sorted(pairs)))
            for index, (reference, pairs) in enumerate(observations.items())
        ]
        return FixedObservations(*map(np.concatenate, zip(*columns, strict=True)))


def _build_stereo_observations(
    reference: ReferenceFeatures,
    camera_index: int,
    keypoint_indices: np.ndarray,
    track_ids: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """Return the fields of `FixedObservations` for `reference` and its virtual stereo camera."""
    camera, depths = reference.camera, reference.keypoint_depths[keypoint_indices]
    rotation, intrinsics = camera.cam_from_world.rotation, camera.intrinsics
    baseline = _VIRTUAL_BASELINE * np.median(depths)
    rays = intrinsics.compute_rays(reference.features.pixels[keypoint_indices])[:, :2]
    disparities = baseline / depths
    weights = _RENDER_WEIGHT * intrinsics.fx * reference.features.weights[keypoint_indices]
    return (
        np.array([rotation, rotation]),
        np.array([camera.centre, camera.centre + baseline * rotation[0]]),
        np.repeat([camera_index, camera_index + 1], len(keypoint_indices)),
        np.tile(track_ids, 2),
        np.concatenate([rays, rays - disparities[:, None] * (1, 0)]),
        np.concatenate([weights, np.minimum(weights, _DEPTH_WEIGHT / disparities)]),
    )
