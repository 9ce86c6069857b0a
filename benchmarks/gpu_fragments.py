"""Lifts generated frames on the GPU: fragments, the merge tree, and densification.

    python -m benchmarks.gpu_fragments

The poses are the true ones, so that no video or tracking library is needed.
"""

from __future__ import annotations

import time
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from videolifter.geometry import Intrinsics
from videolifter.lifting.optimisation.budgets import GPU_BUDGETS, PresetBudget
from videolifter.lifting.optimisation.deadline import Deadline
from videolifter.lifting.pipeline import ChunkTrainer
from videolifter.lifting.settings import MethodSettings
from videolifter.lifting.training_set import TrainingSet
from videolifter.priors import PlaneSweep
from videolifter.progress import Progress
from videolifter.splatting import GaussianModel, render_view, select_device
from videolifter.synthetic import Room, arc

MIN_PSNR = 24


class LiftingSummary(NamedTuple):
    fragment_count: int
    gaussian_count: int
    psnr: float
    seconds: float


def render_training_views(
    device: torch.device, size: tuple[int, int], frame_count: int, degrees: float
) -> TrainingSet:
    intrinsics, room = Intrinsics.centred(*size, focal=0.9 * size[0]), Room()
    cameras, images, points = arc(intrinsics, frame_count, degrees), [], []
    sample_grid = np.s_[:: size[1] // 12, :: size[1] // 12]
    for camera in cameras:
        colour, depth = room.render(camera)
        images.append(F.pad(torch.tensor(colour), (0, 1), value=255).permute(2, 0, 1))
        pixels = intrinsics.compute_pixel_centres()[sample_grid]
        points.append(camera.unproject(pixels, depth[sample_grid]).reshape(-1, 3))
    return TrainingSet(cameras, images, points, device)


def compute_psnr(model: GaussianModel, training_views: TrainingSet) -> float:
    """Return the PSNR over the training views."""
    views, view_errors = training_views.views, []
    for view_index in range(len(views)):
        colour = render_view(model, views, view_index).colour
        colour = colour * colour.new_tensor(views.gains[view_index])
        view_errors.append(
            F.mse_loss(colour.permute(2, 0, 1), views.get_image(view_index)[:3] / 255)
        )
    return float(-10 * torch.stack(view_errors).mean().log10())


def lift_views(training_views: TrainingSet, budget: PresetBudget) -> LiftingSummary:
    start_time, progress = time.perf_counter(), Progress()
    trainer = ChunkTrainer(
        PlaneSweep(), budget, MethodSettings(), progress, Deadline(None, progress)
    )
    gaussians, _, details = trainer.lift_chunk(training_views)
    seconds = time.perf_counter() - start_time
    training_psnr = compute_psnr(GaussianModel(gaussians.to(training_views.device)), training_views)
    return LiftingSummary(details["fragments"], len(gaussians), training_psnr, seconds)


def main() -> int:
    training_views = render_training_views(
        select_device("cuda", note=print), (320, 240), frame_count=32, degrees=70
    )
    summary = lift_views(training_views, GPU_BUDGETS["fast"])
    print(
        f"{summary.fragment_count} fragments merged and densified to {summary.gaussian_count:,} "
        f"Gaussians at {summary.psnr:.1f} dB, in {summary.seconds:.1f} s"
    )
    return not (summary.fragment_count > 1 and summary.psnr > MIN_PSNR)


if __name__ == "__main__":
    raise SystemExit(main())
