"""The reference is checked against finite differences, gsplat and a direct SSIM."""

import pytest
import torch
import torch.nn.functional as F

from videolifter.splatting import Gaussians, reference
from videolifter.splatting.random_scene import RandomScene, apply_twist


@pytest.mark.parametrize("seed", range(2))
def test_gradients_match_finite_differences(seed):
    scene = RandomScene.generate_from_seed(seed, count=8, size=(9, 7), log_scales=(-2, -0.5))
    gaussians, twist, _ = scene.create_leaf_tensors()

    def render_scene(twist, *tensors):
        pose = apply_twist(scene.cam_from_world, twist)
        return reference.render_gaussians(Gaussians(*tensors), scene.intrinsics, pose)

    assert render_scene(twist, *gaussians.get_tensors()).alpha.max() > 0.3
    assert torch.autograd.gradcheck(render_scene, (twist, *gaussians.get_tensors()), fast_mode=True)


@pytest.mark.parametrize("degree", range(4))
def test_projection_and_harmonics_match_gsplat(degree):
    torch_impl = pytest.importorskip("gsplat.cuda._torch_impl", reason="gsplat is not installed")
    scene = RandomScene.generate_from_seed(degree, degree=degree)
    gaussians, intrinsics, pose = scene.gaussians, scene.intrinsics, scene.cam_from_world
    centres, depths, covariances, colours = reference.project_gaussians(gaussians, intrinsics, pose)

    intrinsics_matrix = pose.new_tensor(
        [[intrinsics.fx, 0, intrinsics.cx], [0, intrinsics.fy, intrinsics.cy], [0, 0, 1]]
    )
    world_covariances, _ = torch_impl._quat_scale_to_covar_preci(
        gaussians.quats_wxyz, gaussians.log_scales.exp()
    )
    _, expected_centres, expected_depths, conics, _ = torch_impl._fully_fused_projection(
        gaussians.means,
        world_covariances,
        pose[None],
        intrinsics_matrix[None],
        intrinsics.width,
        intrinsics.height,
    )
    directions = F.normalize(gaussians.means - pose.inverse()[:3, 3], dim=-1)
    expected_colours = torch_impl._spherical_harmonics(degree, directions, gaussians.harmonics)

    torch.testing.assert_close(centres, expected_centres[0])
    torch.testing.assert_close(depths, expected_depths[0])
    torch.testing.assert_close(covariances.inverse().flatten(1)[:, [0, 1, 3]], conics[0])
    torch.testing.assert_close(colours, (expected_colours + 0.5).clamp(min=0))


def test_loss_matches_direct_ssim_at_one_pixel():
    predicted, target = torch.rand(
        2, 11, 11, 3, generator=torch.Generator().manual_seed(0)
    ).double()
    squared_offsets = (torch.arange(11).double() - 5) ** 2
    window = (-(squared_offsets[:, None] + squared_offsets) / 4.5).exp()[..., None]
    window /= window.sum()
    # Only the centre has weight, so the target replaces the rendering everywhere else.
    weight = (squared_offsets[:, None] + squared_offsets == 0).double()
    masked_prediction = torch.where(weight[..., None] > 0, predicted, target)
    mean_x, mean_y = (window * masked_prediction).sum((0, 1)), (window * target).sum((0, 1))
    x, y = masked_prediction - mean_x, target - mean_y
    ssim = (2 * mean_x * mean_y + 1e-4) * (2 * (window * x * y).sum((0, 1)) + 9e-4)
    ssim /= (mean_x**2 + mean_y**2 + 1e-4) * ((window * (x * x + y * y)).sum((0, 1)) + 9e-4)
    expected = (0.8 * (predicted - target)[5, 5].abs() + 0.2 * (1 - ssim)).mean() / 121
    torch.testing.assert_close(reference.compute_loss(predicted, target, weight, 0.2), expected)
