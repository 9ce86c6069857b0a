"""Differentiable rendering, as a torch autograd function."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from videolifter.geometry import Intrinsics, Rigid
from videolifter.geometry.clipping import compute_near_plane
from videolifter.splatting import layout
from videolifter.splatting.gaussians import Gaussians
from videolifter.splatting.protocol import Backend
from videolifter.splatting.view_records import create_record

NEAR_PLANE = compute_near_plane(1.0)
"""The default, for a scene that is viewed from a distance of 1."""


class Rendering(NamedTuple):
    colour: Tensor
    """(H, W, 3) over black, not clamped."""
    depth: Tensor
    """(H, W) blended like a colour."""
    alpha: Tensor
    """(H, W)"""

    @property
    def surface_depth(self) -> Tensor:
        """(H, W) the expected depth of the rendered surface."""
        return self.depth / self.alpha.clamp(min=1e-6)

    @classmethod
    def from_planes(cls, planes: Tensor, intrinsics: Intrinsics) -> Rendering:
        planes = planes[:, : intrinsics.height, : intrinsics.width]
        return cls(planes[:3].permute(1, 2, 0), planes[3], planes[4])


class _RasteriseFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        parameters: Tensor,
        cam_from_world: Tensor,
        backend: Backend,
        *render_arguments: Any,
    ) -> Tensor:
        ctx.save_for_backward(parameters, cam_from_world)
        ctx.backend, ctx.render_arguments = backend, render_arguments
        return backend.render_planes(parameters, *render_arguments)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_image: Tensor) -> tuple[Tensor | None, ...]:
        parameters, cam_from_world = ctx.saved_tensors
        d_parameters, d_twist = ctx.backend.compute_gradients(
            parameters, *ctx.render_arguments, d_image.contiguous()
        )
        # The matrix gradient that is tangent to the rigid motions and agrees with the twist's.
        d_translation, d_rotation = d_twist.to(cam_from_world).split(3)
        rotation, translation = cam_from_world[:3, :3], cam_from_world[:3, 3]
        d_angular = 0.5 * (d_rotation - torch.linalg.cross(translation, d_translation))
        d_pose = torch.zeros_like(cam_from_world)
        d_pose[:3, :3] = torch.linalg.cross(d_angular[:, None].expand(3, 3), rotation, dim=0)
        d_pose[:3, 3] = d_translation
        return d_parameters, d_pose, None, *(None for _ in ctx.render_arguments)


def rasterise_gaussians(
    backend: Backend,
    gaussians: Gaussians,
    intrinsics: Intrinsics,
    cam_from_world: Tensor,
    near_plane: float = NEAR_PLANE,
) -> Rendering:
    """Render on `backend`, with gradients for `gaussians` and `cam_from_world`."""
    pose = Rigid.from_matrix(cam_from_world.detach().cpu().numpy())
    planes = _RasteriseFunction.apply(
        layout.pack_gaussians(gaussians),
        cam_from_world,
        backend,
        len(gaussians),
        create_record(intrinsics, pose, near_plane),
        (intrinsics.width, intrinsics.height),
    )
    return Rendering.from_planes(planes, intrinsics)
