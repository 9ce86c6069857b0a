"""Estimates the similarity between two reconstructions across one gap in tracking.

The initial estimate is the prior's. Its depth then warps each boundary frame into the other's view,
which removes the perspective change that made tracking fail, so that optical flow can match points
across the gap. These matches refine the estimate or reject it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import cv2
import numpy as np
import torch
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from videolifter.capture import compute_reduced_size
from videolifter.capture.core.frame_source import FrameSource
from videolifter.geometry import Camera, Rigid, Similarity
from videolifter.priors.learned import PosingPrior
from videolifter.scene.reconstruction import SparseReconstruction
from videolifter.support.sampling import sample_bilinear
from videolifter.tracking.frontend.optical_flow import PyramidalFlow
from videolifter.tracking.frontend.patches import measure_patch_correlations

_MAX_IMAGE_SIDE = 640
_CONTEXT_FRAME_OFFSET = 3
"""The prior also receives the frame at this offset from the gap on each side, for parallax."""
_MAX_FOCAL_RATIO = 1.5
_MAX_DEPTH_CORRECTION, _OCCLUSION_DEPTH_RATIO = 1.5, 1.3
_REFINEMENT_ROUNDS = 3
_PATCH_SIZE, _MIN_CORRELATION = 15, 0.75
_FLOW = PyramidalFlow(_PATCH_SIZE, max_level=3, max_iterations=30, min_step=0.01)
_MAX_ROUND_TRIP_PIXELS = 1
_MAX_ERROR_PIXELS, _MIN_INLIER_COUNT, _MIN_INLIER_RATIO = 2.0, 30, 0.6
_MIN_MATCHED_FRACTION = 0.15
_LOG_SCALE_SIGMA = 0.05
"""Of the prior's scale, which is the only constraint if the two frames have no baseline."""


@dataclass(frozen=True, eq=False)
class _BoundaryFrame:
    """The frame on one side of the gap, in the coordinates of its own reconstruction."""

    camera: Camera
    grey: np.ndarray
    points: np.ndarray
    pixels: np.ndarray
    depth: np.ndarray
    """The prior's depth at the frame's size, corrected to agree with `points`."""
    scale: float
    """Converts the prior's unit of length to the reconstruction's."""


def align_across_gap(
    frame_source: FrameSource,
    prior: PosingPrior,
    target: SparseReconstruction,
    target_index: int,
    source: SparseReconstruction,
    source_index: int,
) -> Similarity | None:
    """Return `target_from_source` from the frames `target_index` and `source_index`, or None."""
    reduced_size = compute_reduced_size(frame_source.size, _MAX_IMAGE_SIDE)
    frame_indices = [
        target_index,
        source_index,
        _select_context_frame(target, target_index, source_index),
        _select_context_frame(source, source_index, target_index),
    ]
    frame_indices = list(dict.fromkeys(frame_indices))
    images = {
        frame.index: frame.pixels for frame in frame_source.iter_frames(reduced_size, frame_indices)
    }
    batch = torch.from_numpy(np.stack([images[index] for index in frame_indices]))
    prediction = prior.predict(batch.permute(0, 3, 1, 2) / 255)
    intrinsics = target.cameras[0].intrinsics
    focal_ratio = prediction.focal * intrinsics.width / intrinsics.fx
    if not 1 / _MAX_FOCAL_RATIO < focal_ratio < _MAX_FOCAL_RATIO:
        return None
    depths = prediction.depth.float().cpu().numpy()
    target_frame = _build_boundary_frame(target, target_index, images[target_index], depths[0])
    source_frame = _build_boundary_frame(source, source_index, images[source_index], depths[1])
    relative_pose = prediction.cam_from_world[0] @ prediction.cam_from_world[1].compute_inverse()
    scale = target_frame.scale / source_frame.scale
    estimate = (
        _convert_to_similarity(target_frame.camera.cam_from_world.compute_inverse())
        @ Similarity(scale, relative_pose.rotation, target_frame.scale * relative_pose.translation)
        @ _convert_to_similarity(source_frame.camera.cam_from_world)
    )
    if not (np.isfinite([*estimate.translation, estimate.scale]).all() and estimate.scale > 0):
        return None
    # Each round warps with a better estimate, which yields more and more accurate matches.
    for _ in range(_REFINEMENT_ROUNDS):
        estimate, is_verified = _refine_transform(target_frame, source_frame, estimate)
    return estimate if is_verified else None


def _select_context_frame(
    reconstruction: SparseReconstruction, boundary_index: int, opposite_index: int
) -> int:
    """Return the index of a frame near `boundary_index`, away from `opposite_index`."""
    frame_indices = [camera.index for camera in reconstruction.cameras]
    offset = _CONTEXT_FRAME_OFFSET if boundary_index > opposite_index else -_CONTEXT_FRAME_OFFSET
    return frame_indices[
        min(max(frame_indices.index(boundary_index) + offset, 0), len(frame_indices) - 1)
    ]


def _build_boundary_frame(
    reconstruction: SparseReconstruction, frame_index: int, image: np.ndarray, depth: np.ndarray
) -> _BoundaryFrame:
    camera_index = [camera.index for camera in reconstruction.cameras].index(frame_index)
    image_size, camera = (image.shape[1], image.shape[0]), reconstruction.cameras[camera_index]
    camera = replace(camera, intrinsics=camera.intrinsics.resized(*image_size))
    points = reconstruction.points[reconstruction.observations[camera_index].point_ids]
    pixels, point_depths = camera.project(points)
    depth = cv2.resize(depth, image_size)
    depth_ratios = point_depths / sample_bilinear(depth, pixels)
    scale = float(np.nanmedian(depth_ratios))
    depth = scale * depth * _interpolate_factors(depth_ratios / scale, pixels, depth.shape)
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    return _BoundaryFrame(camera, grey, points, pixels, depth, scale)


def _interpolate_factors(
    factors: np.ndarray, pixels: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
    """Return a smooth image that interpolates `factors` at `pixels`, and is 1 far from them."""
    is_valid = (factors > 1 / _MAX_DEPTH_CORRECTION) & (factors < _MAX_DEPTH_CORRECTION)
    columns, rows = pixels[is_valid].clip(0, (shape[1] - 1, shape[0] - 1)).astype(int).T
    weighted_sums = np.zeros((*shape, 2), np.float32)
    np.add.at(
        weighted_sums, (rows, columns), np.column_stack([factors[is_valid] - 1, np.ones(len(rows))])
    )
    deviations, weights = cv2.split(cv2.GaussianBlur(weighted_sums, (0, 0), _PATCH_SIZE / 2))
    return 1 + deviations / (weights + 1e-5)


def _refine_transform(
    target_frame: _BoundaryFrame, source_frame: _BoundaryFrame, estimate: Similarity
) -> tuple[Similarity, bool]:
    """Refine `estimate` of `target_from_source`. Return it, and whether it has enough inliers."""
    target_points, source_pixels, target_visible_count = _match_points(
        target_frame, source_frame, estimate
    )
    source_points, target_pixels, source_visible_count = _match_points(
        source_frame, target_frame, estimate.compute_inverse()
    )
    match_count = len(target_points) + len(source_points)
    if match_count < _MIN_INLIER_COUNT:
        return estimate, False
    # Updates are in the target camera's axes and in units of its depth, for good conditioning.
    normalisation = Similarity(1 / float(np.nanmedian(target_frame.depth)))
    local_from_target = normalisation @ _convert_to_similarity(target_frame.camera.cam_from_world)

    def apply_update(update: np.ndarray) -> Similarity:
        rotation = Rotation.from_rotvec(update[:3]).as_matrix()
        local_update = Similarity(np.exp(update[6]), rotation, update[3:6])
        return local_from_target.compute_inverse() @ local_update @ local_from_target @ estimate

    def compute_errors(update: np.ndarray) -> np.ndarray:
        target_from_source = apply_update(update)
        source_projections, _ = source_frame.camera.project(
            target_from_source.compute_inverse().transform_points(target_points)
        )
        target_projections, _ = target_frame.camera.project(
            target_from_source.transform_points(source_points)
        )
        return np.concatenate(
            [source_projections - source_pixels, target_projections - target_pixels]
        )

    def compute_residuals(update: np.ndarray) -> np.ndarray:
        return np.append(compute_errors(update), update[6] / _LOG_SCALE_SIGMA)

    update = np.zeros(7)
    for cauchy_scale in (5 * _MAX_ERROR_PIXELS, _MAX_ERROR_PIXELS / 2):
        update = least_squares(compute_residuals, update, loss="cauchy", f_scale=cauchy_scale).x
    inlier_count = (np.linalg.norm(compute_errors(update), axis=1) < _MAX_ERROR_PIXELS).sum()
    visible_count = target_visible_count + source_visible_count
    min_count = max(_MIN_INLIER_RATIO * match_count, _MIN_MATCHED_FRACTION * visible_count)
    return apply_update(update), bool(inlier_count >= max(min_count, _MIN_INLIER_COUNT))


def _match_points(
    query_frame: _BoundaryFrame, reference_frame: _BoundaryFrame, query_from_reference: Similarity
) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the matched points of `query_frame` and their pixels in `reference_frame`.

    The third value is the number of its points that are visible in `reference_frame`.
    """
    camera = replace(
        reference_frame.camera,
        cam_from_world=query_from_reference.transform_pose(reference_frame.camera.cam_from_world),
    )
    intrinsics = query_frame.camera.intrinsics
    warp, depths = camera.project(
        query_frame.camera.unproject(intrinsics.compute_pixel_centres(), query_frame.depth)
    )
    is_visible = (depths > 0) & ((warp > 0) & (warp < (intrinsics.width, intrinsics.height))).all(
        -1
    )
    is_visible &= depths < _OCCLUSION_DEPTH_RATIO * sample_bilinear(reference_frame.depth, warp)
    warp = np.where(is_visible[..., None], warp, -1).astype(np.float32)
    warped_grey, visibility = (
        sample_bilinear(reference_frame.grey, warp),
        is_visible.astype(np.float32),
    )
    visible_rows = np.flatnonzero(sample_bilinear(visibility, query_frame.pixels) > 0.999)
    if not len(visible_rows):
        return np.empty((0, 3)), np.empty((0, 2)), 0

    query_image = _subtract_local_mean(query_frame.grey, visibility)
    reference_image = _subtract_local_mean(warped_grey, visibility)
    # The front end's positions are OpenCV's, in which the first pixel's centre is (0, 0).
    start_positions = query_frame.pixels[visible_rows].astype(np.float32) - 0.5
    end_positions, is_matched = _FLOW.track_points(query_image, reference_image, start_positions)
    end_pixels = np.where(is_matched[:, None], end_positions + 0.5, -_PATCH_SIZE)
    correspondences = query_image, reference_image, start_positions, end_pixels - 0.5
    round_trip_errors, is_tracked_back = _FLOW.measure_round_trip_errors(*correspondences)
    is_matched &= is_tracked_back & (round_trip_errors < _MAX_ROUND_TRIP_PIXELS)
    is_matched &= sample_bilinear(visibility, end_pixels) > 0.999
    is_matched &= measure_patch_correlations(*correspondences, _PATCH_SIZE) > _MIN_CORRELATION
    return (
        query_frame.points[visible_rows[is_matched]],
        sample_bilinear(warp, end_pixels)[is_matched],
        len(visible_rows),
    )


def _subtract_local_mean(grey_image: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """High-pass filter `grey_image`, for invariance to a change of exposure across the gap."""
    weighted_sums, weight_sums = (
        cv2.blur(values, (31, 31)) for values in (grey_image * weights, weights)
    )
    return (
        (128 + weights * (grey_image - weighted_sums / (weight_sums + 1e-6)))
        .clip(0, 255)
        .astype(np.uint8)
    )


def _convert_to_similarity(rigid: Rigid) -> Similarity:
    return Similarity(1.0, rigid.rotation, rigid.translation)
