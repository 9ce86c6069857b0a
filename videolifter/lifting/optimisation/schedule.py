"""Converts a preset's budget into a training schedule for an input's detail and extent."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from videolifter.lifting.optimisation.budgets import PresetBudget
from videolifter.lifting.optimisation.growth import Growth, select_validation_views
from videolifter.lifting.optimisation.optimiser import Stage
from videolifter.lifting.settings import MethodSettings

SH_DEGREE = 3
REFERENCE_STEPS = 600
"""The `PresetBudget.step_count` that the learning rates are tuned for."""
MIN_VISIBLE_FRACTION = 0.05
"""It bounds the steps of a chunk whose views barely overlap."""
MIN_VISIBLE_VIEWS, MAX_VISIBLE_VIEWS, MIN_VIEW_COUNT = 18, 55, 36
"""Steps are counted as if this many views saw each Gaussian. More epochs would overfit, and fewer
would not fit the views' poses and gains."""
MAX_SEED_FRACTION = 0.7
"""The limit on all fragments' seeds, as a fraction of `PresetBudget.max_gaussians`."""
TREE_PIXELS_PER_SEED, MIN_TREE_PIXELS = 2.5, 10_000
PIXELS_PER_GAUSSIAN = 0.8
"""A step samples this many pixels per visible Gaussian, which balances the costs of the two."""
MAX_REFINEMENT_STRIDE, MIN_STEP_PIXELS = 4, 14_000
"""Sparser samples miss small Gaussians so often that their split scores are overestimated."""
PIXEL_COST = 0.7
"""The time of a sampled pixel, relative to that of a visible Gaussian."""
STAGE_COUNT = 4
EARLY_GROWTH_END, GROWTH_END = 0.25, 0.62
"""Fractions of global refinement. Transients are detected between the two stages of growth."""
EARLY_GROWTH_FRACTION = 0.58
"""The fraction of the growth that the first stage may reach."""
DENSE_SCENE_DENSITY = 0.25
"""With this many visible Gaussians per pixel, all steps after growth render every pixel."""


@dataclass(frozen=True)
class Schedule:
    settings: MethodSettings
    budget: PresetBudget
    pixel_count: int
    view_count: int
    fragment_count: int
    max_gaussians: int
    """A limit that the user or the memory sets on the Gaussians that the chunk adds."""
    memory_limit: int | None = None
    detail_count: int = 0
    """The number of seeds that the detail of a typical image needs."""
    requested_count: int | None = None
    """The number of Gaussians to add, regardless of the content."""
    requested_steps: int | None = None
    has_neighbours: bool = False
    """Whether other chunks precede or follow this one."""
    shared_count: int = 0
    """Gaussians of earlier chunks that are retrained. `max_gaussians` does not include them."""
    retained_count: int = 0
    """Trained Gaussians that the chunk starts from. The preset's limits do not reduce them."""
    visible_fraction: float = 1.0
    """The fraction of the Gaussians that a typical view sees."""
    expected_count: int = 0
    """The predicted number of trainable Gaussians after growth."""

    @property
    def seed_count(self) -> int:
        return min(max(self.budget.seed_count, self.detail_count), self.max_gaussians)

    @property
    def max_fragments(self) -> int:
        """Detailed images get fewer fragments, so that their seeds do not exceed the budget."""
        max_seed_count = MAX_SEED_FRACTION * self.budget.max_gaussians
        return min(self.budget.max_fragments, max(1, int(max_seed_count / self.seed_count)))

    @property
    def tree_stride(self) -> int:
        return self._compute_stride(max(MIN_TREE_PIXELS, TREE_PIXELS_PER_SEED * self.seed_count))

    @property
    def max_count(self) -> int:
        """The number of trainable Gaussians that growth may reach."""
        if self.requested_count is not None:
            return self.shared_count + min(self.requested_count, self.max_gaussians)
        budget = self.budget
        dense_count = budget.max_density * self.pixel_count / self.visible_fraction
        preset_count = int(min(max(dense_count, budget.min_gaussians), budget.max_gaussians))
        # A revisited area needs fewer new Gaussians, and its total converges to twice the limit.
        added_count = max(self.retained_count, preset_count - self.shared_count // 2)
        return self.shared_count + min(added_count, self.max_gaussians)

    @property
    def min_split_score(self) -> float:
        return self.budget.min_split_score if self.requested_count is None else 0

    @property
    def step_count(self) -> int:
        """The steps of global refinement."""
        if self.requested_steps is not None:
            return self.requested_steps
        if self.budget.fragment_length:
            return self.budget.step_count
        view_count = max(self.view_count, MIN_VIEW_COUNT)
        visible_views = view_count * max(self.visible_fraction, MIN_VISIBLE_FRACTION)
        visible_views = min(max(visible_views, MIN_VISIBLE_VIEWS), MAX_VISIBLE_VIEWS)
        return round(self.budget.step_count * view_count / visible_views)

    def compute_node_size(self, fragment_count: int) -> int:
        """Return the maximum number of Gaussians in a node of `fragment_count` fragments."""
        max_count = min(self.budget.max_gaussians, self.max_gaussians)
        return min(int(self.seed_count * fragment_count**0.85), max_count)

    def create_node_stage(self, fragment_count: int) -> Stage:
        # `node_steps` can be too few for a leaf.
        step_count = max(20, self.budget.node_steps * fragment_count)
        return Stage(step_count, self.tree_stride, optimises_poses=self.settings.optimises_poses)

    def compute_refinement_stride(self, gaussian_count: float) -> int:
        pixel_count = PIXELS_PER_GAUSSIAN * self.visible_fraction * gaussian_count
        return min(MAX_REFINEMENT_STRIDE, self._compute_stride(max(pixel_count, MIN_STEP_PIXELS)))

    def create_refinement_stage(self, stage_index: int, gaussian_count: int) -> Stage:
        """Return a stage of global refinement that starts with `gaussian_count` Gaussians.

        Two stages grow the scene. It then converges on sampled pixels, and last on every pixel.
        """
        density = self.visible_fraction * gaussian_count / self.pixel_count
        sampled_end = 1 - (1 - GROWTH_END) * min(1.0, density / DENSE_SCENE_DENSITY)
        start, end = (0, EARLY_GROWTH_END, GROWTH_END, sampled_end, 1)[stage_index:][:2]
        growth, typical_count = None, float(gaussian_count)
        if stage_index < 2:
            growth_fraction = 1 if stage_index else EARLY_GROWTH_FRACTION
            count_increase = self.max_count - gaussian_count
            growth = Growth(
                gaussian_count + min(count_increase, round(growth_fraction * count_increase)),
                max(self.budget.min_gaussians, self.retained_count),
                self.min_split_score,
                select_validation_views(self.view_count) if self.min_split_score else (),
            )
            typical_count += 0.7 * growth_fraction * max(0, self.expected_count - gaussian_count)
        is_last = stage_index == STAGE_COUNT - 1
        return Stage(
            round(self.step_count * end) - round(self.step_count * start),
            1 if is_last else self.compute_refinement_stride(typical_count),
            (start, end),
            growth,
            self.settings.optimises_poses,
            lr_scale=min(1.0, REFERENCE_STEPS / max(self.step_count * self.visible_fraction, 1)),
            ends_on_black=not self.has_neighbours,
        )

    def estimate_step_cost(self, gaussian_count: float, stride: int) -> float:
        """Return a cost that is approximately proportional to the duration of one step."""
        return self.visible_fraction * gaussian_count + PIXEL_COST * self.pixel_count / stride**2

    def estimate_stage_costs(self, initial_count: int) -> list[float]:
        """Return the cost of each stage, if `initial_count` grows to `expected_count`."""
        final_count = self.expected_count
        early_count = initial_count + round(EARLY_GROWTH_FRACTION * (final_count - initial_count))
        counts = [initial_count, early_count, final_count, final_count, final_count]
        stages = map(self.create_refinement_stage, range(STAGE_COUNT), counts)
        return [
            stage.step_count * self.estimate_step_cost((start_count + end_count) / 2, stage.stride)
            for stage, start_count, end_count in zip(stages, counts, counts[1:], strict=False)
        ]

    def scale_duration(self, fraction: float) -> Schedule:
        """Return the schedule whose global refinement should take `fraction` of this one's time."""
        schedule = self
        if self.requested_count is None:
            added_count = int((self.expected_count - self.shared_count) * fraction**0.45)
            max_gaussians = min(self.max_gaussians, max(added_count, self.retained_count, 1))
            schedule = replace(self, max_gaussians=max_gaussians)
            schedule = replace(
                schedule, expected_count=min(self.expected_count, schedule.max_count)
            )
        step_fraction = fraction * self.expected_count / max(1, schedule.expected_count)
        return replace(schedule, requested_steps=int(self.step_count * min(1.0, step_fraction)))

    def _compute_stride(self, sampled_pixel_count: float) -> int:
        if self.budget.fragment_length:
            return 1
        return max(1, round(math.sqrt(self.pixel_count / sampled_pixel_count)))
