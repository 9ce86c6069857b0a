"""Small operations on (..., H, W) image tensors, on any device."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

if TYPE_CHECKING:
    from videolifter.geometry import Intrinsics


def resize_images(images: Tensor, height: int, width: int) -> Tensor:
    batch = images.reshape(1, -1, *images.shape[-2:])
    batch = F.interpolate(batch, (height, width), mode="bilinear", antialias=width < batch.shape[3])
    return batch.reshape(*images.shape[:-2], height, width)


def apply_box_blur(images: Tensor, radius: int) -> Tensor:
    """Return the mean of `images` over windows of width `2 * radius + 1`, replicate-padded."""
    height, width = images.shape[-2:]
    padded = F.pad(images.reshape(1, -1, height, width), (radius,) * 4, mode="replicate")
    # Shifted sums are several times faster than pooling on a CPU.
    vertical_sums = padded[..., :height, :] + padded[..., 1 : height + 1, :]
    for shift in range(2, 2 * radius + 1):
        vertical_sums += padded[..., shift : shift + height, :]
    window_sums = vertical_sums[..., :width] + vertical_sums[..., 1 : width + 1]
    for shift in range(2, 2 * radius + 1):
        window_sums += vertical_sums[..., shift : shift + width]
    return window_sums.div_((2 * radius + 1) ** 2).reshape(images.shape)


def fill_holes(values: Tensor, confidence: Tensor) -> Tensor:
    """Blend (H, W) `values` with a push-pull interpolation where `confidence` is below 1."""
    if values.numel() == 1:
        return values
    sums, weights = F.avg_pool2d(torch.stack([values * confidence, confidence]), 2, ceil_mode=True)
    coarse = fill_holes(sums / weights.clamp(min=1e-20), (4 * weights).clamp(max=1))
    return torch.lerp(resize_images(coarse, *values.shape), values, confidence)


def compute_pixel_rays(intrinsics: Intrinsics, device: torch.device) -> Tensor:
    """Return the (3, H, W) camera-space points at depth 1 of a pinhole's pixel centres."""
    x = (torch.arange(intrinsics.width, device=device) + 0.5 - intrinsics.cx) / intrinsics.fx
    y = (torch.arange(intrinsics.height, device=device) + 0.5 - intrinsics.cy) / intrinsics.fy
    return torch.stack(torch.broadcast_tensors(x, y[:, None], x.new_ones(())))


def compute_pixel_indices(
    pixels: Tensor, intrinsics: Intrinsics, height: int, width: int
) -> tuple[Tensor, Tensor]:
    """Return the row and column indices of (N, 2) image `pixels` in a `height` × `width` map."""
    columns = (pixels[:, 0] * (width / intrinsics.width)).long().clamp(0, width - 1)
    return (pixels[:, 1] * (height / intrinsics.height)).long().clamp(0, height - 1), columns
