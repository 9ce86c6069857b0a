"""The `.splat` layout of antimatter15's viewer: 32 bytes per Gaussian, and no harmonics."""

from __future__ import annotations

from typing import BinaryIO

import torch

from videolifter.formats.splats.packing import (
    compute_base_colours,
    normalise_quaternions,
    round_to_bytes,
)
from videolifter.splatting import Gaussians


def write_splat(file: BinaryIO, gaussians: Gaussians) -> None:
    floats = torch.cat([gaussians.means, gaussians.log_scales.exp()], 1)
    colours, quats = (
        255 * compute_base_colours(gaussians),
        128 + 128 * normalise_quaternions(gaussians),
    )
    rows = torch.cat([floats.view(torch.uint8), round_to_bytes(colours), round_to_bytes(quats)], 1)
    # Viewers render the file while it loads, so it is sorted by descending volume × opacity.
    log_importance = gaussians.log_scales.sum(1) + colours[:, 3].log()
    file.write(rows[log_importance.argsort(descending=True, stable=True)].numpy().data)
