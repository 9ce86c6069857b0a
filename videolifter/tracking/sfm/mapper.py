"""Incremental mapping: initialises submaps from keyframe pairs and registers the next keyframes."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from itertools import accumulate

import numpy as np

from videolifter.geometry import Rigid
from videolifter.tracking.estimators.grouped_statistics import (
    compute_upper_median,
    find_runs,
    rank_within_groups,
)
from videolifter.tracking.estimators.intrinsics_prior import IntrinsicsPrior
from videolifter.tracking.estimators.robust_pose import (
    compute_epipolar_errors,
    compute_sampson_errors,
    estimate_absolute_pose,
    estimate_fundamental_matrix,
    estimate_relative_pose,
    estimate_rotation,
    normalise_vectors,
)
from videolifter.tracking.sfm.sparse_map import MAX_ERROR_PIXELS, NO_SUBMAP, SparseMap

MIN_INLIER_COUNT = 15
_RELIABLE_INLIER_COUNT, _CONFIDENT_INLIER_COUNT = 40, 80
_SMALL_SUBMAP_SIZE = 12
_MIN_INITIAL_TRACKS = 30
_GRID_CELL_COUNT, _SAMPLES_PER_CELL, _MIN_SAMPLE_COUNT = 120, 2, 120
_INITIAL_PAIR_STRIDES = (1, 2, 4, 8)
_SAMPLED_PAIR_COUNT, _TRIAL_PAIR_COUNT, _TRIAL_FRAME_COUNT = 30, 3, 5
_GLOBAL_ADJUSTMENT_SIZES = set(
    accumulate(range(30), lambda size, _: math.ceil(1.6 * size), initial=4)
)


class IncrementalMapper:
    def __init__(
        self,
        sparse_map: SparseMap,
        prior: IntrinsicsPrior,
        seed: int,
        on_registered: Callable[[float], None],
    ) -> None:
        """Create a mapper, which calls `on_registered` with the count of new keyframes."""
        self._map, self._prior, self._seed = sparse_map, prior, seed
        self._on_registered = on_registered
        self._calibrated_submap_size = 0
        self._is_adjustment_deferred = False

    def register_keyframes(self, keyframe_ids: list[int]) -> None:
        """Extend the existing submaps, then initialise new ones from pairs of `keyframe_ids`."""
        submap_ids = self._map.list_submaps()
        submap_sizes = {
            submap_id: len(self._map.get_frame_ids(submap_id)) for submap_id in submap_ids
        }
        self._calibrated_submap_size = max(submap_sizes.values(), default=0)
        self._on_registered(sum(submap_sizes.values()))
        for submap_id in sorted(submap_ids, key=lambda submap_id: -submap_sizes[submap_id]):
            self._extend_submap(submap_id)
        initial_pairs = deque(self._rank_initial_pairs(keyframe_ids))
        submap_id = max(submap_ids, default=NO_SUBMAP) + 1
        while initial_pairs:
            trial_pairs: list[tuple[int, int]] = []
            while initial_pairs and len(trial_pairs) < _TRIAL_PAIR_COUNT:
                pair = initial_pairs.popleft()
                if (self._map.submap_ids[list(pair)] == NO_SUBMAP).all():
                    trial_pairs.append(pair)
            trial_pairs.sort(key=lambda pair: -self._score_initial_pair(pair, submap_id))
            if any(self._initialise_submap(pair, submap_id) for pair in trial_pairs):
                self._on_registered(2)
                self._extend_submap(submap_id)
                submap_id += 1
                # The unused trial pairs may initialise another submap.
                initial_pairs.extendleft(reversed(trial_pairs))

    def _extend_submap(self, submap_id: int) -> None:
        """Register every keyframe that is reachable from `submap_id`."""
        frontier = _Frontier(self._map, submap_id)
        while self._register_next_frame(frontier, submap_id):
            if (submap_size := frontier.submap_size) in _GLOBAL_ADJUSTMENT_SIZES:
                # The intrinsics are shared, so only the largest submap so far refines them.
                prior = self._prior if submap_size > self._calibrated_submap_size else None
                self._calibrated_submap_size = max(submap_size, self._calibrated_submap_size)
                iteration_count = 5 if submap_size < 2 * _SMALL_SUBMAP_SIZE else 2
                self._map.adjust_global_bundle(submap_id, iteration_count, prior)
            self._on_registered(1)

    def _rank_initial_pairs(self, keyframe_ids: list[int]) -> list[tuple[int, int]]:
        """Rank the unregistered pairs of `keyframe_ids` by shared tracks and parallax."""
        scores = {}
        for stride in _INITIAL_PAIR_STRIDES:
            for pair in list(zip(keyframe_ids, keyframe_ids[stride:], strict=False))[::stride]:
                if (self._map.submap_ids[list(pair)] != NO_SUBMAP).any():
                    continue
                first_rays, second_rays = self._sample_shared_rays(*pair)
                if len(first_rays) >= _MIN_INITIAL_TRACKS:
                    parallax = compute_upper_median(estimate_rotation(first_rays, second_rays)[1])
                    if parallax * self._map.intrinsics.fx > 1:
                        scores[pair] = len(first_rays) * min(parallax, np.radians(2))
        ranked_pairs = sorted(scores, key=lambda pair: -scores[pair])
        # A moving object inflates the parallax, so the most rigid of the top pairs come first.
        top_pairs = sorted(
            pair for pair in ranked_pairs if scores[pair] > 0.5 * scores[ranked_pairs[0]]
        )
        sampled_pairs = top_pairs[:: len(top_pairs) // _SAMPLED_PAIR_COUNT + 1]
        sampled_pairs.sort(key=lambda pair: -self._measure_rigidity(pair))
        rigid_pairs = sampled_pairs[:_TRIAL_PAIR_COUNT]
        return rigid_pairs + [pair for pair in ranked_pairs if pair not in rigid_pairs]

    def _measure_rigidity(self, pair: tuple[int, int]) -> float:
        """Return the soft inlier ratio of `pair`'s fundamental matrix; it needs no focal length."""
        first_points, second_points = (
            np.c_[self._map.tracks.pixels[rows], np.ones(len(rows))]
            for rows in self._sample_shared_rows(*pair)
        )
        tolerance = self._map.tolerance_scale * MAX_ERROR_PIXELS / 2
        matrix, _ = estimate_fundamental_matrix(
            first_points[:, :2], second_points[:, :2], tolerance, is_sorted=False
        )
        if matrix is None:
            return 0
        errors = compute_sampson_errors(first_points, second_points, matrix)
        return float(np.mean(1 / (1 + np.square(2 * errors / tolerance))))

    def _score_initial_pair(self, pair: tuple[int, int], submap_id: int) -> float:
        """Score `pair` by a small trial reconstruction: two views of a plane have two solutions."""
        sparse_map, tracks = self._map, self._map.tracks
        if not self._initialise_submap(pair, submap_id):
            return 0
        frontier = _Frontier(sparse_map, submap_id)
        for _ in range(_TRIAL_FRAME_COUNT - 2):
            self._register_next_frame(frontier, submap_id)
        frame_ids = sparse_map.get_frame_ids(submap_id)
        rows = np.sort(np.concatenate([sparse_map.get_triangulated_rows(i) for i in frame_ids]))
        bundle = sparse_map.build_bundle(rows, frame_ids)[0]
        has_three_views = np.bincount(bundle.point_indices)[bundle.point_indices] > 2
        score = np.sum(has_three_views / (1 + np.square(bundle.compute_errors() / 0.5)))
        view_counts = np.bincount(tracks.track_ids[tracks.concatenate_frame_rows(frame_ids)])
        max_score = max(1, view_counts[view_counts > 2].sum())
        sparse_map.deregister_frames(frame_ids)
        return float(score * (score / max_score) ** 3)

    def _initialise_submap(self, pair: tuple[int, int], submap_id: int) -> bool:
        sparse_map = self._map
        first_rays, second_rays = self._sample_shared_rays(*pair)
        estimate = estimate_relative_pose(first_rays, second_rays, self._tolerance, self._seed)
        if estimate.inlier_count < _MIN_INITIAL_TRACKS:
            return False
        pose, inlier_mask = estimate.pose, estimate.inlier_mask
        baseline = _compute_median_inverse_depth(
            first_rays[inlier_mask], second_rays[inlier_mask], pose
        )
        sparse_map.register_frame(pair[0], submap_id, Rigid(), 1)
        sparse_map.register_frame(
            pair[1], submap_id, Rigid(pose.rotation, baseline * pose.translation), 1
        )
        sparse_map.add_observations(pair[1])
        sparse_map.adjust_global_bundle(submap_id, 5, None)
        if len(sparse_map.get_triangulated_rows(pair[1])) < _MIN_INITIAL_TRACKS:
            sparse_map.deregister_frames(np.array(pair))
            return False
        return True

    def _register_next_frame(self, frontier: _Frontier, submap_id: int) -> bool:
        while (frame_id := frontier.pop_best_frame()) is not None:
            if self._register_frame(frame_id, submap_id, frontier.submap_size):
                frontier.submap_size += 1
                frontier.update_scores(frame_id)
                return True
        return False

    def _register_frame(self, frame_id: int, submap_id: int, submap_size: int) -> bool:
        """Register `frame_id` in a submap of `submap_size` frames. Return True on success."""
        sparse_map, tracks, intrinsics = self._map, self._map.tracks, self._map.intrinsics
        rows = tracks.get_frame_rows(frame_id)
        track_ids = tracks.track_ids[rows]
        has_point = sparse_map.has_point_in_submap(track_ids, submap_id)
        track_rows = tracks.get_track_rows(track_ids[has_point])
        _, point_indices = find_runs(tracks.track_ids[track_rows])
        view_counts = np.bincount(point_indices, sparse_map.is_inlier[track_rows])
        sampled_rows = rows[has_point][self._sample_rows_on_grid(rows[has_point], view_counts)]
        points = sparse_map.points[tracks.track_ids[sampled_rows]]
        rays = intrinsics.compute_rays(tracks.pixels[sampled_rows])
        estimate = estimate_absolute_pose(rays, points, self._tolerance, self._seed)
        has_few_inliers = estimate.inlier_count < max(_RELIABLE_INLIER_COUNT, 0.4 * len(points))
        if has_few_inliers:
            tolerance = 2 * MAX_ERROR_PIXELS / intrinsics.fx
            estimate = estimate_absolute_pose(rays, points, tolerance, self._seed)
        inlier_count = estimate.inlier_count
        is_valid = inlier_count >= max(MIN_INLIER_COUNT, 0.3 * len(points))
        pnp_pose = estimate.pose if is_valid else None
        if has_few_inliers and self._register_by_relative_pose(frame_id, submap_id, pnp_pose):
            sparse_map.pnp_inlier_counts[frame_id] = min(inlier_count, MIN_INLIER_COUNT)
        elif is_valid:
            depth = estimate.compute_median_distance(points)
            sparse_map.register_frame(frame_id, submap_id, estimate.pose, depth)
            sparse_map.pnp_inlier_counts[frame_id] = inlier_count
        else:
            return False
        sparse_map.add_observations(frame_id)
        # In a large submap, a frame with many inliers defers local adjustment to the next frame.
        is_confident = not has_few_inliers and inlier_count >= max(
            _CONFIDENT_INLIER_COUNT, 0.6 * len(points)
        )
        self._is_adjustment_deferred = (
            is_confident and not self._is_adjustment_deferred and submap_size >= _SMALL_SUBMAP_SIZE
        )
        if not self._is_adjustment_deferred:
            sparse_map.adjust_local_bundle(frame_id, use_extended_window=has_few_inliers)
        if sparse_map.is_inlier[rows].sum() < MIN_INLIER_COUNT:
            sparse_map.deregister_frames(np.array([frame_id]))
            return False
        return True

    def _register_by_relative_pose(
        self, frame_id: int, submap_id: int, pnp_pose: Rigid | None
    ) -> bool:
        """Register `frame_id` by two-view geometry if it has few points, as after pure rotation.

        This also overrides a `pnp_pose` with far fewer epipolar inliers. Its points are then
        distorted, and the distortion would propagate to every later frame.
        """
        sparse_map = self._map
        covisible_ids = sparse_map.find_covisible_frames(frame_id, submap_id)
        if not len(covisible_ids):
            return False
        reference_id = int(covisible_ids[0])
        reference_pose = sparse_map.get_pose(reference_id)
        first_rays, second_rays = self._sample_shared_rays(reference_id, frame_id)
        if len(first_rays) < _RELIABLE_INLIER_COUNT:
            return False
        rotation, residual_angles = estimate_rotation(first_rays, second_rays)
        relative_pose = Rigid(rotation)
        if compute_upper_median(residual_angles) <= self._tolerance:
            if pnp_pose is not None:
                return False
        else:
            estimate = estimate_relative_pose(first_rays, second_rays, self._tolerance, self._seed)
            min_count = max(_RELIABLE_INLIER_COUNT, 0.5 * len(first_rays))
            if pnp_pose is not None:
                errors = compute_epipolar_errors(
                    first_rays, second_rays, pnp_pose @ reference_pose.compute_inverse()
                )
                min_count = max(min_count, 1.5 * np.count_nonzero(errors < 2 * self._tolerance))
            if estimate.inlier_count < min_count:
                return False
            reference_rows, _ = self._sample_shared_rows(reference_id, frame_id)
            track_ids = sparse_map.tracks.track_ids[reference_rows]
            scale_mask = estimate.inlier_mask & sparse_map.has_point_in_submap(track_ids, submap_id)
            depth = sparse_map.depths[reference_id]
            if scale_mask.sum() >= 3:
                offsets = (
                    sparse_map.points[track_ids[scale_mask]] - sparse_map.centres[reference_id]
                )
                depth = np.median(np.linalg.norm(offsets, axis=1))
            else:
                scale_mask = estimate.inlier_mask
            baseline = depth * _compute_median_inverse_depth(
                first_rays[scale_mask], second_rays[scale_mask], estimate.pose
            )
            relative_pose = Rigid(estimate.pose.rotation, baseline * estimate.pose.translation)
        pose = relative_pose @ reference_pose
        sparse_map.register_frame(frame_id, submap_id, pose, sparse_map.depths[reference_id])
        return True

    @property
    def _tolerance(self) -> float:
        return self._map.tolerance_scale * MAX_ERROR_PIXELS / self._map.intrinsics.fx

    def _sample_shared_rays(self, first_id: int, second_id: int) -> tuple[np.ndarray, np.ndarray]:
        tracks, intrinsics = self._map.tracks, self._map.intrinsics
        first_rows, second_rows = self._sample_shared_rows(first_id, second_id)
        return intrinsics.compute_rays(tracks.pixels[first_rows]), intrinsics.compute_rays(
            tracks.pixels[second_rows]
        )

    def _sample_shared_rows(self, first_id: int, second_id: int) -> tuple[np.ndarray, np.ndarray]:
        first_rows, second_rows = self._map.tracks.get_shared_rows(first_id, second_id)
        indices = self._sample_rows_on_grid(first_rows, self._map.tracks.weights[first_rows])
        return first_rows[indices], second_rows[indices]

    def _sample_rows_on_grid(self, rows: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return the indices into one frame's `rows` with the highest `scores` in each grid cell.

        RANSAC then weights by image area, so that a textured moving object cannot dominate it.
        """
        intrinsics = self._map.intrinsics
        cell_size = np.sqrt(intrinsics.width * intrinsics.height / _GRID_CELL_COUNT)
        cells = self._map.tracks.pixels[rows] // cell_size
        ranks = rank_within_groups(cells @ (1, _GRID_CELL_COUNT), scores)
        sample_count = max(_MIN_SAMPLE_COUNT, np.count_nonzero(ranks < _SAMPLES_PER_CELL))
        return np.argsort(ranks, kind="stable")[:sample_count]


class _Frontier:
    """The unregistered keyframes that share tracks with a submap."""

    def __init__(self, sparse_map: SparseMap, submap_id: int) -> None:
        self._map, self._submap_id = sparse_map, submap_id
        self._scores: dict[int, float] = {}
        self._attempted_scores: dict[int, float] = {}
        frame_ids = sparse_map.get_frame_ids(submap_id)
        self.submap_size = len(frame_ids)
        for frame_id in frame_ids:
            self.update_scores(frame_id)

    def update_scores(self, registered_id: int) -> None:
        sparse_map, tracks = self._map, self._map.tracks
        for frame_id in sparse_map.find_covisible_frames(registered_id, NO_SUBMAP).tolist():
            track_ids = tracks.track_ids[tracks.get_frame_rows(frame_id)]
            track_ids = track_ids[sparse_map.point_submap_ids[track_ids] == self._submap_id]
            score = sparse_map.is_triangulated[track_ids].sum() + 0.1 * (len(track_ids) + 1)
            if score > 1.2 * self._attempted_scores.get(frame_id, 0):
                self._scores[frame_id] = score

    def pop_best_frame(self) -> int | None:
        """Pop the frame that observes the most points. It is requeued only if its score grows."""
        if not self._scores:
            return None
        frame_id = max(self._scores, key=self._scores.__getitem__)
        self._attempted_scores[frame_id] = self._scores.pop(frame_id)
        return frame_id


def _compute_median_inverse_depth(
    first_rays: np.ndarray, second_rays: np.ndarray, second_from_first: Rigid
) -> float:
    """Return the median inverse distance from the first camera to the points of matched rays."""
    ray_terms = np.cross(second_rays, normalise_vectors(first_rays) @ second_from_first.rotation.T)
    baseline_terms = np.cross(second_rays, second_from_first.translation)
    denominators = np.square(baseline_terms).sum(1) + 1e-12
    return float(np.median(-(ray_terms * baseline_terms).sum(1) / denominators))
