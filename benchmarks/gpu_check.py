"""Runs every check that needs a GPU.

    python -m benchmarks.gpu_check [--shared DIRECTORY] [--scorer-python PYTHON]

The kernel checks need torch, numpy and this checkout, which need not be installed. They also use
pytest, gsplat and compute-sanitizer if they are installed. The last stage reconstructs a real scene
and compares it with gsplat's trainer, so it needs VideoLifter's other libraries too. Each stage is
a separate process, which isolates its faults.
"""

from __future__ import annotations

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
KERNEL_CHECK_SECONDS = 460
BENCHMARK_RESERVE_SECONDS = 110
SCENE_SECONDS = 600

PYTHON = sys.executable
SELF_CHECK_SCRIPT = """
from videolifter.diagnostics.doctor import check_gpus
check_results = list(check_gpus(with_gsplat=False))
print(*check_results, sep="\\n")
raise SystemExit(any(result.has_failed for result in check_results))
"""
SELF_CHECK = [PYTHON, "-c", SELF_CHECK_SCRIPT]
BUILD_GSPLAT = ["nice", PYTHON, "-c", "from gsplat.cuda._backend import _C; assert _C"]
BUILD_CPU_KERNELS = [PYTHON, "setup.py", "--quiet", "build_ext", "--inplace"]
# Torch probes the driver with calls that are expected to fail.
SANITIZER = ["compute-sanitizer", "--report-api-errors", "no", "--error-exitcode", "1", "--tool"]
# The top conftest needs the video libraries, and these tests do not.
PYTEST = [PYTHON, "-m", "pytest", "--confcutdir=tests/gpu", "tests/gpu", "tests/splatting", "-qk"]


class StageRunner(ExitStack):
    """Runs commands against one deadline, and kills the remaining processes on exit."""

    def __init__(self, timeout_seconds: float, **environment: str) -> None:
        super().__init__()
        self._deadline, self._environment = time.monotonic() + timeout_seconds, environment
        self.outcomes: dict[str, str] = {}

    def start_process(self, command: list[str], **environment: str) -> subprocess.Popen:
        environment = {**self._environment, **os.environ, "PYTHONUNBUFFERED": "1", **environment}
        process = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True)
        self.callback(_kill_process, process)
        return process

    def wait_for_stage(
        self, name: str, process: subprocess.Popen, timeout: float, reserved_seconds: float = 0
    ) -> bool:
        """Wait at most `timeout` seconds, and stop `reserved_seconds` before the deadline."""
        print(f"\n== {name}", flush=True)
        try:
            exit_status = process.wait(
                min(timeout, self._deadline - reserved_seconds - time.monotonic())
            )
            self.outcomes[name] = "FAILED" if exit_status else "passed"
        except subprocess.TimeoutExpired:
            _kill_process(process)
            self.outcomes[name] = "FAILED: timeout"
        return self.outcomes[name] == "passed"

    def run_stage(self, name: str, command: list[str], timeout: float) -> bool:
        return self.wait_for_stage(name, self.start_process(command), timeout)

    def check_installed(self, name: str, is_installed: object) -> bool:
        if not is_installed:
            self.outcomes[name] = "skipped: not installed"
        return bool(is_installed)


def _kill_process(process: subprocess.Popen) -> None:
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_sanitizers(stages: StageRunner) -> None:
    if not stages.check_installed("compute-sanitizer", shutil.which("compute-sanitizer")):
        return
    # Without torch's cache, each buffer is an allocation whose bounds are checked.
    processes = {
        tool: stages.start_process(
            [*SANITIZER, tool, *SELF_CHECK], PYTORCH_NO_CUDA_MEMORY_CACHING="1"
        )
        for tool in ("memcheck", "racecheck", "synccheck")
    }
    for tool, process in processes.items():
        stages.wait_for_stage(tool, process, 90, BENCHMARK_RESERVE_SECONDS)


def check_kernels(stages: StageRunner) -> None:
    # Both builds run in parallel with the checks, and end before the benchmark starts.
    gsplat_build = (
        stages.start_process(BUILD_GSPLAT)
        if stages.check_installed("gsplat", find_spec("gsplat"))
        else None
    )
    has_pytest = stages.check_installed("pytest", find_spec("pytest"))
    is_built = any(ROOT.glob("videolifter/splatting/_kernels_*.so"))
    cpu_kernel_build = (
        stages.start_process(BUILD_CPU_KERNELS) if has_pytest and not is_built else None
    )

    if not stages.run_stage("self-check", SELF_CHECK, 90):
        return run_sanitizers(stages)
    stages.run_stage("fragments to merge", [PYTHON, "-m", "benchmarks.gpu_fragments"], 60)
    if cpu_kernel_build:
        stages.wait_for_stage("building the CPU kernels to compare with", cpu_kernel_build, 90)
    if has_pytest:
        stages.run_stage("tests", [*PYTEST, "cuda and not gsplat"], 120)
    run_sanitizers(stages)

    has_gsplat = gsplat_build and stages.wait_for_stage(
        "building gsplat", gsplat_build, KERNEL_CHECK_SECONDS, BENCHMARK_RESERVE_SECONDS
    )
    options = [] if has_gsplat else ["--alone"]
    stages.run_stage(
        "benchmark", [PYTHON, "-m", "benchmarks.gpu_step", *options], KERNEL_CHECK_SECONDS
    )
    if has_gsplat and has_pytest:
        stages.run_stage("tests of the gsplat back end", [*PYTEST, "cuda and gsplat"], 60)


def run_scene_stage(
    stages: StageRunner, shared_directory: Path, sequence: str, scorer_python: str
) -> None:
    """Print the seconds of each stage of a reconstruction, and its and gsplat's scores."""
    data_directory, scorer_directory = shared_directory / "data", shared_directory / "referee"
    if not (data_directory / sequence).is_dir():
        stages.outcomes["scene"] = f"skipped: {data_directory / sequence} does not exist"
        return
    command = [
        PYTHON,
        "-m",
        "benchmarks.scenes",
        data_directory,
        scorer_directory / "referee.py",
        "--device",
        "cuda",
    ]
    command += [
        "--sequences",
        sequence,
        "--scorer-python",
        scorer_python,
        "--scorer-options=--most 8",
    ]
    if stages.check_installed("gsplat", find_spec("gsplat")):
        command += ["--peer", scorer_directory / "gsplat_peer.py"]
    stages.wait_for_stage("scene", stages.start_process(list(map(str, command))), SCENE_SECONDS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--shared", type=Path, default=ROOT.parent / "shared", help="Holds data/ and referee/."
    )
    parser.add_argument("--sequence", default="garden")
    parser.add_argument("--scorer-python", default=PYTHON, help="The scorer's interpreter.")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} finds no GPU; these checks need one.")
    # One thread per core would contend with the concurrent builds.
    with StageRunner(KERNEL_CHECK_SECONDS, OMP_NUM_THREADS="4") as kernel_stages:
        check_kernels(kernel_stages)
    with StageRunner(SCENE_SECONDS) as scene_stages:
        if kernel_stages.outcomes["self-check"] == "passed":
            run_scene_stage(
                scene_stages,
                arguments.shared.resolve(),
                arguments.sequence,
                arguments.scorer_python,
            )
    outcomes = kernel_stages.outcomes | scene_stages.outcomes
    print("\n== summary", *(f"{name}: {outcome}" for name, outcome in outcomes.items()), sep="\n")
    return any(outcome.startswith("FAILED") for outcome in outcomes.values())


if __name__ == "__main__":
    raise SystemExit(main())
