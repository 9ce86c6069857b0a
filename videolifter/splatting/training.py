"""The settings of a batch of training steps, and the call that runs them."""

from __future__ import annotations

from dataclasses import dataclass, fields

import numpy as np

from videolifter.splatting import layout
from videolifter.splatting.devices import get_backend
from videolifter.splatting.model import GaussianModel
from videolifter.splatting.views import Views

type PerStep = float | np.ndarray

_INTEGER_FIELDS = ("view_indices", "stride", "phases", "updates_gaussians")


@dataclass(frozen=True, eq=False)
class TrainingSteps:
    """Each setting is a scalar or has one value per step. `cuda/maths/layout.h` gives the units."""

    view_indices: np.ndarray
    stride: int = 1
    """A step renders every `stride`-th pixel in x and y, starting at its phase."""
    phases: np.ndarray | int = 0
    """(S, 2) x and y of each step's first pixel."""
    updates_gaussians: bool = True
    """If false, only poses and gains are optimised."""
    mean_rate: PerStep = 0.0
    relative_mean_rate: PerStep = 0.0
    scale_rate: PerStep = 0.0
    quat_rate: PerStep = 0.0
    opacity_rate: PerStep = 0.0
    colour_rate: PerStep = 0.0
    sh_rate: PerStep = 0.0
    pose_rate: PerStep = 0.0
    gain_rate: PerStep = 0.0
    """Not applied to replay views."""
    track_weight: PerStep = 0.0
    gain_weight: PerStep = 0.0
    ssim_weight: PerStep = 0.0
    overdraw_weight: PerStep = 0.0
    background_colour: PerStep = 0.0
    """Not applied to views with alpha, which have a background of their own."""
    min_weight: PerStep = 0.0
    min_size: PerStep = 0.0
    tail_fraction: PerStep = 0.0
    saturation_transmittance: PerStep = 0.0


def run_training_steps(model: GaussianModel, views: Views, steps: TrainingSteps) -> None:
    """Run `steps` in order, updating `model` and the poses and gains of `views` in place."""
    get_backend(model.device).run_steps(model, views, _pack_steps(steps, views))


def _pack_steps(steps: TrainingSteps, views: Views) -> np.ndarray:
    view_indices = steps.view_indices
    records = layout.create_step_records(len(view_indices))
    records["view"], records["stride"], records["phase"] = view_indices, steps.stride, steps.phases
    records["updates_gaussians"] = steps.updates_gaussians
    for field in fields(steps):
        if field.name not in _INTEGER_FIELDS:
            records[field.name] = getattr(steps, field.name)
    # An image with alpha is already composited. The kernels multiply the background by the gains.
    for view_index, grey_level in views.background_greys.items():
        mean_gain = views.records["gain"][view_index].mean()
        records["background_colour"][view_indices == view_index] = grey_level / 255 / mean_gain
    return records
