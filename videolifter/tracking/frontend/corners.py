"""Frame-to-frame corner tracking: optical flow predicts, and patch alignment verifies."""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np
from scipy.spatial import KDTree

from videolifter.tracking.estimators.grouped_statistics import compute_upper_median
from videolifter.tracking.frontend.clearance import get_clearance
from videolifter.tracking.frontend.optical_flow import PyramidalFlow, verify_flow
from videolifter.tracking.frontend.overlays import detect_overlay_points
from videolifter.tracking.frontend.patches import PATCH_RADIUS, Patches, create_translation_warps
from videolifter.tracking.frontend.preprocessing import PreprocessedImage

_MAX_CORNER_COUNT = 700
_MAX_UNCERTAINTY = 2.2
_TYPICAL_CORRELATION = 0.985
_MAX_WARP_SCALE = 2.0
_NEIGHBOUR_COUNT = 5
MAX_STATIC_PIXELS, _MIN_OVERLAY_TEST_MOTION_PIXELS = 0.5, 4.0
# OpenCV's flow is twice as fast when the window width is a multiple of the SIMD vector width.
_FLOW = PyramidalFlow(window_size=8, max_level=4)


@dataclass(eq=False)
class Corners:
    """The active corner tracks, at their positions in `image`, the latest frame."""

    image: PreprocessedImage
    ids: np.ndarray
    warps: np.ndarray
    """(N, 2, 3) `image_from_patch`."""
    patches: Patches
    uncertainty: np.ndarray
    next_id: int

    @classmethod
    def create_empty(cls, image: PreprocessedImage) -> Corners:
        warps = np.zeros((0, 2, 3), np.float32)
        patches = Patches.from_image(image.blurred, warps)
        return cls(image, np.zeros(0, np.int32), warps, patches, np.zeros(0, np.float32), 0)

    @property
    def pixels(self) -> np.ndarray:
        """(N, 2) with the first pixel's centre at (0.5, 0.5)."""
        return self.warps[..., 2] + 0.5

    @property
    def weights(self) -> np.ndarray:
        """(N,) factors that scale each corner's typical error to a quarter of a pixel."""
        return (0.9 / np.hypot(0.5, self.uncertainty)).astype(np.float32)

    def detect_new_corners(self) -> None:
        """Start new tracks in the image regions that have no active track."""
        image = self.image.normalised
        spacing = round(np.sqrt(image.size / _MAX_CORNER_COUNT) / 2)
        mask = np.zeros_like(image)
        mask[PATCH_RADIUS + 1 : -PATCH_RADIUS - 1, PATCH_RADIUS + 1 : -PATCH_RADIUS - 1] = 1
        if self.image.clearance.size:
            mask[self.image.clearance <= PATCH_RADIUS + 1] = 0
        max_count = _MAX_CORNER_COUNT - len(self.ids)
        if max_count <= 0:
            return
        for x, y in self.warps[..., 2].round().astype(int).tolist():
            cv2.circle(mask, (x, y), spacing, 0, -1)
        positions = cv2.goodFeaturesToTrack(
            image, max_count, 0.002, spacing, mask=mask, blockSize=5
        )
        if positions is None:
            return
        warps = create_translation_warps(positions.reshape(-1, 2))
        patches = Patches.from_image(self.image.blurred, warps)
        is_corner = patches.are_corners()
        warps, patches = warps[is_corner], patches[is_corner]
        self.uncertainty = np.append(
            self.uncertainty, patches.estimate_uncertainty(_TYPICAL_CORRELATION)
        )
        self.ids = np.append(self.ids, self.next_id + np.arange(len(warps), dtype=np.int32))
        self.next_id += len(warps)
        self.warps = np.concatenate([self.warps, warps])
        self.patches += patches

    def apply_search(self, search: CornerSearch) -> None:
        """Advance to the frame of `search`, and drop the corners that it did not track."""
        self.image, is_tracked = search.image, search.is_tracked
        self.ids, self.patches = self.ids[is_tracked], self.patches[is_tracked]
        self.warps, self.uncertainty = search.warps[is_tracked], search.uncertainty[is_tracked]


class CornerSearch:
    """Locates the corners in the next frame. Each method processes only the untracked ones."""

    def __init__(self, corners: Corners, image: PreprocessedImage) -> None:
        self._corners, self.image = corners, image
        self.warps = corners.warps.copy()
        self.is_tracked = np.zeros(len(self.warps), bool)
        self.uncertainty = np.zeros(len(self.warps), np.float32)

    @property
    def tracked_fraction(self) -> float:
        return self.is_tracked.sum() / max(1, len(self.is_tracked))

    def track_by_flow(self, next_from_previous: np.ndarray | None = None) -> None:
        """Run pyramidal flow, after compensating for the homography `next_from_previous`."""
        rows = np.flatnonzero(~self.is_tracked)
        if not len(rows):
            return
        warps, source_image, target_image = (
            self._corners.warps[rows],
            self._corners.image.normalised,
            self.image.normalised,
        )
        if next_from_previous is not None:
            target_image = cv2.warpPerspective(
                target_image, next_from_previous, target_image.shape[::-1],
                flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, borderValue=128,
            )  # fmt: skip
        warps[..., 2], _ = _FLOW.track_points(source_image, target_image, warps[..., 2])
        if next_from_previous is not None:
            warps = _transform_warps(next_from_previous, warps)
        self._verify_predictions(rows, warps)

    def track_by_neighbours(self, next_from_previous: np.ndarray) -> None:
        """Predict each corner by `next_from_previous` plus its neighbours' median residual."""
        rows = np.flatnonzero(~self.is_tracked)
        if not len(rows) or self.is_tracked.sum() < _NEIGHBOUR_COUNT:
            return
        positions = self._corners.warps[..., 2]
        warps = _transform_warps(next_from_previous, self._corners.warps)
        residuals = (self.warps[..., 2] - warps[..., 2])[self.is_tracked]
        _, neighbour_indices = KDTree(positions[self.is_tracked]).query(
            positions[rows], _NEIGHBOUR_COUNT
        )
        warps[rows, :, 2] += np.sort(residuals[neighbour_indices], 1)[:, _NEIGHBOUR_COUNT // 2]
        self._verify_predictions(rows, warps[rows])

    def estimate_motion(self) -> np.ndarray | None:
        """Return a homography that approximates the motion of the tracked corners."""
        return estimate_homography(
            self._corners.warps[self.is_tracked, :, 2], self.warps[self.is_tracked, :, 2]
        )

    def _verify_predictions(self, rows: np.ndarray, predicted_warps: np.ndarray) -> None:
        patches = self._corners.patches
        if len(rows) < len(self.is_tracked):
            patches = patches[rows]
        warps, self.uncertainty[rows], is_valid = verify_flow(
            patches, self.image.blurred, predicted_warps, _MAX_UNCERTAINTY
        )
        centres, (m00, m01, m10, m11) = warps[..., 2], warps[..., :2].reshape(-1, 4).T
        # The singular values of a 2×2 matrix are the sum and difference of these.
        scale, shear = np.hypot(m00 + m11, m01 - m10) / 2, np.hypot(m00 - m11, m01 + m10) / 2
        is_valid &= (scale + shear < _MAX_WARP_SCALE) & (scale - shear > 1 / _MAX_WARP_SCALE)
        if self.image.clearance.size:
            is_valid &= get_clearance(self.image.clearance, centres) > PATCH_RADIUS
        displacements = centres - self._corners.warps[rows, :, 2]
        # Under slow camera motion, distant points are static too and would count as an overlay.
        median_motion = compute_upper_median(np.linalg.norm(displacements, axis=1))
        if median_motion > _MIN_OVERLAY_TEST_MOTION_PIXELS:
            is_valid[is_valid] = ~detect_overlay_points(
                displacements[is_valid], MAX_STATIC_PIXELS, len(self.is_tracked)
            )
        self.warps[rows[is_valid]], self.is_tracked[rows[is_valid]] = warps[is_valid], True


def estimate_homography(source_points: np.ndarray, target_points: np.ndarray) -> np.ndarray | None:
    """Estimate the homography from `source_points` to `target_points`.

    The inlier threshold tolerates a non-planar scene.
    """
    if len(source_points) < 8:
        return None
    homography, inlier_mask = cv2.findHomography(
        source_points, target_points, cv2.RANSAC, 8.0, maxIters=300
    )
    return homography if homography is not None and inlier_mask.sum() >= 8 else None


def _transform_warps(homography: np.ndarray, warps: np.ndarray) -> np.ndarray:
    """Compose affine `warps` with the linearisation of `homography` at each warp's centre."""
    homogeneous_centres = warps[..., 2] @ homography[:, :2].T + homography[:, 2]
    w = np.maximum(homogeneous_centres[:, 2:], 1e-3)
    centres = homogeneous_centres[:, :2] / w
    jacobians = (homography[:2, :2] - centres[..., None] * homography[2, :2]) / w[..., None]
    return np.concatenate([jacobians @ warps[..., :2], centres[..., None]], 2).astype(np.float32)
