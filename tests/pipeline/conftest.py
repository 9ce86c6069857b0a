import numpy as np
import pytest

import videolifter
from tests.presets import shorten_presets
from videolifter.evaluation.metrics.image import compute_psnr_after_gains
from videolifter.geometry import Intrinsics
from videolifter.synthetic import Room, arc
from videolifter.synthetic.gallery import Gallery, walk


@pytest.fixture(scope="package", autouse=True)
def short_preset():
    with shorten_presets(["fast"], step_count=300, seed_count=1500, max_gaussians=8000):
        yield


@pytest.fixture(scope="package")
def cameras():
    return arc(Intrinsics.centred(192, 144, focal=170), 28, degrees=80)


@pytest.fixture(scope="package")
def frames(cameras):
    frames = np.stack([Room().render(camera).colour for camera in cameras])
    frames.flags.writeable = False
    return frames


@pytest.fixture(scope="package")
def measure_psnr():
    def compute_mean_psnr(result, frames, cameras=None):
        pairs = zip(cameras or result.cameras, frames, strict=True)
        return np.mean(
            [compute_psnr_after_gains(result.render(camera), frame) for camera, frame in pairs]
        )

    return compute_mean_psnr


@pytest.fixture(scope="package")
def reference_result(short_preset, frames):
    """Return the result of one uninterrupted `lift` of all frames."""
    return videolifter.lift(frames, preset="fast", device="cpu")


@pytest.fixture(scope="package")
def walk_frames():
    return list(map(Gallery().render, walk(Intrinsics.centred(160, 120, 140), 330)[::5]))


@pytest.fixture(scope="package")
def walk_result(short_preset, walk_frames):
    """Return the result of `walk_frames`, trained as one chunk."""
    return videolifter.lift(walk_frames, preset="fast", device="cpu")
