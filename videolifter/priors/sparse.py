"""The minimal prior, as a baseline for the others."""

from __future__ import annotations

import torch

from videolifter.priors.interface import DepthMap, Window
from videolifter.support.image_ops import compute_pixel_indices, fill_holes

_CELL_SIZE = 8


class SparsePoints:
    """Interpolates a smooth surface through the tracked points."""

    def estimate(self, window: Window) -> DepthMap:
        intrinsics = window.cameras[0].intrinsics
        inverse_depth = window.anchors.new_zeros(
            -(-intrinsics.height // _CELL_SIZE), -(-intrinsics.width // _CELL_SIZE)
        )
        indices = compute_pixel_indices(window.anchors, intrinsics, *inverse_depth.shape)
        inverse_depth[indices] = 1 / window.anchors[:, 2]
        is_known = (inverse_depth > 0).float()
        return DepthMap(1 / fill_holes(inverse_depth, is_known), torch.full_like(is_known, 0.5))
