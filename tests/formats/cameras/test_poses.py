import json
from dataclasses import replace

import numpy as np
import pycolmap
import pytest
from numpy.testing import assert_allclose

from tests.assertions import raises_code
from videolifter import TrackResult
from videolifter.capture import open_frame_source
from videolifter.capture.core.frame_listing import list_frames
from videolifter.pipeline.inputs.pose_import import read_mask_paths, read_poses


@pytest.fixture
def import_poses(small_frames):
    def import_poses(path):
        notes = []
        return read_poses(path, open_frame_source(small_frames), notes.append), notes

    return import_poses


def assert_cameras_equal(actual, expected):
    assert [(camera.index, camera.name) for camera in actual] == [
        (camera.index, camera.name) for camera in expected
    ]
    points = np.random.default_rng(0).normal(0, 0.3, (10, 3))
    for actual_camera, expected_camera in zip(actual, expected, strict=True):
        assert_allclose(
            actual_camera.project(points)[0], expected_camera.project(points)[0], atol=1e-6
        )


def write_transforms(
    directory, cameras, format_file_path=lambda camera: f"./images/{camera.name}", **intrinsics
):
    frames = [
        {
            "file_path": format_file_path(camera),
            "transform_matrix": (
                camera.cam_from_world.compute_inverse().as_matrix() * [1, -1, -1, 1]
            ).tolist(),
        }
        for camera in reversed(cameras)
    ]
    path = directory / "transforms.json"
    path.write_text(json.dumps((intrinsics or {"fl_x": 90}) | {"frames": frames}))
    return path


def write_text_model(directory, cameras, camera_models):
    """Write one camera for each image, as COLMAP estimates by default."""
    model = pycolmap.Reconstruction()
    for camera_id, (camera, (model_name, params)) in enumerate(
        zip(cameras[::-1], camera_models, strict=True), 1
    ):
        model.add_camera_with_trivial_rig(
            pycolmap.Camera(
                camera_id=camera_id, model=model_name, width=192, height=128, params=params
            )
        )
        model.add_image_with_trivial_frame(
            pycolmap.Image(name=camera.name, camera_id=camera_id, image_id=camera_id),
            pycolmap.Rigid3d(camera.cam_from_world.as_matrix()[:3]),
        )
    model.write_text(directory)
    return directory


@pytest.mark.parametrize("subdirectory", [".", "sparse", "sparse/0"])
def test_poses_from_saved_result(tmp_path, result, import_poses, subdirectory):
    result.save(tmp_path)
    cameras, notes = import_poses(tmp_path / subdirectory)
    assert_cameras_equal(cameras, result.cameras)
    assert not notes


def test_text_model_of_larger_images_is_rescaled(tmp_path, small_cameras, import_poses):
    camera_models = [
        ("SIMPLE_RADIAL", [focal, 96, 64, 0]) for focal in (178, 179, 180, 180, 181, 183)
    ]
    assert_cameras_equal(
        import_poses(write_text_model(tmp_path, small_cameras, camera_models))[0], small_cameras
    )


@pytest.mark.parametrize(
    ("camera_models", "message", "code"),
    [
        (
            [("SIMPLE_PINHOLE", [150 + 20 * i, 96, 64]) for i in range(6)],
            "focal length changes",
            "invalid_poses",
        ),
        (
            [("SIMPLE_RADIAL_FISHEYE", [180, 96, 64, 0])] * 6,
            "FISHEYE camera model",
            "unsupported_format",
        ),
    ],
)
def test_unsupported_camera_models_are_rejected(
    tmp_path, small_cameras, import_poses, camera_models, message, code
):
    with raises_code(code, match=message):
        import_poses(write_text_model(tmp_path, small_cameras, camera_models))


@pytest.mark.parametrize(
    "intrinsics",
    [
        {"camera_angle_x": 2 * np.arctan(48 / 90)},
        {"w": 192.0, "h": 128.0, "fl_x": 180, "fl_y": 180, "cx": 96, "cy": 64, "p1": 0},
    ],
    ids=["nerf", "nerfstudio"],
)
def test_transforms_json_for_some_frames(tmp_path, small_cameras, import_poses, intrinsics):
    posed_cameras = small_cameras[:2] + small_cameras[3:]
    cameras, notes = import_poses(
        write_transforms(tmp_path, posed_cameras, lambda camera: camera.name[:-4], **intrinsics)
    )
    assert_cameras_equal(cameras, posed_cameras)
    assert not notes


def test_dropped_distortion_is_reported(tmp_path, small_cameras, import_poses):
    _, (note,) = import_poses(write_transforms(tmp_path, small_cameras, fl_x=90, p2=0.001))
    assert note.code == "distortion_dropped" and "p2" in note.text


@pytest.mark.parametrize("pattern", ["frame_{:06d}.jpg", "img{}.png"])
def test_frames_numbered_from_one_pair_in_order(tmp_path, small_cameras, import_poses, pattern):
    path = write_transforms(
        tmp_path, small_cameras, lambda camera: pattern.format(camera.index + 1)
    )
    cameras, (note,) = import_poses(path)
    assert_cameras_equal(cameras, small_cameras)
    assert note.code == "paired_in_order"


@pytest.mark.parametrize(
    ("options", "message", "code"),
    [
        (
            {"format_file_path": lambda camera: f"other{camera.index}"},
            "numbered 0 to 3, for 6 frames",
            "pairing_failed",
        ),
        ({"w": 64, "h": 96, "fl_x": 90}, "describes 64x96", "size_mismatch"),
        ({"w": 96}, "camera_angle_x' is missing", "invalid_poses"),
        ({"fl_x": 0}, "invalid intrinsics", "invalid_poses"),
        ({"fl_x": 90, "camera_model": "OPENCV_FISHEYE"}, "not supported", "invalid_poses"),
    ],
)
def test_mismatched_poses_are_rejected(
    tmp_path, small_cameras, import_poses, options, message, code
):
    with raises_code(code, match=message):
        import_poses(
            write_transforms(
                tmp_path, small_cameras[: 4 if "format_file_path" in options else 6], **options
            )
        )


def test_directory_without_poses_is_rejected(tmp_path, import_poses):
    with raises_code("input_not_found", match="no poses at"):
        import_poses(tmp_path)


@pytest.mark.parametrize("is_per_frame", [False, True])
def test_nerfstudio_distortion_params(tmp_path, small_cameras, import_poses, is_per_frame):
    distortion = {"distortion_params": [0.1, -0.02, 0, 0, 0.001, 0]}
    path = write_transforms(
        tmp_path, small_cameras, fl_x=90, **({} if is_per_frame else distortion)
    )
    if is_per_frame:
        document = json.loads(path.read_text())
        path.write_text(
            json.dumps(document | {"frames": [frame | distortion for frame in document["frames"]]})
        )
    cameras, (note,) = import_poses(path)
    assert (cameras[0].intrinsics.k1, cameras[0].intrinsics.k2) == (0.1, -0.02)
    assert note.code == "distortion_dropped" and "terms p1:" in note.text


def test_nerfstudio_mask_paths_follow_their_poses(tmp_path, small_cameras, small_frames):
    path = write_transforms(
        tmp_path, small_cameras, lambda camera: f"frame_{camera.index + 1:05d}.jpg"
    )
    listing = list_frames(open_frame_source(small_frames))
    assert read_mask_paths(path, listing) == {}
    document = json.loads(path.read_text())
    for row, frame in enumerate(document["frames"]):
        frame["mask_path"] = f"./masks/{'fedcba'[row]}.png"
    path.write_text(json.dumps(document))
    assert read_mask_paths(tmp_path, listing) == {
        camera.name: tmp_path / "masks" / f"{'abcdef'[camera.index]}.png"
        for camera in small_cameras
    }


def test_renumbered_strided_poses_are_rejected(tmp_path, small_cameras, import_poses):
    path = write_transforms(
        tmp_path, small_cameras[::2], lambda camera: f"frame_{camera.index // 2 + 1:06d}"
    )
    with raises_code("pairing_failed", match="every Nth frame"):
        import_poses(path)


def test_trimmed_result_preserves_frame_indices(tmp_path, result, small_cameras, import_poses):
    observations = result.path.observations[1:4]
    reconstruction = replace(
        result.path, cameras=small_cameras[1:4], observations=observations, sharpness=np.ones(3)
    )
    TrackResult(reconstruction, {"config": {"start": 1, "end": 4}}).save(tmp_path)
    assert_cameras_equal(import_poses(tmp_path)[0], small_cameras[1:4])


def test_largest_colmap_model_is_used(tmp_path, small_cameras, import_poses):
    for name, cameras in ("0", small_cameras[:2]), ("1", small_cameras):
        (tmp_path / name).mkdir()
        camera_models = [("SIMPLE_PINHOLE", [180, 96, 64])] * len(cameras)
        write_text_model(tmp_path / name, cameras, camera_models)
    assert_cameras_equal(import_poses(tmp_path)[0], small_cameras)
