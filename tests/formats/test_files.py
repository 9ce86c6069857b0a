"""The output files match their documentation, and `load` restores every field."""

import json
import shutil
from dataclasses import astuple, fields, replace
from pathlib import Path

import numpy as np
import pycolmap
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

from tests.assertions import raises_code
from videolifter import Gaussians, TrackResult, load, scale
from videolifter.formats.splats.ply import read_ply, write_ply
from videolifter.scene.report import Report


def assert_same_gaussians(actual, expected):
    for field in fields(Gaussians):
        assert torch.equal(getattr(actual, field.name), getattr(expected, field.name))


def test_save_load_round_trip(tmp_path, result):
    result.save(tmp_path / "first")
    load(tmp_path / "first").save(tmp_path / "50% 日本語")
    loaded_result = load(str(tmp_path / "50% 日本語"))
    assert_same_gaussians(loaded_result.gaussians, result.gaussians)
    assert (loaded_result.report, loaded_result.unposed) == (result.report, result.unposed)
    for name in ("points", "colours", "sharpness"):
        assert_array_equal(getattr(loaded_result.path, name), getattr(result.path, name))
    for actual, camera in zip(loaded_result.cameras, result.cameras, strict=True):
        assert (actual.intrinsics, *astuple(actual)[2:]) == (
            camera.intrinsics,
            *astuple(camera)[2:],
        )
        assert_allclose(
            actual.cam_from_world.as_matrix(), camera.cam_from_world.as_matrix(), 0, 1e-12
        )
    for actual, observations in zip(
        loaded_result.path.observations, result.path.observations, strict=True
    ):
        assert_array_equal(actual.point_ids, observations.point_ids)
        assert_array_equal(actual.pixels, observations.pixels)
    image = loaded_result.render(loaded_result.cameras[0])
    assert image.any()
    assert_allclose(image, result.render(result.cameras[0]), atol=1)


def test_track_result_round_trip(tmp_path, result):
    TrackResult(result.path, {}).save(tmp_path)
    assert repr(load(tmp_path)) == "<TrackResult: 5 of 6 frames posed>"


def test_colmap_model_reprojects_points(tmp_path, result):
    result.save(tmp_path)
    model = pycolmap.Reconstruction(tmp_path / "sparse" / "0")
    assert {image.name for image in model.images.values()} == {
        camera.name for camera in result.cameras
    }
    assert model.compute_num_observations() == 55
    for image in model.images.values():
        for observation in image.points2D:
            assert_allclose(
                image.project_point(model.point3D(observation.point3D_id).xyz), observation.xy
            )


def test_trajectory_is_camera_to_world(tmp_path, result):
    result.save(tmp_path)
    for row, camera in zip(np.loadtxt(tmp_path / "trajectory.tum"), result.cameras, strict=True):
        world_point = Rotation.from_quat(row[4:]).apply([1, 2, 3]) + row[1:4]
        assert_allclose(camera.cam_from_world.transform_points(world_point), [1, 2, 3], atol=1e-7)
        assert row[0] == pytest.approx(camera.timestamp, abs=1e-6)


def test_ply_has_standard_layout(tmp_path, result):
    with (tmp_path / "a.ply").open("wb") as file:
        write_ply(file, result.gaussians)
    header, body = (tmp_path / "a.ply").read_bytes().split(b"end_header\n")
    names = [line.split()[2] for line in header.decode().splitlines()[3:]]
    table = np.frombuffer(body, [(name, "<f4") for name in names])
    assert names[:10] == ["x", "y", "z", "nx", "ny", "nz", "f_dc_0", "f_dc_1", "f_dc_2", "f_rest_0"]
    assert (len(names), names[54], names[55], names[58]) == (62, "opacity", "scale_0", "rot_0")
    assert_array_equal(table["f_rest_16"], result.gaussians.harmonics[:, 2, 1])
    assert_array_equal(table["rot_0"], result.gaussians.quats_wxyz[:, 0])
    assert_array_equal(table["scale_2"], result.gaussians.log_scales[:, 2])


@pytest.mark.parametrize(("gaussian_count", "sh_count"), [(0, 16), (1, 1), (20, 4), (20, 9)])
def test_ply_round_trip(tmp_path, result, gaussian_count, sh_count):
    gaussians = Gaussians(*(field[:gaussian_count] for field in astuple(result.gaussians)))
    gaussians = replace(gaussians, harmonics=gaussians.harmonics[:, :sh_count])
    with (tmp_path / "a.ply").open("wb") as file:
        write_ply(file, gaussians)
    assert_same_gaussians(read_ply(tmp_path / "a.ply"), gaussians)


@pytest.mark.parametrize("size_fraction", [None, 0, 0.5])
@pytest.mark.parametrize("name", ["scene.ply", "report.json", "sparse/0/images.bin"])
def test_missing_or_truncated_file_raises(tmp_path, result, name, size_fraction):
    result.save(tmp_path)
    path = tmp_path / name
    if size_fraction is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[: int(path.stat().st_size * size_fraction)])
    with raises_code(
        "result_not_found" if (name, size_fraction) == ("report.json", None) else "result_damaged"
    ):
        load(tmp_path)


def test_newer_format_is_rejected(tmp_path, result):
    result.save(tmp_path)
    report = tmp_path / "report.json"
    report.write_text(json.dumps(json.loads(report.read_text()) | {"format_version": 4}))
    for operation in (load, result.save):
        with raises_code("version_mismatch", match="Upgrade"):
            operation(tmp_path)


def test_format_1_result_loads_and_migrates(tmp_path):
    directory = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "scene")
    load(directory).save(directory)
    for loaded_result in load(Path(__file__).with_name("format_1")), load(directory):
        cameras = loaded_result.cameras
        assert [(camera.index, camera.timestamp, camera.centre[0]) for camera in cameras] == [
            (0, 0, 0), (1, 0.1, 0.25), (3, 0.3, 0.75),
        ]  # fmt: skip
        assert astuple(loaded_result.cameras[2].intrinsics) == (48, 24, 30, 30, 24, 12, -0.05, 0)
        assert (loaded_result.source.name, loaded_result.picture, loaded_result.metric) == (
            "walk.mp4",
            (8, 0, 32, 24),
            False,
        )
        assert (loaded_result.unposed[0].reason, loaded_result.report["frames_used"]) == (
            "too blurred",
            [0, 3],
        )
        assert (list(loaded_result.thumbnails), loaded_result.path.sharpness.tolist()) == (
            [1],
            [1, 2, 3],
        )
        assert_allclose(
            loaded_result.path.observations[1].pixels,
            loaded_result.cameras[1].project(loaded_result.path.points)[0],
        )
        assert_array_equal(loaded_result.gaussians.harmonics.flatten(), np.arange(48) / 64)
        image = loaded_result.render(loaded_result.cameras[0])
        assert image[:, 8].any() and not image[:, :8].any()
    assert json.loads((directory / "report.json").read_text())["format_version"] == 3


def test_format_2_result_loads_and_migrates(tmp_path):
    directory = shutil.copytree(Path(__file__).with_name("format_2"), tmp_path / "scene")
    original_result = load(directory)
    original_result.save(directory)
    for result in original_result, load(directory):
        sources = [record.source for record in result.inputs]
        assert sources == [tmp_path / "walk.mp4", tmp_path / "client" / "more.mp4"]
        assert [record.lens.width for record in result.inputs] == [32, 24]
        assert result.cameras[4].name == "input2/frame_000001.jpg"
        assert (list(result.thumbnails), result.report["frames_used"]) == ([1, 4], [0, 2, 3, 5])
        assert result.metric and result.inputs[1].config["masks"]
        assert np.linalg.norm(result.cameras[0].centre - result.cameras[2].centre) == pytest.approx(
            2
        )
        assert_array_equal(result.gaussians.harmonics.flatten(), np.arange(9) / 8)
        assert result.render(result.cameras[4]).any()
    assert "client" not in (directory / "report.json").read_text()


def test_typed_report_round_trip_preserves_unknown_keys():
    result = load(Path(__file__).with_name("format_2"))
    report = result.typed_report
    assert [record.index_offset for record in report.input_records] == [0, 3]
    assert [record.settings.has_masks for record in report.input_records] == [False, True]
    assert report.to_dict() == result.report | {"coded_notes": []}
    values = {"custom": 1, "scale": {"factor": 2.0, "custom": 3}}
    assert Report.from_dict(values).to_dict() == values


def test_rescaling_format_2_result_replaces_scale_notes(tmp_path):
    directory = shutil.copytree(Path(__file__).with_name("format_2"), tmp_path / "scene")
    document = json.loads((directory / "report.json").read_text())
    document["notes"] = ["An unrelated note.", "The unit is now a metre: the path spans 2 m."]
    (directory / "report.json").write_text(json.dumps(document))
    notes = scale(load(directory), camera_distance=(0, 2, 5)).report["notes"]
    assert len(notes) == 2 and notes[0] == document["notes"][0] and notes[1] != document["notes"][1]
