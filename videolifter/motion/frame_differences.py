"""Frame differencing, which detects motion that flow cannot track, such as water or flat colour.

It requires a camera that does not translate.
"""

from __future__ import annotations

import cv2
import numpy as np

_MIN_GREY_CHANGE, _MIN_COLOUR_CHANGE, _CHANGE_TO_NOISE = 14, 36, 6
_MIN_EDGE_GRADIENT, _MAX_BLANK_EDGE_FRACTION = 8, 0.05
_BLACK_LEVEL, _SATURATION_LEVEL = 2, 253
_KERNEL = np.ones((3, 3), np.uint8)


def measure_changed_area(
    source_image: np.ndarray, target_image: np.ndarray, homography: np.ndarray | None = None
) -> float:
    """Return the fraction of RGB `target_image` whose change noise and exposure do not explain.

    `homography` maps the pixels of `source_image` to those of `target_image`.
    """
    # A lower exposure reveals detail in saturated pixels.
    is_unclipped: np.ndarray = (source_image < _SATURATION_LEVEL).astype(np.uint8)
    if homography is not None:
        image_size = source_image.shape[1::-1]
        source_image, is_unclipped = (
            cv2.warpPerspective(image, homography, image_size)
            for image in (source_image, is_unclipped)
        )
    is_valid = cv2.erode(is_unclipped, _KERNEL, iterations=3) > 0
    blurred_source, blurred_target = _blur_image(source_image), _blur_image(target_image)
    tone_curves = [
        _fit_tone_curve(
            *(image[::4, ::4, channel] for image in (blurred_source, blurred_target, is_valid))
        )
        for channel in range(3)
    ]
    expected_image = _blur_image(cv2.LUT(source_image, np.dstack(tone_curves)))
    # Compression degrades chroma more than luma.
    expected_grey, target_grey = (
        cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in (expected_image, blurred_target)
    )
    is_changed = _detect_changes(expected_grey, target_grey, _MIN_GREY_CHANGE) & is_valid.all(2)
    is_changed |= (
        _detect_changes(expected_image, blurred_target, _MIN_COLOUR_CHANGE) & is_valid
    ).any(2)
    return float(cv2.morphologyEx(is_changed.astype(np.uint8), cv2.MORPH_OPEN, _KERNEL).mean())


def is_blank(pixels: np.ndarray) -> bool:
    return bool(
        (_compute_gradient(_blur_image(pixels)) > _MIN_EDGE_GRADIENT).mean()
        < _MAX_BLANK_EDGE_FRACTION
    )


def _detect_changes(
    expected_image: np.ndarray, actual_image: np.ndarray, min_change: float
) -> np.ndarray:
    difference = cv2.absdiff(expected_image, actual_image)
    threshold = max(min_change, _CHANGE_TO_NOISE * float(np.quantile(difference[::3, ::3], 0.3)))
    # Subpixel jitter changes an edge pixel by less than its gradient.
    return difference > threshold + _compute_gradient(expected_image) / 2


def _blur_image(pixels: np.ndarray) -> np.ndarray:
    return cv2.GaussianBlur(pixels, (0, 0), 1.5)


def _compute_gradient(pixels: np.ndarray) -> np.ndarray:
    return cv2.morphologyEx(pixels, cv2.MORPH_GRADIENT, _KERNEL)


def _fit_tone_curve(
    source_channel: np.ndarray, target_channel: np.ndarray, is_valid: np.ndarray
) -> np.ndarray:
    """Return a robustly fitted cubic lookup table from `source_channel` to `target_channel`."""
    is_valid = is_valid & (target_channel > _BLACK_LEVEL) & (target_channel < _SATURATION_LEVEL)
    if not is_valid.any():
        return np.full(256, np.median(target_channel), np.uint8)
    source_values, target_values = source_channel[is_valid], target_channel[is_valid]
    # A cubic extrapolates poorly, so the table is a linear gain outside the observed range.
    intensities = np.arange(256.0)
    clamped_intensities = intensities.clip(*np.quantile(source_values, [0.01, 0.99]))
    basis = np.vander(clamped_intensities / 255, 4)
    design_matrix, extrapolation = (
        basis[source_values],
        (intensities - clamped_intensities) * target_values.mean() / max(1, source_values.mean()),
    )
    weights = np.ones(len(target_values))
    for _ in range(8):
        weighted_design = design_matrix.T * weights
        coefficients = np.linalg.lstsq(
            weighted_design @ design_matrix,
            weighted_design @ (target_values - extrapolation[source_values]),
        )[0]
        weights = 1 / (
            4
            + np.square(design_matrix @ coefficients + extrapolation[source_values] - target_values)
        )
    return (basis @ coefficients + extrapolation).clip(0, 255).round().astype(np.uint8)
