"""The pose search for withheld frames."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from videolifter import Gaussians
from videolifter.capture import open_frame_source
from videolifter.evaluation.localisation import FrameLocator
from videolifter.splatting import render_image
from videolifter.splatting.gaussians import SH_C0
from videolifter.synthetic import Room


@pytest.fixture(scope="module")
def gaussians(small_cameras):
    """One opaque Gaussian for each pixel of frame 2."""
    camera = small_cameras[2]
    colours, depths = Room().render(camera)
    fields = (
        camera.unproject(camera.intrinsics.compute_pixel_centres(), depths).reshape(-1, 3),
        np.log(0.5 * depths / camera.intrinsics.fx).reshape(-1, 1).repeat(3, 1),
        np.ones((depths.size, 4)),
        np.full(depths.size, 4),
        (colours.reshape(-1, 1, 3) / 255 - 0.5) / SH_C0,
    )
    return Gaussians(*(torch.tensor(field, dtype=torch.float32) for field in fields))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("hidden_columns", [55, 96])
def test_pose_ignores_masked_pixels(gaussians, small_cameras, hidden_columns):
    pixels = render_image(gaussians, small_cameras[2]).copy()
    mask = np.full(pixels.shape[:2], 255, np.uint8)
    pixels[:, :hidden_columns] = mask[:, :hidden_columns] = 0
    [frame] = open_frame_source(np.stack([pixels] * 3)).iter_frames(indices=[2])
    locator = FrameLocator(gaussians, [small_cameras[1], small_cameras[3]])
    camera = locator.locate_frame(replace(frame, mask=mask))
    max_error = 0.005 if mask.any() else 0.05  # with nothing visible, the pose is interpolated
    assert np.linalg.norm(camera.centre - small_cameras[2].centre) < max_error
