"""The learning rates, loss weights and approximations of each training step."""

from __future__ import annotations

import math

import numpy as np

LEARNING_RATES = {
    "mean_rate": (0.2, 0.01),
    "relative_mean_rate": (0.025, 0.00125),
    "scale_rate": (0.035, 0.007),
    "quat_rate": (0.015, 0.003),
    "opacity_rate": (0.075, 0.022),
    "colour_rate": (0.02, 0.003),
    "sh_rate": (0.002, 0.0007),
    "pose_rate": (0.07, 0.005),
    "gain_rate": (0.008, 0.0006),
}
"""At the start and at the end of training. `cuda/maths/layout.h` gives their units."""
DECAY_START = 0.45
"""The fraction of training after which the rates fall linearly."""
LOSS_WEIGHTS = {
    "ssim_weight": 0.25,
    "track_weight": 5e-6,
    "gain_weight": 0.03,
    "overdraw_weight": 6e-5,
}
UPDATE_THRESHOLDS = {"min_weight": 0.025, "min_size": 4.0}
"""Adam takes a full step on the smallest gradient, and a distant view's pixel spans a long
distance. Without these, distant views perturb occluded and nearly invisible Gaussians."""
APPROXIMATIONS = {"tail_fraction": 0.5, "saturation_transmittance": 0.03}
"""They halve the time of blending."""
APPROXIMATION_FADE = (0.88, 0.98)
"""The fractions of training between which blending becomes exact, as it is in a viewer."""


def compute_step_settings(training_fractions: np.ndarray, lr_scale: float) -> dict[str, np.ndarray]:
    """Return `TrainingSteps` fields for steps at `training_fractions`, from 0 to 1.

    `lr_scale` is below 1 in long schedules. It scales the final rates, and by its square root the
    means' rates and the overdraw loss.
    """
    settings = {
        name: np.full(len(training_fractions), value)
        for name, value in (LOSS_WEIGHTS | UPDATE_THRESHOLDS).items()
    }
    for name, (initial_rate, final_rate) in LEARNING_RATES.items():
        rates = initial_rate, lr_scale * final_rate
        settings[name] = np.interp(training_fractions, (DECAY_START, 1), rates)
    for name, value in APPROXIMATIONS.items():
        settings[name] = np.interp(training_fractions, APPROXIMATION_FADE, (value, 0))
    for name in ("mean_rate", "relative_mean_rate", "overdraw_weight"):
        settings[name] *= math.sqrt(lr_scale)
    return settings
