"""PSNR and SSIM of two (H, W, 3) uint8 images."""

from __future__ import annotations

import cv2
import numpy as np

_SSIM_RADIUS, _SSIM_SIGMA = 5, 1.5
_SSIM_C1, _SSIM_C2 = 0.01**2, 0.03**2
_MAX_PSNR = 100.0  # JSON has no infinity


def compute_psnr(image: np.ndarray, target: np.ndarray) -> float:
    """Return the PSNR of the mean squared error over all pixels and channels."""
    return min(cv2.PSNR(image, target), _MAX_PSNR)


def compute_psnr_after_gains(image: np.ndarray, target: np.ndarray) -> float:
    """Return the PSNR after a least-squares gain per channel, which discounts auto-exposure."""
    actual, expected = (pixels.reshape(-1, 3).astype(np.float64) for pixels in (image, target))
    gains = np.einsum("nc,nc->c", actual, expected) / np.einsum("nc,nc->c", actual, actual).clip(
        min=1
    )
    return compute_psnr(cv2.convertScaleAbs(actual * gains), target.reshape(-1, 3))


def compute_ssim(image: np.ndarray, target: np.ndarray, padded: bool) -> float:
    """Return the SSIM of Wang et al. (2004), averaged over the channels.

    Windows that cross the border are excluded, unless `padded` zero-pads the images as 3DGS does.
    """
    region = np.s_[:] if padded else np.s_[_SSIM_RADIUS:-_SSIM_RADIUS, _SSIM_RADIUS:-_SSIM_RADIUS]
    ssim_maps = (
        _compute_ssim_map(image[..., channel] / 255, target[..., channel] / 255)
        for channel in range(3)
    )
    return float(np.mean([ssim_map[region].mean() for ssim_map in ssim_maps]))


def _compute_ssim_map(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    def compute_local_mean(values: np.ndarray) -> np.ndarray:
        window_size = (2 * _SSIM_RADIUS + 1,) * 2
        return cv2.GaussianBlur(values, window_size, _SSIM_SIGMA, borderType=cv2.BORDER_CONSTANT)

    mean_x, mean_y = compute_local_mean(x), compute_local_mean(y)
    mean_product, squared_mean_sum = mean_x * mean_y, mean_x * mean_x + mean_y * mean_y
    luminance = (2 * mean_product + _SSIM_C1) / (squared_mean_sum + _SSIM_C1)
    covariance, variance_sum = (
        compute_local_mean(x * y) - mean_product,
        compute_local_mean(x * x + y * y) - squared_mean_sum,
    )
    return luminance * (2 * covariance + _SSIM_C2) / (variance_sum + _SSIM_C2)
