"""Quantisation code that the compact splat formats share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from videolifter.splatting import Gaussians
from videolifter.splatting.gaussians import SH_C0

_BATCH_ROW_COUNT = 2**14


def iter_row_batches(row_count: int) -> Iterator[slice]:
    """Yield slices of `row_count` rows. Temporaries of that size stay in the cache."""
    for start in range(0, row_count, _BATCH_ROW_COUNT):
        yield slice(start, start + _BATCH_ROW_COUNT)


class ViewStatistics(NamedTuple):
    """Per-Gaussian statistics over the input views, by which a format allocates its bits."""

    weights: Tensor
    """(N,) positive: each Gaussian's summed blending weight."""
    mean_basis: Tensor
    """(N, K − 1) the mean of the higher SH basis functions, relative to the DC one."""
    basis_covariance: Tensor
    """(K − 1, K − 1) their typical covariance over the views, which is the error metric."""

    def compensate_dc(self, harmonics: Tensor, decode_rest: Callable[[slice], Tensor]) -> Tensor:
        """Return the (N, 3) DC terms that cancel the mean error of the stored higher bands.

        `decode_rest` returns those bands for a slice of the rows.
        """
        sh_dc = harmonics[:, 0].clone()
        for rows in iter_row_batches(len(harmonics)):
            errors = harmonics[rows, 1:] - decode_rest(rows)
            sh_dc[rows] += (self.mean_basis[rows, None] @ errors)[:, 0]
        return sh_dc


def round_to_bytes(values: Tensor) -> Tensor:
    return values.round().clamp_(0, 255).byte()


def compute_base_colours(gaussians: Gaussians) -> Tensor:
    """Return the (N, 4) RGBA of `gaussians` in [0, 1], without the view-dependent terms."""
    colours = (0.5 + SH_C0 * gaussians.harmonics[:, 0]).clamp(0, 1)
    return torch.cat([colours, gaussians.opacity_logits.sigmoid()[:, None]], 1)


def normalise_quaternions(gaussians: Gaussians) -> Tensor:
    """Return the (N, 4) unit wxyz quaternions of `gaussians`. Zero becomes the identity."""
    quats = F.normalize(gaussians.quats_wxyz, dim=1)
    quats[:, 0] += ~quats.any(1)
    return quats


def encode_smallest_three(quats: Tensor) -> tuple[Tensor, Tensor]:
    """Return the index of each largest component of `quats`, and the other three in [−1, 1].

    The sign is chosen so that the largest component is positive.
    """
    largest_index = quats.abs().argmax(1, keepdim=True)
    other_indices = torch.arange(3) + (torch.arange(3) >= largest_index)
    return largest_index[:, 0], 2**0.5 * quats.gather(1, other_indices) * quats.gather(
        1, largest_index
    ).sign()
