import cv2
import numpy as np
import pytest

from videolifter.geometry import Intrinsics
from videolifter.synthetic.gallery import Gallery, walk

CAMERAS = walk(Intrinsics.centred(320, 240, focal=280), 560)


def test_walk_has_expected_mean_speed():
    step_lengths = np.linalg.norm(np.diff([camera.centre for camera in CAMERAS], axis=0), axis=1)
    assert 30 * step_lengths.mean() == pytest.approx(2, abs=0.1)


def test_textures_differ_between_path_periods():
    early_image, late_image = (Gallery().render(CAMERAS[index]) for index in (50, 550))
    assert np.abs(early_image.astype(int) - late_image).mean() > 20
    # A black pixel would be a ray that intersects no surface.
    assert early_image.max(2).min() > 0 and late_image.max(2).min() > 0


def test_frames_satisfy_epipolar_constraint():
    source_camera, target_camera = CAMERAS[50], CAMERAS[52]
    source_image, target_image = (
        cv2.cvtColor(Gallery().render(camera), cv2.COLOR_RGB2GRAY)
        for camera in (source_camera, target_camera)
    )
    corners = cv2.goodFeaturesToTrack(source_image, 200, 0.05, 8)
    tracked_corners = cv2.calcOpticalFlowPyrLK(
        source_image, target_image, corners, None, winSize=(9, 9)
    )[0]
    rays = [
        camera.unproject(pixels[:, 0] + 0.5, np.ones(len(pixels))) - camera.centre
        for camera, pixels in ((source_camera, corners), (target_camera, tracked_corners))
    ]
    normals = np.cross(rays[0], target_camera.centre - source_camera.centre)
    epipolar_errors = (normals * rays[1]).sum(1) / np.linalg.norm(normals, axis=1)
    assert np.median(np.abs(epipolar_errors)) * source_camera.intrinsics.fx < 0.15
