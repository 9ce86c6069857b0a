"""Pyramidal Lucas-Kanade flow, and its verification by patch alignment.

Positions in this module are OpenCV's: the first pixel's centre is (0, 0).
"""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np

from videolifter.tracking.frontend.patches import PATCH_RADIUS, Patches

_MIN_CORRELATION = 0.85
_MAX_CORRECTION_PIXELS = 2.5


@dataclass(frozen=True)
class PyramidalFlow:
    """The settings of Lucas-Kanade flow. `window_size` and `min_step` are in pixels."""

    window_size: int
    max_level: int
    max_iterations: int = 10
    min_step: float = 0.05

    def track_points(
        self, source_image: np.ndarray, target_image: np.ndarray, positions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Track (N, 2) float32 `positions` from the uint8 `source_image` to `target_image`.

        Return the (N, 2) positions in `target_image`, and an (N,) mask of the tracked ones.
        """
        criteria_type = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS
        positions = np.ascontiguousarray(positions)
        tracked_positions, status, _ = cv2.calcOpticalFlowPyrLK(
            source_image, target_image, positions, positions.copy(),
            winSize=(self.window_size, self.window_size), maxLevel=self.max_level,
            criteria=(criteria_type, self.max_iterations, self.min_step),
        )  # fmt: skip
        return tracked_positions.reshape(-1, 2), status.ravel() == 1

    def measure_round_trip_errors(
        self,
        source_image: np.ndarray,
        target_image: np.ndarray,
        source_positions: np.ndarray,
        target_positions: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Track `target_positions` back to `source_image` (the forward-backward check).

        Return their (N,) distances from `source_positions`, and an (N,) mask of the tracked ones.
        """
        positions, is_tracked = self.track_points(target_image, source_image, target_positions)
        return np.linalg.norm(positions - source_positions, axis=1), is_tracked


def verify_flow(
    patches: Patches, image: np.ndarray, predicted_warps: np.ndarray, max_uncertainty: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Align `patches` in the float32 `image`, starting from (N, 2, 3) `predicted_warps`.

    Return the aligned warps, their (N,) uncertainty, and an (N,) mask of the patches that correlate
    well, stay close to the prediction and lie inside `image`.
    """
    warps, correlation = patches.refine_warps(image, predicted_warps)
    centres, uncertainty = warps[..., 2], patches.estimate_uncertainty(correlation)
    upper_bound = np.array(image.shape[::-1]) - PATCH_RADIUS
    is_valid = (
        (correlation > _MIN_CORRELATION)
        & (uncertainty < max_uncertainty)
        & (np.linalg.norm(centres - predicted_warps[..., 2], axis=1) < _MAX_CORRECTION_PIXELS)
        & ((centres > PATCH_RADIUS - 1) & (centres < upper_bound)).all(1)
    )
    return warps, uncertainty, is_valid
