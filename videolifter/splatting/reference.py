"""A slow, dense renderer and loss in plain PyTorch, which the kernels must match."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from videolifter.geometry import Intrinsics
from videolifter.splatting.autograd import NEAR_PLANE, Rendering
from videolifter.splatting.gaussians import Gaussians, convert_quats_to_matrices, evaluate_sh_basis


def project_gaussians(
    gaussians: Gaussians, intrinsics: Intrinsics, cam_from_world: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return centres (N, 2), depths (N,), dilated covariances (N, 2, 2) and colours (N, 3)."""
    rotation, translation = cam_from_world[:3, :3], cam_from_world[:3, 3]
    points = gaussians.means @ rotation.T + translation
    focal, principal_point, image_size = points.new_tensor(
        [
            [intrinsics.fx, intrinsics.fy],
            [intrinsics.cx, intrinsics.cy],
            [intrinsics.width, intrinsics.height],
        ]
    )
    depths = points[:, 2]
    rays = points[:, :2] / depths[:, None]
    clamped_rays = rays.clamp(
        (-principal_point - 0.15 * image_size) / focal,
        (1.15 * image_size - principal_point) / focal,
    )
    identity = torch.eye(2).to(points)
    jacobians = torch.cat([identity.expand(len(points), 2, 2), -clamped_rays[..., None]], -1)
    axes = (
        rotation
        @ convert_quats_to_matrices(gaussians.quats_wxyz)
        * gaussians.log_scales.exp()[:, None]
    )
    extents = focal[:, None] / depths[:, None, None] * jacobians @ axes
    basis = evaluate_sh_basis(F.normalize(points @ rotation, dim=-1), gaussians.degree)
    colours = (0.5 + (basis[..., None] * gaussians.harmonics).sum(1)).clamp(min=0)
    return rays * focal + principal_point, depths, extents @ extents.mT + 0.3 * identity, colours


def render_gaussians(
    gaussians: Gaussians,
    intrinsics: Intrinsics,
    cam_from_world: Tensor,
    near_plane: float = NEAR_PLANE,
) -> Rendering:
    """Evaluate every Gaussian at every pixel, in the precision of the arguments."""
    depths, order = (gaussians.means @ cam_from_world[2, :3] + cam_from_world[2, 3]).sort(
        stable=True
    )
    gaussians = gaussians[order[depths > near_plane]]
    centres, depths, covariances, colours = project_gaussians(gaussians, intrinsics, cam_from_world)
    offsets = torch.from_numpy(intrinsics.compute_pixel_centres()).to(centres)[:, :, None] - centres
    squared_distances = torch.einsum("hwni,nij,hwnj->hwn", offsets, covariances.inverse(), offsets)
    alphas = (gaussians.opacity_logits.sigmoid() * (-0.5 * squared_distances).exp()).clamp(
        max=0.999
    )
    alphas = alphas * (alphas >= 1 / 255)
    transmittance = (1 - alphas).cumprod(-1)
    weights = alphas * transmittance / (1 - alphas) * (transmittance > 1e-4)
    return Rendering(weights @ colours, weights @ depths, weights.sum(-1))


def compute_loss(colour: Tensor, target: Tensor, weight: Tensor, ssim_weight: float) -> Tensor:
    """Return (1 - s) L1 + s (1 - SSIM) of (H, W, 3) images in [0, 1], with (H, W) weights.

    Where `target` is saturated, any brighter colour matches it.
    """
    target = target.permute(2, 0, 1)[:, None]
    residual = colour.permute(2, 0, 1)[:, None] - target
    predicted = target + weight * residual * ~((target > 252.5 / 255) & (residual > 0))
    taps = (-0.5 * (torch.arange(-5, 6).to(predicted) / 1.5) ** 2).softmax(0)
    maps = torch.cat(
        [predicted, target, predicted * predicted, target * target, predicted * target]
    )
    blurred = F.conv2d(maps, taps.outer(taps)[None, None], padding=5)
    x, y, xx, yy, xy = blurred.chunk(5)
    luminance = (2 * x * y + 0.01**2) / (x * x + y * y + 0.01**2)
    structure = (2 * (xy - x * y) + 0.03**2) / (xx - x * x + yy - y * y + 0.03**2)
    errors = (1 - ssim_weight) * (predicted - target).abs() + ssim_weight * (
        1 - luminance * structure
    )
    return (weight * errors).mean()
