"""Detects and downweights transients: image content that is not in the scene, such as people."""

from __future__ import annotations

import torch
from torch import Tensor

from videolifter.splatting import GaussianModel, Views, render_view
from videolifter.support.image_ops import apply_box_blur, resize_images

MIN_ERROR = 0.12
"""A region with a lower mean absolute error is never a transient."""
MIN_ERROR_RATIO = 5.0
"""A transient's minimum error, relative to that of a typical textured region of its frame."""
MIN_WEIGHT = 0.15


def find_transients(model: GaussianModel, views: Views, view_count: int, stride: int) -> Tensor:
    """Return (view_count, h, w) uint8 masks of large regions where `model` has a high error."""
    masks, gains = [], views.gains
    for view_index in range(view_count):
        colour = render_view(model, views, view_index, stride).colour
        colour = (colour * colour.new_tensor(gains[view_index])).clamp(max=1)
        image = views.get_foreground(view_index, stride) / 255
        # Blurred before the absolute value, so that missing detail does not count.
        error = apply_box_blur((colour.permute(2, 0, 1) - image[:3]) * image[3], 1).abs().mean(0)
        error = apply_box_blur(error, 2)
        threshold = (MIN_ERROR_RATIO * error.quantile(0.6)).clamp(min=MIN_ERROR)
        mask = (2 * apply_box_blur((error > threshold).float(), 2)).clamp(max=1)
        masks.append((255 * mask).round().byte())
    return torch.stack(masks)


def downweight_transients(views: Views, transient_masks: Tensor) -> None:
    for view_index, mask in enumerate(transient_masks):
        if mask.any():
            weights = views.get_image(view_index)[3]
            factors = 1 - (1 - MIN_WEIGHT) * resize_images(mask / 255, *weights.shape)
            weights.copy_(torch.round(weights * factors))
