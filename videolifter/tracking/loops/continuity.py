"""Motion continuity tests, which reject poses that result from perceptual aliasing."""

from __future__ import annotations

import numpy as np
from scipy.ndimage import maximum_filter1d
from scipy.spatial.transform import Rotation

from videolifter.tracking.estimators.pose_graph import Sim3Poses

# A step may be this many times as fast as the fastest one in a window around it, plus a margin in
# scene depths and in radians.
_MAX_SPEED_RATIO, _WINDOW_SIZE = 3, 9
_STEP_MARGIN = np.array([0.5, np.radians(60)])


def is_motion_continuous(poses: Sim3Poses, frame_ids: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return whether the speed is plausible, for each step of `frame_ids` that changes `labels`.

    `frame_ids` are in time order.
    """
    # Only the steps around the boundaries matter, and the trajectory may be very long.
    boundaries = np.flatnonzero(labels[:-1] != labels[1:])
    if len(boundaries):
        window = slice(max(0, boundaries[0] - _WINDOW_SIZE), boundaries[-1] + _WINDOW_SIZE + 2)
        frame_ids, labels = frame_ids[window], labels[window]
    previous_ids, next_ids = frame_ids[:-1], frame_ids[1:]
    rotations = poses.rotations[next_ids] @ poses.rotations[previous_ids].transpose(0, 2, 1)
    distances = np.linalg.norm(poses.centres[next_ids] - poses.centres[previous_ids], axis=1)
    depths = np.maximum(poses.depths[previous_ids], poses.depths[next_ids])
    steps = np.stack([distances / depths, Rotation.from_matrix(rotations).magnitude()], 1)
    is_boundary, intervals = labels[:-1] != labels[1:], (next_ids - previous_ids)[:, None]
    speeds = maximum_filter1d(steps / intervals * ~is_boundary[:, None], _WINDOW_SIZE, 0)
    return (steps < _MAX_SPEED_RATIO * speeds * intervals + _STEP_MARGIN).all(1)[is_boundary]


def sum_boundary_accelerations(
    poses: Sim3Poses, frame_ids: np.ndarray, labels: np.ndarray
) -> float:
    """Sum the velocity changes into and out of the steps of `frame_ids` that change `labels`."""
    velocities = np.diff(poses.centres[frame_ids], axis=0) / np.diff(frame_ids)[:, None]
    accelerations = (
        np.linalg.norm(np.diff(velocities, axis=0), axis=1) / poses.depths[frame_ids[1:-1]]
    )
    is_boundary = labels[:-1] != labels[1:]
    return float(accelerations[is_boundary[:-1] | is_boundary[1:]].sum())
