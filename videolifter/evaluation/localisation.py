"""Estimates the pose of a withheld frame from that frame and the frozen scene.

A rendering with its depth models the view from any nearby pose. The frame is therefore aligned to a
rendering directly, coarse to fine, and only the few renderings that verify a pose are costly.
"""

from __future__ import annotations

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from videolifter.capture import Frame, compute_reduced_size
from videolifter.geometry import Camera, Intrinsics, Rigid
from videolifter.geometry.undistortion import UndistortionMap
from videolifter.lifting.photometric_alignment import (
    compute_huber_weights,
    compute_point_gradients,
    compute_pose_jacobian,
    solve_normal_equations,
)
from videolifter.splatting import NEAR_PLANE, Gaussians, PackedScene
from videolifter.support.sampling import sample_bilinear
from videolifter.tracking.estimators.robust_pose import estimate_absolute_pose
from videolifter.tracking.frontend.features import Features, match_features

_MAX_IMAGE_SIDE, _COARSEST_IMAGE_SIDE = 1280, 48
_MAX_ALIGNED_PIXELS = 12_000
"""The number of pixels that each pyramid level aligns."""
_MAX_ITERATIONS, _CONVERGENCE_PIXELS = 12, 0.02
_MAX_ROUNDS, _MIN_ERROR_REDUCTION = 4, 0.003
"""Rendering and alignment repeat while the error falls by this fraction."""
_WIDE_BASELINE_RADIANS = 0.08
"""Rotation plus parallax between the neighbours, in radians, above which interpolation is an
unreliable initial pose.
"""
_MAX_FEATURES, _MAX_FEATURE_IMAGE_SIDE = 2000, 640
_MIN_CORRESPONDENCES, _INLIER_PIXELS = 8, 4.0


@dataclass(frozen=True, eq=False)
class _PoseCandidate:
    pose: Rigid
    grey: np.ndarray
    inverse_depth: np.ndarray
    """Zero where alpha is at most 0.5."""
    error: float


class FrameLocator:
    def __init__(
        self, gaussians: Gaussians, cameras: Sequence[Camera], near_plane: float = NEAR_PLANE
    ) -> None:
        """Initialise from the `cameras` of the training frames, sorted by frame index."""
        self._scene, self._cameras = PackedScene(gaussians, near_plane), cameras
        full_intrinsics = cameras[0].intrinsics
        size = compute_reduced_size(
            (full_intrinsics.width, full_intrinsics.height), _MAX_IMAGE_SIDE
        )
        intrinsics = full_intrinsics.resized(*size)
        self._image_size, self._pinhole = size, intrinsics.compute_pinhole_cover()
        undistortion = UndistortionMap(intrinsics, self._pinhole)
        self._source_pixels = undistortion.source_pixels
        self._in_bounds = self._is_visible = undistortion.in_bounds

    def locate_frame(self, frame: Frame) -> Camera:
        grey = _convert_to_grey(frame.pixels / np.float32(255))
        grey = cv2.resize(grey, self._image_size, interpolation=cv2.INTER_AREA)
        image = sample_bilinear(grey, self._source_pixels)
        self._is_visible = self._find_visible_pixels(frame)
        next_camera_index = bisect(self._cameras, frame.index, key=lambda camera: camera.index)
        neighbours = self._cameras[max(0, next_camera_index - 1) : next_camera_index + 1]
        candidates = [self._render_candidate(_interpolate_pose(neighbours, frame.index), image)]
        if _is_wide_baseline(neighbours, candidates[0]):
            candidates += [
                self._render_candidate(camera.cam_from_world, image) for camera in neighbours
            ]
            if feature_pose := _estimate_pose_from_features(candidates[1:], image, self._pinhole):
                candidates.append(self._render_candidate(feature_pose, image))
            candidates = sorted(candidates, key=attrgetter("error"))[:2]
        best_candidate = min(
            (self._refine_candidate(candidate, image) for candidate in candidates),
            key=attrgetter("error"),
        )
        return replace(
            self._cameras[0],
            cam_from_world=best_candidate.pose,
            index=frame.index,
            name=frame.name,
            timestamp=frame.timestamp,
        )

    def _find_visible_pixels(self, frame: Frame) -> np.ndarray:
        """Return which undistorted pixels lie inside `frame` and are not masked by `frame.mask`."""
        if frame.mask is None:
            return self._in_bounds
        is_visible = (frame.mask == 255).astype(np.float32)
        visibility = cv2.resize(is_visible, self._image_size, interpolation=cv2.INTER_AREA)
        # The margin covers the blur in `_align_image`, which spreads masked pixels.
        visibility = cv2.erode(visibility, np.ones((7, 7), np.uint8))
        return self._in_bounds & (sample_bilinear(visibility, self._source_pixels) > 0.999)

    def _refine_candidate(
        self, best_candidate: _PoseCandidate, image: np.ndarray
    ) -> _PoseCandidate:
        level_count = max(1, int(np.log2(max(image.shape) / _COARSEST_IMAGE_SIDE)) + 1)
        for round_index in range(_MAX_ROUNDS):
            image_from_rendering = Rigid()
            for pyramid_level in reversed(
                range(level_count if round_index == 0 else min(2, level_count))
            ):
                image_from_rendering = _align_image(
                    best_candidate,
                    image,
                    self._is_visible,
                    self._pinhole,
                    2**pyramid_level,
                    image_from_rendering,
                )
            previous_candidate = best_candidate
            updated_candidate = self._render_candidate(
                image_from_rendering @ best_candidate.pose, image
            )
            best_candidate = min(previous_candidate, updated_candidate, key=attrgetter("error"))
            # Coarse levels can diverge, so the fine levels always get a second round.
            if (
                round_index
                and updated_candidate.error > (1 - _MIN_ERROR_REDUCTION) * previous_candidate.error
            ):
                break
        return best_candidate

    def _render_candidate(self, pose: Rigid, image: np.ndarray) -> _PoseCandidate:
        rendering = self._scene.render_camera(Camera(self._pinhole, pose))
        grey = rendering.colour.clamp(0, 1).mean(-1).cpu().numpy()
        inverse_depth = (
            (rendering.alpha / rendering.depth).where(rendering.alpha > 0.5, 0).cpu().numpy()
        )
        rendered_values, image_values = grey[self._is_visible], image[self._is_visible]
        gain = (rendered_values @ image_values) / (rendered_values @ rendered_values + 1e-6)
        error = (
            np.square(gain * rendered_values - image_values).mean() if len(rendered_values) else 0.0
        )  # fully masked
        return _PoseCandidate(pose, grey, inverse_depth, float(error))


def _convert_to_grey(colour: np.ndarray) -> np.ndarray:
    return colour @ np.full(3, 1 / 3, np.float32)


def _interpolate_pose(neighbours: Sequence[Camera], frame_index: int) -> Rigid:
    previous_camera, next_camera = neighbours[0], neighbours[-1]
    fraction = (
        (frame_index - previous_camera.index) / (next_camera.index - previous_camera.index)
        if next_camera is not previous_camera
        else 0.0
    )
    next_from_previous = (
        next_camera.cam_from_world @ previous_camera.cam_from_world.compute_inverse()
    )
    relative_rotation = Rotation.from_matrix(next_from_previous.rotation)
    rotation = (relative_rotation**fraction).as_matrix() @ previous_camera.cam_from_world.rotation
    return Rigid(
        rotation,
        -rotation
        @ (previous_camera.centre + fraction * (next_camera.centre - previous_camera.centre)),
    )


def _is_wide_baseline(neighbours: Sequence[Camera], candidate: _PoseCandidate) -> bool:
    if len(neighbours) < 2:
        return True
    relative_pose = neighbours[1].cam_from_world @ neighbours[0].cam_from_world.compute_inverse()
    parallax = np.linalg.norm(relative_pose.translation) * candidate.inverse_depth.mean()
    return bool(
        Rotation.from_matrix(relative_pose.rotation).magnitude() + parallax > _WIDE_BASELINE_RADIANS
    )


def _estimate_pose_from_features(
    candidates: list[_PoseCandidate], image: np.ndarray, intrinsics: Intrinsics
) -> Rigid | None:
    """Return the PnP pose from SIFT matches between `image` and the candidates' renderings."""
    downscale = max(1.0, max(image.shape) / _MAX_FEATURE_IMAGE_SIDE)

    def detect_features(grey: np.ndarray) -> Features:
        pixels = cv2.convertScaleAbs(grey, alpha=255)
        return Features.detect_sift(
            pixels, max_area=grey.size / downscale**2, max_count=_MAX_FEATURES
        )

    query_features = detect_features(image)
    points, rays = [np.empty((0, 3))], [np.empty((0, 3))]
    for candidate in candidates:
        reference_features = detect_features(candidate.grey)
        matches = match_features(query_features, reference_features)
        if not len(matches):
            continue
        reference_pixels = reference_features.pixels[matches[:, 1]]
        inverse_depths = sample_bilinear(candidate.inverse_depth, reference_pixels)
        has_depth = inverse_depths > 0
        camera, depths = Camera(intrinsics, candidate.pose), 1 / inverse_depths[has_depth]
        points.append(camera.unproject(reference_pixels[has_depth], depths))
        rays.append(intrinsics.compute_rays(query_features.pixels[matches[has_depth, 0]]))
    if sum(map(len, points)) < _MIN_CORRESPONDENCES:
        return None
    tolerance = _INLIER_PIXELS * downscale / intrinsics.fx
    estimate = estimate_absolute_pose(
        np.concatenate(rays), np.concatenate(points), tolerance, seed=0
    )
    return estimate.pose if estimate.inlier_count else None


def _align_image(
    candidate: _PoseCandidate,
    image: np.ndarray,
    is_visible: np.ndarray,
    intrinsics: Intrinsics,
    downscale: int,
    image_from_rendering: Rigid,
) -> Rigid:
    """Refine `image_from_rendering` by inverse compositional Gauss-Newton steps."""
    intrinsics = intrinsics.resized(
        max(2, intrinsics.width // downscale), max(2, intrinsics.height // downscale)
    )
    grey, image, inverse_depth, visibility = (
        cv2.resize(plane, (intrinsics.width, intrinsics.height), interpolation=cv2.INTER_AREA)
        for plane in (candidate.grey, image, candidate.inverse_depth, is_visible.astype(np.float32))
    )
    grey, image = (
        cv2.GaussianBlur(plane, (5, 5), 1.0 if downscale > 1 else 0.6) for plane in (grey, image)
    )
    gradient_y, gradient_x = np.gradient(grey)
    gradient_energy = gradient_x * gradient_x + gradient_y * gradient_y
    gradient_energy = (gradient_energy * (inverse_depth > 0) * (visibility > 0.999)).ravel()
    # Select the largest gradients of a strided sample, so that no single texture dominates.
    sampled_indices = np.arange(
        0, len(gradient_energy), len(gradient_energy) // (4 * _MAX_ALIGNED_PIXELS) | 1
    )
    selected_indices = sampled_indices[
        np.argsort(gradient_energy[sampled_indices])[-_MAX_ALIGNED_PIXELS:]
    ]
    rows, columns = np.divmod(
        selected_indices[gradient_energy[selected_indices] > 0], intrinsics.width
    )
    if len(rows) < _MIN_CORRESPONDENCES:
        return image_from_rendering
    rays = intrinsics.compute_rays(np.column_stack([columns, rows]) + 0.5)
    template, inverse_depths = grey[rows, columns], inverse_depth[rows, columns, None]
    image_gradients = np.column_stack([gradient_x[rows, columns], gradient_y[rows, columns]])
    focal_lengths = np.array([intrinsics.fx, intrinsics.fy])
    point_gradients = compute_point_gradients(image_gradients, focal_lengths, rays)
    pose_jacobian = compute_pose_jacobian(point_gradients, rays, inverse_depths)
    # The rendering's derivatives by translation, rotation, gain and offset.
    jacobian = np.column_stack([pose_jacobian, template, np.ones(len(rows))])
    exposure = np.zeros(2)
    for _ in range(_MAX_ITERATIONS):
        rotation, translation = image_from_rendering.rotation, image_from_rendering.translation
        points = rays @ rotation.T + inverse_depths * translation
        pixels = intrinsics.project(np.column_stack([points[:, :2], points[:, 2].clip(min=1e-3)]))
        upper_bound = intrinsics.width - 0.5, intrinsics.height - 0.5
        in_bounds = ((pixels > 0.5) & (pixels < upper_bound)).all(1)
        if in_bounds.sum() < _MIN_CORRESPONDENCES:
            break
        residuals = sample_bilinear(image, pixels) - template - jacobian[:, 6:] @ exposure
        huber_threshold = float(4 * np.median(np.abs(residuals[in_bounds])) + 1e-3)
        weights = in_bounds * compute_huber_weights(residuals, huber_threshold)
        update = solve_normal_equations(jacobian, residuals, weights, rcond=1e-12)
        exposure += update[6:]
        increment = Rigid(Rotation.from_rotvec(update[3:6]).as_matrix(), update[:3])
        image_from_rendering = image_from_rendering @ increment.compute_inverse()
        image_motion = np.linalg.norm(update[:3]) * inverse_depths.mean() + np.linalg.norm(
            update[3:6]
        )
        if image_motion * intrinsics.fx < _CONVERGENCE_PIXELS:
            break
    return image_from_rendering
