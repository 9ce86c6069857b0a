"""Sub-pixel alignment of small patches under an affine warp and a change of exposure.

Frame-to-frame flow accumulates drift. A patch is instead always aligned with its template from the
frame in which it was detected (inverse compositional alignment, Baker and Matthews, 2004).
Positions in this module are OpenCV's: the first pixel's centre is (0, 0).
"""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np

PATCH_RADIUS = 6
# For each iteration, the correlation below which a patch stops being refined.
_MIN_CORRELATIONS = (0.3, 0.55, 0.7, 0.75, 0.75)
_CONVERGENCE_PIXELS = 0.02
_SHAPE_DAMPING = 0.01
_MAX_SENSITIVITY, _MAX_ANISOTROPY = 20, 4

_OFFSETS = np.mgrid[-PATCH_RADIUS : PATCH_RADIUS + 1, -PATCH_RADIUS : PATCH_RADIUS + 1][
    ::-1
].reshape(2, -1)
_OFFSETS = _OFFSETS[:, np.hypot(*_OFFSETS) <= PATCH_RADIUS + 0.5]
_GRID = np.vstack([_OFFSETS, np.ones(_OFFSETS.shape[1])]).astype(np.float32)
# Pixels near the border have lower weights, since they are the most likely to show another surface.
_WINDOW = np.exp(-np.square(_GRID[:2]).sum(0) / (3 * PATCH_RADIUS**2)).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Patches:
    """N templates of K samples."""

    templates: np.ndarray
    """(N, K) with zero mean and unit norm."""
    pseudoinverses: np.ndarray
    """(N, 6, K) map an intensity residual to a warp update."""
    sensitivities: np.ndarray
    """(N, 2) the minimum and maximum, over directions, of pixels of translation per residual."""

    @classmethod
    def from_image(cls, image: np.ndarray, warps: np.ndarray) -> Patches:
        """Sample templates from the float32 `image` at (N, 2, 3) `image_from_patch` warps."""
        templates, norms = _normalise_samples(_sample_grid(image, warps, _GRID))
        axis_jacobians = []
        for step in np.eye(3, 2, dtype=np.float32).T[..., None] / 2:
            gradient = _sample_grid(image, warps, _GRID + step) - _sample_grid(
                image, warps, _GRID - step
            )
            axis_jacobians.append(gradient[:, None] * (_GRID * _WINDOW) / norms[:, None])
        jacobians = np.concatenate(axis_jacobians, 1)
        # Brightness and contrast are free parameters, so their directions are projected out.
        jacobians -= (jacobians @ _WINDOW)[..., None] * (_compute_mean_weights(_WINDOW) / _WINDOW)
        jacobians -= (jacobians @ templates[..., None]) * templates[:, None]
        hessians = jacobians @ jacobians.transpose(0, 2, 1)
        translation_trace = (hessians[:, 2, 2] + hessians[:, 5, 5])[:, None, None]
        damping = _SHAPE_DAMPING * PATCH_RADIUS**2
        hessians += (translation_trace + 1e-6) * np.diag([damping, damping, 1e-3] * 2).astype(
            np.float32
        )
        pseudoinverses = np.linalg.inv(hessians) @ jacobians
        translation_rows = pseudoinverses[:, 2::3]
        (variance_x, covariance_xy), (_, variance_y) = (
            translation_rows @ translation_rows.transpose(0, 2, 1)
        ).transpose(1, 2, 0)
        variances = (variance_x + variance_y)[:, None] / 2 + np.hypot(
            (variance_x - variance_y) / 2, covariance_xy
        )[:, None] * [-1, 1]
        return cls(templates, pseudoinverses, np.sqrt(np.abs(variances)))

    def __getitem__(self, rows: np.ndarray) -> Patches:
        return Patches(self.templates[rows], self.pseudoinverses[rows], self.sensitivities[rows])

    def __add__(self, other: Patches) -> Patches:
        columns = zip(vars(self).values(), vars(other).values(), strict=True)
        return Patches(*map(np.concatenate, columns))

    def are_corners(self) -> np.ndarray:
        """Return an (N,) mask that excludes edges (the aperture problem) and low texture."""
        min_sensitivity, max_sensitivity = self.sensitivities.T
        return (max_sensitivity < _MAX_SENSITIVITY) & (
            max_sensitivity < _MAX_ANISOTROPY * min_sensitivity
        )

    def estimate_uncertainty(self, correlation: np.ndarray | float) -> np.ndarray:
        """Return about three times the typical alignment error in pixels at `correlation`."""
        return self.sensitivities[:, 1] * np.sqrt(1.003 - correlation)

    def refine_warps(self, image: np.ndarray, warps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `warps` refined in `image`, and each patch's correlation with its template."""
        warps = warps.astype(np.float32)
        correlation = np.zeros(len(warps), np.float32)
        rows, active_patches = np.arange(len(warps)), self
        for min_correlation in _MIN_CORRELATIONS:
            samples, _ = _normalise_samples(_sample_grid(image, warps[rows], _GRID))
            correlation[rows] = np.einsum("nk,nk->n", samples, active_patches.templates)
            steps = (active_patches.pseudoinverses @ samples[..., None]).reshape(-1, 2, 3)
            warps[rows] -= warps[rows, :, :2] @ steps
            is_active = np.abs(steps[..., 2]).max(1) > _CONVERGENCE_PIXELS
            is_active &= correlation[rows] > min_correlation
            if is_active.sum() < 0.7 * len(rows):
                rows, active_patches = rows[is_active], active_patches[is_active]
        return warps, correlation


def measure_patch_correlations(
    source_image: np.ndarray,
    target_image: np.ndarray,
    source_positions: np.ndarray,
    target_positions: np.ndarray,
    patch_size: int,
) -> np.ndarray:
    """Return the (N,) normalised cross-correlations of square patches at (N, 2) position pairs.

    Unlike `Patches`, this does no alignment, so it suits rectified images and any textured point.
    """
    offsets = np.indices((patch_size, patch_size))[::-1].reshape(2, -1) - patch_size // 2
    window = np.ones(patch_size**2, np.float32)
    grid = np.vstack([offsets, window]).astype(np.float32)

    def sample_patches(image: np.ndarray, positions: np.ndarray) -> np.ndarray:
        samples = _sample_grid(image.astype(np.float32), create_translation_warps(positions), grid)
        return _normalise_samples(samples, window, epsilon=1e-6)[0]

    source_patches = sample_patches(source_image, source_positions)
    return (source_patches * sample_patches(target_image, target_positions)).sum(1)


def create_translation_warps(positions: np.ndarray) -> np.ndarray:
    """Return (N, 2, 3) float32 `image_from_patch` warps that translate to (N, 2) `positions`."""
    warps = np.tile(np.eye(2, 3, dtype=np.float32), (len(positions), 1, 1))
    warps[..., 2] = positions
    return warps


def _sample_grid(image: np.ndarray, warps: np.ndarray, grid: np.ndarray) -> np.ndarray:
    if not len(warps):
        return np.zeros((0, grid.shape[1]), np.float32)
    x, y = warps[:, 0] @ grid, warps[:, 1] @ grid
    return cv2.remap(image, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def _normalise_samples(
    samples: np.ndarray, window: np.ndarray = _WINDOW, epsilon: float = 1e-3
) -> tuple[np.ndarray, np.ndarray]:
    """Return (N, K) `samples`, weighted by `window`, at zero mean and unit norm, and the norms."""
    samples -= (samples @ _compute_mean_weights(window))[:, None]
    samples *= window
    norms = np.sqrt(np.einsum("nk,nk->n", samples, samples))[:, None] + epsilon
    return samples / norms, norms


def _compute_mean_weights(window: np.ndarray) -> np.ndarray:
    squared_window = np.square(window)
    return squared_window / squared_window.sum()
