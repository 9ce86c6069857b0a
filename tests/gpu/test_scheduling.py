"""GPU scheduling, on scenes that are too large for the dense reference."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from videolifter.geometry import Rigid
from videolifter.splatting import GaussianModel, Views, layout, render_gaussians
from videolifter.splatting.cpu import CpuBackend
from videolifter.splatting.gpu import kernels
from videolifter.splatting.gpu.job import Capacity
from videolifter.splatting.gpu.kernels import CudaBackend
from videolifter.splatting.random_scene import TOLERANCE, RandomScene, compute_relative_error
from videolifter.splatting.view_records import create_record

CPU = torch.device("cpu")
LOW_OPACITY = {"opacity_logits": (-5.4, -4), "log_scales": (-4, -2), "depths": (4, 8)}
SCENES = {
    "many tiles": {"count": 3000, "size": (300, 270), "log_scales": (-5, -2.5)},
    "long lists": {"count": 20_000, "size": (24, 20), **LOW_OPACITY},
    "half occluded": {"count": 3000, "size": (70, 40), "opacity_logits": (0, 6), "depths": (3, 6)},
    "huge footprints": {"count": 12, "size": (200, 150), "log_scales": (-4, 2)},
}
LARGE_SCENES = {
    "a million at 4K": {"count": 1_000_000, "size": (3840, 2160), "log_scales": (-8, -5)},
    "three million": {"count": 3_000_000, "size": (1920, 1080), "log_scales": (-8, -5)},
}


def create_training_inputs(scene, device, depth_offset=0.0):
    """Return a model and three noise views. `depth_offset` moves the last one forward."""
    intrinsics, pose = scene.intrinsics, Rigid.from_matrix(scene.cam_from_world.numpy())
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(
        256, (3, 4, intrinsics.height, intrinsics.width), generator=generator
    ).byte()
    translations = np.array([(0, 0, 0), (0.1, 0, 0), (0, 0, -depth_offset)])
    poses = [Rigid(translation=translation) @ pose for translation in translations]
    records = np.stack([create_record(intrinsics, pose, 0.01) for pose in poses])
    records["pose_basis"] = 0.01 * np.eye(6)
    return GaussianModel(scene.gaussians.to(device)), Views(intrinsics, records, images, device)


def create_steps(view_indices, non_rate_value=1e-3):
    """Return steps with every setting non-zero, to detect one that a back end ignores."""
    steps = layout.create_step_records(len(view_indices))
    for name in layout.STEP.names:
        steps[name] = 1e-3 if name.endswith("_rate") else non_rate_value
    steps["view"], steps["stride"], steps["phase"] = view_indices, 1, 0
    steps["updates_gaussians"] = True
    steps["tail_fraction"] = steps["saturation_transmittance"] = 0  # a back end may ignore these
    return steps


def get_training_state(model, views):
    records = {name: torch.tensor(views.records[name]) for name in ("moments", "loss")}
    stats = {name: column.cpu() for name, column in model.get_stats()._asdict().items()}
    return {"adam": model.moments[:, layout.FIRST_MOMENT_ROW :].cpu(), **stats, **records}


def assert_close(actual, expected, tolerance):
    errors = {name: compute_relative_error(actual[name], expected[name]) for name in expected}
    assert all(error < tolerance for error in errors.values()), errors


@pytest.mark.parametrize("scene_name", [*SCENES, *LARGE_SCENES])
def test_training_step_matches_cpu(cuda_device, scene_name):
    if scene_name in LARGE_SCENES and cuda_device.device == CPU:
        pytest.skip("needs a GPU")
    scene = RandomScene.generate_from_seed(0, **(SCENES | LARGE_SCENES)[scene_name])
    actual, expected = (
        create_training_inputs(scene, cuda_device.device),
        create_training_inputs(scene, CPU),
    )
    CudaBackend(cuda_device).run_steps(*actual, create_steps([1], 0.2))
    CpuBackend().run_steps(*expected, create_steps([1], 0.2))
    # Pixels round differently across the thresholds, and so do nearly equal depths.
    assert_close(get_training_state(*actual), get_training_state(*expected), 0.02)


@pytest.mark.parametrize("scene_name", ["long lists", "half occluded"])
def test_rendering_and_gradients_match_cpu(cuda_device, scene_name):
    scene = RandomScene.generate_from_seed(1, **SCENES[scene_name])
    actual = scene.compute_outputs(
        partial(render_gaussians, backend=CudaBackend(cuda_device)), cuda_device.device
    )
    assert_close(
        actual,
        scene.compute_outputs(partial(render_gaussians, backend=CpuBackend()), CPU),
        TOLERANCE,
    )


@pytest.mark.parametrize("count", [1, 7, 8, 1791, 1792, 1793, 3584, 3585, 9000])
def test_tile_is_sorted_by_depth_then_index(cuda_device, count):
    scene = RandomScene.generate_from_seed(count, count, (8, 8), 0, log_scales=(1, 2))
    means = scene.gaussians.means.float() * 0.1
    means[:, 2] = 2 + torch.randint(999, (count,), generator=torch.Generator().manual_seed(0)) / 64
    scene = RandomScene(replace(scene.gaussians, means=means), scene.intrinsics, torch.eye(4))
    backend, inputs = CudaBackend(cuda_device), create_training_inputs(scene, cuda_device.device)
    job = backend.create_training_job(*inputs, create_steps([0]))
    job.allocate_capacity(Capacity(count, count))
    cuda_device.launch_kernels(backend.get_step_launches(job), job.pack_argument())
    order = job.buffers["keys"].cpu().view(torch.int32)[::2]
    assert order.tolist() == means[:, 2].argsort(stable=True).tolist()


def test_overflowed_steps_are_repeated(cuda_device, monkeypatch):
    monkeypatch.setattr(kernels, "STEPS_PER_SYNC", 3)
    scene = RandomScene.generate_from_seed(
        0, 100, (96, 64), 1, depths=(9, 11), log_scales=(-2.5, -1)
    )
    overflowing_inputs, sufficient_inputs = (
        create_training_inputs(scene, cuda_device.device, depth_offset=7) for _ in range(2)
    )
    resumed_steps, allocate_capacity = [], kernels.Job.allocate_capacity

    def record_resumed_step(job, capacity):
        resumed_steps.append(int(job.read_status()["step"]))
        allocate_capacity(job, capacity)

    CudaBackend(cuda_device).run_steps(*sufficient_inputs, create_steps([0, 1, 0, 1, 2, 0, 2]))
    monkeypatch.setattr(kernels.Job, "allocate_capacity", record_resumed_step)
    CudaBackend(cuda_device, min_capacity=1).run_steps(
        *overflowing_inputs, create_steps([0, 1, 0, 1, 2, 0, 2])
    )
    assert resumed_steps == [0, 0, 0, 4, 4], (
        "cells and then pairs overflow, at the start and at view 2"
    )
    assert overflowing_inputs[0].get_stats().visible_count.max() == 7
    assert_close(
        get_training_state(*overflowing_inputs), get_training_state(*sufficient_inputs), TOLERANCE
    )


def test_uninitialised_memory_is_not_read(cuda_device, monkeypatch):
    scene = RandomScene.generate_from_seed(0, **SCENES["half occluded"])
    zeroed_inputs, poisoned_inputs = (
        create_training_inputs(scene, cuda_device.device),
        create_training_inputs(scene, cuda_device.device),
    )
    results = []
    for inputs, byte in [(zeroed_inputs, 0), (poisoned_inputs, 0xFF)]:

        def allocate_filled(*shape, byte=byte, **options):
            tensor = torch.zeros(*shape, **options)
            tensor.view(torch.uint8).fill_(byte)
            return tensor

        monkeypatch.setattr(torch, "empty", allocate_filled)
        CudaBackend(cuda_device, min_capacity=1).run_steps(*inputs, create_steps([0, 1]))
        results.append(get_training_state(*inputs))
    assert_close(*results, TOLERANCE)


def test_view_above_max_cells_is_rejected(cuda_device, monkeypatch):
    monkeypatch.setattr(kernels, "MAX_CELLS", 100)
    model, views = create_training_inputs(RandomScene.generate_from_seed(0), cuda_device.device)
    initial_parameters = model.parameters.clone()
    with pytest.raises(MemoryError):
        CudaBackend(cuda_device, min_capacity=1).run_steps(model, views, create_steps([0, 1]))
    assert torch.equal(model.parameters, initial_parameters)


def test_thread_without_context_can_render(cuda_device):
    scene = RandomScene.generate_from_seed(0)
    arguments = scene.gaussians.to(cuda_device.device), scene.intrinsics, scene.cam_from_world
    render_scene = partial(render_gaussians, *arguments, backend=CudaBackend(cuda_device))
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(render_scene).result().colour, render_scene().colour)


def test_tables_on_another_device_are_rejected(cuda_device):
    model, views = create_training_inputs(RandomScene.generate_from_seed(0), cuda_device.device)
    model.moments = model.moments.to("meta")
    with pytest.raises(ValueError, match="meta"):
        CudaBackend(cuda_device).run_steps(model, views, create_steps([0]))
