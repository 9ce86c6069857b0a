"""Robust absolute pose and two-view geometry from correspondences.

Rays are (N, 3) with z = 1, and tolerances on rays are in the same normalised image coordinates.
"""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np

from videolifter.geometry import Rigid
from videolifter.support.pycolmap_import import pycolmap
from videolifter.tracking.estimators.grouped_statistics import compute_upper_median

_UNIT_CAMERA = pycolmap.Camera(model="SIMPLE_PINHOLE", width=1, height=1, params=[1, 0, 0])


@dataclass(frozen=True, eq=False)
class PoseEstimate:
    """The result of RANSAC. On failure, the pose is the identity and there are no inliers."""

    pose: Rigid
    inlier_mask: np.ndarray

    @property
    def inlier_count(self) -> int:
        return int(self.inlier_mask.sum())

    def compute_median_distance(self, points: np.ndarray) -> float:
        """Return the median distance from the camera to the inliers among `points`."""
        camera_points = self.pose.transform_points(points[self.inlier_mask])
        return compute_upper_median(np.linalg.norm(camera_points, axis=1))


def estimate_absolute_pose(
    rays: np.ndarray, points: np.ndarray, tolerance: float, seed: int
) -> PoseEstimate:
    """Estimate `cam_from_world` of the camera that observes `points` along `rays` (PnP)."""
    ransac_options = _create_ransac_options(tolerance, seed, 2000)
    options = pycolmap.AbsolutePoseEstimationOptions(ransac=ransac_options)
    ransac_result = None
    if len(rays) >= 4:
        ransac_result = pycolmap.estimate_absolute_pose(rays[:, :2], points, _UNIT_CAMERA, options)
    # Inliers that all lie on one ray do not constrain the pose.
    if (
        ransac_result is not None
        and np.ptp(rays[ransac_result["inlier_mask"]], axis=0).max() < tolerance
    ):
        ransac_result = None
    return _convert_result(ransac_result, "cam_from_world", len(rays))


def estimate_relative_pose(
    first_rays: np.ndarray, second_rays: np.ndarray, tolerance: float, seed: int
) -> PoseEstimate:
    """Estimate `second_from_first` at unit baseline from `first_rays` and `second_rays`."""
    ransac_result = None
    if len(first_rays) >= 6:
        options = _create_ransac_options(tolerance, seed, 300)
        ransac_result = pycolmap.estimate_relative_pose(
            _UNIT_CAMERA, first_rays[:, :2], _UNIT_CAMERA, second_rays[:, :2], options
        )
    return _convert_result(ransac_result, "cam2_from_cam1", len(first_rays))


def estimate_rotation(
    first_rays: np.ndarray, second_rays: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the best rotation from `first_rays` to `second_rays`, and the residual angles."""
    first_rays, second_rays = normalise_vectors(first_rays), normalise_vectors(second_rays)
    weights = np.ones(len(first_rays))
    for _ in range(6):
        left_vectors, _, right_vectors = np.linalg.svd((second_rays.T * weights) @ first_rays)
        rotation = (
            left_vectors * [1, 1, np.linalg.det(left_vectors @ right_vectors)] @ right_vectors
        )
        angles = np.linalg.norm(first_rays @ rotation.T - second_rays, axis=1)
        weights = 1 / (np.square(angles) + compute_upper_median(angles) ** 2 + 1e-12)
    return rotation, angles


def estimate_fundamental_matrix(
    first_pixels: np.ndarray, second_pixels: np.ndarray, tolerance: float, is_sorted: bool
) -> tuple[np.ndarray | None, np.ndarray]:
    """Return the fundamental matrix of (N, 2) `first_pixels` and `second_pixels`, and inliers.

    If `is_sorted`, the correspondences are in descending order of quality and PROSAC is used.
    """
    method = cv2.USAC_PROSAC if is_sorted else cv2.USAC_DEFAULT
    try:
        matrix, inlier_mask = cv2.findFundamentalMat(
            first_pixels, second_pixels, method, tolerance, 0.999, 1000
        )
    except cv2.error:
        # USAC fails an internal assertion on some planar scenes.
        matrix, inlier_mask = cv2.findFundamentalMat(
            first_pixels, second_pixels, cv2.FM_RANSAC, tolerance, 0.999, 1000
        )
    if matrix is None or matrix.shape != (3, 3):
        return None, np.zeros(len(first_pixels), bool)
    return matrix, inlier_mask.ravel() > 0


def compute_epipolar_errors(
    first_rays: np.ndarray, second_rays: np.ndarray, second_from_first: Rigid
) -> np.ndarray:
    x, y, z = second_from_first.translation
    essential_matrix = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]]) @ second_from_first.rotation
    return compute_sampson_errors(first_rays, second_rays, essential_matrix)


def compute_sampson_errors(
    first_points: np.ndarray, second_points: np.ndarray, fundamental_matrix: np.ndarray
) -> np.ndarray:
    second_lines, first_lines = (
        first_points @ fundamental_matrix.T,
        second_points @ fundamental_matrix,
    )
    gradient_norm = np.sqrt(
        np.square(second_lines[:, :2]).sum(1) + np.square(first_lines[:, :2]).sum(1)
    )
    return np.abs((second_points * second_lines).sum(1)) / (gradient_norm + 1e-18)


def compute_angular_errors(
    first_directions: np.ndarray, second_directions: np.ndarray
) -> np.ndarray:
    """Return the chord lengths between (N, 3) directions, which approximate small angles."""
    return np.linalg.norm(
        normalise_vectors(first_directions) - normalise_vectors(second_directions), axis=1
    )


def normalise_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def _create_ransac_options(tolerance: float, seed: int, max_trials: int) -> pycolmap.RANSACOptions:
    return pycolmap.RANSACOptions(
        max_error=tolerance, confidence=0.999, min_num_trials=20, max_num_trials=max_trials,
        random_seed=seed % 2**31,
    )  # fmt: skip


def _convert_result(
    ransac_result: dict | None, pose_key: str, correspondence_count: int
) -> PoseEstimate:
    if ransac_result is None:
        return PoseEstimate(Rigid(), np.zeros(correspondence_count, bool))
    pose = Rigid.from_matrix(ransac_result[pose_key].matrix())
    return PoseEstimate(pose, np.asarray(ransac_result["inlier_mask"], bool))
