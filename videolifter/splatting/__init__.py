"""Gaussians, rendering and the training step. No other package calls the kernels."""

from videolifter.splatting.autograd import NEAR_PLANE, Rendering
from videolifter.splatting.devices import (
    estimate_max_gaussians,
    get_backend,
    select_device,
    use_rasterizer,
)
from videolifter.splatting.gaussians import Gaussians
from videolifter.splatting.model import DensifyStats, GaussianModel
from videolifter.splatting.protocol import Backend
from videolifter.splatting.rendering import (
    PackedScene,
    accumulate_sh_weights,
    render_gaussians,
    render_image,
    render_record,
    render_view,
)
from videolifter.splatting.training import TrainingSteps, run_training_steps
from videolifter.splatting.views import Views

__all__ = [
    "NEAR_PLANE",
    "Backend",
    "DensifyStats",
    "GaussianModel",
    "Gaussians",
    "PackedScene",
    "Rendering",
    "TrainingSteps",
    "Views",
    "accumulate_sh_weights",
    "estimate_max_gaussians",
    "get_backend",
    "render_gaussians",
    "render_image",
    "render_record",
    "render_view",
    "run_training_steps",
    "select_device",
    "use_rasterizer",
]
