"""Classifies the motion in one segment of frames."""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np
from scipy.spatial import KDTree

from videolifter.motion.camera_motion import CameraMotion, fit_general_motion, fit_rotation
from videolifter.motion.frame_differences import is_blank, measure_changed_area
from videolifter.motion.point_tracks import GRID_CELL_COUNT, MIN_POINTS, PointTracks

_MAX_VIEWS = 4

# Lengths are fractions of the longer image side.
_STATIC_THRESHOLD, _NEAR_STATIC_THRESHOLD = 0.001, 0.003
_MIN_OUTLIER_RESIDUAL, _OUTLIER_TO_NOISE = 0.004, 6
_MAX_PARALLAX = 0.015
_MIN_COVERAGE = 0.2
_MIN_BACKGROUND_FRACTION, _DOMINANT_FRACTION, _NO_PARALLAX_FRACTION = 0.15, 0.75, 0.9
_MIN_HULL_FRACTION, _MIN_BIMODAL_HULL_FRACTION = 0.6, 0.15
_NEIGHBOUR_COUNT, _MIN_SIMILAR_NEIGHBOURS, _NEIGHBOUR_RADIUS = 8, 4, 0.08
_MIN_CHANGED_AREA, MIN_OUTLIER_AREA = 0.002, 0.01


@dataclass(frozen=True)
class SegmentMotion:
    camera_moves: bool
    moving_area: float
    """The fraction of the image whose motion the camera does not explain."""

    @property
    def scene_moves(self) -> bool:
        min_area = MIN_OUTLIER_AREA if self.camera_moves else _MIN_CHANGED_AREA
        return self.moving_area > min_area


def classify_segment(tracks: PointTracks) -> SegmentMotion | None:
    """Return the motion in the segment of `tracks`, or None if its frames do not overlap."""
    if not tracks.is_tracked:
        are_blank = all(is_blank(frame.pixels) for frame in tracks.frames)
        return SegmentMotion(False, _measure_segment_change(tracks)) if are_blank else None
    if is_camera_static(tracks):
        return SegmentMotion(False, _measure_segment_change(tracks))
    points = select_key_views(tracks.points)
    rotation_motion = fit_rotation(points)
    if background_motion := fit_background_rotation(points, rotation_motion):
        moving_area = _measure_outlier_area(points, background_motion, _MAX_PARALLAX)
        is_inlier = background_motion.compute_residuals(points) < 2 * _STATIC_THRESHOLD
        has_overlay = (~is_inlier & (_measure_displacements(points) < _NEAR_STATIC_THRESHOLD)).any()
        if is_inlier.mean() > _NO_PARALLAX_FRACTION and not has_overlay:
            homography = background_motion.compute_homography(tracks.size)
            moving_area = max(
                moving_area,
                measure_changed_area(tracks.frames[0].pixels, tracks.frames[-1].pixels, homography),
            )
        if (segment_motion := SegmentMotion(True, moving_area)).scene_moves:
            return segment_motion
    general_motion = fit_general_motion(points, rotation_motion)
    threshold = max(
        _MIN_OUTLIER_RESIDUAL,
        _OUTLIER_TO_NOISE * np.median(general_motion.compute_residuals(points)),
    )
    return SegmentMotion(True, _measure_outlier_area(points, general_motion, threshold))


def is_camera_static(tracks: PointTracks) -> bool:
    """Return whether the background of `tracks` is static, or blank behind a small object."""
    points = select_key_views(tracks.points)
    displacements = _measure_displacements(points)
    is_static, hull_area = displacements < _STATIC_THRESHOLD, _measure_hull_area(points[0])
    return bool(
        (displacements < _NEAR_STATIC_THRESHOLD).mean() > _DOMINANT_FRACTION
        # A logo and a subject that the camera follows both fail the convex hull area test.
        or (
            is_static.mean() > _MIN_BACKGROUND_FRACTION
            and _measure_hull_area(points[0, is_static]) > _MIN_HULL_FRACTION * hull_area
        )
        or _has_bimodal_residuals(points[0], displacements)
        or (
            tracks.coverage < _MIN_COVERAGE
            and hull_area < _MIN_COVERAGE * np.prod(tracks.size / tracks.size.max())
        )
    )


def fit_background_rotation(
    points: np.ndarray, rotation_motion: CameraMotion
) -> CameraMotion | None:
    """Return `rotation_motion` or a fit to its outliers in `points`, if one is a pure rotation."""
    residuals = rotation_motion.compute_residuals(points)
    if _has_bimodal_residuals(points[0], residuals):
        return rotation_motion
    outlier_points = points[:, residuals > _MAX_PARALLAX]
    outlier_count = np.isfinite(outlier_points[-1, :, 0]).sum()
    if outlier_count < max(MIN_POINTS, _MIN_BACKGROUND_FRACTION * len(residuals)):
        return None
    rotation_motion = fit_rotation(outlier_points)
    return (
        rotation_motion
        if _has_bimodal_residuals(points[0], rotation_motion.compute_residuals(points))
        else None
    )


def select_key_views(points: np.ndarray) -> np.ndarray:
    """Subsample the frames of `points`, and keep the points visible in at least two of them."""
    view_points = points[
        np.unique(np.linspace(0, len(points) - 1, _MAX_VIEWS + 1).round().astype(int))
    ]
    return view_points[:, np.isfinite(view_points[1, :, 0])]


def _has_bimodal_residuals(points: np.ndarray, residuals: np.ndarray) -> bool:
    """Return whether `residuals` are small in a large region of `points`, and large elsewhere.

    Parallax varies continuously with depth, so it produces intermediate residuals.
    """
    is_inlier = residuals < _STATIC_THRESHOLD
    is_intermediate = (residuals > 2 * _STATIC_THRESHOLD) & (residuals < _MAX_PARALLAX)
    return bool(
        is_inlier.mean() > _MIN_BACKGROUND_FRACTION
        and is_intermediate.sum() < 0.15 * is_inlier.sum()
        and _measure_hull_area(points[is_inlier])
        > _MIN_BIMODAL_HULL_FRACTION * _measure_hull_area(points)
    )


def _measure_hull_area(points: np.ndarray) -> float:
    return cv2.contourArea(cv2.convexHull(points.astype(np.float32)))


def _measure_displacements(points: np.ndarray) -> np.ndarray:
    return np.nanmax(np.linalg.norm(points - points[0], axis=2), 0)


def _measure_outlier_area(points: np.ndarray, motion: CameraMotion, threshold: float) -> float:
    """Return the area of `points` with similar neighbouring residuals above `threshold`.

    Isolated outliers are flow failures. Points that are static while the camera moves are a logo or
    a subtitle.
    """
    is_outlier = motion.compute_residuals(points) > threshold
    is_outlier &= _measure_displacements(points) > _NEAR_STATIC_THRESHOLD
    distances, neighbour_indices = KDTree(points[0]).query(points[0], _NEIGHBOUR_COUNT + 1)
    errors = motion.compute_errors(points)
    dot_products = np.einsum("vnk,vnmk->nm", errors, errors[:, neighbour_indices])
    squared_norms = np.square(errors).sum((0, 2))
    is_similar = dot_products > 0.5 * np.sqrt(
        squared_norms[:, None] * squared_norms[neighbour_indices]
    )
    is_similar &= is_outlier[neighbour_indices] & (distances < _NEIGHBOUR_RADIUS)
    is_coherent = is_similar[:, 1:].sum(1) >= _MIN_SIMILAR_NEIGHBOURS
    return float((is_outlier & is_coherent).sum() / GRID_CELL_COUNT)


def _measure_segment_change(tracks: PointTracks) -> float:
    first_image, *later_images = (frame.pixels for frame in tracks.frames)
    return max(measure_changed_area(first_image, image) for image in later_images[::-4])
