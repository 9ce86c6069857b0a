"""Replaces hidden pixels by a smooth continuation of the visible ones.

Left black, a hidden region has a strong edge that does not move with the scene, which would
corrupt optical flow and stereo, and darken the colours sampled beside it.
"""

from __future__ import annotations

import cv2
import numpy as np

from videolifter.capture.core.frame_source import Frame


def inpaint_hidden_pixels(frame: Frame) -> np.ndarray:
    """Return `frame.pixels`, inpainted wherever `frame.mask` is below 255."""
    if frame.mask is None or frame.mask.min() == 255:
        return frame.pixels
    is_visible = (frame.mask == 255).view(np.uint8)
    visible_pixels = cv2.copyTo(cv2.cvtColor(frame.pixels, cv2.COLOR_RGB2RGBA), is_visible)
    coarse = _apply_push_pull(_halve_resolution(visible_pixels.astype(np.float32)))
    colours = cv2.convertScaleAbs(255 * coarse[..., :3] / np.maximum(coarse[..., 3:], 1e-6))
    return cv2.copyTo(frame.pixels, is_visible, cv2.resize(colours, is_visible.shape[::-1]))


def _apply_push_pull(image: np.ndarray) -> np.ndarray:
    """Composite a premultiplied (H, W, 4) `image` over its own coarser levels."""
    height, width = image.shape[:2]
    if max(height, width) == 1:
        return image
    background = cv2.resize(_apply_push_pull(_halve_resolution(image)), (width, height))
    return image + (1 - image[..., 3:] / 255) * background


def _halve_resolution(image: np.ndarray) -> np.ndarray:
    size = (image.shape[1] + 1) // 2, (image.shape[0] + 1) // 2
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)
