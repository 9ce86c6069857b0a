"""The data sets of 3DGS, as small trees in the layouts of 360_v2.zip and tandt_db.zip."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.assertions import raises_code
from tests.presets import shorten_presets
from videolifter import load
from videolifter.cli import main
from videolifter.evaluation import benchmark, evaluate, suite, trial
from videolifter.evaluation.datasets.discovery import find_scenes
from videolifter.evaluation.datasets.published import PUBLISHED_DATASETS
from videolifter.evaluation.tables import compute_mean_scores, format_table
from videolifter.formats.cameras.colmap import read_model, write_model
from videolifter.formats.cameras.tum import write_tum
from videolifter.geometry import Intrinsics, Rigid
from videolifter.pipeline.inputs.pose_import import read_poses
from videolifter.scene.reconstruction import Observations, SparseReconstruction
from videolifter.synthetic import Room, arc

CAMERAS = [
    replace(camera, name=f"DSC{7956 + camera.index:05d}.JPG")
    for camera in arc(Intrinsics.centred(128, 96, focal=120), 17, degrees=35)
]
SETTINGS = {"preset": "fast", "max_gaussians": 4000, "lpips": False}


class LiftCalled(Exception):
    """Carries the frame source, the COLMAP model and the paired cameras that `lift` received."""


@cache
def render_frame(index):
    return Room().render(CAMERAS[index]).colour


def write_scene(directory, image_directory_name="images", cameras=CAMERAS):
    """Write all frames, and a model of `cameras` for the full size, with ids in another order."""
    (image_directory := directory / image_directory_name).mkdir(parents=True)
    for camera in CAMERAS:
        Image.fromarray(render_frame(camera.index)).save(image_directory / camera.name, quality=95)
    model_cameras = [
        replace(camera, intrinsics=camera.intrinsics.resized(511, 385), index=camera.index * 5 % 17)
        for camera in cameras
    ]
    observations = [Observations(np.zeros(1, int), np.ones((1, 2)))] * len(cameras)
    points, colours = np.full((1, 3), 0.1), np.zeros((1, 3), np.uint8)
    model_directory = directory / "sparse" / "0"
    write_model(
        model_directory,
        SparseReconstruction(model_cameras, observations, None, points, colours, []),
    )
    for name in ("frames.bin", "rigs.bin"):  # the downloads predate these files
        (model_directory / name).unlink()
    return directory


@pytest.fixture
def capture_lift_inputs(monkeypatch, tmp_path):
    def raise_inputs(frame_source, progress, poses=None, **settings):
        if poses is None:
            raise LiftCalled(frame_source, None, None)
        raise LiftCalled(frame_source, read_model(poses), read_poses(poses, frame_source, print))

    def run_evaluation(directory, **options):
        with pytest.raises(LiftCalled) as exception_info:
            evaluate(directory, tmp_path / "out", **SETTINGS, **options)
        return exception_info.value.args

    monkeypatch.setattr(trial, "lift", raise_inputs)
    return run_evaluation


def test_discovers_scenes_in_archives(tmp_path):
    for name in (
        "360_v2/garden/images", "360_v2/garden/images_2", "360_v2/garden/images_4",
        "360_v2/room/images_2", "360_v2/room/images_4", "360_v2/stump/images",
        "360_extra_scenes/flowers/images_4", "tandt_db/tandt/truck/images",
        "tandt_db/tandt/train/images", "tandt_db/db/playroom/images",
    ):  # fmt: skip
        (tmp_path / name).mkdir(parents=True)
        (model_directory := (tmp_path / name).parent / "sparse/0").mkdir(
            parents=True, exist_ok=True
        )
        (model_directory / "images.bin").touch()
    (tmp_path / "detection/train/images").mkdir(parents=True)

    scenes = find_scenes("mipnerf360", tmp_path)
    assert len(scenes) == 9
    assert scenes["garden"]().source == tmp_path / "360_v2/garden/images_4"
    assert scenes["garden"]().reference == tmp_path / "360_v2/garden/sparse/0"
    assert scenes["room"]().source == tmp_path / "360_v2/room/images_2"
    assert scenes["flowers"]().source == tmp_path / "360_extra_scenes/flowers/images_4"
    with raises_code("input_not_found", match="stump/images_4 does not exist"):
        scenes["stump"]()
    with raises_code("input_not_found", match="treehill was not found"):
        scenes["treehill"]()
    train_clip = find_scenes("tanks-3dgs", tmp_path)["train"]()
    assert train_clip.source == tmp_path / "tandt_db/tandt/train/images"
    playroom_directory = tmp_path / "tandt_db/db/playroom"
    playroom_clip = find_scenes("deep-blending", playroom_directory)["playroom"]()
    assert playroom_clip.source == playroom_directory / "images"


def test_split_sorts_names_by_code_point(tmp_path, capture_lift_inputs):
    (directory := tmp_path / "frames").mkdir()
    for number in range(1, 19):
        Image.fromarray(render_frame(0)).save(directory / f"{number}.jpg")
    frame_source = capture_lift_inputs(directory, protocol="3dgs")[0]
    training_names = [frame.name for frame in frame_source.iter_frames()]
    assert training_names == [f"{n}.jpg" for n in range(1, 19) if n not in (1, 8, 17)]


@pytest.mark.parametrize("reference_poses", [False, True])
def test_split_covers_only_images_of_model(tmp_path, capture_lift_inputs, reference_poses):
    directory = write_scene(tmp_path / "truck", cameras=CAMERAS[:4] + CAMERAS[5:])
    frame_source, model, _ = capture_lift_inputs(
        directory, protocol="3dgs", reference_poses=reference_poses
    )
    training_indices = [1, 2, 3, 5, 6, 7, 8, *range(10, 17)]
    assert [frame.index for frame in frame_source.iter_frames()] == training_indices
    assert (model is not None) == reference_poses
    if reference_poses:
        assert [camera.index for camera in model.cameras] == training_indices
        assert len(model.points) == 0
        for camera in model.cameras:
            expected = CAMERAS[camera.index]
            assert camera.name == expected.name
            np.testing.assert_allclose(camera.centre, expected.centre, atol=1e-9)
            assert vars(camera.intrinsics) == pytest.approx(vars(expected.intrinsics))


def test_reference_poses_follow_exif_orientation_once(tmp_path, capture_lift_inputs):
    directory = write_scene(tmp_path / "truck")
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 3
    for camera in CAMERAS:
        Image.fromarray(render_frame(camera.index)).save(
            directory / "images" / camera.name, exif=exif
        )
    camera = capture_lift_inputs(directory, protocol="3dgs", reference_poses=True)[2][0]
    expected_pose = Rigid(np.diag([-1.0, -1, 1])) @ CAMERAS[1].cam_from_world
    np.testing.assert_allclose(
        camera.cam_from_world.as_matrix(), expected_pose.as_matrix(), atol=1e-9
    )


def test_reference_poses_are_validated(tmp_path):
    directory = write_scene(tmp_path / "truck", cameras=CAMERAS[:4] + CAMERAS[5:])
    write_tum(tmp_path / "poses.tum", CAMERAS)
    for options, code, message in (
        ({}, "pairing_failed", "no pose for the withheld frame DSC07960.JPG"),
        ({"reference": tmp_path / "poses.tum"}, "invalid_argument", "reference with intrinsics"),
        ({"reference": tmp_path / "absent"}, "input_not_found", "no poses at"),
        ({"fov": 60}, "invalid_argument", "fov and reference_poses"),
    ):
        with raises_code(code, match=message):
            evaluate(directory, tmp_path / "out", reference_poses=True, **SETTINGS, **options)
    assert not (tmp_path / "out").exists()


def test_benchmark_with_reference_poses(tmp_path, monkeypatch, capsys):
    # A child process would not see the shortened preset.
    monkeypatch.setattr(suite, "run_isolated", lambda task, callback: task(callback))
    directory, output = write_scene(tmp_path / "360_v2" / "garden", "images_4"), tmp_path / "out"
    # A pose that was fitted to this withheld frame would differ from the reference's.
    Image.fromarray(render_frame(9)).save(directory / "images_4" / CAMERAS[8].name)
    arguments = ["benchmark", "mipnerf360", str(tmp_path / "360_v2"), "-o", str(output), "-q"]
    arguments += ["--preset", "fast", "--max-gaussians", "4000", "--no-lpips"]
    with shorten_presets(["fast"], step_count=300):
        assert main([*arguments, "--scenes", "garden", "--reference-poses"]) == 0
    table = capsys.readouterr().out
    assert "Mip-NeRF 360, 3dgs protocol with reference poses" in table
    assert "garden has 17 frames" in table and "27.41" not in table

    scores = json.loads((output / "garden/scores/report.json").read_text())
    assert scores["reference_poses"] and scores["posed"] == 1 and "ate" not in scores
    assert scores["notes"] == []
    psnr_by_index = {row["index"]: row["psnr"] for row in scores["withheld"]}
    assert list(psnr_by_index) == [0, 8, 16]
    assert min(psnr_by_index[0], psnr_by_index[16]) > psnr_by_index[8] + 3
    assert {camera.index % 8 for camera in load(output / "garden/scene").cameras} == {*range(1, 8)}
    centre = np.loadtxt(output / "garden/scores/withheld.tum")[1, 1:4]
    frame_step = np.linalg.norm(CAMERAS[9].centre - CAMERAS[8].centre)
    assert np.linalg.norm(centre - CAMERAS[8].centre) < 0.2 * frame_step

    options = {"scenes": ["garden"], **SETTINGS}
    with raises_code("output_exists", match="reference_poses"):
        benchmark("mipnerf360", directory, output, **options)
    other_directory = write_scene(tmp_path / "other", cameras=CAMERAS[:-1])
    (other_directory / "sparse/0/points3D.bin").replace(directory / "sparse/0/points3D.bin")
    (other_directory / "sparse/0/images.bin").replace(directory / "sparse/0/images.bin")
    report = benchmark("mipnerf360", directory, output, print, reference_poses=True, **options)
    assert report["failed_codes"] == {"garden": "output_exists"}


def format_mipnerf360_table(widths, reference_poses=True):
    frame_counts = PUBLISHED_DATASETS["mipnerf360"].frame_counts
    protocol = {"protocol": "3dgs", "reference_poses": reference_poses}
    scenes = {
        name: protocol | {"psnr": 20.0, "frames": frame_counts[name], "picture": [0, 0, width, 1]}
        for name, width in widths.items()
    }
    report = protocol | {"dataset": "mipnerf360", "config": {"preset": "best"}, "failed": {}}
    table = format_table(report | {"scenes": scenes, "mean": compute_mean_scores(scenes.values())})
    return " ".join(table.split())


def test_table_compares_only_matching_scenes():
    table = format_mipnerf360_table({"garden": 1296, "stump": 1245})
    assert "| garden | 20.00 | 27.41 / 0.868 / 0.103 |" in table
    assert "| mean of 2 | 20.00 | 26.98 / " in table and "estimated" not in table
    table = format_mipnerf360_table({"garden": 1600, "stump": 1245}, reference_poses=False)
    assert "garden is 1600 pixels wide" in table and "poses are estimated" in table
    assert "27.41" not in table and "26.98" not in table and "26.55" in table
