"""Weighted scalar quantisation and k-means, for SOG's codebooks and palette."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

_LEVEL_COUNT = 256
_ITERATION_COUNT = 3
_CENTRES_PER_CELL = 256
_MAX_PAIRS_PER_BATCH, _MAX_PAIRS_PER_CELL = 2**18, 2**24
_MAX_SPLIT_DEPTH = 3


def fit_codebook(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return sorted levels for (N, C) `values` with (N,) `weights`, and each value's byte code."""
    stride = 1 + values.numel() // 2**20
    sample, sample_weights = (
        values[::stride].flatten(),
        weights[::stride].repeat_interleave(values.shape[1]),
    )
    minimum, maximum = values.min().item(), values.max().item()
    counts, edges = torch.histogram(
        sample, 16 * _LEVEL_COUNT, range=(minimum, maximum + 1e-4), weight=sample_weights
    )
    # The squared error is minimal if the level density is the cube root of the value density.
    density = (counts / counts.sum() + 1e-9) ** (1 / 3)
    bin_indices = torch.searchsorted(
        density.cumsum(0), (torch.arange(_LEVEL_COUNT) + 0.5) / _LEVEL_COUNT * density.sum()
    )
    levels = ((edges[1:] + edges[:-1]) / 2)[bin_indices]
    return levels, torch.bucketize(values.contiguous(), (levels[1:] + levels[:-1]) / 2).byte()


def fit_palette(
    vectors: Tensor, weights: Tensor, max_centre_count: int, split_depth: int = 1
) -> tuple[Tensor, Tensor]:
    """Return up to `max_centre_count` centres for (N, C) `vectors`, and each vector's label.

    The vectors are first split into cells, each with a quota of centres, so the time is linear.
    The cells differ widely in size, so a large one is split again.
    """
    generator = torch.Generator().manual_seed(0)
    cell_count = max(1, max_centre_count // _CENTRES_PER_CELL)
    sample_indices = torch.randperm(len(vectors), generator=generator)[: 64 * cell_count]
    cell_indices = _find_nearest_centres(
        vectors,
        _run_k_means(vectors[sample_indices], weights[sample_indices], cell_count, generator)[0],
    )
    rows_by_cell = [
        rows for rows in cell_indices.argsort().split(cell_indices.bincount().tolist()) if len(rows)
    ]
    cell_errors = torch.stack(
        [
            (_compute_squared_errors(vectors[rows], weights[rows]) ** 0.7).sum()
            for rows in rows_by_cell
        ]
    )
    quotas = 1 + (cell_errors / cell_errors.sum() * (max_centre_count - len(rows_by_cell))).long()
    centres, labels, label_offset = [], torch.empty_like(cell_indices), 0
    for rows, quota in zip(rows_by_cell, quotas.tolist(), strict=True):
        centre_count = min(quota, len(rows))
        is_large = (
            centre_count >= 2 * _CENTRES_PER_CELL and centre_count * len(rows) > _MAX_PAIRS_PER_CELL
        )
        if is_large and split_depth < _MAX_SPLIT_DEPTH:
            cell_centres, cell_labels = fit_palette(
                vectors[rows], weights[rows], centre_count, split_depth + 1
            )
        else:
            cell_centres, cell_labels = _run_k_means(
                vectors[rows], weights[rows], centre_count, generator
            )
        labels[rows] = label_offset + cell_labels
        centres.append(cell_centres)
        label_offset += len(cell_centres)
    return torch.cat(centres), labels


def _run_k_means(
    vectors: Tensor, weights: Tensor, centre_count: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    centres = vectors[
        torch.multinomial(
            _compute_squared_errors(vectors, weights) ** 2, centre_count, generator=generator
        )
    ]
    for _ in range(_ITERATION_COUNT):
        labels = _find_nearest_centres(vectors, centres)
        weight_sums = weights.new_zeros(centre_count).index_add_(0, labels, weights)[:, None]
        sums = torch.zeros_like(centres).index_add_(0, labels, vectors * weights[:, None])
        centres = torch.where(weight_sums > 0, sums / weight_sums, centres)
    return centres, labels


def _compute_squared_errors(vectors: Tensor, weights: Tensor) -> Tensor:
    """Return the squared distance of `vectors` from their weighted mean, times `weights`."""
    errors = weights * (vectors - weights @ vectors / weights.sum()).square().sum(1)
    return errors.double() + 1e-30


def _find_nearest_centres(vectors: Tensor, centres: Tensor) -> Tensor:
    offsets = -0.5 * centres.square().sum(1)
    batches = vectors.split(max(1, _MAX_PAIRS_PER_BATCH // len(centres)))
    # NumPy's argmax is vectorised, and torch's is not.
    labels = [torch.addmm(offsets, batch, centres.T).numpy().argmax(1) for batch in batches]
    return torch.from_numpy(np.concatenate(labels))
