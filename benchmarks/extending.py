"""Reconstructs the first half of a sequence, extends it, and compares that with one full run.

    python -m benchmarks.extending FRAME_DIRECTORY [--preset fast]

Every eighth frame is withheld and scored, after a gain per channel.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable

import videolifter
from benchmarks.withheld_frames import FrameSplit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input")
    parser.add_argument("--preset", default="default")
    arguments = parser.parse_args()
    frame_split, preset = FrameSplit(arguments.input), arguments.preset
    middle_index, frame_count = len(frame_split.indices) // 2, len(frame_split.indices)

    def run_timed_reconstruction(
        name: str, create_result: Callable[[], videolifter.Result]
    ) -> videolifter.Result:
        start_time = time.perf_counter()
        result = create_result()
        seconds = time.perf_counter() - start_time
        print(
            f"{name}: {frame_split.measure_psnr(result):.2f} dB in {seconds:.1f} s, {result}",
            flush=True,
        )
        return result

    first_half_result = run_timed_reconstruction(
        "first half",
        lambda: videolifter.lift(
            frame_split.select_training_frames(0, middle_index), preset=preset
        ),
    )
    run_timed_reconstruction(
        "extended",
        lambda: videolifter.extend(
            first_half_result, frame_split.select_training_frames(middle_index, frame_count)
        ),
    )
    run_timed_reconstruction(
        "full run", lambda: videolifter.lift(frame_split.training, preset=preset)
    )


if __name__ == "__main__":
    main()
