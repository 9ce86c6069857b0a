"""Scene building with unusual cameras and exposures."""

from dataclasses import replace

import numpy as np
import pytest

from tests.assertions import raises_code
from videolifter.capture import open_frame_source
from videolifter.config import Config
from videolifter.geometry import Rigid, Similarity
from videolifter.lifting import SceneBuilder
from videolifter.progress import Progress
from videolifter.scene.reconstruction import Observations, SparseReconstruction
from videolifter.synthetic import Room


@pytest.fixture
def reconstruction(small_cameras):
    camera, grid = small_cameras[2], np.s_[4::8, 4::8]
    pixels, depths = (
        camera.intrinsics.compute_pixel_centres()[grid],
        Room().render(camera).depth[grid],
    )
    points = camera.unproject(pixels, depths).reshape(-1, 3)
    observations = [
        Observations(np.arange(len(points)), camera.project(points)[0]) for camera in small_cameras
    ]
    return SparseReconstruction(
        small_cameras, observations, np.ones(6), points, np.zeros_like(points), []
    )


def lift_frames(frames, reconstruction):
    return SceneBuilder(Config(preset="fast"), Progress()).build_scene(
        open_frame_source(frames), reconstruction
    )


def test_trackless_frames_use_projected_points_or_are_skipped(small_frames, reconstruction):
    empty_observations, cameras = (
        Observations(np.zeros(0, int), np.zeros((0, 2))),
        list(reconstruction.cameras),
    )
    reversed_pose = Rigid(np.diag([-1.0, 1, -1])) @ cameras[5].cam_from_world
    cameras[5] = replace(cameras[5], cam_from_world=reversed_pose)
    observations = [*reconstruction.observations[:4], empty_observations, empty_observations]
    scene = lift_frames(
        small_frames, replace(reconstruction, cameras=cameras, observations=observations)
    )
    assert scene.frames_used == [0, 1, 2, 3, 4] and len(scene.reconstruction.cameras) == 6
    assert scene.gaussians.means.isfinite().all()


def test_exposure_gains_match_frame_brightness(small_frames, reconstruction):
    frames = small_frames.copy()
    frames[3] = 0.7 * frames[3]
    gains = lift_frames(frames, reconstruction).gains
    assert list(gains) == list(range(6))
    assert np.divide(gains[3], gains[2]) == pytest.approx(0.7, abs=0.1)


def test_map_coordinates_are_rejected(small_frames, reconstruction):
    offset = Similarity(translation=np.array([5e5, 0, 4e6]))
    cameras = [
        replace(camera, cam_from_world=offset.transform_pose(camera.cam_from_world))
        for camera in reconstruction.cameras
    ]
    points = offset.transform_points(reconstruction.points)
    with raises_code("invalid_poses", match="too far from their origin"):
        lift_frames(small_frames, replace(reconstruction, cameras=cameras, points=points))
