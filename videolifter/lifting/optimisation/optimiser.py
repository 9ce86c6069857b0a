"""Joint optimisation of Gaussians, poses and exposure, for tree nodes and global refinement."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from videolifter.lifting.optimisation.densification import TURNOVER_FRACTION, densify_gaussians
from videolifter.lifting.optimisation.growth import Growth, has_stalled, measure_validation_loss
from videolifter.lifting.optimisation.step_settings import compute_step_settings
from videolifter.splatting import GaussianModel, TrainingSteps, Views, run_training_steps

BATCH_STEPS = 64
"""The steps between progress reports, which are also the interruption points."""
DENSIFICATION_INTERVAL = 160
"""The approximate number of steps between two densifications."""


@dataclass(frozen=True)
class Stage:
    step_count: int
    stride: int
    """A step renders every `stride`-th pixel in x and y, from a random offset."""
    training_fractions: tuple[float, float] = (0, 0)
    """The stage's start and end within training, from 0 to 1. Learning rates decay with it."""
    growth: Growth | None = None
    """Without it, the stage neither densifies nor prunes."""
    optimises_poses: bool = True
    optimises_gaussians: bool = True
    lr_scale: float = 1.0
    """See `compute_step_settings`."""
    ends_on_black: bool = True
    """False if other chunks of the scene may later be rendered behind this one."""
    max_seconds: float = math.inf
    """If `step_count` would take longer, the stage's schedule is compressed into fewer steps."""


@dataclass
class StagePosition:
    """The state needed to resume a stage, besides the model, views and random generator."""

    initial_count: int = 0
    """The number of trainable Gaussians at the start of the stage."""
    completed_steps: int = 0
    view_queue: list[int] = field(default_factory=list)
    """The views to train on before the next densification."""
    validation_losses: list[float] = field(default_factory=list)
    """One for each densification."""


def optimise_model(
    model: GaussianModel,
    views: Views,
    view_indices: Sequence[int],
    stage: Stage,
    rng: np.random.Generator,
    on_batch: Callable[[float], None] = lambda fraction: None,
    position: StagePosition | None = None,
) -> None:
    """Train `model`, and the poses and gains of `view_indices`, on those views.

    `on_batch` receives each batch's fraction of the stage. `position` is updated in place.
    """
    position = position or StagePosition()
    if not position.completed_steps:
        position.initial_count = model.trainable_count
    stage_progress, indices = _StageProgress(stage, position), np.asarray(view_indices)
    if stage.growth:
        indices = np.setdiff1d(indices, stage.growth.validation_views)
    elif not stage.training_fractions[1]:
        # A tree node converges better with three steps on each of a few views than with one on
        # each of many.
        view_count = min(len(indices), max(1, stage.step_count // 3))
        indices = indices[((np.arange(view_count) + 0.5) * len(indices) / view_count).astype(int)]
    # Complete epochs, so that the densification statistics cover every view.
    epoch_count = min(
        round(DENSIFICATION_INTERVAL / len(indices)), stage.step_count // len(indices) // 3
    )
    epoch_count = max(1, epoch_count)
    while stage_progress.fraction < 1:
        if not position.view_queue:
            if stage_progress.fraction:
                round_steps = epoch_count * len(indices)
                end_fraction = stage_progress.fraction + round_steps / stage_progress.expected_steps
                _grow_model(model, views, stage, position, end_fraction, round_steps)
            shuffled_indices = rng.permuted(np.tile(indices, (epoch_count, 1)), axis=1)
            position.view_queue = shuffled_indices.ravel().tolist()
        batch_views, start_fraction = (
            np.array(position.view_queue[: stage_progress.batch_size]),
            stage_progress.fraction,
        )
        del position.view_queue[: len(batch_views)]
        fractions = start_fraction + np.arange(len(batch_views)) / stage_progress.expected_steps
        run_training_steps(model, views, _create_steps(views, batch_views, stage, fractions, rng))
        stage_progress.add_steps(len(batch_views))
        on_batch(stage_progress.fraction - start_fraction)


def _grow_model(
    model: GaussianModel,
    views: Views,
    stage: Stage,
    position: StagePosition,
    fraction: float,
    round_steps: int,
) -> None:
    """Densify `model` to the count that any `stage.growth` allows at `fraction` of the stage."""
    if not (growth := stage.growth):
        return
    count_increase = growth.target_count - position.initial_count
    max_count = position.initial_count + round(count_increase * min(1.0, fraction))
    if growth.validation_views:
        loss = measure_validation_loss(model, views, growth, stage.stride, stage.optimises_poses)
        position.validation_losses.append(loss)
    if has_stalled(position.validation_losses):
        max_count = min(max_count, model.trainable_count)
    # A short round could not repair a full turnover.
    turnover = TURNOVER_FRACTION * min(1.0, round_steps / DENSIFICATION_INTERVAL)
    densify_gaussians(model, max_count, growth.min_split_score, growth.min_count, turnover)


class _StageProgress:
    """Tracks the completed `fraction` of a stage, by step count or by elapsed time."""

    def __init__(self, stage: Stage, position: StagePosition) -> None:
        self._stage, self._position, self._start_time = stage, position, time.perf_counter()
        self._resumed_steps, self.expected_steps = position.completed_steps, float(stage.step_count)
        self.fraction = (
            min(1.0, position.completed_steps / stage.step_count) if stage.step_count else 1.0
        )

    @property
    def batch_size(self) -> int:
        return min(BATCH_STEPS, max(1, round(self.expected_steps) - self._position.completed_steps))

    def add_steps(self, step_count: int) -> None:
        self._position.completed_steps += step_count
        completed_steps = self._position.completed_steps
        elapsed_seconds = time.perf_counter() - self._start_time
        steps_per_second = (completed_steps - self._resumed_steps) / elapsed_seconds
        max_steps = self._resumed_steps + steps_per_second * self._stage.max_seconds
        self.expected_steps = max(1.0, min(self._stage.step_count, max_steps))
        self.fraction = min(1.0, completed_steps / self.expected_steps)


def _create_steps(
    views: Views,
    batch_views: np.ndarray,
    stage: Stage,
    fractions: np.ndarray,
    rng: np.random.Generator,
) -> TrainingSteps:
    """Return a step for each of `batch_views`, at the corresponding `fractions` of `stage`."""
    training_fraction = np.interp(fractions, (0, 1), stage.training_fractions)
    phases = rng.integers(views.get_phase_counts(stage.stride), size=(len(batch_views), 2))
    settings = compute_step_settings(training_fraction, stage.lr_scale)
    settings["pose_rate"] *= stage.optimises_poses
    # Viewers' backgrounds differ, so surfaces must be opaque. The last steps use black.
    if stage.training_fractions[1]:
        background_scale = 1 - stage.ends_on_black * training_fraction**4
        settings["background_colour"] = 0.5 * rng.random(len(batch_views)) * background_scale
    return TrainingSteps(batch_views, stage.stride, phases, stage.optimises_gaussians, **settings)
