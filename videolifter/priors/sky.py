"""Detects the sky, to which stereo would otherwise assign the depth of an adjacent object."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from videolifter.support.image_ops import apply_box_blur

_FLOOD_FILL_STEPS = 24
_MIN_SKY_FRACTION = 0.03


def find_sky(image: Tensor, is_tracked: Tensor) -> Tensor:
    """Return an (H, W) mask of the sky in a (3, H, W) `image`.

    Sky is textureless, blue or saturated, and connected to the top edge. It has no sparse points,
    which `is_tracked` marks.
    """
    red, green, blue = image
    has_sky_colour = (blue > 0.94) | ((blue > 0.6) & (blue > red + 0.12) & (blue > green))
    is_textureless = apply_box_blur((blue - apply_box_blur(blue, 1)).abs(), 1) < 0.008
    candidate_mask = (has_sky_colour & is_textureless & ~is_tracked).float()
    sky_mask = candidate_mask.cumprod(0)
    for _ in range(_FLOOD_FILL_STEPS):
        sky_mask = _dilate_mask(sky_mask) * candidate_mask
    # The boundary fails the texture test, because of the adjacent objects.
    for _ in range(3):
        sky_mask = _dilate_mask(sky_mask) * has_sky_colour
    # A lamp, a screen or white paper can pass the same tests, but is small.
    return (sky_mask > 0) & (sky_mask.mean() > _MIN_SKY_FRACTION)


def _dilate_mask(mask: Tensor) -> Tensor:
    padded = F.pad(mask, (1, 1, 1, 1))
    return torch.stack(
        [mask, padded[2:, 1:-1], padded[:-2, 1:-1], padded[1:-1, 2:], padded[1:-1, :-2]]
    ).amax(0)
