"""A set of 3D Gaussians, in the parameterisation of the optimiser and the PLY file."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from videolifter.geometry import Similarity

SH_C0 = 0.28209479
"""The constant spherical harmonic: colour = 0.5 + SH_C0 × coefficient 0."""


@dataclass(frozen=True, eq=False)
class Gaussians:
    means: Tensor
    """(N, 3)"""
    log_scales: Tensor
    """(N, 3) natural logarithms of the standard deviations."""
    quats_wxyz: Tensor
    """(N, 4) not necessarily normalised."""
    opacity_logits: Tensor
    """(N,)"""
    harmonics: Tensor
    """(N, K, 3) with K = 1, 4, 9 or 16."""

    def __post_init__(self) -> None:
        gaussian_count = len(self.means)
        shapes = [tuple(tensor.shape) for tensor in self.get_tensors()]
        expected_shapes = [
            (gaussian_count, 3),
            (gaussian_count, 3),
            (gaussian_count, 4),
            (gaussian_count,),
        ]
        if shapes not in ([*expected_shapes, (gaussian_count, k, 3)] for k in (1, 4, 9, 16)):
            raise ValueError(
                f"expected shapes {expected_shapes} and ({gaussian_count}, 1|4|9|16, 3), "
                f"got {shapes}"
            )

    @classmethod
    def concatenate_subsets(cls, subsets: Sequence[Gaussians]) -> Gaussians:
        return cls(*map(torch.cat, zip(*(subset.get_tensors() for subset in subsets), strict=True)))

    @classmethod
    def allocate_tensors(cls, gaussian_count: int, degree: int) -> Gaussians:
        """Return `gaussian_count` uninitialised Gaussians on the CPU."""
        shapes = (3,), (3,), (4,), (), ((degree + 1) ** 2, 3)
        return cls(*(torch.empty(gaussian_count, *shape) for shape in shapes))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Gaussians:
        return cls(*(torch.from_numpy(arrays[field.name]) for field in fields(cls)))

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {field.name: getattr(self, field.name).cpu().numpy() for field in fields(self)}

    def __len__(self) -> int:
        return len(self.means)

    def __getitem__(self, index: Tensor | slice) -> Gaussians:
        return self._map_tensors(lambda tensor: tensor[index])

    def get_tensors(self) -> list[Tensor]:
        return [getattr(self, field.name) for field in fields(self)]

    def to(self, device: torch.device | str) -> Gaussians:
        return self._map_tensors(lambda tensor: tensor.to(device))

    @property
    def degree(self) -> int:
        return math.isqrt(self.harmonics.shape[1]) - 1

    def convert_to_degree(self, degree: int) -> Gaussians:
        """Return the Gaussians with SH bands truncated or zero-padded to `degree`."""
        padding = (degree + 1) ** 2 - self.harmonics.shape[1]
        return replace(self, harmonics=F.pad(self.harmonics, (0, 0, 0, padding)))

    def apply_gain(self, gain: Tensor) -> Gaussians:
        """Return the Gaussians with every colour multiplied by the (3,) `gain`."""
        harmonics = self.harmonics * gain
        harmonics[:, 0] += 0.5 * (gain - 1) / SH_C0
        return replace(self, harmonics=harmonics)

    def apply_similarity(self, new_from_old: Similarity) -> Gaussians:
        """Return the Gaussians after a similarity transform, with their SH coefficients rotated."""
        to_tensor = self.means.new_tensor
        rotation, translation = (
            to_tensor(new_from_old.rotation),
            to_tensor(new_from_old.translation),
        )
        transformed = replace(
            self,
            means=new_from_old.scale * self.means @ rotation.T + translation,
            log_scales=self.log_scales + np.log(new_from_old.scale),
        )
        if np.array_equal(new_from_old.rotation, np.eye(3)):
            return transformed  # the quaternions and the coefficients stay bit-identical
        harmonics = self.harmonics
        if self.degree:
            sh_rotation = _compute_sh_rotation(new_from_old.rotation, self.degree)
            harmonics = sh_rotation.to(harmonics) @ harmonics
        quats_wxyz = convert_matrices_to_quats(
            rotation @ convert_quats_to_matrices(self.quats_wxyz)
        )
        return replace(transformed, quats_wxyz=quats_wxyz, harmonics=harmonics)

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> Gaussians:
        return Gaussians(*map(function, self.get_tensors()))


def convert_quats_to_matrices(quats_wxyz: Tensor) -> Tensor:
    """Convert (N, 4) quaternions, not necessarily normalised, to (N, 3, 3) rotation matrices."""
    w, x, y, z = F.normalize(quats_wxyz, dim=-1).unbind(-1)
    half_entries = [
        0.5 - y * y - z * z, x * y - w * z, x * z + w * y,
        x * y + w * z, 0.5 - x * x - z * z, y * z - w * x,
        x * z - w * y, y * z + w * x, 0.5 - x * x - y * y,
    ]  # fmt: skip
    return 2 * torch.stack(half_entries, -1).unflatten(-1, (3, 3))


def convert_matrices_to_quats(rotations: Tensor) -> Tensor:
    """Convert (N, 3, 3) rotation matrices to (N, 4) unit quaternions."""
    x, y, z = rotations.unbind(2)
    a, b, c = x[:, 0], y[:, 1], z[:, 2]
    wx, wy, wz = y[:, 2] - z[:, 1], z[:, 0] - x[:, 2], x[:, 1] - y[:, 0]
    xy, xz, yz = x[:, 1] + y[:, 0], x[:, 2] + z[:, 0], y[:, 2] + z[:, 1]
    # This is 4 q qᵀ, whose row with the largest diagonal is the best conditioned.
    outer_product = torch.stack([
        1 + a + b + c, wx, wy, wz,
        wx, 1 + a - b - c, xy, xz,
        wy, xy, 1 - a + b - c, yz,
        wz, xz, yz, 1 - a - b + c,
    ], 1).unflatten(1, (4, 4))  # fmt: skip
    row_indices = outer_product.diagonal(dim1=1, dim2=2).argmax(1)
    return F.normalize(
        outer_product[torch.arange(len(row_indices), device=row_indices.device), row_indices], dim=1
    )


def evaluate_sh_basis(directions: Tensor, degree: int) -> Tensor:
    """Return the (N, K) real SH basis at (N, 3) unit vectors, by the Legendre recurrence."""
    x, y, z = directions.unbind(-1)
    terms = {}
    cosine, sine, diagonal = torch.ones_like(x), torch.zeros_like(x), 1.0
    for m in range(degree + 1):
        previous_legendre, legendre = torch.zeros_like(z), torch.full_like(z, diagonal)
        for band in range(m, degree + 1):
            factorial_ratio = math.factorial(band - m) / math.factorial(band + m)
            norm = math.sqrt((2 if m else 1) * (2 * band + 1) / (4 * math.pi) * factorial_ratio)
            terms[band, -m] = norm * legendre * sine
            terms[band, m] = norm * legendre * cosine
            next_legendre = ((2 * band + 1) * z * legendre - (band + m) * previous_legendre) / (
                band - m + 1
            )
            previous_legendre, legendre = legendre, next_legendre
        cosine, sine = x * cosine - y * sine, x * sine + y * cosine
        diagonal *= -(2 * m + 1)
    return torch.stack([terms[key] for key in sorted(terms)], -1)


def _compute_sh_rotation(rotation: np.ndarray, degree: int) -> Tensor:
    """Return the (K, K) matrix that applies a 3×3 `rotation` to SH coefficients."""
    # Each band is closed under rotation, so a fit on any directions in general position is exact.
    generator = torch.Generator().manual_seed(0)
    directions = F.normalize(torch.randn(64, 3, generator=generator, dtype=torch.float64))
    source_basis = evaluate_sh_basis(directions, degree)
    rotated_basis = evaluate_sh_basis(directions @ directions.new_tensor(rotation).T, degree)
    return torch.linalg.lstsq(rotated_basis, source_basis).solution
