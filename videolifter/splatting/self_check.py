"""The quick comparison with the reference that a GPU back end must pass before it is used."""

from __future__ import annotations

import math

import torch

from videolifter.errors import VideoLifterError
from videolifter.geometry import Rigid
from videolifter.splatting import layout, reference
from videolifter.splatting.autograd import NEAR_PLANE
from videolifter.splatting.model import GaussianModel
from videolifter.splatting.protocol import Backend
from videolifter.splatting.random_scene import TOLERANCE, RandomScene, compute_relative_error
from videolifter.splatting.view_records import create_record
from videolifter.splatting.views import Views


def run_self_check(backend: Backend, device: torch.device) -> float:
    """Return the largest relative error of `backend`. Raise if it reaches `TOLERANCE`."""
    try:
        with torch.inference_mode(False), torch.enable_grad():
            errors = _compute_all_errors(backend, device)
    except RuntimeError as error:
        # A kernel's fault surfaces in whichever torch call next waits for the GPU.
        raise VideoLifterError(
            f"The kernels on {backend.description} do not run: {get_first_line(error)}.",
            "device_error",
        ) from error
    max_error_name = max(
        errors, key=lambda name: math.inf if math.isnan(errors[name]) else errors[name]
    )
    if not errors[max_error_name] < TOLERANCE:
        raise VideoLifterError(
            f"The kernels on {backend.description} disagree with the reference: the relative error "
            f"in {max_error_name} is {errors[max_error_name]:.2g}. Please report this as a bug.",
            "device_error",
        )
    return errors[max_error_name]


def get_first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200].rstrip(".") or type(error).__name__


def _compute_all_errors(backend: Backend, device: torch.device) -> dict[str, float]:
    sparse_scene = RandomScene.generate_from_seed(0)
    # Thousands of Gaussians in one tile exercise the long-list paths of sorting and blending.
    dense_scene = RandomScene.generate_from_seed(
        1, 3000, (14, 9), 1, (3, 6), log_scales=(-3, -1), opacity_logits=(-5, -3)
    )
    return {
        **sparse_scene.compute_errors(backend, device),
        **{f"dense {k}": v for k, v in dense_scene.compute_errors(backend, device).items()},
        **_compute_training_errors(sparse_scene, backend, device),
    }


def _compute_training_errors(
    scene: RandomScene, backend: Backend, device: torch.device
) -> dict[str, float]:
    intrinsics, ssim_weight = scene.intrinsics, 0.2
    generator = torch.Generator().manual_seed(0)
    image = torch.randint(256, (4, intrinsics.height, intrinsics.width), generator=generator).byte()
    gaussians, _, pose = scene.create_leaf_tensors()
    target = image.permute(1, 2, 0).double() / 255
    colour = reference.render_gaussians(gaussians, intrinsics, pose).colour
    loss = reference.compute_loss(colour, target[..., :3], target[..., 3], ssim_weight)
    (gradient,) = torch.autograd.grad(loss, gaussians.harmonics)

    record = create_record(intrinsics, Rigid.from_matrix(scene.cam_from_world.numpy()), NEAR_PLANE)
    model, views = (
        GaussianModel(scene.gaussians.to(device)),
        Views(intrinsics, record[None], [image], device),
    )
    # The first step changes nothing, so the second, a graph replay, must compute the same loss.
    steps = layout.create_step_records(2)
    steps["ssim_weight"], steps["colour_rate"] = ssim_weight, 0.01
    steps["updates_gaussians"][1] = True
    backend.run_steps(model, views, steps)
    # Adam's first update is one learning rate against each gradient's sign.
    update = (model.get_gaussians().harmonics.cpu() - scene.gaussians.harmonics)[:, 0] / 0.01
    return {
        "loss": compute_relative_error(torch.tensor(float(views.records["loss"][0])), loss),
        "update": compute_relative_error(-update * gradient[:, 0].abs(), gradient[:, 0]),
    }
