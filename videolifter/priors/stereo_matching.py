"""The photometric cost of depth hypotheses, which the stereo prior minimises."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from videolifter.priors.interface import Window
from videolifter.support.image_ops import apply_box_blur, compute_pixel_rays, resize_images

NOISE_LEVEL = 0.012
"""Contrast below this is not amplified."""
MAX_COST = 1.0


class StereoMatcher:
    """Scores inverse depth hypotheses for the keyframe against the source frames, at one scale."""

    def __init__(self, window: Window, downscale: float) -> None:
        height, width = (round(side_length / downscale) for side_length in window.images.shape[-2:])
        grey = resize_images(window.images.mean(1), height, width)
        # Local contrast normalisation is invariant to exposure, and amplifies weak texture.
        high_pass = grey - apply_box_blur(grey, 3)
        self.features = (
            high_pass * (apply_box_blur(high_pass * high_pass, 3) + NOISE_LEVEL**2).rsqrt()
        )
        self.grey = grey[0]
        # An out-of-bounds hypothesis costs as much as a poor match: about 0 without texture.
        self.out_of_bounds_cost = 0.8 * apply_box_blur(self.features[0].abs(), 1) + 0.03

        keyframe, *source_cameras = window.cameras
        intrinsics = keyframe.intrinsics.resized(width, height)
        grid_from_cam = np.array([
            [2 * intrinsics.fx / width, 0, 2 * intrinsics.cx / width - 1],
            [0, 2 * intrinsics.fy / height, 2 * intrinsics.cy / height - 1],
            [0, 0, 1],
        ])  # fmt: skip
        relative_poses = [
            source_camera.cam_from_world @ keyframe.cam_from_world.compute_inverse()
            for source_camera in source_cameras
        ]
        self.warps = grey.new_tensor(
            np.array([grid_from_cam @ pose.as_matrix()[:3] for pose in relative_poses])
        )
        self.rays = compute_pixel_rays(intrinsics, grey.device)

    def compute_costs(self, inverse_depths: Tensor) -> Tensor:
        """Return (D, H, W) costs, averaged over the baselines."""
        return self.compute_baseline_costs(inverse_depths).mean(0)

    def compute_baseline_costs(self, inverse_depths: Tensor) -> Tensor:
        """Return (B, D, H, W) costs, each the minimum of two sources, to tolerate occlusion."""
        source_costs = [
            self._compute_source_cost(source_index, inverse_depths)
            for source_index in range(len(self.warps))
        ]
        if len(source_costs) > 2:
            source_costs = list(map(torch.minimum, source_costs[::2], source_costs[1::2]))
        return apply_box_blur(torch.stack(source_costs), 1)

    def _compute_source_cost(self, source_index: int, inverse_depths: Tensor) -> Tensor:
        warp = self.warps[source_index]
        points_at_infinity = torch.einsum("ij,jhw->ihw", warp[:, :3], self.rays)
        points = points_at_infinity[:, None] + warp[:, 3, None, None, None] * inverse_depths
        grid = points[:2].div_(points[2].clamp_(min=1e-6))
        image = self.features[source_index + 1].expand(grid.shape[1], 1, -1, -1)
        warped_features = F.grid_sample(image, grid.permute(1, 2, 3, 0), align_corners=False)[:, 0]
        # An out-of-bounds sample is exactly zero.
        is_out_of_bounds = warped_features == 0
        cost = warped_features.sub_(self.features[0]).abs_().clamp_(max=MAX_COST)
        return apply_box_blur(torch.where(is_out_of_bounds, self.out_of_bounds_cost, cost), 1)


def find_subpixel_minimum(costs: Tensor) -> Tensor:
    """Return the fractional index of the minimum along the first axis, by a parabolic fit."""
    index = costs.min(0, keepdim=True).indices.clamp(1, len(costs) - 2)
    previous_cost, min_cost, next_cost = (costs.gather(0, index + shift)[0] for shift in (-1, 0, 1))
    curvature = (previous_cost + next_cost - 2 * min_cost).clamp(min=1e-6)
    return index[0] + (0.5 * (previous_cost - next_cost) / curvature).clamp(-1, 1)
