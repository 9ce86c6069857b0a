"""Streams a sequence into a `Lifter` with periodic snapshots, and compares it with `lift`.

    python -m benchmarks.streaming FRAME_DIRECTORY [--preset fast] [--every 100]

Every eighth frame is withheld and scored, after a gain per channel.
"""

from __future__ import annotations

import argparse
import time

import videolifter
from benchmarks.withheld_frames import FrameSplit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input")
    parser.add_argument("--preset", default="default")
    parser.add_argument("--every", type=int, default=100, help="frames between snapshots")
    parser.add_argument("--no-lift", action="store_true")
    arguments = parser.parse_args()
    frame_split, snapshots, start_time = FrameSplit(arguments.input), [], time.perf_counter()

    lifter = videolifter.Lifter(preset=arguments.preset)
    for frame in frame_split.training.iter_frames():
        lifter.add(frame.pixels, timestamp=frame.index)
        if len(lifter) % arguments.every == 0:
            request_time = time.perf_counter()
            snapshot = lifter.snapshot()
            current_time = time.perf_counter()
            print(
                f"at {current_time - start_time:.1f} s, "
                f"in {current_time - request_time:.1f} s: {snapshot}",
                flush=True,
            )
            snapshots += [snapshot] * (snapshot is not None)
    request_time = time.perf_counter()
    result = lifter.finish()
    current_time = time.perf_counter()
    print(
        f"finished at {current_time - start_time:.1f} s, "
        f"in {current_time - request_time:.1f} s: {result}"
    )

    def format_psnr(result: videolifter.Result) -> str:
        return f"{frame_split.measure_psnr(result, lambda camera: round(camera.timestamp)):.2f} dB"

    print(f"first snapshot {format_psnr(snapshots[0])}, last {format_psnr(snapshots[-1])}")
    print(f"finished {format_psnr(result)}", flush=True)
    if not arguments.no_lift:
        start_time = time.perf_counter()
        result = videolifter.lift(frame_split.training, preset=arguments.preset)
        print(
            f"lift in {time.perf_counter() - start_time:.1f} s: "
            f"{frame_split.measure_psnr(result):.2f} dB"
        )


if __name__ == "__main__":
    main()
