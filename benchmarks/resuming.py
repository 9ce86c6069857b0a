"""Kills `videolifter reconstruct` at random times, and compares it with an uninterrupted run.

    python -m benchmarks.resuming INPUT [--preset fast] [--kills 10]

A kill costs at most the time since the newest checkpoint, plus the restart time.
"""

from __future__ import annotations

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from videolifter.formats.result_directory import SCENE_FILE
from videolifter.support.staging import CHECKPOINT_DIRECTORY_NAME


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input")
    parser.add_argument("--preset", default="default")
    parser.add_argument("--kills", type=int, default=10)
    arguments, rng = parser.parse_args(), random.Random(0)
    command = [sys.executable, "-m", "videolifter", "reconstruct", arguments.input, "-q"]
    command += ["--preset", arguments.preset, "-o"]

    with tempfile.TemporaryDirectory() as temporary_directory:
        uninterrupted_directory, interrupted_directory = (
            Path(temporary_directory, "uninterrupted"),
            Path(temporary_directory, "interrupted"),
        )
        start_time = time.time()
        subprocess.run([*command, uninterrupted_directory], check=True)
        baseline_seconds = time.time() - start_time
        start_time, kill_count = time.time(), 0
        while kill_count < arguments.kills:
            attempt_start_time, timeout = (
                time.time(),
                rng.uniform(2, 6 + 2 * baseline_seconds / arguments.kills),
            )
            try:
                subprocess.run([*command, interrupted_directory], check=True, timeout=timeout)
                break
            except subprocess.TimeoutExpired:  # which sends SIGKILL
                kill_count += 1
            paths = interrupted_directory.glob(f"{CHECKPOINT_DIRECTORY_NAME}/*/*.npz")
            checkpoints = [(path.stat().st_mtime, path.stem) for path in paths]
            newest_time, checkpoint_name = max(checkpoints, default=(0, "nothing"))
            unsaved_seconds = time.time() - max(newest_time, attempt_start_time)
            print(
                f"killed after {timeout:.1f} s, {unsaved_seconds:.1f} s of it unsaved; "
                f"newest: {checkpoint_name}"
            )
        else:
            subprocess.run([*command, interrupted_directory], check=True)
        overhead_seconds = (time.time() - start_time - baseline_seconds) / max(1, kill_count)
        is_identical = (interrupted_directory / SCENE_FILE).read_bytes() == (
            uninterrupted_directory / SCENE_FILE
        ).read_bytes()
        print(
            f"uninterrupted {baseline_seconds:.1f} s; "
            f"each of {kill_count} kills added {overhead_seconds:.1f} s on average"
        )
        print(f"the scenes are {'the same, byte for byte' if is_identical else 'DIFFERENT'}")


if __name__ == "__main__":
    main()
