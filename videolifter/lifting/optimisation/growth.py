"""Decides how far a stage densifies, from the loss on views that it does not train on."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from videolifter.lifting.optimisation.step_settings import compute_step_settings
from videolifter.splatting import GaussianModel, TrainingSteps, Views, run_training_steps

VIEWS_PER_VALIDATION_VIEW, MAX_VALIDATION_VIEWS = 20, 6
MAX_STALLED_ROUNDS = 2
"""Growth stops after this many densifications in which the validation loss has not fallen."""
VALIDATION_PASSES = 2
"""Each also fits the views' poses and gains, which must follow the scene."""


@dataclass(frozen=True)
class Growth:
    target_count: int
    """The maximum number of trainable Gaussians at the end of the stage."""
    min_count: int = 0
    """Up to this count, `min_split_score` does not apply."""
    min_split_score: float = 0
    """Gaussians with a lower score are not split, so smooth content stays below the target."""
    validation_views: tuple[int, ...] = ()
    """Views that the stage does not train on."""


def select_validation_views(frame_count: int) -> tuple[int, ...]:
    """Return evenly spaced views, or none if a mean over fewer than two would be too noisy."""
    count = min(frame_count // VIEWS_PER_VALIDATION_VIEW, MAX_VALIDATION_VIEWS)
    return tuple(int((i + 0.5) * frame_count / count) for i in range(count) if count > 1)


def measure_validation_loss(
    model: GaussianModel, views: Views, growth: Growth, stride: int, optimises_poses: bool
) -> float:
    """Return the mean loss of the validation views, without updating `model`."""
    view_indices = np.tile(growth.validation_views, VALIDATION_PASSES)
    settings = compute_step_settings(np.zeros(len(view_indices)), lr_scale=1)
    settings["pose_rate"] *= optimises_poses
    run_training_steps(model, views, TrainingSteps(view_indices, stride, 0, False, **settings))
    return float(views.losses[view_indices].mean())


def has_stalled(validation_losses: list[float]) -> bool:
    """Return whether none of the latest `validation_losses` is the lowest."""
    earlier_losses = validation_losses[:-MAX_STALLED_ROUNDS]
    return bool(earlier_losses) and min(earlier_losses) == min(validation_losses)
