import json
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import ExifTags, Image

from tests.assertions import raises_code
from videolifter import TrackResult, compare
from videolifter.capture import open_frame_source
from videolifter.formats.cameras.colmap import write_model
from videolifter.formats.cameras.transforms_json import write_transforms
from videolifter.geometry import Intrinsics, Rigid
from videolifter.pipeline.inputs.pose_import import read_poses
from videolifter.scene.reconstruction import Observations, SparseReconstruction
from videolifter.synthetic import Room, arc

UPRIGHT = arc(Intrinsics(64, 48, 60, 62, 30, 25), 3)
QUARTER_TURNS = {1: 0, 6: 1, 3: 2, 8: 3}


def get_sensor_camera(camera, orientation):
    """Return the camera whose rendering is the stored image, by rolling `camera`."""
    for _ in range(QUARTER_TURNS[orientation]):
        unrotated = camera.intrinsics
        intrinsics = Intrinsics(
            unrotated.height,
            unrotated.width,
            unrotated.fy,
            unrotated.fx,
            unrotated.cy,
            unrotated.width - unrotated.cx,
        )
        roll = Rigid(np.array([[0.0, 1, 0], [-1, 0, 0], [0, 0, 1]]))
        camera = replace(camera, intrinsics=intrinsics, cam_from_world=roll @ camera.cam_from_world)
    return camera


def write_oriented_images(directory, cameras, orientations):
    directory.mkdir()
    for camera, orientation in zip(cameras, orientations, strict=True):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        Image.fromarray(Room().render(camera).colour).save(directory / camera.name, exif=exif)
    return directory


def build_reconstruction(cameras):
    """Return `cameras` with coloured points, as COLMAP stores them."""
    pixels = Intrinsics.centred(6, 6, 1).compute_pixel_centres().reshape(-1, 2) * 8 + 0.5
    columns, rows = pixels.astype(int).T
    views = [Room().render(camera) for camera in cameras]
    points = [
        camera.unproject(pixels, view.depth[rows, columns])
        for camera, view in zip(cameras, views, strict=True)
    ]
    colours = np.concatenate([view.colour[rows, columns] for view in views])
    observations = [Observations(36 * row + np.arange(36), pixels) for row in range(len(cameras))]
    return SparseReconstruction(
        cameras, observations, np.ones(3), np.concatenate(points), colours, []
    )


def write_poses(directory, pose_format, cameras, image_directory="images"):
    if pose_format == "colmap":
        write_model(directory / "model", build_reconstruction(cameras))
        return directory / "model"
    write_transforms(directory / "transforms.json", cameras, image_directory, "points.ply")
    return directory / "transforms.json"


def assert_upright(cameras):
    points = np.random.default_rng(0).normal(0, 0.3, (10, 3))
    for actual, expected in zip(cameras, UPRIGHT, strict=True):
        assert_allclose(actual.project(points)[0], expected.project(points)[0], atol=1e-6)


@pytest.mark.parametrize("pose_format", ["colmap", "json"])
@pytest.mark.parametrize("orientation", [3, 6, 8])
def test_poses_of_stored_pixels_are_rotated(tmp_path, pose_format, orientation):
    stored_cameras = [get_sensor_camera(camera, orientation) for camera in UPRIGHT]
    image_source = open_frame_source(
        write_oriented_images(tmp_path / "images", stored_cameras, [orientation] * 3)
    )
    difference = next(image_source.iter_frames()).pixels - Room().render(UPRIGHT[0]).colour.astype(
        float
    )
    assert np.abs(difference).mean() < 12  # the fixture's EXIF convention is the reader's
    assert_upright(
        read_poses(write_poses(tmp_path, pose_format, stored_cameras), image_source, print)
    )


@pytest.mark.parametrize("pose_format", ["colmap", "json"])
@pytest.mark.parametrize("orientation", [3, 6])
def test_poses_of_upright_copies_are_not_rotated(tmp_path, pose_format, orientation):
    stored_cameras = [get_sensor_camera(camera, orientation) for camera in UPRIGHT]
    image_source = open_frame_source(
        write_oriented_images(tmp_path / "images", stored_cameras, [orientation] * 3)
    )
    write_oriented_images(tmp_path / "copies", UPRIGHT, [1] * 3)
    assert_upright(
        read_poses(write_poses(tmp_path, pose_format, UPRIGHT, "copies"), image_source, print)
    )


def test_orientation_differs_between_images(tmp_path):
    orientations = [6, 8, 6]
    stored_cameras = list(map(get_sensor_camera, UPRIGHT, orientations))
    image_source = open_frame_source(
        write_oriented_images(tmp_path / "images", stored_cameras, orientations)
    )
    assert_upright(read_poses(write_poses(tmp_path, "json", stored_cameras), image_source, print))


def test_field_of_view_refers_to_stored_width(tmp_path):
    stored_cameras = [get_sensor_camera(camera, 6) for camera in UPRIGHT]
    image_source = open_frame_source(
        write_oriented_images(tmp_path / "images", stored_cameras, [6] * 3)
    )
    path = write_poses(tmp_path, "json", stored_cameras)
    frames = json.loads(path.read_text())["frames"]
    path.write_text(json.dumps({"camera_angle_x": 2 * np.arctan(24 / 60), "frames": frames}))
    assert read_poses(path, image_source, print)[0].intrinsics.fx == pytest.approx(60)


def test_result_poses_are_upright_and_reference_is_rotated(tmp_path):
    stored_cameras = [get_sensor_camera(camera, 3) for camera in UPRIGHT]
    directory = write_oriented_images(tmp_path / "images", stored_cameras, [3] * 3)
    result = TrackResult(build_reconstruction(UPRIGHT), {}, source=directory)
    result.save(tmp_path / "result")
    assert_upright(read_poses(tmp_path / "result", open_frame_source(directory), print))
    assert compare(result, write_poses(tmp_path, "colmap", stored_cameras)).rot_err < 1e-6


def test_mirrored_images_are_rejected(tmp_path):
    image_source = open_frame_source(write_oriented_images(tmp_path / "images", UPRIGHT, [2] * 3))
    with raises_code("invalid_poses", match="mirrors it"):
        read_poses(write_poses(tmp_path, "colmap", UPRIGHT), image_source, print)
