"""Rendered views of an existing scene, and the features that are stored to recognise them."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import Executor, Future
from dataclasses import dataclass, replace

import cv2
import numpy as np

from videolifter.capture.core.frame_ops import resample_image
from videolifter.geometry import Camera
from videolifter.support.sampling import sample_bilinear
from videolifter.tracking.frontend.feature_tracker import create_thumbnail
from videolifter.tracking.frontend.features import Features
from videolifter.tracking.frontend.preprocessing import PreprocessedImage, compute_working_size

_MAX_PENDING_JOBS = 4
_COARSE_SIZE, _NCC_WINDOW = (64, 64), (9, 9)
_MIN_CONTRAST, _MIN_CORRELATION = 5, 0.5


@dataclass(frozen=True, eq=False)
class ReferenceView:
    """One rendered view of an existing scene, from a pinhole camera."""

    camera: Camera
    pixels: np.ndarray
    """(H, W, 3) uint8."""
    depth: np.ndarray
    """(H, W) along the optical axis, and 0 where it is unknown."""


@dataclass(frozen=True, eq=False)
class ReferenceFeatures:
    """The features of a reference view, without its full-size image."""

    camera: Camera
    """Its intrinsics refer to the pixel coordinates of `features`."""
    features: Features
    keypoint_depths: np.ndarray
    """(K,) and 0 where the depth is unknown."""
    coarse_image: np.ndarray
    """Greyscale, at `_COARSE_SIZE`."""
    coarse_depth: np.ndarray

    @classmethod
    def from_view(cls, view: ReferenceView) -> ReferenceFeatures:
        intrinsics = view.camera.intrinsics
        working_size = compute_working_size((intrinsics.width, intrinsics.height))
        pixels = resample_image(
            view.pixels, working_size if working_size[0] < intrinsics.width else None
        )
        features = Features.detect_sift(
            PreprocessedImage.from_pixels(pixels, working_size).normalised
        )
        depth = np.nan_to_num(view.depth.astype(np.float32), posinf=0, neginf=0)
        x, y = (features.pixels / working_size * depth.shape[::-1]).astype(int).T
        return cls(
            replace(view.camera, intrinsics=intrinsics.resized(*working_size)),
            features,
            depth[y, x],
            _create_coarse_image(create_thumbnail(pixels)),
            cv2.resize(depth, _COARSE_SIZE, interpolation=cv2.INTER_NEAREST_EXACT),
        )

    def unproject_keypoints(self, indices: np.ndarray) -> np.ndarray:
        return self.camera.unproject(self.features.pixels[indices], self.keypoint_depths[indices])

    def measure_similarity(self, camera: Camera, thumbnail: np.ndarray) -> float:
        """Return the fraction of textured pixels visible to `camera` that match its `thumbnail`.

        Duplicated texture, such as a poster, passes feature matching, but its surroundings do not
        pass this local normalised cross-correlation.
        """
        coarse_camera = replace(
            self.camera, intrinsics=self.camera.intrinsics.resized(*_COARSE_SIZE)
        )
        points = coarse_camera.unproject(
            coarse_camera.intrinsics.compute_pixel_centres(), self.coarse_depth
        )
        camera_points = camera.cam_from_world.transform_points(points)
        intrinsics = camera.intrinsics.resized(*_COARSE_SIZE)
        # Distortion is not monotonic far outside the field of view, and maps points back into it.
        corner_rays = intrinsics.compute_rays(np.array([(0, 0), _COARSE_SIZE]))
        max_ray_norm = np.linalg.norm(corner_rays, axis=1).max()
        is_visible = np.linalg.norm(camera_points, axis=2) < max_ray_norm * camera_points[..., 2]
        is_visible &= self.coarse_depth > 0
        pixels = intrinsics.project(np.where(is_visible[..., None], camera_points, 1))
        is_visible &= ((pixels > 0) & (pixels < _COARSE_SIZE)).all(2)
        if thumbnail.shape[2] == 4:
            mask = cv2.resize(thumbnail[..., 3], _COARSE_SIZE, interpolation=cv2.INTER_AREA)
            is_visible &= sample_bilinear(mask, pixels) == 255
        coverage = cv2.blur(is_visible.astype(float), _NCC_WINDOW)

        def compute_mean(values: np.ndarray) -> np.ndarray:
            return cv2.blur(values * is_visible, _NCC_WINDOW) / (coverage + 1e-9)

        reference_image = self.coarse_image.astype(float)
        query_image = sample_bilinear(_create_coarse_image(thumbnail), pixels).astype(float)
        reference_variance, query_variance, covariance = (
            compute_mean(left_image * right_image)
            - compute_mean(left_image) * compute_mean(right_image)
            for left_image, right_image in (
                (reference_image, reference_image),
                (query_image, query_image),
                (reference_image, query_image),
            )
        )
        has_contrast = np.maximum(reference_variance, query_variance) > _MIN_CONTRAST**2
        is_textured = is_visible & (coverage > 0.5) & has_contrast
        is_similar = covariance > _MIN_CORRELATION * np.sqrt(
            np.abs(reference_variance * query_variance)
        )
        return float((is_textured & is_similar).sum() / max(1, is_textured.sum()))


def extract_reference_features(
    views: Iterable[ReferenceView], executor: Executor
) -> list[ReferenceFeatures]:
    futures: list[Future[ReferenceFeatures]] = []
    for view in views:
        futures.append(executor.submit(ReferenceFeatures.from_view, view))
        if len(futures) > _MAX_PENDING_JOBS:
            futures[-_MAX_PENDING_JOBS].result()
    return [future.result() for future in futures]


def _create_coarse_image(thumbnail: np.ndarray) -> np.ndarray:
    grey = cv2.cvtColor(thumbnail, cv2.COLOR_RGB2GRAY)
    return cv2.resize(cv2.GaussianBlur(grey, (0, 0), 1), _COARSE_SIZE, interpolation=cv2.INTER_AREA)
