"""Propagates the training cameras' corrections to the other frames and to the sparse points."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.interpolate import make_interp_spline

from videolifter.geometry import Similarity
from videolifter.scene.reconstruction import SparseReconstruction


def propagate_poses(
    reconstruction: SparseReconstruction,
    training_rows: Sequence[int],
    corrections: Sequence[Similarity],
) -> SparseReconstruction:
    """Return `reconstruction` with `corrections` interpolated over all cameras and points.

    `corrections` holds a `new_from_old` world transform for each of the `training_rows`, which
    index `reconstruction.cameras`.
    """
    matrices = np.array(
        [
            np.column_stack([correction.scale * correction.rotation, correction.translation])
            for correction in corrections
        ]
    )
    rows = np.arange(len(reconstruction.cameras)).clip(training_rows[0], training_rows[-1])
    spline = make_interp_spline(training_rows, matrices, k=min(1, len(training_rows) - 1))

    points, cameras = reconstruction.points, []
    point_sums, point_counts = points * 1e-9, np.full(len(points), 1e-9)
    for camera, observations, matrix in zip(
        reconstruction.cameras, reconstruction.observations, spline(rows), strict=True
    ):
        left_vectors, singular_values, right_vectors = np.linalg.svd(matrix[:, :3])
        scale, rotation = float(singular_values.mean()), left_vectors @ right_vectors
        # An interpolated matrix is not exactly a similarity. `correction` matches at the camera.
        translation = (matrix[:, :3] - scale * rotation) @ camera.centre + matrix[:, 3]
        correction = Similarity(scale, rotation, translation)
        cameras.append(
            replace(camera, cam_from_world=correction.transform_pose(camera.cam_from_world))
        )
        point_sums[observations.point_ids] += correction.transform_points(
            points[observations.point_ids]
        )
        point_counts[observations.point_ids] += 1
    return replace(reconstruction, cameras=cameras, points=point_sums / point_counts[:, None])
