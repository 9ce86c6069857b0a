"""Poses of a camera that only rotates, so that there is no parallax to track."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
from scipy.spatial.transform import Rotation

from videolifter.capture import FrameSource, compute_reduced_size
from videolifter.geometry import Rigid
from videolifter.motion.camera_motion import DEFAULT_FOCAL, NOISE, CameraMotion, fit_rotation
from videolifter.motion.classification import (
    classify_segment,
    fit_background_rotation,
    is_camera_static,
    select_key_views,
)
from videolifter.motion.point_tracks import PointTracks, track_segments
from videolifter.motion.sampling import MAX_IMAGE_SIDE

_MAX_RESIDUAL = 4 * NOISE
_MAX_REJECTED_FRACTION = 0.25
_MIN_FOREGROUND_AREA = 0.05


@dataclass(frozen=True, eq=False)
class _RotationFit:
    """The rotation model of one segment."""

    points: np.ndarray
    """The tracks that are inliers of `motion`."""
    motion: CameraMotion
    is_accepted: bool

    @classmethod
    def from_tracks(cls, tracks: PointTracks) -> _RotationFit:
        view_points = select_key_views(tracks.points)
        motion = fit_rotation(view_points)
        background_motion = fit_background_rotation(view_points, motion)
        motion = background_motion or motion
        residuals = motion.compute_residuals(view_points)
        is_inlier = residuals < max(_MAX_RESIDUAL, np.quantile(residuals, 0.25))
        inlier_origins = view_points[0, is_inlier] @ (1, 1j)
        points = tracks.points[:, np.isin(tracks.points[0] @ (1, 1j), inlier_origins)]
        return cls(points, motion, bool(background_motion or np.median(residuals) < _MAX_RESIDUAL))


def estimate_rotations(frame_source: FrameSource, focal: float | None = None) -> dict[int, Rigid]:
    """Return `cam_from_world` by index in `frame_source`, up to the first untracked step.

    `focal` is a fraction of the longer image side. The result is empty if rotation does not explain
    the frames.
    """
    segments: list[tuple[list[int], _RotationFit | None]] = []
    for tracks in _track_until_failure(frame_source):
        fit = None if is_camera_static(tracks) else _RotationFit.from_tracks(tracks)
        segments.append(([frame.index for frame in tracks.frames], fit))
    fits = [fit for _, fit in segments if fit]
    rejected_count = sum(not fit.is_accepted for fit in fits)
    if not segments or rejected_count > _MAX_REJECTED_FRACTION * len(segments):
        return {}

    intrinsics = _estimate_shared_intrinsics(fits, focal)
    poses = {segments[0][0][0]: Rigid()}
    for (first_index, *later_indices), fit in segments:
        rotation_vectors = np.zeros((len(later_indices), 3))
        if fit:
            motion = fit_rotation(fit.points, intrinsics)
            rotation_vectors = motion.rotations
            intrinsics = intrinsics[0] * np.exp(motion.log_zooms[-1]), intrinsics[1]
        rotations = Rotation.from_rotvec(rotation_vectors).as_matrix()
        for index, rotation in zip(later_indices, rotations, strict=True):
            poses[index] = Rigid(rotation) @ poses[first_index]
    return poses


def has_dominant_foreground_motion(frame_source: FrameSource) -> bool:
    """Return whether `frame_source` shows a large moving object and little camera translation.

    The tracker would reconstruct that object as the static world.
    """
    rotation_step_count = translation_step_count = 0
    has_large_foreground = False
    for tracks in _track_until_failure(frame_source):
        view_points = select_key_views(tracks.points)
        if is_camera_static(tracks) or fit_background_rotation(
            view_points, fit_rotation(view_points)
        ):
            rotation_step_count += len(tracks.frames) - 1
            segment_motion = None if has_large_foreground else classify_segment(tracks)
            has_large_foreground |= (
                segment_motion is not None and segment_motion.moving_area > _MIN_FOREGROUND_AREA
            )
        else:
            translation_step_count += len(tracks.frames) - 1
        if 2 * translation_step_count > rotation_step_count:
            return False
    return has_large_foreground


def _track_until_failure(frame_source: FrameSource) -> Iterator[PointTracks]:
    segments = track_segments(
        frame_source.iter_frames(compute_reduced_size(frame_source.size, MAX_IMAGE_SIDE))
    )
    return takewhile(lambda tracks: tracks.is_tracked, segments)


def _estimate_shared_intrinsics(
    fits: list[_RotationFit], focal: float | None
) -> tuple[float, float]:
    """Return the initial focal length and aspect ratio of `fits`, weighted by pan and tilt."""
    if focal or not fits:
        return focal or DEFAULT_FOCAL, 1.0
    motions = [fit.motion for fit in fits]
    zooms = np.exp(np.cumsum([0, *(motion.log_zooms[-1] for motion in motions[:-1])]))
    estimates = [
        (motion.focal / zoom, motion.aspect_ratio)
        for motion, zoom in zip(motions, zooms, strict=True)
    ]
    weights = np.array(
        [np.square(motion.rotations[:, :2] * motion.focal).sum() + 1e-12 for motion in motions]
    )
    focal, aspect_ratio = np.quantile(estimates, 0.5, 0, method="inverted_cdf", weights=weights)
    return float(focal), float(aspect_ratio)
