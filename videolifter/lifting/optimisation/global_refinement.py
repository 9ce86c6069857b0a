"""Global refinement: the last and longest optimisation, on all views of a chunk."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from videolifter.lifting.optimisation.blurred_frames import downweight_blurred_frames
from videolifter.lifting.optimisation.deadline import Deadline
from videolifter.lifting.optimisation.optimiser import Stage, StagePosition, optimise_model
from videolifter.lifting.optimisation.schedule import STAGE_COUNT, Schedule
from videolifter.lifting.optimisation.transients import downweight_transients, find_transients
from videolifter.lifting.training_set import TrainingSet
from videolifter.splatting import GaussianModel


@dataclass
class RefinementState:
    """The state that, with the frames' `ViewState`, determines the remaining steps."""

    model: GaussianModel
    rng: np.random.Generator
    stage_index: int = 0
    position: StagePosition = field(default_factory=StagePosition)
    transient_masks: Tensor | None = None
    """Computed after the first stage."""


class GlobalRefinement:
    """If `state` is restored first, it runs exactly the steps of an uninterrupted run."""

    def __init__(
        self,
        training_set: TrainingSet,
        schedule: Schedule,
        model: GaussianModel,
        prune_model: Callable[[GaussianModel], None] | None = None,
    ) -> None:
        """Start from `model`. `prune_model` is applied between stages."""
        self._training_set, self._schedule, self._prune_model = training_set, schedule, prune_model
        self.state = RefinementState(model, np.random.default_rng(schedule.settings.seed))
        self._initial_count = model.trainable_count

    @property
    def completed_fraction(self) -> float:
        """The approximate fraction of the work that `state` has completed."""
        stage_index, costs = self.state.stage_index, self._estimate_costs()
        stage_fraction = self.state.position.completed_steps / max(1, self._get_stage().step_count)
        return (sum(costs[:stage_index]) + min(1, stage_fraction) * costs[stage_index]) / sum(costs)

    def run_stages(self, deadline: Deadline, on_batch: Callable[[float], None]) -> GaussianModel:
        """Run the remaining stages, and return the trained model.

        `on_batch` receives each batch's fraction of the total work. `state` is current by then.
        """
        state, views = self.state, self._training_set.views
        remaining_fraction, is_downweighted = 1 - self.completed_fraction, False

        def finish_batch(stage_fraction: float) -> None:
            nonlocal remaining_fraction
            remaining_fraction -= stage_fraction * stage_weight
            on_batch(stage_fraction * stage_weight)

        while (stage_index := state.stage_index) < STAGE_COUNT:
            if stage_index and not is_downweighted:
                downweight_transients(views, self._get_transient_masks())
                downweight_blurred_frames(views, self._training_set.relative_sharpness)
                is_downweighted = True
            if stage_index in (1, 2) and not state.position.completed_steps and self._prune_model:
                self._prune_model(state.model)
            costs = self._estimate_costs()[stage_index:]
            stage_weight = remaining_fraction * costs[0] / sum(costs)
            stage_seconds = deadline.get_remaining_seconds() * costs[0] / sum(costs)
            stage = replace(self._get_stage(), max_seconds=stage_seconds)
            optimise_model(
                state.model, views, range(len(views)), stage, state.rng, finish_batch,
                state.position,
            )  # fmt: skip
            state.stage_index, state.position = stage_index + 1, StagePosition()
        return state.model

    def _get_stage(self) -> Stage:
        state = self.state
        is_started = state.position.completed_steps > 0
        count = state.position.initial_count if is_started else state.model.trainable_count
        return self._schedule.create_refinement_stage(state.stage_index, count)

    def _estimate_costs(self) -> list[float]:
        """Return each stage's positive cost. After growth, the count is no longer a prediction."""
        schedule = self._schedule
        if self.state.stage_index >= 2:
            schedule = replace(schedule, expected_count=self.state.model.trainable_count)
        return [cost + 1 for cost in schedule.estimate_stage_costs(self._initial_count)]

    def _get_transient_masks(self) -> Tensor:
        state, training_set = self.state, self._training_set
        if state.transient_masks is None:
            stride = self._schedule.tree_stride
            state.transient_masks = find_transients(
                state.model, training_set.views, training_set.frame_count, stride
            )
        return state.transient_masks
