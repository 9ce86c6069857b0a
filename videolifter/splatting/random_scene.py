"""Small random scenes, and a back end's error relative to the reference on them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from videolifter.geometry import Intrinsics
from videolifter.splatting import reference
from videolifter.splatting.autograd import Rendering, rasterise_gaussians
from videolifter.splatting.gaussians import Gaussians, convert_quats_to_matrices
from videolifter.splatting.protocol import Backend

TOLERANCE = 3e-3
"""For `compute_errors`. Most error is from pixels that round across the alpha or stop threshold."""


@dataclass(frozen=True, eq=False)
class RandomScene:
    """In float64, with values that float32 represents exactly."""

    gaussians: Gaussians
    intrinsics: Intrinsics
    cam_from_world: Tensor

    @classmethod
    def generate_from_seed(
        cls,
        seed: int,
        count: int = 150,
        size: tuple[int, int] = (45, 37),
        degree: int = 3,
        depths: tuple[float, float] = (1.0, 4.0),
        log_scales: tuple[float, float] = (-4.0, -1.5),
        opacity_logits: tuple[float, float] = (-3.0, 4.0),
    ) -> RandomScene:
        generator = torch.Generator().manual_seed(seed)

        def sample_uniform(bounds: tuple[float, float], *shape: int) -> Tensor:
            return torch.empty(shape).uniform_(*bounds, generator=generator).double()

        cam_from_world = torch.eye(4).double()
        cam_from_world[:3, :3] = convert_quats_to_matrices(sample_uniform((-1, 1), 4))
        cam_from_world[:3, 3] = sample_uniform((-1, 1), 3)
        points = torch.cat(
            [sample_uniform((-1.5, 1.5), count, 2), sample_uniform(depths, count, 1)], 1
        )
        gaussians = Gaussians(
            ((points - cam_from_world[:3, 3]) @ cam_from_world[:3, :3]).float().double(),
            sample_uniform(log_scales, count, 3),
            sample_uniform((-1, 1), count, 4),
            sample_uniform(opacity_logits, count),
            sample_uniform((-0.7, 0.7), count, (degree + 1) ** 2, 3),
        )
        width, height = size
        intrinsics = Intrinsics(
            width, height, 0.9 * max(size), max(size), 0.45 * width, 0.52 * height
        )
        return cls(gaussians, intrinsics, cam_from_world)

    def create_leaf_tensors(self) -> tuple[Gaussians, Tensor, Tensor]:
        """Return Gaussians and a zero twist that require gradients, and the perturbed pose."""
        gaussians = Gaussians(
            *(tensor.clone().requires_grad_() for tensor in self.gaussians.get_tensors())
        )
        twist = torch.zeros(6, dtype=torch.float64, requires_grad=True)
        return gaussians, twist, apply_twist(self.cam_from_world, twist)

    def compute_outputs(
        self, render_function: Callable[..., Rendering], device: torch.device
    ) -> dict[str, Tensor]:
        """Return the rendered images, and the gradients of a fixed random weighting of them."""
        gaussians, twist, cam_from_world = self.create_leaf_tensors()
        rendering = render_function(gaussians.to(device), self.intrinsics, cam_from_world)
        images = {name: image.cpu().double() for name, image in rendering._asdict().items()}
        generator = torch.Generator().manual_seed(0)
        weighted_sums = [
            (image * torch.randn(image.shape, generator=generator)).sum()
            for image in images.values()
        ]
        inputs = {**vars(gaussians), "pose": twist}
        gradients = torch.autograd.grad(
            weighted_sums, list(inputs.values()), materialize_grads=True
        )
        return images | {
            f"d_{name}": gradient for name, gradient in zip(inputs, gradients, strict=True)
        }

    def compute_errors(self, backend: Backend, device: torch.device) -> dict[str, float]:
        """Return the relative error of each image and each gradient."""
        expected = self.compute_outputs(reference.render_gaussians, torch.device("cpu"))
        actual = self.compute_outputs(partial(rasterise_gaussians, backend), device)
        return {name: compute_relative_error(actual[name], expected[name]) for name in expected}


def apply_twist(cam_from_world: Tensor, twist: Tensor) -> Tensor:
    generator = twist.new_zeros(4, 4)
    generator[:3, 3] = twist[:3]
    generator[:3, :3] = torch.linalg.cross(
        twist[3:, None].expand(3, 3), torch.eye(3).to(twist), dim=0
    )
    return torch.linalg.matrix_exp(generator) @ cam_from_world


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).detach().norm() / expected.detach().norm().clamp(min=1e-12))
