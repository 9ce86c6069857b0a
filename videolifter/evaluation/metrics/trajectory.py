"""Errors of a camera path against a reference: evo's ATE and RPE, and CameraCtrl's errors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from scipy.spatial.transform import Rotation

from videolifter.evaluation.metrics.interpolation import fill_missing_poses
from videolifter.geometry import Camera, Rigid, Similarity

MIN_POSE_COUNT = 3

_ROUNDING_TOLERANCE = 2e-6  # the position error of a purely rotating camera at six decimals


@dataclass(frozen=True, eq=False)
class AlignedTrajectories:
    """(N, 4, 4) `world_from_cam` of the common frames, in the reference's coordinates."""

    estimate: np.ndarray
    reference: np.ndarray
    is_posed: np.ndarray
    """(N,) False where the estimate has no pose, and holds an interpolated one."""


def align_trajectories(
    cameras: Sequence[Camera], reference: Mapping[int, Rigid], unposed_indices: Iterable[int] = ()
) -> AlignedTrajectories | None:
    """Align `cameras` to `reference` by a least-squares similarity transform.

    Return None for fewer than `MIN_POSE_COUNT` pairs, or if `reference` has no translation.
    """
    poses = {camera.index: camera.cam_from_world for camera in cameras if camera.index in reference}
    if len(poses) < MIN_POSE_COUNT or not has_translation([reference[index] for index in poses]):
        return None
    indices = sorted({*poses, *unposed_indices} & reference.keys())
    return align_poses(
        [poses.get(index) for index in indices], [reference[index] for index in indices]
    )


def align_poses(
    estimate: Sequence[Rigid | None], reference: Sequence[Rigid]
) -> AlignedTrajectories:
    """Align pairs of `cam_from_world`. If either path does not translate, the scale stays 1."""
    filled_poses, is_posed = fill_missing_poses(estimate)
    estimated_centres, reference_centres = (
        _get_centres(filled_poses)[is_posed],
        _get_centres(reference)[is_posed],
    )
    reference_from_estimate = Similarity(
        translation=reference_centres.mean(0) - estimated_centres.mean(0)
    )
    if has_translation(filled_poses) and has_translation(list(compress(reference, is_posed))):
        # Unlike evo's fit, this one accepts collinear centres. The roll about their line is then
        # arbitrary, which changes neither ATE nor RPE.
        reference_from_estimate = Similarity.fit_to_points(estimated_centres, reference_centres)
    return AlignedTrajectories(
        _get_world_from_cams([*map(reference_from_estimate.transform_pose, filled_poses)]),
        _get_world_from_cams(reference),
        is_posed,
    )


def penalise_missing_poses(errors: np.ndarray, is_measured: np.ndarray) -> np.ndarray:
    """Return `errors`, with the maximum measured error as the lower bound of unmeasured ones."""
    return np.where(is_measured, errors, np.maximum(errors, errors[is_measured].max(initial=0)))


def has_translation(poses: Sequence[Rigid]) -> bool:
    centres = _get_centres(poses)
    return bool(
        np.ptp(centres, axis=0).max() > _ROUNDING_TOLERANCE * min(10, 1 + np.abs(centres).max())
    )


def compute_trajectory_errors(
    trajectories: AlignedTrajectories, unit_norm: bool
) -> dict[str, float]:
    """Return ATE and RPE in the reference's unit, or normalised as in the paper if `unit_norm`."""
    from evo.core import metrics
    from evo.core.trajectory import PosePath3D

    evo_paths = (
        PosePath3D(poses_se3=list(trajectories.reference)),
        PosePath3D(poses_se3=list(trajectories.estimate)),
    )

    def compute_statistic(metric: metrics.PE, statistic: str) -> float:
        metric.process_data(evo_paths)
        is_posed = trajectories.is_posed
        is_measured = is_posed[1:] & is_posed[:-1] if isinstance(metric, metrics.RPE) else is_posed
        metric.error = penalise_missing_poses(metric.error, is_measured)
        return float(metric.get_statistic(metrics.StatisticsType(statistic)))

    relations, rpe_statistic = metrics.PoseRelation, "mean" if unit_norm else "rmse"
    ate = compute_statistic(metrics.APE(relations.translation_part), "rmse")
    rpe = compute_statistic(metrics.RPE(relations.translation_part), rpe_statistic)
    positions = trajectories.reference[:, :3, 3]
    reference_norm = float(np.linalg.norm(positions - positions.mean(0))) or np.nan
    return {
        "ate": ate / reference_norm if unit_norm else ate,
        "ate_percent": 100 * ate * len(positions) ** 0.5 / reference_norm,
        "rpe_translation": 100 * rpe / reference_norm if unit_norm else rpe,
        "rpe_degrees": compute_statistic(metrics.RPE(relations.rotation_angle_deg), rpe_statistic),
        "poses_compared": int(trajectories.is_posed.sum()),
    }


def compute_camera_control_errors(
    estimate: Sequence[Rigid | None], reference: Sequence[Rigid]
) -> dict[str, float]:
    """Return RotErr and TransErr (He et al., 2024) of `cam_from_world` pairs, summed over frames.

    Both paths are taken as camera to world, with their first posed camera as the world. A
    translation error is NaN where the reference does not translate and so defines no scale.
    """
    filled_poses, is_posed = fill_missing_poses(estimate)
    first_index = int(is_posed.argmax())
    actual, expected = (
        poses[first_index].as_matrix() @ _get_world_from_cams(poses)
        for poses in (filled_poses, reference)
    )
    rotation_errors = Rotation.from_matrix(actual[:, :3, :3] @ expected[:, :3, :3].mT).magnitude()
    rotation_errors = penalise_missing_poses(rotation_errors, is_posed)
    actual_centres, expected_centres = (
        actual[:, :3, 3] * has_translation(filled_poses),
        expected[:, :3, 3] * has_translation(reference),
    )
    actual_distances, expected_distances = (
        np.linalg.norm(centres[is_posed], axis=1) for centres in (actual_centres, expected_centres)
    )
    first_step_scale = path_scale = 1.0 if not actual_distances.any() else np.nan
    if actual_distances.any() and expected_distances.any():
        first_step_scale = path_scale = expected_distances.max() / actual_distances.max()
        # The paper scales by the first step, which is zero for an initially static camera.
        has_moved = (actual_distances > 1e-4 * actual_distances.max()) & (
            expected_distances > 1e-4 * expected_distances.max()
        )
        if has_moved.any():
            first_step_scale = expected_distances[has_moved][0] / actual_distances[has_moved][0]
    translation_errors, path_scaled_errors = (
        penalise_missing_poses(
            np.linalg.norm(factor * actual_centres - expected_centres, axis=1), is_posed
        )
        for factor in (first_step_scale, path_scale)
    )
    return {
        "rot_err": float(rotation_errors.sum()),
        "rot_err_mean_degrees": float(np.degrees(rotation_errors.mean())),
        "trans_err": float(translation_errors.sum()),
        "trans_err_squared": float(np.square(translation_errors).sum()),
        "trans_err_normalised": float(
            path_scaled_errors.sum() / (np.linalg.norm(expected_centres, axis=1).max() or 1)
        ),
        "first_step_scale": float(first_step_scale),
        "whole_path_scale": float(path_scale),
    }


def _get_world_from_cams(poses: Sequence[Rigid]) -> np.ndarray:
    """Return (N, 4, 4) `world_from_cam` matrices."""
    return np.array([pose.compute_inverse().as_matrix() for pose in poses])


def _get_centres(poses: Sequence[Rigid]) -> np.ndarray:
    return _get_world_from_cams(poses)[:, :3, 3]
