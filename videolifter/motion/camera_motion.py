"""Fits camera motion in a static world to point tracks, and computes each track's residual.

Image lengths are fractions of the longer side. Rotations are relative to the first frame's camera.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import cv2
import numpy as np
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

DEFAULT_FOCAL = 0.9
NOISE = 0.001

_DIFFERENCE_STEP = 1e-7
_MAX_POINTS = 160
_MAX_EVALUATIONS = 20
_FOCAL_PRIOR_WEIGHT, _ASPECT_PRIOR_WEIGHT, _ZOOM_PRIOR_WEIGHT = 2 * NOISE, 10 * NOISE, 20 * NOISE


@dataclass(frozen=True, eq=False)
class CameraMotion:
    """The camera's motion from the first frame to each of V later frames."""

    focal: float
    rotations: np.ndarray
    """(V, 3) rotation vectors."""
    log_zooms: np.ndarray
    """(V,)"""
    translations: np.ndarray
    """(V, 3) in any unit, or (V, 0) for a camera that does not translate."""
    aspect_ratio: float = 1.0
    """fy / fx. Video models are often trained on frames that were resized anisotropically."""

    def compute_errors(self, points: np.ndarray) -> np.ndarray:
        """Return (V, N, 2) reprojection errors of (V + 1, N, 2) `points`; 0 for lost points."""
        return np.moveaxis(_compute_batch_errors(points, [self])[0], 1, 2)

    def compute_residuals(self, points: np.ndarray) -> np.ndarray:
        """Return the (N,) largest reprojection error of each of `points`."""
        return np.linalg.norm(self.compute_errors(points), axis=2).max(0)

    def compute_homography(self, image_size: np.ndarray) -> np.ndarray:
        """Return the homography at infinity from the first frame to the last, at `image_size`."""
        calibration_matrices = np.tile(np.eye(3), (2, 1, 1))
        zooms = np.exp([0, self.log_zooms[-1]])
        calibration_matrices[:, :2] *= self.focal * image_size.max() * zooms[:, None, None]
        calibration_matrices[:, 1] *= self.aspect_ratio
        calibration_matrices[:, :2, 2] = image_size / 2 - 0.5
        rotation = Rotation.from_rotvec(self.rotations[-1]).as_matrix()
        return calibration_matrices[1] @ rotation @ np.linalg.inv(calibration_matrices[0])


def fit_rotation(points: np.ndarray, intrinsics: tuple[float, float] | None = None) -> CameraMotion:
    """Fit pan, tilt, roll and zoom to `points`. `intrinsics` fixes focal and aspect ratio."""
    focal, aspect_ratio = intrinsics or (DEFAULT_FOCAL, 1.0)
    first_points, *later_points = points / (1, aspect_ratio)
    rotations, log_zooms = zip(
        *(
            _estimate_rotation_and_zoom(first_points, target_points, focal)
            for target_points in later_points
        ),
        strict=True,
    )
    translations = np.zeros((len(rotations), 0))
    initial_motion = CameraMotion(
        focal, np.array(rotations), np.array(log_zooms), translations, aspect_ratio
    )
    residuals = initial_motion.compute_residuals(points)
    is_inlier = residuals < max(10 * NOISE, 3 * np.quantile(residuals, 0.25))
    return _refine_motion(initial_motion, points[:, is_inlier], intrinsics is None)


def fit_general_motion(points: np.ndarray, rotation_motion: CameraMotion) -> CameraMotion:
    """Fit rotation and translation to `points`, refining the two best initial candidates."""
    time_fractions = np.linspace(0, 1, len(points))[1:, None]
    base_motion = CameraMotion(
        DEFAULT_FOCAL,
        rotation_motion.rotations,
        0 * rotation_motion.log_zooms,
        rotation_motion.translations,
    )
    rotations = rotation_motion.rotations * rotation_motion.focal / DEFAULT_FOCAL
    rotations[:, 2] = rotation_motion.rotations[:, 2]
    candidates = [
        replace(
            base_motion,
            rotations=rotations - time_fractions * rotations[-1] * rotation_reduction,
            translations=time_fractions * direction,
        )
        for rotation_reduction in (0, 1)
        for direction in (*np.eye(3), *-np.eye(3))
    ]
    first_points, last_points = _select_common_points(points[0], points[-1])
    calibration_matrix, essential_matrix = np.diag([DEFAULT_FOCAL, DEFAULT_FOCAL, 1]), None
    if len(first_points) > 5:
        essential_matrix, _ = cv2.findEssentialMat(
            first_points, last_points, calibration_matrix, cv2.RANSAC, 0.99, 2 * NOISE, 200
        )
    if essential_matrix is not None:
        *rotation_matrices, direction = cv2.decomposeEssentialMat(essential_matrix[:3])
        candidates += [
            replace(
                base_motion,
                rotations=rotations + time_fractions * (rotation - rotations[-1]),
                translations=time_fractions * translation,
            )
            for rotation in Rotation.from_matrix(rotation_matrices).as_rotvec()
            for translation in (direction.T, -direction.T)
        ]

    def compute_cost(motion: CameraMotion) -> float:
        return float(np.log1p(np.square(motion.compute_residuals(points) / NOISE)).sum())

    best_candidates = sorted(candidates, key=compute_cost)[:2]
    refined_motions = [_refine_motion(candidate, points, True) for candidate in best_candidates]
    return min(refined_motions, key=compute_cost)


def _estimate_rotation_and_zoom(
    source_points: np.ndarray, target_points: np.ndarray, focal: float
) -> tuple[np.ndarray, float]:
    """Return the rotation vector and log zoom from `source_points` to `target_points`.

    Only the inliers of their homography are used.
    """
    source_points, target_points = _select_common_points(source_points, target_points)
    if len(source_points) < 4:
        return np.zeros(3), 0.0
    _, inlier_mask = cv2.findHomography(
        source_points, target_points, cv2.RANSAC, 3 * NOISE, maxIters=200
    )
    if inlier_mask is not None and inlier_mask.sum() >= 4:
        source_points, target_points = (
            source_points[inlier_mask.ravel() > 0],
            target_points[inlier_mask.ravel() > 0],
        )
    log_zoom = 0.0
    for _ in range(3):
        rays = (
            _compute_rays(target_points, focal * np.exp(log_zoom)),
            _compute_rays(source_points, focal),
        )
        target_bearings, source_bearings = (
            ray / np.linalg.norm(ray, axis=1, keepdims=True) for ray in rays
        )
        variance_ratio = (target_bearings.var(0).sum() + 1e-12) / (
            source_bearings.var(0).sum() + 1e-12
        )
        log_zoom += np.log(variance_ratio) / 2
    return Rotation.align_vectors(target_bearings, source_bearings)[0].as_rotvec(), log_zoom


def _refine_motion(
    initial_motion: CameraMotion, points: np.ndarray, refine_intrinsics: bool
) -> CameraMotion:
    """Refine `initial_motion` by robust least squares on a subsample of `points`."""
    points = points[:, :: -(-points.shape[1] // _MAX_POINTS)]

    def unpack_parameters(parameters: np.ndarray) -> CameraMotion:
        view_parameters = parameters[2:].reshape(len(initial_motion.rotations), -1)
        focal, aspect_ratio = initial_motion.focal, initial_motion.aspect_ratio
        if refine_intrinsics:
            log_factors = parameters[:2].clip((-1.5, -0.7), (2, 0.7))
            focal, aspect_ratio = (DEFAULT_FOCAL, 1) * np.exp(log_factors)
        return CameraMotion(
            focal,
            view_parameters[:, :3] / (focal, focal, 1),
            view_parameters[:, 3],
            view_parameters[:, 4:],
            aspect_ratio,
        )

    def compute_residual_rows(parameter_rows: np.ndarray) -> np.ndarray:
        motions = list(map(unpack_parameters, parameter_rows))
        errors = _compute_batch_errors(points, motions).reshape(len(parameter_rows), -1)
        intrinsics_priors = parameter_rows[:, :2] * (_FOCAL_PRIOR_WEIGHT, _ASPECT_PRIOR_WEIGHT)
        zoom_priors = _ZOOM_PRIOR_WEIGHT * np.array([motion.log_zooms for motion in motions])
        return np.hstack([errors, intrinsics_priors, zoom_priors])

    def compute_jacobian(parameters: np.ndarray) -> np.ndarray:
        """Evaluate all finite differences in one batch, several times faster than SciPy's loop."""
        offsets = _DIFFERENCE_STEP * np.eye(len(parameters) + 1, len(parameters), -1)
        residual_rows = compute_residual_rows(parameters + offsets)
        return (residual_rows[1:] - residual_rows[0]).T / _DIFFERENCE_STEP

    # Pan and tilt are parameterised as image shifts, which are invariant to the focal length.
    rotations = initial_motion.rotations * (initial_motion.focal, initial_motion.focal, 1)
    view_parameters = np.column_stack(
        [rotations, initial_motion.log_zooms, initial_motion.translations]
    )
    parameters = np.append(
        np.log([initial_motion.focal / DEFAULT_FOCAL, initial_motion.aspect_ratio]), view_parameters
    )
    solution = least_squares(
        lambda parameters: compute_residual_rows(parameters[None])[0],
        parameters,
        compute_jacobian,
        loss="cauchy",
        f_scale=NOISE,
        ftol=3e-3,
        max_nfev=_MAX_EVALUATIONS,
    )
    return unpack_parameters(solution.x)


def _compute_batch_errors(points: np.ndarray, motions: list[CameraMotion]) -> np.ndarray:
    """Return the (V, 2, N) errors of each of `motions`, with `points` at least-squares depth."""
    points = np.ascontiguousarray(points.mT)
    is_visible = np.isfinite(points[1:, :1])
    focal_lengths = np.array(
        [(motion.focal, motion.focal * motion.aspect_ratio) for motion in motions]
    )
    focal_lengths = focal_lengths[:, None, :, None]
    zooms = np.exp([motion.log_zooms for motion in motions])[..., None, None]
    rotations = Rotation.from_rotvec(
        np.concatenate([motion.rotations for motion in motions])
    ).as_matrix()
    rotations = rotations.reshape(len(motions), -1, 3, 3)
    observed_rays = np.where(is_visible, points[1:], 0) / (focal_lengths * zooms)
    rays = rotations[..., :2] @ (points[0] / focal_lengths) + rotations[..., 2:]
    depths = rays[:, :, 2:]
    errors = is_visible * (rays[:, :, :2] - observed_rays * depths)
    if motions[0].translations.size:
        translations = np.array([motion.translations for motion in motions])[..., None]
        depth_derivatives = is_visible * (
            translations[:, :, :2] - observed_rays * translations[:, :, 2:]
        )
        squared_norms = np.square(depth_derivatives).sum((1, 2))
        inverse_depths = -(errors * depth_derivatives).sum((1, 2)) / (squared_norms + 1e-12)
        inverse_depths = inverse_depths.clip(0)  # points lie in front of the camera
        errors += inverse_depths[:, None, None] * depth_derivatives
        depths = depths + inverse_depths[:, None, None] * translations[:, :, 2:]
    return errors * (focal_lengths[:, :, :1] * zooms / depths.clip(0.3))


def _select_common_points(
    source_points: np.ndarray, target_points: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    is_visible = np.isfinite(target_points[:, 0])
    return source_points[is_visible], target_points[is_visible]


def _compute_rays(points: np.ndarray, focal: float) -> np.ndarray:
    return np.column_stack([points / focal, np.ones(len(points))])
