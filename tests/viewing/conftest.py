import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from videolifter import Gaussians, Intrinsics, Result, load
from videolifter.capture import open_frame_source
from videolifter.capture.thumbnails import encode_jpeg
from videolifter.formats.video import write_video
from videolifter.scene.reconstruction import Observations, SparseReconstruction, UnposedFrame
from videolifter.splatting.gaussians import SH_C0
from videolifter.synthetic import Room, arc

TEST_DIRECTORY = Path(__file__).parent


def require_dependency(value, description):
    """Return `value`. If it is false, skip the test, or fail it in CI."""
    if not value:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {description}")
    return value


@pytest.fixture(scope="session")
def compute_psnr():
    def compute_image_psnr(actual, expected):
        return 10 * np.log10(255**2 / (np.square(actual - expected.astype(float)).mean() + 1e-9))

    return compute_image_psnr


@pytest.fixture(scope="session")
def run_node():
    require_dependency(
        shutil.which("node") and (TEST_DIRECTORY / "node_modules").is_dir(),
        "Node; then run scripts/test",
    )

    def run_process(*arguments):
        process = subprocess.run(
            ["node", *arguments], cwd=TEST_DIRECTORY, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stderr
        return process.stdout

    return run_process


@pytest.fixture(scope="session")
def library_cache(pytestconfig, tmp_path_factory):
    require_dependency(shutil.which("npm"), "npm, to fetch the viewer's libraries")
    if not hasattr(pytestconfig, "cache"):  # under `-p no:cacheprovider`
        return tmp_path_factory.mktemp("libraries")
    return pytestconfig.cache.mkdir("libraries")


@pytest.fixture
def cached_libraries(library_cache, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(library_cache))


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    executable_names = ("chromium", "chromium-browser", "google-chrome")
    executable = require_dependency(
        next(filter(None, map(shutil.which, executable_names)), None), "Chromium on the PATH"
    )
    flags = ["--enable-unsafe-swiftshader", "--disable-background-networking", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=flags)


@pytest.fixture(scope="session")
def result_directory(tmp_path_factory):
    """Return a saved room result with degree-3 SH and lens distortion. Frame 5 is unposed."""
    root_directory, rng = tmp_path_factory.mktemp("50% 日本語"), np.random.default_rng(0)
    intrinsics = Intrinsics.centred(128, 96, focal=115, k1=-0.08)
    cameras = [
        replace(camera, timestamp=camera.index / 24) for camera in arc(intrinsics, 12, degrees=40)
    ]
    views = [Room().render(camera) for camera in cameras]
    write_video(root_directory / "walk.mp4", [view.colour for view in views], (128, 96), 24)
    pixels = intrinsics.compute_pixel_centres().reshape(-1, 2)
    points, colours, depths = [], [], []
    for index in (0, 6, 11):
        pixel_indices = rng.permutation(len(pixels))[:3000]
        depths.append(views[index].depth.ravel()[pixel_indices])
        points.append(cameras[index].unproject(pixels[pixel_indices], depths[-1]))
        colours.append(views[index].colour.reshape(-1, 3)[pixel_indices])
    points, colours, depths = map(np.concatenate, (points, colours, depths))
    harmonics = rng.laplace(0, 0.05, (len(points), 16, 3))
    harmonics[:, 0] = (colours / 255 - 0.5) / SH_C0
    gaussian_parameters = (
        points + rng.normal(0, 0.01, points.shape),
        np.log(1.2 * depths / intrinsics.fx)[:, None] + rng.normal(0, 0.5, points.shape),
        rng.normal(size=(len(points), 4)),
        rng.normal(1, 1, len(points)),
        harmonics,
    )
    gaussians = Gaussians(
        *(torch.tensor(parameter, dtype=torch.float32) for parameter in gaussian_parameters)
    )

    unposed_camera, observations = cameras.pop(5), []
    points, colours = points[::15], colours[::15]
    for camera in cameras:
        projections = camera.project(points)[0]
        point_ids = np.flatnonzero(((projections > 0) & (projections < (128, 96))).all(1))[
            : 12 if camera.index == 9 else None
        ]
        observations.append(Observations(point_ids, projections[point_ids]))
    unposed_frames = [
        UnposedFrame(5, unposed_camera.name, unposed_camera.timestamp, "too <b>blurred</b>")
    ]
    reconstruction = SparseReconstruction(
        cameras, observations, np.ones(11), points, colours, unposed_frames
    )
    frames = open_frame_source(root_directory / "walk.mp4").iter_frames(indices=[0, 5, 8])
    thumbnails = {frame.index: encode_jpeg(frame.pixels) for frame in frames}
    report = {"seconds": {"polish": 12.5}, "total_seconds": 14.0}
    Result(
        reconstruction, report, gaussians, source=root_directory / "walk.mp4", thumbnails=thumbnails
    ).save(root_directory / "scene")
    return root_directory / "scene"


@pytest.fixture(scope="session")
def scene(result_directory):
    return load(result_directory)
