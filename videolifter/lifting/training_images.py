"""Converts frames to training images: resized, undistorted, and with per-pixel loss weights."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import cv2
import numpy as np
import torch
from torch import Tensor

from videolifter.capture import FrameSource
from videolifter.capture.masks.inpainting import inpaint_hidden_pixels
from videolifter.geometry import Camera, Intrinsics
from videolifter.geometry.undistortion import UndistortionMap


def load_training_images(frame_source: FrameSource, cameras: Sequence[Camera]) -> Iterator[Tensor]:
    """Yield a (4, H, W) uint8 image for each camera, on its `compute_pinhole_cover()`.

    Pixels outside the distorted frame, and masked pixels, have zero weight. A frame with
    transparency has a fifth plane, its alpha.
    """
    intrinsics = cameras[0].intrinsics
    undistortion = UndistortionMap(intrinsics, intrinsics.compute_pinhole_cover())
    undistort_image = undistortion.undistort_image
    unmasked_weights = 255 * _find_valid_pixels(undistortion, intrinsics).astype(np.uint8)

    size = intrinsics.width, intrinsics.height
    for frame in frame_source.iter_frames(size, [camera.index for camera in cameras]):
        pixels, weights = (
            undistort_image(inpaint_hidden_pixels(frame), cv2.INTER_CUBIC),
            unmasked_weights,
        )
        if frame.mask is not None:
            weights = unmasked_weights * (undistort_image(frame.mask, cv2.INTER_LINEAR) == 255)
        planes = [*cv2.split(pixels), weights]
        if frame.alpha is not None:
            alpha = undistort_image(frame.alpha, cv2.INTER_CUBIC)
            # Cubic overshoot must not raise a premultiplied colour above its alpha.
            planes = [*(np.minimum(plane, alpha) for plane in planes[:3]), weights, alpha]
        yield torch.from_numpy(np.stack(planes))


def _find_valid_pixels(undistortion: UndistortionMap, intrinsics: Intrinsics) -> np.ndarray:
    """Return an (H, W) mask of the undistorted pixels that the distorted frame covers."""
    width, height = intrinsics.width, intrinsics.height
    # Beyond the frame's corners a distortion polynomial may map rays back into the frame.
    corner_rays = intrinsics.compute_rays(
        np.array([(0, 0), (width, height), (width, 0), (0, height)])
    )
    max_ray_length = np.linalg.norm(corner_rays, axis=1).max()
    return undistortion.in_bounds & (np.linalg.norm(undistortion.rays, axis=-1) <= max_ray_length)
