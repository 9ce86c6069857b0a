"""Times `videolifter reconstruct` by stage, and scores each result with an independent script.

    python -m benchmarks.scenes DATA SCORER [--sequences fox road] [reconstruct's options]

A sequence is a directory with `images/`. SCORER is a script whose `split SEQUENCE DIR` copies out
the frames to train on, and whose `score SEQUENCE RESULT` prints its metrics as JSON. A `--peer`
script is run as `PEER FRAMES POSES RESULT`, with VideoLifter's result as POSES.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple


class Measurement(NamedTuple):
    label: str
    result_directory: Path
    seconds: float
    peak_gigabytes: float


def measure_process(label: str, result_directory: Path, *arguments: object) -> Measurement:
    """Run Python with `arguments`, and return the whole process's time and peak memory."""
    start_time = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, exit_status, resource_usage = os.wait4(process.pid, 0)
    if exit_status:
        raise SystemExit(f"{label} failed with wait status {exit_status}.")
    seconds = time.perf_counter() - start_time
    return Measurement(label, result_directory, seconds, resource_usage.ru_maxrss * 1024 / 1e9)


def benchmark_sequence(
    name: str, arguments: argparse.Namespace, options: list[str], temporary_directory: Path
) -> None:
    sequence_directory, frame_directory = arguments.data / name, temporary_directory / "frames"
    output_directory = (arguments.keep or temporary_directory) / name

    def run_scorer(subcommand: str, *scorer_arguments: object) -> bytes:
        command = (
            arguments.scorer_python,
            arguments.scorer,
            subcommand,
            sequence_directory,
            *scorer_arguments,
        )
        return subprocess.check_output(list(map(str, command)))

    def format_scores(measurement: Measurement) -> str:
        directory = measurement.result_directory
        scorer_arguments = (
            directory,
            "--picture",
            f"{directory}.png",
            *arguments.scorer_options.split(),
        )
        scores = json.loads(run_scorer("score", *scorer_arguments))
        details = [scores]
        if (report_path := directory / "report.json").exists():
            details += map(json.loads(report_path.read_text()).get, ("seconds", "details"))
        return "\n    ".join([
            f"{measurement.label}: {scores['psnr']:.2f} dB in {measurement.seconds:.1f} s "
            f"and {measurement.peak_gigabytes:.2f} GB",
            *(", ".join(f"{key} {value}" for key, value in row.items()) for row in details),
        ])  # fmt: skip

    run_scorer("split", frame_directory)
    reconstruct_arguments = (
        "-m",
        "videolifter",
        "reconstruct",
        frame_directory,
        "-q",
        "-o",
        output_directory,
        "--overwrite",
    )
    measurements = [measure_process(name, output_directory, *reconstruct_arguments, *options)]
    if arguments.peer:
        peer_output_directory = output_directory.with_name(f"{name}-peer")
        peer_arguments = arguments.peer, frame_directory, output_directory, peer_output_directory
        measurements.append(
            measure_process(
                f"{name} by {arguments.peer.name}", peer_output_directory, *peer_arguments
            )
        )
    with ThreadPoolExecutor() as pool:
        print(*pool.map(format_scores, measurements), sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("data", type=Path)
    parser.add_argument("scorer", type=Path)
    parser.add_argument("--sequences", nargs="+")
    parser.add_argument("--scorer-options", default="", help="As in --scorer-options='--lpips'.")
    parser.add_argument("--scorer-python", default=sys.executable, help="The scorer's interpreter.")
    parser.add_argument("--peer", type=Path, help="A trainer to time and score on the same poses.")
    parser.add_argument("--keep", type=Path, help="A directory for the results and their images.")
    arguments, options = parser.parse_known_args()

    all_names = sorted(images.parent.name for images in arguments.data.glob("*/images"))
    for name in arguments.sequences or all_names:
        with tempfile.TemporaryDirectory() as temporary_directory:
            benchmark_sequence(name, arguments, options, Path(temporary_directory))


if __name__ == "__main__":
    main()
