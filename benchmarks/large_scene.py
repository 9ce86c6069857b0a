"""Measures the CPU seconds and peak memory of each operation on a scene of many Gaussians.

    OMP_NUM_THREADS=1 python -m benchmarks.large_scene DIR --count 2000000

The result's own Gaussians are dropped or split until there are `--count`. Each operation runs in
its own process. Memory is read from /proc, so this needs Linux. `view` and `page` need Chromium,
and `page` opens the file that `html` wrote.
"""

from __future__ import annotations

import argparse
import math
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from videolifter import Gaussians, Result, Viewer, export, film, load
from videolifter.progress import ignore_event
from videolifter.scene.result import require_scene
from videolifter.splatting.gaussians import convert_quats_to_matrices
from videolifter.support.processes import run_isolated

EXPORT_SUFFIXES = "ply", "glb", "splat", "spz", "sog", "html"
OPERATIONS = "save", "load", *EXPORT_SUFFIXES, "render", "view", "page"
RENDER_SIZE, FRAME_COUNT = (960, 540), 10
BROWSER_TIMEOUT_MILLISECONDS = 600_000


def resample_gaussians(gaussians: Gaussians, target_count: int) -> Gaussians:
    """Return `target_count` Gaussians. Children lie inside their parent and divide its area."""
    torch.manual_seed(0)
    parent_indices = torch.randperm(max(target_count, len(gaussians)))[:target_count]
    children = gaussians[(parent_indices % len(gaussians)).sort()[0]].convert_to_degree(3)
    area_fraction = min(1.0, len(gaussians) / target_count)
    offsets = (
        torch.randn(target_count, 3) * children.log_scales.exp() * math.sqrt(1 - area_fraction)
    )
    return Gaussians(
        children.means
        + (convert_quats_to_matrices(children.quats_wxyz) @ offsets[..., None])[..., 0],
        children.log_scales + 0.5 * math.log(area_fraction),
        children.quats_wxyz,
        children.opacity_logits,
        children.harmonics.add_(torch.randn_like(children.harmonics), alpha=0.02),
    )


def read_peak_memory_gb(process_id: int) -> float:
    status = Path(f"/proc/{process_id}/status").read_text()
    return sum(map(int, re.findall(r"VmHWM:\s*(\d+)", status))) * 1024 / 1e9


@contextmanager
def measure_process(label: str) -> Iterator[None]:
    """Print the CPU seconds and the peak resident memory of this process inside the block."""
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM to the current resident size
    initial_gb, start_seconds = read_peak_memory_gb(os.getpid()), time.process_time()
    yield
    seconds, peak_gb = time.process_time() - start_seconds, read_peak_memory_gb(os.getpid())
    print(f"{label}: {seconds:.1f} CPU s, peak {peak_gb:.2f} GB (+{peak_gb - initial_gb:.2f})")


def open_in_browser(url: str, screenshot_path: Path | None) -> None:
    """Print headless Chromium's costs to load `url`, and to render any `screenshot_path`."""
    from playwright.sync_api import sync_playwright

    executable = shutil.which("chromium") or shutil.which("google-chrome")
    flags = ["--enable-unsafe-swiftshader", "--disable-background-networking"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=flags)
        session = browser.new_browser_cdp_session()
        page = browser.new_page(viewport={"width": RENDER_SIZE[0], "height": RENDER_SIZE[1]})
        page.set_default_timeout(BROWSER_TIMEOUT_MILLISECONDS)

        def print_costs(label: str) -> None:
            costs = []
            for process in session.send("SystemInfo.getProcessInfo")["processInfo"]:
                with suppress(OSError):  # the process has exited
                    if process["type"] in ("renderer", "GPU") and process["cpuTime"] > 0.5:
                        peak_gb = read_peak_memory_gb(process["id"])
                        costs.append(
                            f"{process['type']} {process['cpuTime']:.1f} CPU s, {peak_gb:.2f} GB"
                        )
            print(f"  {label}: {'; '.join(costs)}", flush=True)

        page.goto(url)
        page.wait_for_selector("body:not([data-state=loading])")
        if page.get_attribute("body", "data-state") == "failed":
            raise RuntimeError(page.inner_text("#status"))
        print_costs(f"{page.evaluate('viewer.mesh.splats.getNumSplats()'):,} Gaussians loaded")
        if screenshot_path:
            page.wait_for_selector("body[data-state=rendered]")
            page.screenshot(path=screenshot_path)
            print_costs("rendered")


def view_result(result: Result, screenshot_path: Path) -> None:
    with Viewer() as viewer:
        viewer.show(result)
        open_in_browser(viewer.url, screenshot_path)


def measure_operation(operation: str, directory: Path, _callback: object) -> None:
    """Measure `operation` on the result in `directory`/result, and write its output beside that."""
    if operation == "page":
        open_in_browser((directory / "scene.html").as_uri(), None)  # it renders as `view` does
        return
    load_result = partial(load, directory / "result")
    function: Callable[[], object] = load_result
    if operation != "load":
        result = require_scene(load_result())
        functions: dict[str, Callable[[], object]] = {
            "save": partial(result.save, directory / "saved"),
            "render": partial(
                film, result, directory / "scene.mp4", size=RENDER_SIZE, seconds=FRAME_COUNT,
                fps=1, overwrite=True,
            ),
            "view": partial(view_result, result, directory / "view.png"),
        }  # fmt: skip
        export_result = partial(export, result, directory / f"scene.{operation}", overwrite=True)
        function = functions.get(operation, export_result)
    with measure_process(operation):
        function()
    if operation in EXPORT_SUFFIXES:
        print(f"  {(directory / f'scene.{operation}').stat().st_size / 1e6:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("result", type=Path)
    parser.add_argument("--count", type=int, default=2_000_000)
    parser.add_argument("--operations", choices=OPERATIONS, nargs="*", default=OPERATIONS)
    parser.add_argument("--output", type=Path, help="Keep the files here, and reuse its scene.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = (arguments.output or Path(temporary_directory)).absolute()
        if not (directory / "result").is_dir():
            result = require_scene(load(arguments.result))
            gaussians = resample_gaussians(result.gaussians, arguments.count)
            replace(result, gaussians=gaussians).save(directory / "result")
            del result, gaussians
        for operation in arguments.operations:
            run_isolated(partial(measure_operation, operation, directory), ignore_event)


if __name__ == "__main__":
    main()
