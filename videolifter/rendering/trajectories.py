"""Camera trajectories for rendering a scene."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from videolifter.geometry import Rigid, look_at
from videolifter.scene.orientation import (
    VIEWING_DISTANCE,
    estimate_upright_transform,
    find_subject,
    transform_reconstruction,
)
from videolifter.scene.reconstruction import SparseReconstruction

_RADIANS_PER_SECOND = 0.9  # translation plus rotation, so an orbit contributes to both terms
_MIN_SECONDS, _MAX_SECONDS = 4.0, 60.0
_SMOOTHING_SECONDS = 0.3
_ORBIT_SECONDS = 12.0
_OFF_PATH_COST = 5.0  # space off the input path may be occupied
_MAX_TRANSITION_CANDIDATES = 300
_MAX_FACING_ANGLE, _MAX_AZIMUTH_GAP, _MIN_AMPLITUDE = np.radians([35, 75, 10])


def create_capture_trajectory(
    reconstruction: SparseReconstruction,
    frame_rate: float,
    seconds: float | None = None,
    input_boundaries: Sequence[int] = (),
) -> list[Rigid]:
    """Return the smoothed input trajectory, resampled to constant speed.

    `input_boundaries` has the first camera row of each input after the first.
    """
    packed_poses = _pack_poses([camera.cam_from_world for camera in reconstruction.cameras])
    viewing_distance = find_subject(reconstruction)[1]
    # Arc length is measured on a smoothed copy, so that jitter does not count as motion.
    trajectory, *later_segments = (
        _smooth_poses(segment, min(2.0, len(segment) / 50))
        for segment in np.split(packed_poses, input_boundaries)
    )
    for segment in later_segments:
        trajectory = _append_segment(trajectory, segment, viewing_distance)
    arc_lengths = _compute_arc_lengths(trajectory, viewing_distance)
    seconds = seconds or np.clip(arc_lengths[-1] / _RADIANS_PER_SECOND, _MIN_SECONDS, _MAX_SECONDS)
    frame_count = _count_frames(seconds, frame_rate)
    # A long trajectory plays faster, so a fixed smoothing time would move it into the geometry.
    speedup = max(1.0, arc_lengths[-1] / seconds / _RADIANS_PER_SECOND)
    return _unpack_poses(
        _smooth_poses(
            _resample_poses(trajectory, arc_lengths, frame_count),
            _SMOOTHING_SECONDS * frame_rate / speedup,
        )
    )


def create_orbit_trajectory(
    reconstruction: SparseReconstruction, frame_rate: float, seconds: float | None = None
) -> list[Rigid]:
    """Return a full orbit if the input surrounds the subject, otherwise an oscillating arc."""
    upright_from_world = estimate_upright_transform(reconstruction)
    cameras = transform_reconstruction(reconstruction, upright_from_world).cameras
    centres = np.array([camera.centre for camera in cameras])
    view_directions = np.array([camera.cam_from_world.rotation[2] for camera in cameras])
    subject_depths = -(centres * view_directions).sum(1)
    is_facing = subject_depths > np.cos(_MAX_FACING_ANGLE) * np.linalg.norm(centres, axis=1)
    if is_facing.mean() > 0.6:
        target, offsets = np.zeros(3), centres[is_facing]
    else:  # a walkthrough has no single subject, so orbit the middle camera's view
        middle_index = len(cameras) // 2
        offsets = -VIEWING_DISTANCE / 2 * view_directions[middle_index : middle_index + 1]
        target = centres[middle_index] - offsets[0]

    azimuths = np.sort(np.arctan2(offsets[:, 0], -offsets[:, 2]))
    azimuth_gaps = np.diff(azimuths, append=azimuths[0] + 2 * np.pi)
    max_gap = azimuth_gaps.max()
    phases = np.linspace(0, 2 * np.pi, _count_frames(seconds or _ORBIT_SECONDS, frame_rate), False)
    if max_gap < _MAX_AZIMUTH_GAP:
        angles = np.arctan2(offsets[0, 0], -offsets[0, 2]) + phases
    else:
        amplitude = max(_MIN_AMPLITUDE, 0.9 * (np.pi - max_gap / 2))
        angles = azimuths[azimuth_gaps.argmax()] + max_gap / 2 + np.pi + amplitude * np.sin(phases)
    radius, height = np.median(np.hypot(offsets[:, 0], offsets[:, 2])), np.median(offsets[:, 1])
    radius = max(radius, 0.05 * abs(height))  # the azimuth is undefined at radius 0
    camera_offsets = np.column_stack(
        [radius * np.sin(angles), height + 0 * angles, -radius * np.cos(angles)]
    )
    return [
        upright_from_world.compute_inverse().transform_pose(look_at(target + camera_offset, target))
        for camera_offset in camera_offsets
    ]


def create_keyframe_trajectory(
    poses: Sequence[Rigid], frame_rate: float, seconds: float
) -> list[Rigid]:
    """Interpolate linearly between `poses`, which are equally spaced in time."""
    knots = np.arange(len(poses), dtype=float)
    return _unpack_poses(
        _resample_poses(_pack_poses(poses), knots, _count_frames(seconds, frame_rate))
    )


def _compute_arc_lengths(packed_poses: np.ndarray, viewing_distance: float) -> np.ndarray:
    """Return the cumulative view change in radians at each row of `packed_poses`."""
    pose_deltas = np.diff(packed_poses, axis=0)
    translation_angles = np.linalg.norm(pose_deltas[:, :3], axis=1) / viewing_distance
    return np.cumsum(
        [0, *(translation_angles + 2 * np.linalg.norm(pose_deltas[:, 3:], axis=1) + 1e-9)]
    )


def _append_segment(
    trajectory: np.ndarray, segment: np.ndarray, viewing_distance: float
) -> np.ndarray:
    """Append `segment` to `trajectory`, with a transition that stays near both.

    The transition backtracks along `trajectory` to `exit_row`, interpolates to `entry_row` of
    `segment`, and follows `segment` to its nearer end point.
    """
    trajectory_lengths = _compute_arc_lengths(trajectory, viewing_distance)
    segment_lengths = _compute_arc_lengths(segment, viewing_distance)
    exit_rows, entry_rows = (
        np.linspace(0, len(packed_poses) - 1, _MAX_TRANSITION_CANDIDATES).round().astype(int)
        for packed_poses in (trajectory, segment)
    )
    cosines = np.abs(trajectory[exit_rows, 3:] @ segment[entry_rows, 3:].T).clip(0, 1)
    centre_distances = cdist(trajectory[exit_rows, :3], segment[entry_rows, :3])
    distances = centre_distances / viewing_distance + 2 * np.arccos(cosines)
    retraced_lengths = trajectory_lengths[-1] - trajectory_lengths[exit_rows, None]
    lengths_to_end = np.minimum(segment_lengths, segment_lengths[-1] - segment_lengths)
    detour_lengths = retraced_lengths + lengths_to_end[entry_rows]
    best_transition = np.unravel_index(
        (detour_lengths + _OFF_PATH_COST * distances).argmin(), distances.shape
    )
    exit_row, entry_row = exit_rows[best_transition[0]], entry_rows[best_transition[1]]
    if 2 * segment_lengths[entry_row] > segment_lengths[-1]:
        segment, entry_row = segment[::-1], len(segment) - 1 - entry_row
    return _align_quaternion_signs(
        np.vstack([trajectory, trajectory[exit_row:-1][::-1], segment[entry_row:0:-1], segment])
    )


def _count_frames(seconds: float, frame_rate: float) -> int:
    return max(2, round(seconds * frame_rate))


def _pack_poses(poses: Sequence[Rigid]) -> np.ndarray:
    """Return (N, 7) centres and quaternions."""
    quats = Rotation.from_matrix([pose.rotation for pose in poses]).as_quat()
    return _align_quaternion_signs(
        np.column_stack([[pose.compute_inverse().translation for pose in poses], quats])
    )


def _align_quaternion_signs(packed_poses: np.ndarray) -> np.ndarray:
    """Negate quaternions in place, so that consecutive ones share a hemisphere for averaging."""
    quats = packed_poses[:, 3:]
    quats[1:] *= np.cumprod(np.copysign(1, (quats[1:] * quats[:-1]).sum(1)))[:, None]
    return packed_poses


def _unpack_poses(packed_poses: np.ndarray) -> list[Rigid]:
    rotations = Rotation.from_quat(packed_poses[:, 3:]).as_matrix()
    return [
        Rigid(rotation, -rotation @ packed_pose[:3])
        for rotation, packed_pose in zip(rotations, packed_poses, strict=True)
    ]


def _resample_poses(packed_poses: np.ndarray, knots: np.ndarray, frame_count: int) -> np.ndarray:
    sample_positions = np.linspace(knots[0], knots[-1], frame_count)
    return np.column_stack(
        [np.interp(sample_positions, knots, column) for column in packed_poses.T]
    )


def _smooth_poses(packed_poses: np.ndarray, sigma: float) -> np.ndarray:
    """Apply a Gaussian filter of `sigma` rows, with odd reflection to fix the end points."""
    padding = int(4 * sigma) + 1
    padded_poses = np.pad(packed_poses, ((padding, padding), (0, 0)), "reflect", reflect_type="odd")
    return gaussian_filter1d(padded_poses, sigma, axis=0)[padding:-padding]
