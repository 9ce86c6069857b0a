"""A result that was extended with a video of different intrinsics and size, with black bars."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pycolmap
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from tests.assertions import raises_code
from videolifter import Camera, Intrinsics, Result, export, film, load
from videolifter.capture import open_frame_source
from videolifter.capture.bars import CropBox
from videolifter.capture.thumbnails import encode_jpeg
from videolifter.formats.cameras.discovery import read_cameras
from videolifter.formats.cameras.realestate import read_realestate
from videolifter.formats.video import write_video
from videolifter.pipeline.extension import append_input
from videolifter.pipeline.inputs.pose_import import read_poses
from videolifter.rendering.trajectories import create_capture_trajectory
from videolifter.scene.reconstruction import Observations, SparseReconstruction
from videolifter.synthetic import Room, arc, orbit
from videolifter.viewer.page import describe_cameras

CROP_BOX, FRAME_SIZE = CropBox(16, 0, 64, 80), (96, 80)
CROPPED_INTRINSICS = Intrinsics.centred(64, 80, focal=90, k1=0.05)


@pytest.fixture(scope="module")
def second_result(scene, tmp_path_factory):
    video_path = tmp_path_factory.mktemp("second") / "second.mp4"
    cameras = [
        replace(camera, timestamp=camera.index / 10)
        for camera in arc(CROPPED_INTRINSICS, 8, degrees=30)
    ]
    images = [Room().render(camera).colour for camera in cameras]
    write_video(video_path, np.pad(images, [(0, 0), (0, 0), (16, 16), (0, 0)]), FRAME_SIZE, 10)
    cameras = [
        replace(camera, intrinsics=CROP_BOX.uncrop_intrinsics(CROPPED_INTRINSICS, FRAME_SIZE))
        for camera in cameras
    ]
    point_ids = scene.path.observations[5].point_ids[:80]
    points = scene.path.points[point_ids]
    observations = [Observations(np.arange(80), camera.project(points)[0]) for camera in cameras]
    reconstruction = SparseReconstruction(
        cameras, observations, np.full(8, 9.0), points, scene.path.colours[point_ids], []
    )
    report = {
        "frame_size": list(FRAME_SIZE), "picture": list(CROP_BOX), "config": {"preset": "fast"},
        "seconds": {"polish": 2.0}, "frames_used": [0, 7],
    }  # fmt: skip
    return Result(
        reconstruction,
        report,
        scene.gaussians,
        source=video_path,
        thumbnails={2: encode_jpeg(images[2])},
    )


@pytest.fixture(scope="module")
def extended_directory(scene, second_result, tmp_path_factory):
    directory = tmp_path_factory.mktemp("extended")
    append_input(replace(scene, report=scene.report | {"frames_used": [3]}), second_result).save(
        directory
    )
    return directory


@pytest.fixture(scope="module")
def extended_result(extended_directory):
    return load(extended_directory)


def test_extension_appends_frames_and_keeps_existing_ones(
    scene, second_result, extended_result, extended_directory
):
    def list_metadata(cameras):
        return [
            (camera.index, camera.name, camera.timestamp, camera.intrinsics) for camera in cameras
        ]

    assert list_metadata(extended_result.cameras[:11]) == list_metadata(scene.cameras)
    assert (extended_result.cameras[11].index, extended_result.cameras[11].name) == (
        12,
        "input2/frame_000000.jpg",
    )
    assert_allclose(np.diff([camera.timestamp for camera in extended_result.cameras[10:]]), 0.1)
    assert [input_record.source for input_record in extended_result.inputs] == [
        scene.source,
        second_result.source,
    ]
    assert (extended_result.report["frames_used"], extended_result.report["seconds"]) == (
        [3, 12, 19],
        {"polish": 14.5},
    )
    assert sorted(extended_result.thumbnails) == [0, 5, 8, 14]
    reconstruction = extended_result.get_cropped_reconstruction()
    assert reconstruction.cameras[11].intrinsics == CROPPED_INTRINSICS
    for camera, frame_observations in zip(
        reconstruction.cameras, reconstruction.observations, strict=True
    ):
        assert_allclose(
            camera.project(reconstruction.points[frame_observations.point_ids])[0],
            frame_observations.pixels,
            atol=1e-6,
        )
    report = json.loads((extended_directory / "report.json").read_text())
    assert (report["format_version"], len(report["inputs"])) == (3, 2)
    page = (extended_directory / "report.html").read_text()
    assert page.count("<polyline") == 2
    assert "The view turns" not in page and "softer than" not in page


def test_second_extension_stores_one_camera_per_input(extended_result, second_result, tmp_path):
    append_input(extended_result, replace(second_result, source=None)).save(tmp_path)
    three_input_result = load(tmp_path)
    assert (three_input_result.input_boundaries, three_input_result.cameras[-1].name) == (
        [11, 19],
        "input3/frame_000007.jpg",
    )
    assert [input_record.source for input_record in three_input_result.inputs[1:]] == [
        second_result.source,
        None,
    ]
    assert np.diff([camera.timestamp for camera in three_input_result.cameras]).min() > 0
    model = pycolmap.Reconstruction(tmp_path / "sparse/0")
    assert [model.image(i).camera_id for i in (12, 13, 20, 21)] == [1, 2, 2, 3]


def test_consecutive_frames_keep_names_and_indices(scene):
    def slice_result(rows):
        reconstruction, field_names = scene.path, ("cameras", "observations", "sharpness")
        sliced_fields = {name: getattr(reconstruction, name)[rows] for name in field_names}
        return replace(scene, path=replace(reconstruction, **sliced_fields, unposed=[]))

    concatenated_result = append_input(slice_result(slice(4)), slice_result(slice(4, None)))
    for actual, expected in zip(concatenated_result.cameras, scene.cameras, strict=True):
        assert (actual.index, actual.name, actual.timestamp) == (
            expected.index,
            expected.name,
            expected.timestamp,
        )


def test_cameras_render_with_their_input_crop_box(extended_result, scene, second_result):
    assert_allclose(
        extended_result.render(extended_result.cameras[0]), scene.render(scene.cameras[0]), atol=1
    )
    image = extended_result.render(extended_result.cameras[13])
    assert_allclose(image, second_result.render(second_result.cameras[2]), atol=1)
    assert_array_equal(np.flatnonzero(image.any((0, 2))), range(16, 80))


@pytest.mark.parametrize("format_name", ["colmap", "nerfstudio"])
def test_data_set_contains_frames_of_all_inputs(
    extended_result, tmp_path, compute_psnr, format_name
):
    export(extended_result, tmp_path, format=format_name)
    cameras = read_cameras(
        tmp_path if format_name == "colmap" else tmp_path / "transforms.json", (1, 1)
    )[0]
    assert len(cameras) == 19
    for camera in cameras[2], cameras[-1]:
        pixels = np.array(Image.open(tmp_path / "images" / camera.name.removeprefix("images/")))
        assert compute_psnr(pixels, Room().render(camera).colour) > 24


def test_data_set_requires_only_moved_inputs(extended_result, second_result, tmp_path):
    moved_result = replace(extended_result, later_sources=(tmp_path / "missing.mp4",))
    with raises_code("input_not_found", match=r"no longer at .*missing\.mp4"):
        export(moved_result, tmp_path / "set", format="colmap")
    with raises_code("input_changed", match="not the one"):
        export(
            moved_result,
            tmp_path / "set",
            format="colmap",
            input=[second_result.source, extended_result.source],
        )
    export(moved_result, tmp_path / "set", format="colmap", input=second_result.source)
    assert (tmp_path / "set/images/input2/frame_000007.jpg").exists()


def test_pose_import_selects_matching_input(extended_directory, scene, second_result, tmp_path):
    copied_video = shutil.copy(second_result.source, tmp_path)
    for result, source in (
        (scene, scene.source),
        (second_result, second_result.source),
        (second_result, copied_video),
    ):
        source_path = None if source == copied_video else source
        cameras = read_poses(
            extended_directory / "sparse/0", open_frame_source(source), print, source_path
        )
        assert cameras[0].intrinsics == result.cameras[0].intrinsics
        assert_allclose(
            [camera.centre for camera in cameras],
            [camera.centre for camera in result.cameras],
            atol=1e-9,
        )


def test_exports_and_viewer_keep_per_input_intrinsics(extended_result, tmp_path):
    export(extended_result, tmp_path / "a.txt")
    intrinsics = [camera.intrinsics for camera in read_realestate(tmp_path / "a.txt")]
    assert_allclose(
        [intrinsics[0].fy / intrinsics[0].fx, intrinsics[-1].fy / intrinsics[-1].fx], 1, rtol=1e-3
    )
    first_input, second_input = describe_cameras(
        extended_result.get_cropped_reconstruction(), extended_result.input_boundaries
    )["inputs"]
    assert (first_input["firstRow"], second_input) == (
        0,
        {"firstRow": 11, "tanHalfFov": [32 / 90, 40 / 90]},
    )
    assert film(extended_result, tmp_path / "a.mp4", seconds=0.2) == 6


def test_capture_trajectory_joins_inputs_along_input_path(scene):
    orbit_cameras = orbit(CROPPED_INTRINSICS, 120)
    cameras = [
        Camera(CROPPED_INTRINSICS, camera.cam_from_world)
        for camera in (*orbit_cameras[:60], *orbit_cameras[:3], *orbit_cameras[:80:-1])
    ]
    reconstruction = replace(
        scene.path, cameras=cameras, observations=scene.path.observations[:1] * len(cameras)
    )
    poses = create_capture_trajectory(reconstruction, 30, input_boundaries=[60, 63])
    centres = np.array([pose.compute_inverse().translation for pose in poses])
    distances = np.linalg.norm(centres[:, None] - [camera.centre for camera in cameras], axis=2)
    assert distances.min(1).max() < 0.15
    assert distances.min(0).max() < 0.7
    step_lengths = np.linalg.norm(np.diff(centres, axis=0), axis=1)
    assert step_lengths.max() < 1.5 * np.median(step_lengths)
