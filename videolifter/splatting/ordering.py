"""An order for Gaussians in which neighbours in space are neighbours in memory."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def compute_morton_order(means: Tensor) -> Tensor:
    """Return the Morton order, in which the Gaussians of a SIMD vector are visible together."""
    if not len(means):
        return means.new_zeros(0, dtype=torch.long)
    sample = means[:: len(means) // 2000 + 1]
    centre = sample.median(0).values
    median_radius = (sample - centre).norm(dim=1).median().clamp(min=1e-12)
    # Compressed by atan, so that a distant background leaves resolution for the foreground.
    cells = (512 + 1023 / math.pi * torch.atan((means - centre) / (1.5 * median_radius))).int()
    for shift, mask in ((16, 0x30000FF), (8, 0x300F00F), (4, 0x30C30C3), (2, 0x9249249)):
        cells = (cells | cells << shift) & mask
    return (cells[:, 0] | cells[:, 1] << 1 | cells[:, 2] << 2).argsort(stable=True)
