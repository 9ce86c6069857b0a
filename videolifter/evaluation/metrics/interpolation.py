"""Pose interpolation."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.spatial.transform import Rotation, Slerp

from videolifter.geometry import Rigid


def interpolate_poses(
    poses: Sequence[Rigid], times: np.ndarray, query_times: np.ndarray
) -> list[Rigid]:
    """Interpolate `cam_from_world` at ascending `times`. `query_times` are clamped."""
    world_from_cams = [pose.compute_inverse() for pose in poses]
    query_times = np.clip(query_times, times[0], times[-1])
    interpolate_rotations = Slerp(
        times, Rotation.from_matrix([pose.rotation for pose in world_from_cams])
    )
    centre_coordinates = np.transpose([pose.translation for pose in world_from_cams])
    centres = np.transpose(
        [np.interp(query_times, times, coordinates) for coordinates in centre_coordinates]
    )
    return [
        Rigid(rotation, centre).compute_inverse()
        for rotation, centre in zip(
            interpolate_rotations(query_times).as_matrix(), centres, strict=True
        )
    ]


def fill_missing_poses(poses: Sequence[Rigid | None]) -> tuple[list[Rigid], np.ndarray]:
    """Return `poses` with each None interpolated, and a mask that is True for the known ones."""
    is_posed = np.array([pose is not None for pose in poses])
    known_poses = [pose for pose in poses if pose is not None]
    interpolated_poses = interpolate_poses(
        known_poses, np.flatnonzero(is_posed), np.arange(len(poses))
    )
    return [
        pose or interpolated_pose
        for pose, interpolated_pose in zip(poses, interpolated_poses, strict=True)
    ], is_posed
