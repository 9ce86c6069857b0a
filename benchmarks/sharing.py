"""Measures the size and the PSNR loss of the compact splat formats.

    python -m benchmarks.sharing DIR

It decodes with splat-transform, which scripts/test installs, and needs the result's input.
"""

from __future__ import annotations

import argparse
import math
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from videolifter import Result, export, load
from videolifter.capture import open_frame_source
from videolifter.formats.splats.ply import read_ply
from videolifter.scene.result import require_scene

SPLAT_TRANSFORM_PATH = Path(__file__).parents[1] / "tests/viewing/node_modules/.bin/splat-transform"
VIEW_COUNT = 10


def measure_quality(result: Result, directory: Path) -> None:
    """Print each format's PSNR loss. Exposure is fitted first, or its error would dominate."""
    cameras = result.cameras[:: math.ceil(len(result.cameras) / VIEW_COUNT)]
    frames = [
        frame.pixels
        for frame in open_frame_source(result.source).iter_frames(
            None, [camera.index for camera in cameras]
        )
    ]
    renderings = [result.render(camera).astype(float) for camera in cameras]
    gains = [
        (rendering * target).sum((0, 1)) / (rendering * rendering).sum((0, 1))
        for rendering, target in zip(renderings, frames, strict=True)
    ]

    def compute_psnr(scene: Result) -> float:
        errors = (
            scene.render(camera) * gain - frame
            for camera, gain, frame in zip(cameras, gains, frames, strict=True)
        )
        return float(np.mean([10 * np.log10(255**2 / np.square(error).mean()) for error in errors]))

    export(result, directory / "a.ply")
    baseline_psnr = compute_psnr(result)
    print(f"{result}: {baseline_psnr:.2f} dB")
    for format_name in ("spz", "sog", "splat"):
        path = directory / f"a.{format_name}"
        export(result, path, up="none")
        subprocess.run(
            [SPLAT_TRANSFORM_PATH, "-q", "-w", path, directory / "decoded.ply"], check=True
        )
        psnr_loss = baseline_psnr - compute_psnr(
            replace(result, gaussians=read_ply(directory / "decoded.ply"))
        )
        compression_ratio = (directory / "a.ply").stat().st_size / path.stat().st_size
        print(f"  {format_name}: {compression_ratio:.1f} times smaller, {psnr_loss:.2f} dB lost")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("result", type=Path)
    result = require_scene(load(parser.parse_args().result))
    with tempfile.TemporaryDirectory() as directory:
        measure_quality(result, Path(directory))


if __name__ == "__main__":
    main()
