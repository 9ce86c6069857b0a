"""The settings that the method's algorithms read, apart from the preset's budget."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from videolifter.config import Config


@dataclass(frozen=True)
class MethodSettings:
    """The random seed, and a flag for each part of the method that an ablation can disable."""

    seed: int = 0
    uses_merge_tree: bool = True
    uses_visibility_masks: bool = True
    aligns_nodes: bool = True
    optimises_poses: bool = True

    @classmethod
    def from_config(cls, config: Config) -> MethodSettings:
        return cls(
            seed=config.seed,
            uses_merge_tree=config.without != "tree",
            uses_visibility_masks=config.without != "masks",
            # Alignment moves the cameras too.
            aligns_nodes=config.without not in ("alignment", "poses"),
            optimises_poses=config.without != "poses",
        )


@dataclass(frozen=True)
class BudgetSettings:
    """The settings of the same names in `Config`, for a scene or for one of its chunks."""

    max_gaussians: int | None = None
    gaussian_count: int | None = None
    step_count: int | None = None

    @classmethod
    def from_config(cls, config: Config) -> BudgetSettings:
        return cls(config.max_gaussians, config.gaussian_count, config.step_count)

    def allocate_gaussians(
        self, fraction: float, stored_count: int, retained_count: int = 0
    ) -> BudgetSettings:
        """Return `fraction` of the Gaussians beyond `stored_count`, plus `retained_count`."""
        max_gaussians, gaussian_count = (
            count and max(1, int(fraction * (count - stored_count)) + retained_count)
            for count in (self.max_gaussians, self.gaussian_count)
        )
        return replace(self, max_gaussians=max_gaussians, gaussian_count=gaussian_count)

    def allocate_steps(self, areas: Sequence[int], chunk_index: int) -> BudgetSettings:
        """Return the steps of chunk `chunk_index`, in proportion to the chunks' `areas`.

        The chunks' step counts add up to `step_count`, except that each gets at least one.
        """
        if self.step_count is None:
            return self
        start_step, stop_step = (
            self.step_count * sum(areas[:index]) // sum(areas)
            for index in (chunk_index, chunk_index + 1)
        )
        return replace(self, step_count=max(1, stop_step - start_step))
