"""Compares the cost and quality of a short and a long walk through the generated gallery.

    python -m benchmarks.long_walk [--frames 500 5000] [--folder DIR] [reconstruct's settings]

Every eighth frame is withheld, and an even sample of those is scored. Each walk is reconstructed in
a separate process. Seconds and memory exclude saving and scoring.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from videolifter.capture import open_frame_source
from videolifter.cli import settings
from videolifter.cli.display import open_progress_display
from videolifter.evaluation.datasets.clips import Clip
from videolifter.evaluation.metrics.image import compute_psnr
from videolifter.evaluation.protocols import STANDARD_PROTOCOL
from videolifter.evaluation.trial import SCENE_DIRECTORY, Trial
from videolifter.formats.video import write_video
from videolifter.geometry import Intrinsics
from videolifter.progress import Event
from videolifter.support.processes import get_peak_memory_gb, run_isolated
from videolifter.synthetic import position_error
from videolifter.synthetic.gallery import Gallery, walk

INTRINSICS, FRAME_RATE = Intrinsics.centred(320, 240, focal=280), 30


def render_video(video_path: Path, frame_count: int) -> None:
    temporary_path = video_path.with_stem("unfinished")
    write_video(
        temporary_path,
        map(Gallery().render, walk(INTRINSICS, frame_count)),
        (INTRINSICS.width, INTRINSICS.height),
        FRAME_RATE,
    )
    temporary_path.replace(video_path)


def measure_run(
    video_path: Path,
    frame_count: int,
    max_scored_frames: int,
    options: dict[str, Any],
    callback: Callable[[Event], None],
) -> dict[str, Any]:
    trial = Trial(
        Clip(video_path.stem, video_path),
        STANDARD_PROTOCOL,
        video_path.with_suffix(""),
        options,
        callback,
    )
    result = trial.reconstruct_scene()
    peak_memory_gb = get_peak_memory_gb()
    result.save(trial.directory / SCENE_DIRECTORY)

    from videolifter.evaluation.localisation import FrameLocator

    withheld_indices = np.array(
        STANDARD_PROTOCOL.select_withheld_positions(video_path.stem, frame_count)
    )
    sampled_indices = [
        group[len(group) // 2]
        for group in np.array_split(withheld_indices, min(max_scored_frames, len(withheld_indices)))
    ]
    locator = FrameLocator(result.gaussians, result.cameras, result.near_plane)
    psnr_values = [
        compute_psnr(result.render(locator.locate_frame(frame)), frame.pixels)
        for frame in open_frame_source(video_path).iter_frames(
            indices=set(map(int, sampled_indices))
        )
    ]
    return {
        "seconds": result.report["total_seconds"],
        "gigabytes": peak_memory_gb,
        "gaussians": len(result.gaussians),
        "posed": len(result.cameras) / (frame_count - len(withheld_indices)),
        "metres": position_error(result.cameras, walk(INTRINSICS, frame_count)),
        "scores": psnr_values,
        "stages": result.report["seconds"],
    }


def format_run(frame_count: int, run: dict[str, Any]) -> str:
    psnr_values = run["scores"]
    quintile_means = " ".join(
        f"{group.mean():.1f}" for group in np.array_split(psnr_values, min(5, len(psnr_values)))
    )
    return (
        f"{frame_count} frames: {run['seconds']:.1f} s, {run['gigabytes']:.2f} GB, "
        f"{run['gaussians']:,} Gaussians, "
        f"{np.mean(psnr_values):.2f} dB on {len(psnr_values)} frames\n"
        f"    along the walk {quintile_means} dB, worst {min(psnr_values):.1f} dB; "
        f"{run['posed']:.1%} posed, ATE {run['metres']:.3f} m\n"
        f"    {', '.join(f'{stage} {seconds}' for stage, seconds in run['stages'].items())}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("--frames", type=int, nargs="+", default=[500, 5000])
    parser.add_argument("--folder", type=Path, help="Stores the videos for reuse, and the scenes.")
    parser.add_argument("--scored", type=int, default=60, help="Maximum frames to score.")
    parser.add_argument("-q", "--quiet", action="store_true")
    settings.add_settings(parser, ("preset", "device", "max_gaussians", "ray", "seed"))
    arguments = parser.parse_args()

    runs = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = arguments.folder or Path(temporary_directory)
        directory.mkdir(parents=True, exist_ok=True)
        for frame_count in arguments.frames:
            if not (video_path := directory / f"{frame_count}.mp4").exists():
                render_video(video_path, frame_count)
            task = partial(
                measure_run,
                video_path,
                frame_count,
                arguments.scored,
                settings.get_settings(arguments),
            )
            with open_progress_display(arguments.quiet) as callback:
                runs.append(run_isolated(task, callback))
            print(format_run(frame_count, runs[-1]), flush=True)
    if len(runs) > 1:
        first_run, last_run = runs[0], runs[-1]
        print(
            f"{arguments.frames[-1] / arguments.frames[0]:g} times the frames take "
            f"{last_run['seconds'] / first_run['seconds']:.1f} times as long, and PSNR changes by "
            f"{np.mean(last_run['scores']) - np.mean(first_run['scores']):+.2f} dB."
        )


if __name__ == "__main__":
    main()
