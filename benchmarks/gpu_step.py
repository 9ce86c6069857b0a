"""Times a whole training step on the GPU, and gsplat's on the same scene in the same run.

    python -m benchmarks.gpu_step

The baseline is gsplat's fastest setup: its rasteriser, this project's fused loss, and the faster
of torch's fused Adam and its own SelectiveAdam. Only the baseline skips the pose's gradient.
"""

from __future__ import annotations

import argparse
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from videolifter.geometry import Intrinsics, Rigid
from videolifter.splatting import GaussianModel, Gaussians, Views, get_backend, layout
from videolifter.splatting.devices import get_current_gpu
from videolifter.splatting.gpu.gsplat_backend import (
    compute_loss_gradient,
    rasterise_gaussians,
    unpack_camera,
)
from videolifter.splatting.gpu.kernels import CudaBackend
from videolifter.splatting.ordering import compute_morton_order
from videolifter.splatting.random_scene import compute_relative_error
from videolifter.splatting.view_records import create_record

SIZES = (960, 540), (1920, 1080)
CASES = [
    (gaussian_count, image_size)
    for gaussian_count in (100_000, 1_000_000, 3_000_000)
    for image_size in SIZES
]
FRAGMENT_CASE = 20_000, (320, 180)
MIN_SPEED_UP = 2
VIEW_COUNT, ROUND_COUNT = 8, 3
RATE = 1e-5
"""Low enough that every back end renders the same scene throughout."""


@dataclass(frozen=True)
class StepTiming:
    """In milliseconds."""

    native_ms: float
    kernel_ms: dict[str, float]
    pair_count: int
    gsplat_ms: dict[str, float]
    """By optimiser."""
    render_difference: float
    """The relative error between the two renderings."""

    @property
    def speed_up(self) -> float:
        return min(self.gsplat_ms.values(), default=math.nan) / self.native_ms


def create_gaussians(gaussian_count: int, device: torch.device) -> Gaussians:
    """Return Gaussians like a trained scene's: flat, of varied sizes, on occluding sheets."""
    generator = torch.Generator(device).manual_seed(0)
    sample_normal = partial(torch.randn, generator=generator, device=device)
    sheet_count = 200
    sheet_indices = torch.arange(gaussian_count, device=device) * sheet_count // gaussian_count
    centres, sheet_axes = (
        0.8 * sample_normal(sheet_count, 3),
        0.2 * F.normalize(sample_normal(sheet_count, 2, 3), dim=-1),
    )
    spacing = math.sqrt(0.25 * sheet_count / gaussian_count)
    log_scales = (
        math.log(0.6 * spacing)
        + 0.6 * sample_normal(gaussian_count, 1)
        + 0.4 * sample_normal(gaussian_count, 3)
    )
    log_scales[:, 2] -= 1.5
    harmonics = 0.05 * sample_normal(gaussian_count, 16, 3)
    harmonics[:, 0] = sample_normal(sheet_count, 3)[sheet_indices] + 0.3 * sample_normal(
        gaussian_count, 3
    )
    means = centres[sheet_indices] + (
        sample_normal(gaussian_count, 2, 1) * sheet_axes[sheet_indices]
    ).sum(1)
    gaussians = Gaussians(
        means,
        log_scales,
        sample_normal(gaussian_count, 4),
        2 * sample_normal(gaussian_count) - 0.5,
        harmonics,
    )
    return gaussians[compute_morton_order(means)]


def create_views(image_size: tuple[int, int], device: torch.device) -> Views:
    """Return a ring of cameras. The content of their images does not affect the time."""
    intrinsics = Intrinsics.centred(*image_size, focal=0.8 * image_size[0])
    angles = np.linspace(0, 2 * np.pi, VIEW_COUNT, endpoint=False)
    poses = [
        Rigid(np.array([[cosine, 0, -sine], [0, 1, 0], [sine, 0, cosine]]), np.array([0, 0, 3.5]))
        for cosine, sine in zip(np.cos(angles), np.sin(angles), strict=True)
    ]
    records = np.stack([create_record(intrinsics, pose, 0.2) for pose in poses])
    records["pose_basis"] = np.eye(6) / intrinsics.fx
    image = torch.randint(
        256, (4, *image_size[::-1]), generator=torch.Generator().manual_seed(0)
    ).byte()
    image[3] = 255
    return Views(intrinsics, records, [image] * VIEW_COUNT, device)


def create_steps(step_count: int) -> np.ndarray:
    steps = layout.create_step_records(step_count)
    for name in layout.STEP.fields or ():
        if name.endswith("_rate"):
            steps[name] = RATE
    steps["view"], steps["ssim_weight"] = np.arange(step_count) % VIEW_COUNT, 0.2
    steps["updates_gaussians"] = True
    return steps


def measure_milliseconds(function: Callable[[], object]) -> float:
    """Return the median time after a warm-up. `function` must synchronise with the GPU."""
    durations_ms = []
    for _ in range(1 + ROUND_COUNT):
        start = time.perf_counter()
        function()
        durations_ms.append(1000 * (time.perf_counter() - start))
    return statistics.median(durations_ms[1:])


def time_kernels(
    backend: CudaBackend, model: GaussianModel, views: Views
) -> tuple[dict[str, float], int]:
    """Return each kernel's time, synchronising after each, and the pair count of a view."""
    job = backend.create_training_job(model, views, create_steps(VIEW_COUNT))
    job.allocate_capacity(backend.capacity)
    argument, launches = job.pack_argument(), backend.get_step_launches(job)
    sync_ms, durations_ms = (
        measure_milliseconds(job.read_status),
        np.zeros((VIEW_COUNT, len(launches))),
    )
    for step, launch_index in np.ndindex(durations_ms.shape):
        start = time.perf_counter()
        backend.cuda_device.launch_kernels([launches[launch_index]], argument)
        status = job.read_status()
        durations_ms[step, launch_index] = 1000 * (time.perf_counter() - start) - sync_ms
    medians = np.median(durations_ms, 0).tolist()
    kernel_names = [launch.kernel for launch in launches]
    return dict(zip(kernel_names, medians, strict=True)), int(status["max_counts"][1])


def time_gsplat(
    backend: CudaBackend,
    model: GaussianModel,
    views: Views,
    steps: np.ndarray,
    use_selective_adam: bool,
) -> float:
    import gsplat

    leaves = [
        tensor.contiguous().requires_grad_() for tensor in model.get_gaussians().get_tensors()
    ]
    gaussians, groups = Gaussians(*leaves), [{"params": [leaf], "lr": RATE} for leaf in leaves]
    adam = (
        gsplat.SelectiveAdam(groups, eps=1e-15, betas=(0.9, 0.999))
        if use_selective_adam
        else torch.optim.Adam(leaves, lr=RATE, eps=1e-15, fused=True)
    )
    cameras = [unpack_camera(record, model.device) for record in views.records]
    job = backend.create_training_job(model, views, steps[:1])

    def run_gsplat_steps() -> None:
        for view_index in steps["view"]:
            image, _, intermediates = rasterise_gaussians(
                gaussians, *cameras[view_index], job.image_size
            )
            job.buffers["target_images"] = views.images[view_index:]
            image.backward(compute_loss_gradient(backend.cuda_device, job, image[0])[None, ..., :3])
            adam.step(*[(intermediates["radii"][0] > 0).all(-1)] if use_selective_adam else [])
            adam.zero_grad()
        job.read_status()

    return measure_milliseconds(run_gsplat_steps) / len(steps)


def compute_gsplat_difference(backend: CudaBackend, model: GaussianModel, views: Views) -> float:
    (width, height), view_record = (
        (views.intrinsics.width, views.intrinsics.height),
        views.records[0],
    )
    actual: Tensor = backend.render_planes(
        model.parameters, model.count, view_record, (width, height)
    )
    expected, _, _ = rasterise_gaussians(
        model.get_gaussians(), *unpack_camera(view_record, model.device), (width, height)
    )
    return compute_relative_error(actual[:3, :height, :width].permute(1, 2, 0), expected[0])


def measure_case(
    backend: CudaBackend,
    gaussian_count: int,
    image_size: tuple[int, int],
    step_count: int,
    use_gsplat: bool,
) -> StepTiming:
    device, steps = backend.cuda_device.device, create_steps(step_count)
    model, views = (
        GaussianModel(create_gaussians(gaussian_count, device)),
        create_views(image_size, device),
    )
    native_ms = measure_milliseconds(partial(backend.run_steps, model, views, steps)) / step_count
    kernel_ms, pair_count = time_kernels(backend, model, views)
    if not use_gsplat:
        return StepTiming(native_ms, kernel_ms, pair_count, {}, math.nan)
    gsplat_ms = {
        name: time_gsplat(backend, model, views, steps, name == "selective")
        for name in ("fused", "selective")
    }
    return StepTiming(
        native_ms,
        kernel_ms,
        pair_count,
        gsplat_ms,
        compute_gsplat_difference(backend, model, views),
    )


def run_benchmark(
    backend: CudaBackend,
    cases: Sequence[tuple[int, tuple[int, int]]],
    step_count: int = 48,
    use_gsplat: bool = True,
) -> list[StepTiming]:
    print(f"Milliseconds for one step at SH degree 3 on {backend.description}")
    timings = []
    for gaussian_count, image_size in cases:
        timings.append(
            timing := measure_case(backend, gaussian_count, image_size, step_count, use_gsplat)
        )
        print(
            f"{gaussian_count:,} Gaussians, {image_size[0]}×{image_size[1]}, "
            f"{timing.pair_count:,} pairs: {timing.native_ms:.3f}"
        )
        print("   ", ", ".join(f"{name} {ms:.3f}" for name, ms in timing.kernel_ms.items()))
        if use_gsplat:
            gsplat_summary = ", ".join(
                f"{ms:.3f} with {name} Adam" for name, ms in timing.gsplat_ms.items()
            )
            print(
                f"    gsplat {gsplat_summary}; the renders differ by {timing.render_difference:.0e}"
            )
            print(f"    {timing.speed_up:.2f}× gsplat's speed", flush=True)
    return timings


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--alone", action="store_true", help="Skip the gsplat baseline.")
    use_gsplat = not parser.parse_args().alone
    backend = get_backend(get_current_gpu())
    assert isinstance(backend, CudaBackend)
    timings = run_benchmark(backend, [FRAGMENT_CASE, *CASES], use_gsplat=use_gsplat)
    return any(
        timing.speed_up < MIN_SPEED_UP or timing.render_difference > 0.01 for timing in timings
    )


if __name__ == "__main__":
    raise SystemExit(main())
