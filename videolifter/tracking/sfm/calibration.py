"""Initial estimates of the intrinsics and the measurement noise, before any pose is known."""

from __future__ import annotations

import numpy as np

from videolifter.geometry import Intrinsics
from videolifter.tracking.estimators.intrinsics_prior import IntrinsicsPrior
from videolifter.tracking.estimators.robust_pose import (
    compute_sampson_errors,
    estimate_fundamental_matrix,
)
from videolifter.tracking.frontend.feature_database import FeatureDatabase
from videolifter.tracking.frontend.tracks import Tracks

# Focal lengths are in units of the longer image side.
_TYPICAL_FOCAL = 0.85
_FOCAL_CANDIDATES = np.geomspace(0.3, 3, 80)
_MAX_PAIR_COUNT, _MIN_SHARED_TRACKS = 40, 40


def initialise_intrinsics(
    input_size: tuple[int, int],
    database: FeatureDatabase,
    tracks: Tracks,
    known_focal: float | None,
) -> tuple[IntrinsicsPrior, float]:
    """Return the intrinsics prior and the median epipolar error, in the pixels of `database`.

    `known_focal` is in the pixels of `input_size`. If it is None, the focal length is estimated.
    """
    matrices, errors = _sample_fundamental_matrices(database, tracks)
    focal = max(input_size) * _estimate_focal(matrices) if known_focal is None else known_focal
    intrinsics = Intrinsics.centred(*input_size, float(focal)).resized(*database.size)
    prior = IntrinsicsPrior.from_intrinsics(intrinsics, is_focal_known=known_focal is not None)
    # A low quantile measures the noise, since the other pairs may contain moving objects.
    return prior, float(np.quantile(errors, 0.15)) if errors else np.inf


def _sample_fundamental_matrices(
    database: FeatureDatabase, tracks: Tracks
) -> tuple[np.ndarray, list[float]]:
    """Return (M, 3, 3) matrices of a sample of keyframe pairs, and their median pixel errors."""
    keyframe_ids, longer_side = list(database.features), max(database.size)
    image_centre = np.array(database.size) / 2
    pairs = list(zip(keyframe_ids, keyframe_ids[2:], strict=False))
    matrices, errors = [], []
    for pair in pairs[:: len(pairs) // _MAX_PAIR_COUNT + 1]:
        first_points, second_points = (
            np.c_[(tracks.pixels[rows] - image_centre) / longer_side, np.ones(len(rows))]
            for rows in tracks.get_shared_rows(*pair)
        )
        if len(first_points) < _MIN_SHARED_TRACKS:
            continue
        matrix, inlier_mask = estimate_fundamental_matrix(
            first_points[:, :2], second_points[:, :2], 1 / longer_side, is_sorted=False
        )
        if matrix is not None and inlier_mask.any():
            matrices.append(matrix)
            inlier_errors = compute_sampson_errors(first_points, second_points, matrix)[inlier_mask]
            errors.append(longer_side * np.median(inlier_errors))
    return np.reshape(matrices, (-1, 3, 3)), errors


def _estimate_focal(matrices: np.ndarray) -> float:
    """Return the focal length that makes the fundamental `matrices` most nearly essential.

    An essential matrix has two equal singular values (Mendonça and Cipolla, 1999).
    """
    scales = np.stack([_FOCAL_CANDIDATES, _FOCAL_CANDIDATES, np.ones_like(_FOCAL_CANDIDATES)], 1)
    essentials = matrices[:, None] * scales[:, None] * scales[..., None]
    singular_values = np.linalg.svd(essentials, compute_uv=False)
    costs = np.log(1.01 - singular_values[..., 1] / singular_values[..., 0]).sum(0)
    # Pure translation fits any focal length, and then this prior determines the result.
    prior_costs = np.square(np.log(_FOCAL_CANDIDATES / _TYPICAL_FOCAL)) * (2 + 0.3 * len(matrices))
    return float(_FOCAL_CANDIDATES[np.argmin(costs + prior_costs)])
