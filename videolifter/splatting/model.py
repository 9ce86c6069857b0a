"""Gaussians in the kernels' layout, with the optimiser's state."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from videolifter.splatting import layout
from videolifter.splatting.gaussians import Gaussians


class DensifyStats(NamedTuple):
    """(N,) sums over the steps since the statistics were reset."""

    visible_count: Tensor
    coverage: Tensor
    """Blending weight, in pixels."""
    sensitivity: Tensor
    """The absolute gradient of the loss by log alpha, summed over pixels: the cost of removal."""
    split_score: Tensor
    """Sensitivity over the footprint's radius. It is high where pixels pull in opposite ways."""


class GaussianModel:
    """Training, densification and pruning update it in place."""

    def __init__(self, gaussians: Gaussians) -> None:
        self.count, self.degree = len(gaussians), gaussians.degree
        self.parameters = layout.pack_gaussians(gaussians).detach()
        group_count = len(self.parameters)
        self.moments = self.parameters.new_zeros(group_count, layout.MOMENT_ROWS, layout.GROUP)
        self.reset_stats()

    @property
    def device(self) -> torch.device:
        return self.parameters.device

    @property
    def trainable_count(self) -> int:
        return self.count - int(self.get_frozen_mask().sum())

    def get_gaussians(self) -> Gaussians:
        # The copy is made in the unpacked memory order, so that no second copy is needed.
        transposed_copy = self.parameters.mT.clone(memory_format=torch.contiguous_format)
        return layout.unpack_gaussians(transposed_copy.mT, self.count)

    def get_stats(self) -> DensifyStats:
        return DensifyStats(*layout.convert_from_table(self.stats_table, self.count).unbind(1))

    def freeze_gaussians(self, mask: Tensor) -> None:
        """Exclude the Gaussians of an (N,) `mask` from updates. They are still rendered."""
        self.moments[:, layout.FROZEN_ROW, None].masked_fill_(
            layout.convert_to_table(mask[:, None]), 1
        )

    def get_frozen_mask(self) -> Tensor:
        return self.moments[:, layout.FROZEN_ROW].flatten()[: self.count] > 0

    def get_tables(self) -> dict[str, Tensor]:
        return {"parameters": self.parameters, "moments": self.moments, "stats": self.stats_table}

    @classmethod
    def from_tables(
        cls, gaussian_count: int, parameters: Tensor, moments: Tensor, stats: Tensor
    ) -> GaussianModel:
        """Restore a model from `get_tables`."""
        model = cls(layout.unpack_gaussians(parameters, gaussian_count))
        model.moments, model.stats_table = moments, stats
        return model

    def get_opacities(self) -> Tensor:
        return self.parameters[:, layout.SH_ROW - 1].flatten()[: self.count].sigmoid()

    def get_geometry(self, indices: Tensor) -> Gaussians:
        """Return the Gaussians at `indices`, with SH degree 0."""
        rows = layout.gather_columns(self.parameters[:, : layout.SH_ROW + 3], indices)
        return layout.unpack_gaussians(rows, len(indices))

    def replace_geometry(self, indices: Tensor, gaussians: Gaussians) -> None:
        """Overwrite all but the colours of the Gaussians at `indices`, and reset their moments."""
        columns = layout.convert_from_table(layout.pack_gaussians(gaussians), len(gaussians))
        group_indices, lane_indices = indices // layout.GROUP, indices % layout.GROUP
        self.parameters[group_indices, : layout.SH_ROW, lane_indices] = columns[:, : layout.SH_ROW]
        self.moments[group_indices, :, lane_indices] = 0

    def select_gaussians(self, indices: Tensor) -> None:
        """Keep the Gaussians at `indices`, which may repeat, with their moments but no statistics.

        The tables are replaced one at a time, so at most one of them exists twice.
        """
        self.count = len(indices)
        self.parameters = layout.gather_columns(self.parameters, indices)
        self.moments = layout.gather_columns(self.moments, indices)
        self.reset_stats()

    def reset_stats(self) -> None:
        group_count = len(self.parameters)
        self.stats_table = self.parameters.new_zeros(group_count, layout.STATS_ROWS, layout.GROUP)
