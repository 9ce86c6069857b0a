"""Measures what global refinement needs to know of a scene, in a few steps that change nothing."""

from __future__ import annotations

import time
from dataclasses import replace

import numpy as np

from videolifter.lifting.optimisation.densification import (
    TURNOVER_FRACTION,
    compute_split_scores,
)
from videolifter.lifting.optimisation.schedule import Schedule
from videolifter.lifting.optimisation.step_settings import (
    APPROXIMATIONS,
    LOSS_WEIGHTS,
    UPDATE_THRESHOLDS,
)
from videolifter.lifting.training_set import TrainingSet
from videolifter.splatting import GaussianModel, TrainingSteps, run_training_steps

PROBE_VIEWS = 24
TYPICAL_VISIBLE_FRACTION = 0.4
"""It selects the probe's stride, before the fraction is measured."""
GROWTH_EXPONENT, GROWTH_FACTOR = 1.5, 0.27
"""An empirical fit of the growth to the ratio between the untrained scores and the threshold."""


def probe_scene(
    training_set: TrainingSet, schedule: Schedule, model: GaussianModel
) -> tuple[Schedule, float]:
    """Return `schedule` with `visible_fraction` and `expected_count`, and the seconds per cost."""
    views = training_set.fork_state().views
    view_indices = np.linspace(0, len(views) - 1, PROBE_VIEWS).round().astype(int)
    schedule = replace(schedule, visible_fraction=TYPICAL_VISIBLE_FRACTION)
    stride = schedule.compute_refinement_stride(model.count)
    settings = LOSS_WEIGHTS | UPDATE_THRESHOLDS | APPROXIMATIONS
    # The first call also allocates the kernels' buffers, so only the second is timed.
    for batch_views in np.split(view_indices, 2):
        start_time = time.perf_counter()
        run_training_steps(model, views, TrainingSteps(batch_views, stride, 0, True, **settings))
    step_seconds = (time.perf_counter() - start_time) / len(batch_views)

    view_counts = model.get_stats().visible_count
    indices = ((view_counts > 0) & ~model.get_frozen_mask()).nonzero()[:, 0]
    expected_count = float("inf")
    if len(indices):
        visible_fraction = float(view_counts[indices].mean()) / PROBE_VIEWS
        schedule = replace(schedule, visible_fraction=visible_fraction)
    if len(indices) and schedule.min_split_score:
        scores = compute_split_scores(model, indices)
        # The count is stable when as many Gaussians are above the threshold as are pruned.
        score = float(scores.kthvalue(1 + int((1 - TURNOVER_FRACTION) * len(scores))).values)
        growth = GROWTH_FACTOR * (score / schedule.min_split_score) ** GROWTH_EXPONENT
        expected_count = max(
            max(1.0, growth) * model.trainable_count, schedule.budget.min_gaussians
        )
    model.reset_stats()
    schedule = replace(schedule, expected_count=int(min(expected_count, schedule.max_count)))
    return schedule, step_seconds / schedule.estimate_step_cost(model.count, stride)
