"""Each back end against the float64 reference, in images and in every gradient."""

from dataclasses import replace

import pytest
import torch

from videolifter.splatting import Gaussians, render_gaussians
from videolifter.splatting.random_scene import TOLERANCE, RandomScene

CASES = {
    **{f"degree {degree}": {"degree": degree} for degree in range(4)},
    "no gaussians": {"count": 0},
    "one gaussian": {"count": 1, "log_scales": (-1, 0)},
    "one pixel": {"size": (1, 1), "log_scales": (-2, 0)},
    "tile aligned": {"size": (64, 32)},
    "odd strip": {"size": (131, 3)},
    "behind the camera": {"depths": (-2, 2)},
    "all behind the camera": {"depths": (-3, -1)},
    "huge": {"count": 20, "log_scales": (0, 6), "opacity_logits": (-3, 0)},
    "anisotropic": {"log_scales": (-9, 1)},
    "smaller than a pixel": {"log_scales": (-12, -6)},
    "low opacity": {"opacity_logits": (-7, -3), "log_scales": (-2, -1)},
    "opaque": {"opacity_logits": (5, 12), "log_scales": (-2, 0)},
    "dense": {"count": 1200, "size": (33, 20), "opacity_logits": (-4, 1)},
}


@pytest.mark.parametrize("case", CASES)
def test_backend_matches_reference(kernels, case):
    errors = RandomScene.generate_from_seed(list(CASES).index(case), **CASES[case]).compute_errors(
        *kernels
    )
    assert all(error < TOLERANCE for error in errors.values()), errors


def test_depth_sort_is_stable(kernels):
    scene = RandomScene.generate_from_seed(0, count=600, size=(20, 20))
    means = scene.gaussians.means.clone()
    means[:, 2] = 3
    coplanar_scene = RandomScene(
        replace(scene.gaussians, means=means), scene.intrinsics, torch.eye(4).double()
    )
    assert coplanar_scene.compute_errors(*kernels)["colour"] < TOLERANCE


@pytest.mark.parametrize("field", ["means", "log_scales", "quats_wxyz", "opacity_logits"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_non_finite_gaussian_does_not_corrupt_image(kernels, field, value):
    scene = RandomScene.generate_from_seed(0, count=20)
    non_finite_values = getattr(scene.gaussians, field).clone()
    non_finite_values[3] = value
    gaussians = replace(scene.gaussians, **{field: non_finite_values}).to(kernels.device)
    rendering = render_gaussians(
        gaussians, scene.intrinsics, scene.cam_from_world, backend=kernels.backend
    )
    assert all(image.isfinite().all() for image in rendering)
    assert rendering.alpha.max() > 0.1


def test_mismatched_shapes_are_rejected():
    tensors = RandomScene.generate_from_seed(0, count=5).gaussians.get_tensors()
    with pytest.raises(ValueError, match="expected shapes"):
        Gaussians(*tensors[:4], tensors[4][:, :5])
