"""Measures the accuracy of `motion`, and the errors of `compare` on exact references.

python -m benchmarks.motion kinds|errors [--seeds 2 3 4]
python -m benchmarks.motion footage VIDEO...
"""

from __future__ import annotations

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

from videolifter.evaluation.comparison import compare
from videolifter.formats.cameras.realestate import write_realestate
from videolifter.formats.video import write_video
from videolifter.motion import analyse_motion
from videolifter.synthetic.motion_clips import (
    BALL_RADII,
    CAMERA_MOTIONS,
    generate_cameras,
    render_clip,
)


def write_clip(directory: Path, camera_motion: str, ball_size: str, seed: int) -> Path:
    frames = render_clip(generate_cameras(camera_motion, seed), ball_size, seed)
    write_video(directory / "clip.mp4", frames, frames[0].shape[1::-1], 24)
    return directory / "clip.mp4"


def report_motion_kinds(directory: Path, seeds: list[int]) -> None:
    for camera_motion in CAMERA_MOTIONS:
        for ball_size in BALL_RADII:
            kinds = (
                analyse_motion(write_clip(directory, camera_motion, ball_size, seed)).kind
                for seed in seeds
            )
            print(f"camera {camera_motion}, ball {ball_size}: {dict(Counter(kinds))}", flush=True)


def report_pose_errors(directory: Path, seeds: list[int]) -> None:
    for camera_motion in CAMERA_MOTIONS:
        error_rows = []
        for seed in seeds:
            write_realestate(directory / "reference.txt", generate_cameras(camera_motion, seed))
            comparison = compare(
                write_clip(directory, camera_motion, "none", seed), directory / "reference.txt"
            )
            error_rows.append(
                [comparison.rot_err, comparison.trans_err, comparison.trans_err_normalised]
            )
        median_errors, max_errors = (
            statistic(np.array(error_rows, float), axis=0).round(3)
            for statistic in (np.median, np.max)
        )
        print(
            f"{camera_motion}: RotErr, TransErr, normalised: "
            f"median {median_errors}, worst {max_errors}",
            flush=True,
        )


def report_video_motion(videos: list[str]) -> None:
    for video in videos:
        start_time = time.perf_counter()
        motion = analyse_motion(video)
        fractions = f"camera {motion.camera_share:.2f}, scene {motion.scene_share:.2f}"
        print(
            f"{video}: {motion.kind} ({fractions}), {time.perf_counter() - start_time:.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=("kinds", "errors", "footage"))
    parser.add_argument("videos", nargs="*")
    parser.add_argument("--seeds", type=int, nargs="+", default=[2, 3, 4, 5, 6])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        if arguments.mode == "footage":
            report_video_motion(arguments.videos)
        else:
            {"kinds": report_motion_kinds, "errors": report_pose_errors}[arguments.mode](
                Path(temporary_directory), arguments.seeds
            )
