"""Fits the scale factor from a reconstruction's units to metres."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from videolifter.errors import VideoLifterError
from videolifter.progress import Note, NoteCallback
from videolifter.scene.orientation import find_subject
from videolifter.scene.reconstruction import SparseReconstruction

_MIN_DEPTH_COUNT = 20
_OUTLIER_THRESHOLD = 5  # times the median residual
_MAX_DISAGREEMENT = 0.25
_MIN_BASELINE, _MIN_RELIABLE_BASELINE = 0.005, 0.1  # of the viewing distance


class DepthFit(NamedTuple):
    factor: float
    frames: int
    disagreement: float
    """The median relative difference between the two depths, once scaled."""


def fit_l1_factor(depths: np.ndarray, metric_depths: np.ndarray) -> float:
    """Minimise Σ |factor × depth − metric|, which is Σ depth × |factor − metric / depth|."""
    return float(np.quantile(metric_depths / depths, 0.5, weights=depths, method="inverted_cdf"))


def fit_depth_scale(
    reconstruction: SparseReconstruction,
    depth_maps: Iterable[tuple[int, np.ndarray]],
    on_note: NoteCallback,
) -> DepthFit:
    """Fit the scale factor to `depth_maps`: pairs of a camera index and its metric depth map."""
    depth_pairs = [
        depth_pair
        for camera_index, metric_depths in depth_maps
        if (depth_pair := _sample_depths(reconstruction, camera_index, metric_depths)).size
    ]
    if sum(depth_pair.shape[1] for depth_pair in depth_pairs) < _MIN_DEPTH_COUNT:
        raise VideoLifterError(
            f"The depth maps have fewer than {_MIN_DEPTH_COUNT} valid values at tracked points. "
            "Check that they belong to these frames, or set the scale with --camera-distance.",
            "invalid_depth",
        )
    # Distant points would dominate the fit, and have the largest errors in every depth source.
    depths, metric_depths = np.hstack(
        [depth_pair[:, depth_pair[0] <= np.median(depth_pair[0])] for depth_pair in depth_pairs]
    )
    # One-sided outliers bias even a median, so the fit is repeated without them.
    residuals = np.abs(np.log(fit_l1_factor(depths, metric_depths) * depths / metric_depths))
    is_inlier = residuals <= _OUTLIER_THRESHOLD * np.median(residuals)
    factor = fit_l1_factor(depths[is_inlier], metric_depths[is_inlier])
    depths, metric_depths = np.hstack(depth_pairs)
    disagreement = float(np.median(np.abs(factor * depths / metric_depths - 1)))
    if disagreement > _MAX_DISAGREEMENT:
        on_note(
            Note(
                f"The metric depth and the scene typically differ by {disagreement:.0%}, so the "
                "scale is unreliable. It must be depth, not disparity, and belong to these frames.",
                "scale_uncertain",
            )
        )
    return DepthFit(factor, len(depth_pairs), disagreement)


def _sample_depths(
    reconstruction: SparseReconstruction, camera_index: int, metric_depths: np.ndarray
) -> np.ndarray:
    """Return (2, M): the depths of a frame's points, and the map's values at their pixels."""
    camera = reconstruction.cameras[camera_index]
    observations = reconstruction.observations[camera_index]
    depths = camera.cam_from_world.transform_points(reconstruction.points[observations.point_ids])[
        :, 2
    ]
    normalised_pixels = observations.pixels / (camera.intrinsics.width, camera.intrinsics.height)
    columns, rows = (normalised_pixels.clip(0, 1 - 1e-9) * metric_depths.shape[::-1]).astype(int).T
    depth_pair = np.stack([depths, metric_depths[rows, columns]])
    return depth_pair[:, (np.isfinite(depth_pair) & (depth_pair > 0)).all(0)]


def fit_distance_scale(
    reconstruction: SparseReconstruction,
    camera_distance: tuple[int, int, float],
    on_note: NoteCallback,
) -> float:
    """Return the factor for `camera_distance`: two frame indices and their metric distance."""
    *frame_indices, distance_metres = camera_distance
    centres = [reconstruction.get_camera(int(index)).centre for index in frame_indices]
    baseline = float(np.linalg.norm(centres[0] - centres[1]))
    viewing_distance = find_subject(reconstruction)[1]
    message_prefix = "Frames {} and {} were captured from".format(*frame_indices)
    if baseline < _MIN_BASELINE * viewing_distance:
        raise VideoLifterError(
            f"{message_prefix} the same position. "
            "Set camera_distance to two frames with a longer baseline.",
            "scale_undetermined",
        )
    if baseline < _MIN_RELIABLE_BASELINE * viewing_distance:
        on_note(
            Note(
                f"{message_prefix} nearby positions. "
                "A longer baseline would give a more accurate scale.",
                "scale_uncertain",
            )
        )
    return distance_metres / baseline
