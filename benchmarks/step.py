"""Times a CPU training step by stage, on every pixel of a trained scene, for each instruction set.

videolifter reconstruct FRAMES -o RESULT --max-gaussians 50000
python -m benchmarks.step FRAMES RESULT
"""

from __future__ import annotations

import argparse
import time

import numpy as np
import torch

import videolifter
from benchmarks.gpu_step import RATE
from videolifter.capture import open_frame_source
from videolifter.lifting.optimisation.step_settings import APPROXIMATIONS
from videolifter.lifting.training_images import load_training_images
from videolifter.lifting.training_set import TrainingSet
from videolifter.splatting import GaussianModel, layout
from videolifter.splatting.cpu import CpuBackend, list_instruction_sets
from videolifter.splatting.ordering import compute_morton_order

VIEW_COUNT, ROUND_COUNT = 24, 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("frames")
    parser.add_argument("result")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--exact", action="store_true", help="Blend as the last steps do.")
    arguments = parser.parse_args()

    result = videolifter.load(arguments.result)
    reconstruction, selection = result.path, np.s_[:: len(result.cameras) // VIEW_COUNT + 1]
    cameras, points = (
        reconstruction.cameras[selection],
        [
            reconstruction.points[observations.point_ids]
            for observations in reconstruction.observations[selection]
        ],
    )
    images = load_training_images(open_frame_source(arguments.frames), cameras)
    views = TrainingSet(cameras, images, points, torch.device("cpu")).views
    model = GaussianModel(result.gaussians[compute_morton_order(result.gaussians.means)])
    steps = layout.create_step_records(len(views))
    steps["view"], steps["ssim_weight"], steps["colour_rate"] = range(len(views)), 0.2, RATE
    steps["updates_gaussians"] = True
    for name, value in APPROXIMATIONS.items():
        steps[name] = 0 if arguments.exact else value

    print(f"{model.count:,} Gaussians, {views.intrinsics.width}×{views.intrinsics.height}")
    for instruction_set in reversed(list_instruction_sets()):
        backend, round_timings = CpuBackend(instruction_set, arguments.threads), []
        for _ in range(ROUND_COUNT):
            start_time = time.perf_counter()
            backend.run_steps(model, views, steps)
            round_timings.append(
                {"total": time.perf_counter() - start_time, **backend.pop_stage_seconds()}
            )
        median_round = sorted(round_timings, key=lambda seconds: seconds["total"])[ROUND_COUNT // 2]
        stage_times = (
            f"{stage} {1000 * seconds / len(steps):.1f}" for stage, seconds in median_round.items()
        )
        print(f"{backend.description}, ms: {', '.join(stage_times)}")


if __name__ == "__main__":
    main()
