"""Each data set as a small directory tree, in the layout and encoding of its own code."""

import gzip
import json
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
from PIL import Image

from tests.assertions import raises_code
from videolifter.capture import Frame, open_frame_source
from videolifter.evaluation.datasets.clips import Clip
from videolifter.evaluation.datasets.discovery import find_scenes
from videolifter.evaluation.references import read_reference
from videolifter.formats.cameras.colmap import write_model
from videolifter.scene.reconstruction import Observations, SparseReconstruction

SEQUENCE_NAME = "110_13051_23361"


def save_frames(directory, frames, names):
    directory.mkdir(parents=True)
    for frame, name in zip(frames, names, strict=True):
        Image.fromarray(frame).save(directory / name)


def read_clip_reference(clip):
    frame_source = open_frame_source(clip.source)
    return read_reference(clip.reference, frame_source.list_frames(), frame_source.size, print)


def assert_same_poses(poses, cameras):
    assert sorted(poses) == list(range(len(cameras)))
    for camera in cameras:
        assert np.allclose(poses[camera.index].as_matrix(), camera.cam_from_world.as_matrix())


@pytest.fixture
def co3d_root(tmp_path, small_frames, small_cameras):
    # File names need not follow frame numbers, and each frame is undistorted to its own size.
    names = [f"frame{frame_number:06d}.png" for frame_number in (1, 2, 4, 3, 5, 6)]
    margins = [((i % 3,) * 2, (i % 2,) * 2, (0, 0)) for i in range(6)]
    padded_frames = [
        np.pad(frame, margin) for frame, margin in zip(small_frames, margins, strict=True)
    ]
    save_frames(tmp_path / "apple" / SEQUENCE_NAME / "images", padded_frames, names)
    entries = []
    for camera, name, frame in zip(small_cameras, names, padded_frames, strict=True):
        # X_cam = X_world @ R + T, so R's columns are the camera's left, up and forward axes.
        right, down, forward = camera.cam_from_world.rotation
        rotation = np.column_stack([-right, -down, forward])
        entry = {
            "sequence_name": SEQUENCE_NAME,
            "frame_number": 2 * camera.index,
            "frame_timestamp": camera.index / 10,
            "image": {"path": f"apple/{SEQUENCE_NAME}/images/{name}", "size": frame.shape[:2]},
            "depth": None,
            "viewpoint": {
                "R": rotation.tolist(),
                "T": (-camera.centre @ rotation).tolist(),
                "focal_length": [2.8, 2.8],
                "principal_point": [0, 0],
                "intrinsics_format": "ndc_isotropic",
            },
        }
        entries += [entry, entry | {"sequence_name": "another"}]
    compressed_annotations = gzip.compress(json.dumps(entries[::-1]).encode())
    (tmp_path / "apple" / "frame_annotations.jgz").write_bytes(compressed_annotations)
    return tmp_path


def test_reads_co3d(co3d_root, small_frames, small_cameras):
    scenes = find_scenes("co3d", co3d_root)
    assert len(scenes) == 10
    clip = scenes[SEQUENCE_NAME]()
    assert np.array_equal([frame.pixels for frame in clip.source.iter_frames()], small_frames)
    assert_same_poses(clip.reference, small_cameras)
    with raises_code("input_not_found", match="not found"):
        scenes["34_1403_4393"]()


def test_rejects_incomplete_co3d(co3d_root):
    (co3d_root / "apple" / SEQUENCE_NAME / "images" / "frame000005.png").unlink()
    with raises_code("input_damaged", match=r"frame000005\.png is missing"):
        find_scenes("co3d", co3d_root)[SEQUENCE_NAME]()
    annotations_path = co3d_root / "apple" / "frame_annotations.jgz"
    annotations_path.write_bytes(annotations_path.read_bytes()[:100])
    with raises_code("input_damaged", match="jgz is corrupt"):
        find_scenes("co3d", co3d_root)[SEQUENCE_NAME]()


def test_reads_colmap_reference(tmp_path, small_frames, small_cameras):
    scene_directory = tmp_path / "co3d" / "apple" / SEQUENCE_NAME
    save_frames(scene_directory / "images", small_frames, [camera.name for camera in small_cameras])
    # A model's image ids are in the order of registration, not of time.
    shuffled_cameras = [replace(camera, index=camera.index * 5 % 6) for camera in small_cameras]
    empty_observations, points = (
        [Observations(np.empty(0, int), np.empty((0, 2)))] * 6,
        np.empty((0, 3)),
    )
    write_model(
        scene_directory / "sparse" / "0",
        SparseReconstruction(shuffled_cameras, empty_observations, np.ones(6), points, points, []),
    )
    assert_same_poses(
        read_clip_reference(find_scenes("co3d", tmp_path)[SEQUENCE_NAME]()), small_cameras
    )


def test_reads_nope_nerf_tanks_layout(tmp_path, small_frames, small_cameras):
    scene_directory = tmp_path / "Tanks" / "Family"
    save_frames(
        scene_directory / "images", small_frames, [f"{601 + 4 * i:06d}.jpg" for i in range(6)]
    )
    (scene_directory / "dpt").mkdir()
    (scene_directory / "sparse" / "0").mkdir(parents=True)
    (tmp_path / "Family.mp4").write_bytes(b"the long video")
    rows = []
    for camera in small_cameras:
        right, down, forward = camera.cam_from_world.rotation
        pose = np.column_stack([down, right, -forward, camera.centre, (64, 96, 90)])
        rows.append([*pose.ravel(), 1.0, 9.0])
    np.save(scene_directory / "poses_bounds.npy", rows)
    scenes = find_scenes("tanks", tmp_path)
    assert len(scenes) == 8
    assert_same_poses(read_clip_reference(scenes["Family"]()), small_cameras)


def test_tanks_long_prefers_videos(tmp_path):
    (tmp_path / "Tanks" / "Barn" / "images").mkdir(parents=True)
    (tmp_path / "videos").mkdir()
    (tmp_path / "videos" / "Barn.mp4").touch()
    clip = find_scenes("tanks-long", tmp_path)["Barn"]()
    assert (clip.source, clip.frame_rate, clip.max_frames) == (
        tmp_path / "videos" / "Barn.mp4",
        5,
        1100,
    )


@pytest.mark.parametrize(
    ("frame_rate", "expected_indices"),
    [(30, [0, 6, 12, 18]), (30000 / 1001, [0, 6, 12, 18]), (24, [0, 5, 10, 14]), (2, [0, 1, 2, 3])],
)
def test_subsamples_to_frame_rate(frame_rate, expected_indices):
    frames = (Frame(i, "", i / frame_rate, np.empty(0)) for i in range(100))
    assert [
        frame.index for frame in islice(Clip("", None, frame_rate=5).subsample_frames(frames), 4)
    ] == expected_indices


def test_discovers_custom_scenes(tmp_path):
    for name in (
        "walk10/images/0.jpg", "walk10/reference.tum", "walk2/0.png", "walk2/1.png", "walk2.MOV",
        "lawn.mp4", "lawn.tum", "cups/first/images/0.jpg", "clips/other.mp4", "docs/teaser.png",
        "README.md", ".trash/images/0.jpg", "__MACOSX/walk10/images/._0.jpg",
    ):  # fmt: skip
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    scenes = find_scenes("folder", tmp_path)
    assert list(scenes) == ["cups/first", "lawn", "walk2", "walk2.MOV", "walk10"]
    assert scenes["lawn"]().reference == tmp_path / "lawn.tum"
    assert scenes["walk10"]().reference == tmp_path / "walk10" / "reference.tum"
    assert list(find_scenes("folder", tmp_path / "walk10")) == ["walk10"]


def test_invalid_root_error_names_layout(tmp_path):
    with raises_code("input_not_found", match=r"SCENE/images/, with names such as Family"):
        find_scenes("tanks", tmp_path)
    with raises_code("input_not_found", match="is not a directory"):
        find_scenes("folder", tmp_path / "absent")
