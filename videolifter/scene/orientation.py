"""Estimates the up direction and the subject's position and distance from a reconstruction.

In a result's coordinates y points down, as in camera coordinates and as splat viewers expect.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from videolifter.geometry import Similarity
from videolifter.geometry.clipping import compute_near_plane
from videolifter.scene.reconstruction import SparseReconstruction

VIEWING_DISTANCE = 2.0
"""The median distance from a camera to the points at its image centre, after normalisation."""

_PITCH_PRIOR_WEIGHT = 0.01
_MAX_CAMERA_COUNT, _MAX_POINT_COUNT, _RANSAC_TRIALS = 200, 2000, 1500
_GROUND_TOLERANCE = 0.015  # of the viewing distance
_MIN_GROUND_FRACTION = 0.1
_MAX_EXTRA_ROLL = np.radians(3)
# Above this pitch, a floor viewed from above is indistinguishable from a wall viewed from below.
_MAX_PITCH = np.radians(60)


def orient_upright(reconstruction: SparseReconstruction) -> SparseReconstruction:
    """Return `reconstruction` with −y up, the subject at the origin, and camera 0 facing +z."""
    return transform_reconstruction(reconstruction, estimate_upright_transform(reconstruction))


def estimate_upright_transform(reconstruction: SparseReconstruction) -> Similarity:
    """Return the transform that `orient_upright` applies to `reconstruction`."""
    subject_centre, distance = find_subject(reconstruction)
    down = -estimate_up_vector(reconstruction)
    first_right = reconstruction.cameras[0].cam_from_world.rotation[0]
    forward = _normalise_vectors(np.cross(first_right, down))
    rotation = np.stack([np.cross(down, forward), down, forward])
    scale = VIEWING_DISTANCE / distance
    return Similarity(scale, rotation, -scale * rotation @ subject_centre)


def transform_reconstruction(
    reconstruction: SparseReconstruction, transform: Similarity
) -> SparseReconstruction:
    """Return `reconstruction` with `transform` applied to its cameras and points."""
    cameras = [
        replace(camera, cam_from_world=transform.transform_pose(camera.cam_from_world))
        for camera in reconstruction.cameras
    ]
    return replace(
        reconstruction, cameras=cameras, points=transform.transform_points(reconstruction.points)
    )


def find_subject(reconstruction: SparseReconstruction) -> tuple[np.ndarray, float]:
    """Return the centre of the look-at points of `reconstruction`, and their median distance."""
    cameras, look_at_points, distances = reconstruction.cameras, [], []
    stride = -(-len(cameras) // _MAX_CAMERA_COUNT)
    for camera, observations in zip(
        cameras[::stride], reconstruction.observations[::stride], strict=True
    ):
        points = reconstruction.points[observations.point_ids]
        camera_points = camera.cam_from_world.transform_points(points)
        x, y, z = camera_points.T
        radius = np.hypot(x, y)
        off_axis_angles = np.arctan2(radius, z)
        central_rows = np.argsort(off_axis_angles)[: 1 + len(points) // 5]
        if len(central_rows):
            distances.append(np.median(np.linalg.norm(camera_points[central_rows], axis=1)))
            look_at_points.append(camera.centre + distances[-1] * camera.cam_from_world.rotation[2])
    if not look_at_points:
        subject_centre = np.median(reconstruction.points, axis=0)
        return subject_centre, float(
            np.median([np.linalg.norm(camera.centre - subject_centre) for camera in cameras])
        )
    # In an orbit the look-at points surround the subject, so their mean is inside it.
    deviations = np.linalg.norm(look_at_points - np.median(look_at_points, axis=0), axis=1)
    inlier_points = np.array(look_at_points)[deviations <= np.quantile(deviations, 0.9)]
    return inlier_points.mean(0), float(np.median(distances))


def estimate_near_plane(reconstruction: SparseReconstruction) -> float:
    """Return the near clipping depth for rendering, in the unit of `reconstruction`."""
    return compute_near_plane(find_subject(reconstruction)[1])


def estimate_up_vector(reconstruction: SparseReconstruction) -> np.ndarray:
    """Return the direction most orthogonal to the cameras' x axes, since roll is usually small.

    Without yaw that leaves the pitch undetermined. A ground plane resolves it, if one is detected.
    """
    right_axes, down_axes, forward_axes = np.stack(
        [camera.cam_from_world.rotation for camera in reconstruction.cameras], 1
    )
    mean_up = _normalise_vectors(-down_axes.mean(0) - 1e-3 * forward_axes.mean(0))
    roll_matrix = right_axes.T @ right_axes / len(right_axes)
    up_vector = np.linalg.eigh(roll_matrix - _PITCH_PRIOR_WEIGHT * np.outer(mean_up, mean_up))[1][
        :, 0
    ]
    up_vector *= (
        np.sign(up_vector @ (-down_axes - 0.2 * forward_axes).mean(0)) or 1
    )  # cameras usually pitch downwards
    ground_normal = _estimate_ground_normal(reconstruction, up_vector, roll_matrix)
    return up_vector if ground_normal is None else ground_normal


def _estimate_ground_normal(
    reconstruction: SparseReconstruction, up_vector: np.ndarray, roll_matrix: np.ndarray
) -> np.ndarray | None:
    """Fit a plane below the cameras by RANSAC, with little more roll than `up_vector`."""
    rng = np.random.default_rng(0)
    points = rng.permutation(reconstruction.points)[:_MAX_POINT_COUNT]
    mean_centre = np.mean([camera.centre for camera in reconstruction.cameras], axis=0)
    tolerance = _GROUND_TOLERANCE * find_subject(reconstruction)[1]

    def compute_roll(normals: np.ndarray) -> np.ndarray:
        return np.sqrt(np.abs((normals @ roll_matrix * normals).sum(-1)))

    def is_plausible(normals: np.ndarray) -> np.ndarray:
        max_roll = compute_roll(up_vector) + _MAX_EXTRA_ROLL
        return (normals @ up_vector > np.cos(_MAX_PITCH)) & (compute_roll(normals) < max_roll)

    # The minimal sample is two points, since the plane also contains the cameras' principal x axis.
    start_points, end_points = points[rng.integers(len(points), size=(2, _RANSAC_TRIALS))]
    normals = _normalise_vectors(
        np.cross(end_points - start_points, np.linalg.eigh(roll_matrix)[1][:, 2])
    )
    normals *= np.sign(normals @ up_vector)[:, None]
    keep_mask = is_plausible(normals) & (
        ((mean_centre - start_points) * normals).sum(1) > 5 * tolerance
    )
    if not keep_mask.any():
        return None
    trial_heights = points @ normals[keep_mask].T - (start_points * normals)[keep_mask].sum(1)
    is_on_plane = np.abs(trial_heights) < tolerance
    inlier_mask = is_on_plane[:, is_on_plane.sum(0).argmax()]
    for _ in range(4):
        if inlier_mask.sum() < max(20, _MIN_GROUND_FRACTION * len(points)):
            return None
        centroid = points[inlier_mask].mean(0)
        _, extents, axes = np.linalg.svd(points[inlier_mask] - centroid, full_matrices=False)
        normal = axes[2] * np.sign(axes[2] @ up_vector)
        heights = (points - centroid) @ normal
        inlier_mask = np.abs(heights) < tolerance
    # A plane through a volume of points has as many just outside the tolerance; a surface has few.
    is_surface = inlier_mask.sum() > 0.7 * (np.abs(heights) < 3 * tolerance).sum()
    return normal if is_surface and extents[1] > 8 * extents[2] and is_plausible(normal) else None


def _normalise_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
