"""The fused step against autograd through the reference, with torch's Adam."""

import numpy as np
import pytest
import torch

from videolifter.geometry import Rigid
from videolifter.splatting import GaussianModel, Views, layout, reference
from videolifter.splatting.cpu import CpuBackend, list_instruction_sets
from videolifter.splatting.random_scene import (
    TOLERANCE,
    RandomScene,
    apply_twist,
    compute_relative_error,
)
from videolifter.splatting.view_records import create_record

GAIN = (1.1, 0.9, 1.0)
DEFAULT_SETTINGS = {"view": 1, "updates_gaussians": True, "ssim_weight": 0.2}
BETA1, BETA2 = 0.7, 0.98


def create_training_inputs(scene, device):
    """Return a model and two noise views, of which the second has the scene's camera."""
    intrinsics = scene.intrinsics
    generator = torch.Generator().manual_seed(1)
    images = torch.randint(
        256, (2, 4, intrinsics.height, intrinsics.width), generator=generator
    ).byte()
    images[:, 3, :, : intrinsics.width // 2] = 255
    images[:, 3, : intrinsics.height // 4] = 0
    poses = Rigid(), Rigid.from_matrix(scene.cam_from_world.numpy())
    records = np.stack([create_record(intrinsics, pose, 0.01) for pose in poses])
    records["gain"], records["pose_basis"] = GAIN, np.eye(6)
    return GaussianModel(scene.gaussians.to(device)), Views(intrinsics, records, images, device)


def create_steps(step_count, **settings):
    steps = layout.create_step_records(step_count)
    for name, value in (DEFAULT_SETTINGS | settings).items():
        steps[name] = value
    return steps


def compute_reference_loss(
    gaussians, pose, gain, views, stride=1, phase=(0, 0), background_colour=0
):
    """Render the full image, and return the loss on the pixels that a step samples."""
    image = views.get_image(1).cpu().permute(1, 2, 0).double() / 255
    colour, _, alpha = reference.render_gaussians(gaussians, views.intrinsics, pose)
    stacked = torch.cat([gain * (colour + background_colour * (1 - alpha[..., None])), image], -1)
    stacked = stacked[phase[1] :: stride, phase[0] :: stride]
    stacked = stacked[: views.intrinsics.height // stride, : views.intrinsics.width // stride]
    return reference.compute_loss(stacked[..., :3], stacked[..., 3:6], stacked[..., 6], 0.2)


@pytest.mark.parametrize(
    ("size", "degree", "settings"),
    [
        ((45, 37), 3, {}),
        ((32, 101), 1, {"background_colour": 0.6}),
        ((7, 5), 0, {}),
        ((76, 50), 2, {"stride": 2, "phase": (1, 0)}),
        ((44, 40), 0, {"stride": 3, "phase": (4, 3), "background_colour": 1}),
    ],
)
def test_loss_and_gradients_match_reference(kernels, size, degree, settings):
    # Far outside the frame, a footprint's shape depends slightly on the image bounds.
    log_scales = (-4, -2.5 if "stride" in settings else -1.5)
    scene = RandomScene.generate_from_seed(degree, size=size, degree=degree, log_scales=log_scales)
    model, views = create_training_inputs(scene, kernels.device)
    gaussians, twist, pose = scene.create_leaf_tensors()
    gain = torch.tensor(GAIN, dtype=torch.float64, requires_grad=True)
    loss = compute_reference_loss(gaussians, pose, gain, views, **settings)
    loss.backward()

    kernels.backend.run_steps(
        model, views, create_steps(1, colour_rate=1e-3, sh_rate=1, **settings)
    )
    # After one step, Adam's first moment is a known fraction of the gradient.
    first_moments = model.moments[:, layout.FIRST_MOMENT_ROW :: 2].cpu()
    gradients = layout.unpack_gaussians(first_moments / (1 - BETA1), model.count)
    d_view = torch.tensor(views.records["moments"][1, :, 0]) / (1 - BETA1)
    assert views.records["loss"][1] == pytest.approx(loss.item(), rel=1e-4)
    # The higher bands have no moments. Their update is their gradient over the base colour's.
    updates = (scene.gaussians.harmonics - model.get_gaussians().harmonics.cpu())[:, 1:]
    d_harmonics = torch.cat([gradients.harmonics, updates * gradients.harmonics.abs()], 1)
    actual_gradients = [*gradients.get_tensors()[:-1], d_harmonics, d_view[:6], d_view[6:]]
    for actual, leaf in zip(actual_gradients, [*gaussians.get_tensors(), twist, gain], strict=True):
        assert compute_relative_error(actual, leaf.grad) < TOLERANCE


def test_steps_match_torch_adam(kernels):
    scene = RandomScene.generate_from_seed(
        0, count=40, size=(24, 20), log_scales=(-1, 0), opacity_logits=(-3, -1)
    )
    model, views = create_training_inputs(scene, kernels.device)
    rates = {"scale_rate": 2e-3, "quat_rate": 1e-3, "opacity_rate": 1e-2, "colour_rate": 5e-3}
    kernels.backend.run_steps(model, views, create_steps(4, **rates, sh_rate=5e-3, gain_rate=3e-3))

    gaussians, _, _ = scene.create_leaf_tensors()
    gain = torch.tensor(GAIN, dtype=torch.float64, requires_grad=True)
    leaves = zip([*gaussians.get_tensors()[1:], gain], [*rates.values(), 3e-3], strict=True)
    groups = [{"params": leaf, "lr": rate} for leaf, rate in leaves]
    adam = torch.optim.Adam(groups, betas=(BETA1, BETA2), eps=1e-15)
    for step in range(1, 5):
        adam.zero_grad()
        compute_reference_loss(gaussians, scene.cam_from_world, gain, views).backward()
        harmonics = gaussians.harmonics
        higher_band_gradient, harmonics.grad[:, 1:] = harmonics.grad[:, 1:].clone(), 0
        adam.step()
        mean_square = adam.state[harmonics]["exp_avg_sq"][:, :1] / (1 - BETA2**step)
        harmonics.data[:, 1:] -= 5e-3 * higher_band_gradient / (mean_square.sqrt() + 1e-15)
    trained_tensors = model.get_gaussians().to("cpu").get_tensors()
    for actual, expected, initial_tensor in zip(
        trained_tensors, gaussians.get_tensors(), scene.gaussians.get_tensors(), strict=True
    ):
        assert compute_relative_error(actual - initial_tensor, expected - initial_tensor) < 0.02
    np.testing.assert_allclose(views.records["gain"][1], gain.detach(), atol=1e-4)


def test_only_visible_gaussians_are_updated(kernels):
    scene = RandomScene.generate_from_seed(0, depths=(-2, 2))
    model, views = create_training_inputs(scene, kernels.device)
    unused_record = views.records[0].copy()
    alpha = reference.render_gaussians(
        scene.gaussians, scene.intrinsics, scene.cam_from_world
    ).alpha
    kernels.backend.run_steps(model, views, create_steps(1, colour_rate=0.1, opacity_rate=0.1))
    stats = model.get_stats()
    is_updated = (
        model.get_gaussians().opacity_logits.cpu() != scene.gaussians.opacity_logits
    ).numpy()
    is_behind_camera = (
        reference.project_gaussians(scene.gaussians, scene.intrinsics, scene.cam_from_world)[1] < 0
    )
    assert is_updated.any() and is_behind_camera.any() and not is_updated[is_behind_camera].any()
    assert (stats.visible_count.cpu() == 1)[is_updated].all() and not stats.visible_count[
        is_behind_camera
    ].any()
    assert stats.coverage.sum().item() == pytest.approx(alpha.sum().item(), rel=1e-3)
    assert views.records[0] == unused_record


def test_pose_only_step_leaves_gaussians_unchanged(kernels):
    scene = RandomScene.generate_from_seed(0)
    model, views = create_training_inputs(scene, kernels.device)
    initial_parameters = model.parameters.clone()
    kernels.backend.run_steps(
        model, views, create_steps(1, updates_gaussians=False, colour_rate=0.1, pose_rate=1e-3)
    )
    update = torch.tensor(views.records["pose_delta"][1]).double()
    assert torch.equal(model.parameters, initial_parameters) and not model.moments.any()
    np.testing.assert_allclose(update.abs(), 1e-3, rtol=1e-3)
    np.testing.assert_allclose(
        views.get_pose(1).as_matrix(), apply_twist(scene.cam_from_world, update), atol=1e-5
    )


def test_replay_view_keeps_pose_and_gains(kernels):
    model, views = create_training_inputs(RandomScene.generate_from_seed(0), kernels.device)
    views.records["is_replay"] = True
    parameters, records = model.parameters.clone(), views.records.copy()
    rates = {"colour_rate": 0.1, "pose_rate": 0.1, "gain_rate": 0.1}
    kernels.backend.run_steps(model, views, create_steps(2, **rates))
    assert not torch.equal(model.parameters, parameters)
    for field_name in ("rotation", "translation", "gain"):
        np.testing.assert_array_equal(views.records[field_name], records[field_name])


def test_empty_model_has_loss_of_black_image(kernels):
    scene = RandomScene.generate_from_seed(0, count=0)
    model, views = create_training_inputs(scene, kernels.device)
    kernels.backend.run_steps(model, views, create_steps(2, colour_rate=0.1, pose_rate=0.1))
    expected = compute_reference_loss(scene.gaussians, scene.cam_from_world, 1, views)
    assert views.records["loss"][1] == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"view": 2},
        {"stride": 0},
        {"stride": 41},
        {"stride": (1, 2)},
        {"stride": 3, "phase": (3, 0)},
    ],
)
def test_out_of_bounds_steps_are_rejected(kernels, settings):
    with pytest.raises(IndexError):
        kernels.backend.run_steps(
            *create_training_inputs(RandomScene.generate_from_seed(0), kernels.device),
            create_steps(2, **settings),
        )


def test_overdraw_loss_reduces_scale_and_opacity(kernels):
    scene = RandomScene.generate_from_seed(0, count=30, log_scales=(-2.5, -1.5))
    model, views = create_training_inputs(scene, kernels.device)
    views.images[:, 3] = 0
    rates = {"colour_rate": 0.01, "scale_rate": 0.01, "opacity_rate": 0.01}
    kernels.backend.run_steps(model, views, create_steps(1, overdraw_weight=1e-3, **rates))
    is_visible, updated_gaussians = (
        model.get_stats().visible_count.cpu() > 0,
        model.get_gaussians().to("cpu"),
    )
    assert is_visible.sum() > 10
    assert (updated_gaussians.log_scales < scene.gaussians.log_scales)[is_visible].all()
    assert (updated_gaussians.opacity_logits < scene.gaussians.opacity_logits)[is_visible].all()


def test_selection_keeps_moments_and_replacement_resets_them(kernels):
    model, views = create_training_inputs(RandomScene.generate_from_seed(0), kernels.device)
    kernels.backend.run_steps(model, views, create_steps(1, colour_rate=0.1))
    index = int(model.get_stats().coverage.argmax())
    indices = torch.tensor([index, 3, *range(model.count), index], device=kernels.device)
    expected = model.get_gaussians()[indices]
    expected_moments = layout.convert_from_table(model.moments, model.count)[indices]
    assert expected_moments[0, layout.FIRST_MOMENT_ROW :].any()

    model.select_gaussians(indices)
    assert all(map(torch.equal, model.get_gaussians().get_tensors(), expected.get_tensors()))
    assert torch.equal(layout.convert_from_table(model.moments, model.count), expected_moments)
    assert not model.get_stats().coverage.any()

    first_index, second_index = torch.arange(2, device=kernels.device).split(1)
    model.replace_geometry(first_index, model.get_geometry(second_index))
    actual = model.get_gaussians()
    assert torch.equal(actual.means[0], expected.means[1])
    assert torch.equal(actual.harmonics, expected.harmonics)
    assert not layout.convert_from_table(model.moments, model.count)[0].any()


def test_approximate_blending_is_close_to_exact(kernels):
    scene = RandomScene.generate_from_seed(0)

    def run_step(**settings):
        model, views = create_training_inputs(scene, kernels.device)
        kernels.backend.run_steps(model, views, create_steps(1, **settings))
        return views.losses[1], model.get_stats().coverage.cpu()

    expected_loss, expected_coverage = run_step()
    loss, coverage = run_step(tail_fraction=0.5, saturation_transmittance=0.03)
    assert loss == pytest.approx(expected_loss, rel=0.01)
    assert compute_relative_error(coverage, expected_coverage) < 0.1


def test_saturated_pixels_do_not_show_background(kernels):
    scene = RandomScene.generate_from_seed(
        0, count=600, size=(32, 32), log_scales=(-0.5, 0), opacity_logits=(-3, -2)
    )
    alpha = reference.render_gaussians(
        scene.gaussians, scene.intrinsics, scene.cam_from_world
    ).alpha
    assert alpha.min() > 0.999

    def compute_loss(background_colour):
        model, views = create_training_inputs(scene, kernels.device)
        settings = {"background_colour": background_colour, "saturation_transmittance": 0.3}
        kernels.backend.run_steps(model, views, create_steps(1, **settings))
        return views.losses[1]

    assert compute_loss(1) == pytest.approx(compute_loss(0), rel=1e-3)


def test_statistics_match_across_strides_and_back_ends(kernels):
    scene = RandomScene.generate_from_seed(0, size=(96, 64), log_scales=(-2.5, -1.5))

    def sum_statistics(backend, device, stride):
        model, views = create_training_inputs(scene, device)
        backend.run_steps(model, views, create_steps(1, stride=stride, ssim_weight=0))
        return [float(column.sum()) for column in model.get_stats()[1:]]

    expected = sum_statistics(CpuBackend("baseline"), "cpu", 1)
    assert min(expected) > 0 and sum_statistics(*kernels, 2) == pytest.approx(expected, rel=0.1)


def test_gaussians_below_min_weight_are_skipped(kernels):
    def compute_coverage(**settings):
        model, views = create_training_inputs(RandomScene.generate_from_seed(0), kernels.device)
        kernels.backend.run_steps(model, views, create_steps(1, colour_rate=0.1, **settings))
        return model.get_stats().coverage.cpu()

    unfiltered_coverage, filtered_coverage = compute_coverage(), compute_coverage(min_weight=0.5)
    assert ((unfiltered_coverage > 0) & (unfiltered_coverage < 0.5)).any()
    assert torch.allclose(filtered_coverage, unfiltered_coverage * (unfiltered_coverage > 0.5))


def test_mean_rate_is_limited_by_min_size(kernels):
    scene = RandomScene.generate_from_seed(0)
    model, views = create_training_inputs(scene, kernels.device)
    kernels.backend.run_steps(
        model, views, create_steps(1, colour_rate=1e-9, mean_rate=0.5, min_size=3)
    )
    displacement = (model.get_gaussians().means.cpu() - scene.gaussians.means).abs().amax(1)
    pixel_size = (
        reference.project_gaussians(scene.gaussians, scene.intrinsics, scene.cam_from_world)[1]
        / scene.intrinsics.fx
    )
    size_limit, is_visible = scene.gaussians.log_scales.exp().norm(dim=1) / 3, displacement > 0
    assert (size_limit < pixel_size)[is_visible].any() and (size_limit > pixel_size)[
        is_visible
    ].any()
    np.testing.assert_allclose(
        displacement[is_visible], 0.5 * torch.minimum(pixel_size, size_limit)[is_visible], rtol=0.01
    )


def test_frozen_gaussians_are_rendered_but_not_updated(kernels):
    model, views = create_training_inputs(RandomScene.generate_from_seed(0), kernels.device)
    frozen_mask, initial_gaussians = (
        torch.arange(model.count) % 2 == 0,
        model.get_gaussians().to("cpu"),
    )
    model.freeze_gaussians(frozen_mask.to(kernels.device))
    rates = {"colour_rate": 0.1, "sh_rate": 0.1, "mean_rate": 1, "opacity_rate": 0.1}
    kernels.backend.run_steps(model, views, create_steps(5, **rates))
    assert (
        torch.equal(model.get_frozen_mask().cpu(), frozen_mask)
        and model.get_stats().coverage.cpu()[frozen_mask].any()
    )
    updated_gaussians = model.get_gaussians().to("cpu")
    assert all(
        map(
            torch.equal,
            updated_gaussians[frozen_mask].get_tensors(),
            initial_gaussians[frozen_mask].get_tensors(),
        )
    )
    assert not torch.equal(updated_gaussians.means, initial_gaussians.means)


@pytest.mark.parametrize("instruction_set", list_instruction_sets())
def test_cpu_training_is_thread_count_invariant(instruction_set):
    scene = RandomScene.generate_from_seed(0, 12_000, (150, 130), 1, log_scales=(-5, -3))
    rates = {name: 0.01 for name in layout.STEP.names if name.endswith("_rate")}
    outputs = set()
    for thread_count in (1, 2, 5):
        model, views = create_training_inputs(scene, torch.device("cpu"))
        CpuBackend(instruction_set, thread_count).run_steps(model, views, create_steps(3, **rates))
        outputs.add(model.parameters.numpy().tobytes() + views.records.tobytes())
    assert len(outputs) == 1


def test_frozen_flag_persists_for_70000_steps():
    model, views = create_training_inputs(
        RandomScene.generate_from_seed(0, 4, (4, 4), 0, log_scales=(0, 1)), torch.device("cpu")
    )
    model.freeze_gaussians(torch.ones(4, dtype=torch.bool))
    CpuBackend(thread_count=1).run_steps(model, views, create_steps(70_000, colour_rate=0.1))
    assert model.get_stats().visible_count.max() == 70_000 and model.get_frozen_mask().all()
