"""Registered keyframes and triangulated tracks, in submaps with independent coordinate systems."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from videolifter.geometry import Intrinsics, Rigid, Similarity
from videolifter.tracking.estimators.bundle_adjustment import Bundle, adjust_bundle
from videolifter.tracking.estimators.grouped_statistics import (
    compute_upper_median,
    count_labels,
    find_runs,
    rank_within_groups,
)
from videolifter.tracking.estimators.intrinsics_prior import (
    IntrinsicsPrior,
    measure_intrinsics_change,
)
from videolifter.tracking.estimators.pose_graph import Sim3Poses
from videolifter.tracking.frontend.feature_database import FeatureDatabase
from videolifter.tracking.frontend.features import Matches
from videolifter.tracking.frontend.tracks import Tracks
from videolifter.tracking.sfm.fixed_observations import FixedObservations

NO_SUBMAP, MAIN_SUBMAP = -1, 0
"""The submap id of unregistered frames, and that of the submap which becomes the result."""
MAX_ERROR_PIXELS = 2.0
MIN_TRIANGULATION_ANGLE = np.radians(1.5)
_HIGH_NOISE_PIXELS = 0.4
# For local bundle adjustment: the number of variable frames, and of iterations.
_LOCAL_WINDOW, _EXTENDED_LOCAL_WINDOW = (4, 2), (6, 6)
_BATCH_ROW_COUNT = 20_000
_MAX_ROWS_WITHOUT_SUBSAMPLING, _SUBSAMPLED_ROWS_PER_FRAME = 120_000, 150
_MAX_RECALIBRATIONS, _INTRINSICS_CONVERGENCE = 4, 0.02
_FRAME_COLUMNS = (
    "submap_ids",
    "rotations",
    "centres",
    "depths",
    "pnp_inlier_counts",
    "unmerged_submap_ids",
)


@dataclass(frozen=True, eq=False)
class SparseMapState:
    """The intrinsics, matches and poses of a map. Its points can be triangulated from these."""

    intrinsics: Intrinsics
    matches: Matches
    frame_columns: dict[str, np.ndarray]
    """The per-frame arrays of `SparseMap`, by attribute name."""

    @property
    def frame_count(self) -> int:
        return len(self.frame_columns["submap_ids"])


class SparseMap:
    def __init__(
        self, tracks: Tracks, frame_count: int, intrinsics: Intrinsics, noise: float = np.inf
    ) -> None:
        """Create an empty map. `noise` is the median epipolar error in pixels, if known."""
        self.intrinsics = intrinsics
        self.tolerance_scale = float(np.clip(noise / _HIGH_NOISE_PIXELS, 0.2, 1))
        """Tightens tolerances at low noise, where moving objects would pass the default ones."""
        self.submap_ids = np.full(frame_count, NO_SUBMAP)
        self.rotations = np.tile(np.eye(3), (frame_count, 1, 1))
        """Camera from world."""
        self.centres = np.zeros((frame_count, 3))
        self.depths = np.ones(frame_count)
        """The median distance from each frame to the points that it observes."""
        self.pnp_inlier_counts = np.full(frame_count, np.inf)
        """At each frame's registration. A low count leaves its scale poorly constrained."""
        self.unmerged_submap_ids = np.full(frame_count, NO_SUBMAP)
        """The former submap of each keyframe whose submap could not be merged."""
        self.fixed_observations: FixedObservations | None = None
        """Constraints from an existing scene, which every bundle adjustment includes."""
        self._reset_points(tracks)

    def get_state(self) -> SparseMapState:
        columns = {name: getattr(self, name).copy() for name in _FRAME_COLUMNS}
        return SparseMapState(self.intrinsics, dict(self.tracks.matches), columns)

    @classmethod
    def from_state(
        cls, state: SparseMapState, database: FeatureDatabase, noise: float, extra_matches: Matches
    ) -> SparseMap:
        """Build a map from the keyframes of `state`. `database` may have additional frames."""
        matches = {
            pair: indices for pair, indices in state.matches.items() if pair[1] in database.features
        }
        tracks = Tracks(database, extra_matches | matches)
        sparse_map = cls(tracks, len(database.frames), state.intrinsics, noise)
        keyframe_ids = [frame_id for frame_id in database.features if frame_id < state.frame_count]
        for name, column in state.frame_columns.items():
            getattr(sparse_map, name)[keyframe_ids] = column[keyframe_ids]
        for submap_id in sparse_map.list_submaps():
            track_ids = sparse_map.get_observed_tracks(sparse_map.get_frame_ids(submap_id))
            sparse_map.triangulate_tracks(track_ids, submap_id)
        return sparse_map

    def _reset_points(self, tracks: Tracks) -> None:
        self.tracks = tracks
        self.points = np.zeros((tracks.track_count, 3))
        self.point_submap_ids = np.full(tracks.track_count, NO_SUBMAP)
        self.is_triangulated = np.zeros(tracks.track_count, bool)
        """Whether a point has `MIN_TRIANGULATION_ANGLE`. The others only constrain rotation."""
        self.is_inlier = np.zeros(len(tracks.track_ids), bool)

    def replace_tracks(
        self, tracks: Tracks, submap_id: int, tolerance: float = MAX_ERROR_PIXELS
    ) -> None:
        """Discard all points, and triangulate `tracks` in one submap."""
        self._reset_points(tracks)
        self.triangulate_tracks(np.arange(tracks.track_count), submap_id, tolerance)

    def list_submaps(self) -> list[int]:
        return np.unique(self.submap_ids[self.submap_ids != NO_SUBMAP]).tolist()

    def get_observed_tracks(self, frame_ids: np.ndarray) -> np.ndarray:
        return np.unique(self.tracks.track_ids[self.tracks.concatenate_frame_rows(frame_ids)])

    def get_frame_ids(self, submap_id: int) -> np.ndarray:
        return np.flatnonzero(self.submap_ids == submap_id)

    def get_pose(self, frame_id: int) -> Rigid:
        """Return `cam_from_world` of `frame_id`."""
        rotation = self.rotations[frame_id]
        return Rigid(rotation.copy(), -rotation @ self.centres[frame_id])

    def get_sim3_poses(self) -> Sim3Poses:
        return Sim3Poses(self.rotations, self.centres, self.depths)

    def set_sim3_poses(self, poses: Sim3Poses) -> None:
        self.rotations, self.centres, self.depths = poses.rotations, poses.centres, poses.depths

    def get_keypoint_points(
        self, frame_id: int, keypoint_indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the 3D point of each of `keypoint_indices`, and a mask of those that have one."""
        rows = self.tracks.get_keypoint_rows(frame_id, keypoint_indices)
        track_ids = self.tracks.track_ids[rows]
        has_point = (rows >= 0) & self.is_inlier[rows] & self.is_triangulated[track_ids]
        return self.points[track_ids], has_point

    def has_point_in_submap(self, track_ids: np.ndarray, submap_id: int) -> np.ndarray:
        """Return a mask of the `track_ids` that are triangulated in `submap_id`."""
        return self.is_triangulated[track_ids] & (self.point_submap_ids[track_ids] == submap_id)

    def register_frame(
        self, frame_id: int, submap_id: int, cam_from_world: Rigid, depth: float
    ) -> None:
        self.submap_ids[frame_id], self.depths[frame_id] = submap_id, depth
        self.rotations[frame_id] = cam_from_world.rotation
        self.centres[frame_id] = cam_from_world.compute_inverse().translation

    def deregister_frames(self, frame_ids: np.ndarray) -> None:
        """Remove the poses of `frame_ids`, and the points that depend on them."""
        rows = self.tracks.concatenate_frame_rows(frame_ids)
        track_ids = np.unique(self.tracks.track_ids[rows[self.is_inlier[rows]]])
        self.submap_ids[frame_ids], self.pnp_inlier_counts[frame_ids] = NO_SUBMAP, np.inf
        self.is_inlier[rows] = False
        self._filter_observations(track_ids, MAX_ERROR_PIXELS)

    def merge_submap(self, source_id: int, target_id: int, target_from_source: Similarity) -> None:
        frame_mask, point_mask = self.submap_ids == source_id, self.point_submap_ids == source_id
        self.rotations[frame_mask] = self.rotations[frame_mask] @ target_from_source.rotation.T
        self.centres[frame_mask] = target_from_source.transform_points(self.centres[frame_mask])
        self.depths[frame_mask] *= target_from_source.scale
        self.points[point_mask] = target_from_source.transform_points(self.points[point_mask])
        self.submap_ids[frame_mask], self.point_submap_ids[point_mask] = target_id, target_id

    def get_triangulated_rows(self, frame_id: int) -> np.ndarray:
        """Return the inlier observations of triangulated points in the registered `frame_id`."""
        rows = self.tracks.get_frame_rows(frame_id)
        return rows[self.is_inlier[rows] & self.is_triangulated[self.tracks.track_ids[rows]]]

    def find_covisible_frames(self, frame_id: int, submap_id: int) -> np.ndarray:
        """Return the other frames of `submap_id` that share tracks with `frame_id`, most first."""
        observer_ids = self.tracks.get_covisible_frame_ids(frame_id)
        is_selected = (self.submap_ids[observer_ids] == submap_id) & (observer_ids != frame_id)
        frame_ids, counts, _ = count_labels(observer_ids[is_selected])
        return frame_ids[np.argsort(-counts, kind="stable")]

    def build_bundle(
        self, rows: np.ndarray, variable_frame_ids: np.ndarray
    ) -> tuple[Bundle, np.ndarray, np.ndarray]:
        """Build a bundle from the observations `rows`, with `variable_frame_ids` as first cameras.

        Return it with the frame id of each camera and the track id of each point.
        """
        tracks, variable_count = self.tracks, len(variable_frame_ids)
        unique_ids, _, inverse_indices = count_labels(
            np.concatenate([variable_frame_ids, tracks.frame_ids[rows]])
        )
        is_fixed = np.ones(len(unique_ids), bool)
        is_fixed[inverse_indices[:variable_count]] = False
        order = np.concatenate([inverse_indices[:variable_count], np.flatnonzero(is_fixed)])
        frame_ids, camera_indices = (
            unique_ids[order],
            np.argsort(order)[inverse_indices[variable_count:]],
        )
        starts, point_indices = find_runs(tracks.track_ids[rows])
        track_ids = tracks.track_ids[rows[starts]]
        bundle = Bundle(
            self.intrinsics, self.rotations[frame_ids], self.centres[frame_ids],
            self.points[track_ids], camera_indices, point_indices,
            tracks.pixels[rows], tracks.weights[rows],
        )  # fmt: skip
        return bundle, frame_ids, track_ids

    def triangulate_tracks(
        self, track_ids: np.ndarray, submap_id: int, tolerance: float = MAX_ERROR_PIXELS
    ) -> None:
        """Triangulate `track_ids` from the frames of `submap_id`, except those in another one."""
        owner_ids = self.point_submap_ids[track_ids]
        rows = self.tracks.get_track_rows(
            track_ids[(owner_ids == submap_id) | (owner_ids == NO_SUBMAP)]
        )
        rows = rows[self.submap_ids[self.tracks.frame_ids[rows]] == submap_id]
        for batch in self._split_into_batches(_drop_single_observations(self.tracks, rows)):
            bundle, frame_ids, track_ids = self.build_bundle(batch, batch[:0])
            bundle = replace(bundle, points=_initialise_points(bundle, self.depths[frame_ids]))
            self.points[track_ids] = adjust_bundle(bundle, 0, 2, cauchy_scale=tolerance / 2).points
            self.point_submap_ids[track_ids] = submap_id
            self._filter_observations(track_ids, tolerance)

    def add_observations(self, frame_id: int) -> None:
        """Add the observations of the newly registered `frame_id`; triangulate its other tracks."""
        rows, submap_id = self.tracks.get_frame_rows(frame_id), self.submap_ids[frame_id]
        track_ids = self.tracks.track_ids[rows]
        has_point = self.has_point_in_submap(track_ids, submap_id)
        errors = self.build_bundle(rows[has_point], rows[:0])[0].compute_errors()
        self.is_inlier[rows[has_point]] = errors < 2 * MAX_ERROR_PIXELS
        self.triangulate_tracks(track_ids[~self.is_inlier[rows]], submap_id, 2 * MAX_ERROR_PIXELS)

    def adjust_local_bundle(self, frame_id: int, use_extended_window: bool) -> None:
        """Refine `frame_id` and its most covisible frames."""
        frame_count, max_iterations = (
            _EXTENDED_LOCAL_WINDOW if use_extended_window else _LOCAL_WINDOW
        )
        covisible_ids = self.find_covisible_frames(frame_id, self.submap_ids[frame_id])
        frame_ids = np.append(frame_id, covisible_ids[: min(frame_count, len(covisible_ids)) - 1])
        rows = self.tracks.concatenate_frame_rows(frame_ids)
        track_ids = np.unique(self.tracks.track_ids[rows[self.is_inlier[rows]]])
        self._adjust_frames(track_ids, frame_ids, max_iterations, None, MAX_ERROR_PIXELS)

    def adjust_global_bundle(
        self,
        submap_id: int,
        max_iterations: int,
        prior: IntrinsicsPrior | None,
        tolerance: float = MAX_ERROR_PIXELS,
    ) -> None:
        """Refine all frames of `submap_id`, and the intrinsics if `prior` is set."""
        frame_ids = self.get_frame_ids(submap_id)
        for _ in range(_MAX_RECALIBRATIONS):
            previous_intrinsics = self.intrinsics
            track_ids = np.flatnonzero(self.point_submap_ids == submap_id)
            self._adjust_frames(track_ids, frame_ids, max_iterations, prior, tolerance)
            intrinsics_change = measure_intrinsics_change(previous_intrinsics, self.intrinsics)
            if intrinsics_change < _INTRINSICS_CONVERGENCE:
                break
            # Tracks that were outliers under the previous intrinsics are triangulated again.
            self.triangulate_tracks(self.get_observed_tracks(frame_ids), submap_id, 2 * tolerance)

    def sample_bundle(self, submap_id: int, max_row_count: int) -> Bundle:
        """Return `submap_id` as a bundle, uniformly subsampled to about `max_row_count` rows."""
        track_ids = np.flatnonzero(self.point_submap_ids == submap_id)
        inlier_count = np.count_nonzero(self.is_inlier[self.tracks.get_track_rows(track_ids)])
        rows = self.tracks.get_track_rows(track_ids[:: inlier_count // max_row_count + 1])
        return self.build_bundle(rows[self.is_inlier[rows]], self.get_frame_ids(submap_id))[0]

    def _adjust_frames(
        self,
        track_ids: np.ndarray,
        variable_frame_ids: np.ndarray,
        max_iterations: int,
        prior: IntrinsicsPrior | None,
        tolerance: float,
    ) -> None:
        rows = self.tracks.get_track_rows(track_ids)
        rows = rows[self.is_inlier[rows]]
        is_selected = _subsample_observations(self.tracks, rows)
        if self.fixed_observations is not None:
            is_selected |= np.isin(self.tracks.track_ids[rows], self.fixed_observations.track_ids)
        bundle, frame_ids, track_ids = self.build_bundle(rows[is_selected], variable_frame_ids)
        cauchy_scale: float | np.ndarray = self.tolerance_scale * tolerance / 3
        if self.fixed_observations is not None:
            bundle, weight_factors = self.fixed_observations.extend_bundle(bundle, track_ids)
            # Rendered images are blurred whatever the input's noise, so no `tolerance_scale` here.
            cauchy_scale = np.where(
                weight_factors > 1, weight_factors * tolerance / 3, cauchy_scale
            )
        bundle = adjust_bundle(
            bundle, len(variable_frame_ids), max_iterations, prior=prior, cauchy_scale=cauchy_scale
        )
        self.intrinsics, self.points[track_ids] = bundle.intrinsics, bundle.points
        self.rotations[frame_ids] = bundle.rotations[: len(frame_ids)]
        self.centres[frame_ids] = bundle.centres[: len(frame_ids)]
        self._filter_observations(track_ids, tolerance)
        skipped_track_ids = np.unique(self.tracks.track_ids[rows[~is_selected]])
        if len(skipped_track_ids):
            submap_id = self.submap_ids[variable_frame_ids[0]]
            self.triangulate_tracks(skipped_track_ids, submap_id, tolerance)
        self.update_depths(variable_frame_ids)

    def _split_into_batches(self, rows: np.ndarray) -> list[np.ndarray]:
        """Split `rows` at track boundaries into batches of about `_BATCH_ROW_COUNT`."""
        track_ids = self.tracks.track_ids[rows]
        boundaries = np.searchsorted(track_ids, track_ids[_BATCH_ROW_COUNT::_BATCH_ROW_COUNT])
        return [batch for batch in np.split(rows, boundaries) if len(batch)]

    def update_depths(self, frame_ids: np.ndarray) -> None:
        for frame_id in frame_ids:
            points = self.points[self.tracks.track_ids[self.get_triangulated_rows(frame_id)]]
            if len(points) >= 10:
                distances = np.linalg.norm(points - self.centres[frame_id], axis=1)
                self.depths[frame_id] = compute_upper_median(distances)

    def _filter_observations(self, track_ids: np.ndarray, tolerance: float) -> None:
        """Reclassify the observations of `track_ids`, and remove points with too few inliers."""
        tracks = self.tracks
        rows = tracks.get_track_rows(track_ids)
        self.is_inlier[rows] = False
        frame_submap_ids = self.submap_ids[tracks.frame_ids[rows]]
        rows = rows[frame_submap_ids == self.point_submap_ids[tracks.track_ids[rows]]]
        submap_ids = self.point_submap_ids[tracks.track_ids[rows]]
        self.point_submap_ids[track_ids], self.is_triangulated[track_ids] = NO_SUBMAP, False
        if not len(rows):
            return
        bundle, _, track_ids = self.build_bundle(rows, rows[:0])
        is_inlier = bundle.compute_errors() < tolerance
        # A moving object can be briefly static, so most observations of a track must be inliers.
        inlier_counts = np.bincount(bundle.point_indices, is_inlier)
        keep_mask = (inlier_counts >= 2) & (inlier_counts > 0.6 * np.bincount(bundle.point_indices))
        is_inlier &= keep_mask[bundle.point_indices]
        self.is_inlier[rows] = is_inlier
        self.point_submap_ids[tracks.track_ids[rows[is_inlier]]] = submap_ids[is_inlier]
        if is_inlier.any():
            point_indices = bundle.point_indices[is_inlier]
            rays = bundle.points[point_indices] - bundle.centres[bundle.camera_indices[is_inlier]]
            angles = compute_triangulation_angles(rays, point_indices)
            self.is_triangulated[track_ids[keep_mask]] = angles > MIN_TRIANGULATION_ANGLE


def compute_triangulation_angles(rays: np.ndarray, point_indices: np.ndarray) -> np.ndarray:
    """Return, per run of `point_indices`, the largest angle to the first of its (N, 3) `rays`."""
    starts, run_indices = find_runs(point_indices)
    rays = rays.T / np.sqrt(np.einsum("ni,ni->n", rays, rays))
    cosines = np.einsum("in,in->n", rays, rays.take(starts[run_indices], 1))
    return np.arccos(np.minimum.reduceat(cosines, starts).clip(-1, 1))


def _subsample_observations(tracks: Tracks, rows: np.ndarray) -> np.ndarray:
    """Return a mask of the `rows` to optimise: in a large problem, each frame's best tracks."""
    if len(rows) <= _MAX_ROWS_WITHOUT_SUBSAMPLING:
        return np.ones(len(rows), bool)
    _, point_indices = find_runs(tracks.track_ids[rows])
    track_lengths = np.bincount(point_indices)
    # Scores are randomised, since the longest tracks are concentrated on one or two objects.
    scores = np.log(track_lengths) * np.random.default_rng(0).uniform(0.3, 1, len(track_lengths))
    ranks = rank_within_groups(tracks.frame_ids[rows], scores[point_indices])
    return np.bincount(point_indices, ranks < _SUBSAMPLED_ROWS_PER_FRAME)[point_indices] > 0


def _drop_single_observations(tracks: Tracks, rows: np.ndarray) -> np.ndarray:
    """Return the `rows` whose track occurs at least twice in `rows`."""
    _, run_indices = find_runs(tracks.track_ids[rows])
    return rows[np.bincount(run_indices)[run_indices] > 1]


def _initialise_points(bundle: Bundle, depths: np.ndarray) -> np.ndarray:
    """Triangulate each point along its middle ray, with that camera's `depths` as a weak prior."""
    rays = bundle.intrinsics.compute_rays(bundle.pixels)
    rays /= np.linalg.norm(rays, axis=1, keepdims=True)
    rays = np.einsum("nji,nj->ni", bundle.rotations[bundle.camera_indices], rays)
    starts, point_indices = find_runs(bundle.point_indices)
    anchor_rows = (starts + np.append(starts[1:], len(point_indices))) // 2
    anchor_cameras = bundle.camera_indices[anchor_rows]
    origins, prior_depths = bundle.centres[anchor_cameras], depths[anchor_cameras]
    ray_terms = np.cross(rays, rays[anchor_rows][point_indices])
    baseline_terms = np.cross(rays, origins[point_indices] - bundle.centres[bundle.camera_indices])
    prior_weights = np.square(0.5 * prior_depths / bundle.intrinsics.fx)
    cross_sums = np.bincount(point_indices, np.einsum("ni,ni->n", ray_terms, baseline_terms))
    square_sums = np.bincount(point_indices, np.einsum("ni,ni->n", baseline_terms, baseline_terms))
    inverse_depths = (prior_weights / prior_depths - cross_sums) / (prior_weights + square_sums)
    return origins + rays[anchor_rows] / np.maximum(inverse_depths, 0.005 / prior_depths)[:, None]
