"""Selects the posed frames to train on."""

from __future__ import annotations

import numpy as np
from scipy.ndimage import median_filter

from videolifter.scene.reconstruction import SparseReconstruction

_DUPLICATE_ANGLE = np.radians(0.25)
# Rotation adds coverage but no parallax, so it has a lower weight than translation.
_ROTATION_WEIGHT = 0.3
_SHARPNESS_WEIGHT = 4.0


def select_frames(reconstruction: SparseReconstruction, max_count: int) -> list[int]:
    """Return at most `max_count` ascending indices into `reconstruction.cameras`.

    The trajectory is split into segments of equal view change, and a sharp frame near the centre of
    each is selected. Near-duplicate frames share a segment regardless of `max_count`.
    """
    view_change = _accumulate_view_change(reconstruction)
    segment_starts = _find_segment_starts(view_change, _DUPLICATE_ANGLE)
    min_length, max_length = _DUPLICATE_ANGLE, view_change[-1] + 1
    if len(segment_starts) > max_count:
        for _ in range(30):
            segment_length = np.sqrt(min_length * max_length)
            if len(_find_segment_starts(view_change, segment_length)) > max_count:
                min_length = segment_length
            else:
                max_length = segment_length
        segment_starts = _find_segment_starts(view_change, max_length)
    relative_sharpness = compute_relative_sharpness(reconstruction)
    selected_indices = []
    for segment in np.split(np.arange(len(view_change)), segment_starts[1:]):
        centre_offsets = (view_change[segment] - view_change[segment].mean()) / min_length
        scores = _SHARPNESS_WEIGHT * relative_sharpness[segment] - np.square(centre_offsets)
        selected_indices.append(int(segment[scores.argmax()]))
    return selected_indices[:max_count]


def compute_relative_sharpness(reconstruction: SparseReconstruction) -> np.ndarray:
    """Return each frame's sharpness over the median of its neighbours, which are similar."""
    local_median = median_filter(reconstruction.sharpness, 15, mode="nearest")
    return np.asarray(reconstruction.sharpness / (local_median + 1e-9))


def _accumulate_view_change(reconstruction: SparseReconstruction) -> np.ndarray:
    """Return the cumulative view change in radians at each frame, ignoring small jitter."""
    cameras, points = reconstruction.cameras, reconstruction.points
    view_change = np.zeros(len(cameras))
    anchor_index = 0
    for index, (camera, observations) in enumerate(
        zip(cameras, reconstruction.observations, strict=True)
    ):
        visible_points = points[observations.point_ids] if len(observations.point_ids) else points
        depth = np.quantile(np.linalg.norm(visible_points - camera.centre, axis=1), 0.3)
        anchor_camera = cameras[anchor_index]
        cosine = (
            np.sum(camera.cam_from_world.rotation * anchor_camera.cam_from_world.rotation) - 1
        ) / 2
        change_radians = np.linalg.norm(camera.centre - anchor_camera.centre) / depth
        change_radians += _ROTATION_WEIGHT * np.arccos(np.clip(cosine, -1, 1))
        view_change[index] = view_change[anchor_index]
        if change_radians > _DUPLICATE_ANGLE:
            view_change[index] += change_radians
            anchor_index = index
    return view_change


def _find_segment_starts(view_change: np.ndarray, segment_length: float) -> np.ndarray:
    """Return the first index of each non-empty segment of `segment_length` radians."""
    return np.unique(view_change // segment_length, return_index=True)[1]
