"""Each export format is read back by a third-party reader."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pycolmap
import pytest
import torch
from PIL import Image

from tests.assertions import raises_code
from videolifter import Camera, Intrinsics, Rigid, TrackResult, export, load
from videolifter.cli import main
from videolifter.formats.splats import packing, palette
from videolifter.formats.splats.ply import read_ply
from videolifter.formats.video import write_video
from videolifter.geometry import Similarity
from videolifter.scene.orientation import find_subject, transform_reconstruction
from videolifter.splatting import render_image, rendering
from videolifter.synthetic import Room

VALIDATE_GLTF = """
const bytes = new Uint8Array(require("fs").readFileSync(process.argv[1]));
require("gltf-validator").validateBytes(bytes).then((r) => console.log(JSON.stringify(r.issues)));
"""
READ_SPZ_CENTROID = """
import { readFileSync } from "node:fs";
import { SPZLoader } from "three/addons/loaders/SPZLoader.js";
const geometry = await new SPZLoader().parse(new Uint8Array(readFileSync(process.argv[1])).buffer);
const { array, count } = geometry.attributes.position, centroid = [0, 0, 0];
array.forEach((value, index) => (centroid[index % 3] += value / count));
console.log(JSON.stringify(centroid));
"""


@pytest.fixture
def read_with_splat_transform(run_node):
    def read_splat_file(path):
        run_node("node_modules/.bin/splat-transform", "-q", path, path.with_name("decoded.ply"))
        return read_ply(path.with_name("decoded.ply"))

    return read_splat_file


def rotate_camera(camera, rotation):
    return replace(
        camera, cam_from_world=Similarity(1, rotation).transform_pose(camera.cam_from_world)
    )


@pytest.mark.parametrize(
    ("format_name", "min_compression_ratio", "min_psnr"),
    [("ply", 1, 80), ("spz", 8, 40), ("sog", 8, 38), ("splat", 7.7, 33), ("glb", 0.95, 60)],
)
def test_splat_formats_preserve_rendering(
    result_directory,
    scene,
    tmp_path,
    read_with_splat_transform,
    compute_psnr,
    format_name,
    min_compression_ratio,
    min_psnr,
):
    path = tmp_path / f"a.{format_name.upper()}"
    assert main(["export", str(result_directory), str(path)]) == 0
    assert (
        path.stat().st_size * min_compression_ratio
        <= (result_directory / "scene.ply").stat().st_size
    )
    decoded_gaussians, camera = (
        read_with_splat_transform(path.rename(path.with_suffix(f".{format_name}"))),
        scene.cameras[3],
    )
    expected = scene.render(camera)
    assert (len(decoded_gaussians), decoded_gaussians.degree) == (
        len(scene.gaussians),
        0 if format_name == "splat" else 3,
    )
    if format_name == "glb":  # up is −y in the PLY; export rotates about x, the reader about z
        camera = rotate_camera(camera, np.diag([-1.0, 1, -1]))
    if format_name == "spz":  # right, up, back, which splat-transform copies without conversion
        camera = rotate_camera(camera, np.diag([1.0, -1, -1]))
    assert compute_psnr(render_image(decoded_gaussians, camera), expected) > min_psnr


@pytest.mark.parametrize("format_name", ["spz", "sog"])
@pytest.mark.parametrize(("gaussian_count", "degree"), [(1, 3), (70, 0), (300, 1)])
def test_compact_formats_handle_few_gaussians_and_large_coordinates(
    scene, tmp_path, read_with_splat_transform, format_name, gaussian_count, degree
):
    gaussians = scene.gaussians[:gaussian_count].convert_to_degree(degree)
    gaussians = replace(gaussians, means=1000 * gaussians.means)
    export(replace(scene, gaussians=gaussians), tmp_path / f"a.{format_name}", up="none")
    decoded_gaussians = read_with_splat_transform(tmp_path / f"a.{format_name}")
    assert (len(decoded_gaussians), decoded_gaussians.degree) == (gaussian_count, degree)
    assert torch.cdist(decoded_gaussians.means.double(), gaussians.means.double()).amin(1).max() < 1


@pytest.mark.parametrize("format_name", ["ply", "spz", "sog", "splat"])
def test_export_is_independent_of_batch_size(
    scene, tmp_path, read_with_splat_transform, monkeypatch, compute_psnr, format_name
):
    small_scene, images = replace(scene, gaussians=scene.gaussians[::9]), []
    camera = rotate_camera(scene.cameras[3], np.diag([1.0, -1, -1]))
    for row_count in (1000, 300):
        monkeypatch.setattr(packing, "_BATCH_ROW_COUNT", row_count)
        monkeypatch.setattr(rendering, "_BATCH_ROW_COUNT", row_count // 16 * 16)
        export(small_scene, path := tmp_path / f"{row_count}.{format_name}", up="y", sh_degree=2)
        images.append(render_image(read_with_splat_transform(path), camera))
        path.with_name("decoded.ply").unlink()
    assert images[0].mean() > 10 and compute_psnr(*images) > 50


def test_palette_splits_large_cells_again(monkeypatch):
    torch.manual_seed(0)
    vectors, weights = torch.randn(6000, 4), torch.ones(6000)
    vectors[:100] *= 4
    monkeypatch.setattr(palette, "_CENTRES_PER_CELL", 64)

    def measure_error(values):
        centres, labels = palette.fit_palette(values, weights, 1024)
        assert len(centres) <= 1024
        return (values - centres[labels]).square().mean().item()

    unsplit_error = measure_error(vectors)
    monkeypatch.setattr(palette, "_MAX_PAIRS_PER_CELL", 0)
    assert unsplit_error != measure_error(vectors) < 1.15 * unsplit_error
    assert measure_error(torch.ones(6000, 4)) < 1e-9  # no split separates equal vectors


def test_spz_is_upright_in_three_js(scene, tmp_path, run_node):
    """Check the specification's axes (right, up, back), which three.js's loader and camera use."""
    export(scene, tmp_path / "a.spz")
    centroid = json.loads(
        run_node("--input-type=module", "-e", READ_SPZ_CENTROID, tmp_path / "a.spz")
    )
    expected = scene.gaussians.means.mean(0).numpy() * (1, -1, -1)
    assert np.abs(expected[1:]).min() > 0.1
    np.testing.assert_allclose(centroid, expected, atol=1e-3)


def test_glb_passes_gltf_validator(scene, tmp_path, run_node):
    export(scene, tmp_path / "a.glb")
    messages = json.loads(run_node("-e", VALIDATE_GLTF, tmp_path / "a.glb"))["messages"]
    # The validator predates the extension, so it supports neither it nor its attributes.
    ignored_codes = ("UNSUPPORTED_EXTENSION", "MESH_PRIMITIVE_INVALID_ATTRIBUTE")
    assert [
        message
        for message in messages
        if message["code"] != "UNUSED_OBJECT"
        and not (message["code"] in ignored_codes and "KHR_gaussian_splatting" in str(message))
    ] == []


@pytest.mark.parametrize(("up", "axis"), [("y", 1), ("z", 2)])
def test_up_option_aligns_tilted_coordinates(scene, tmp_path, compute_psnr, up, axis):
    tilt_rotation = np.linalg.qr(np.random.default_rng(1).normal(size=(3, 3)))[0]
    tilt_rotation *= np.linalg.det(tilt_rotation)
    reconstruction, report = (
        transform_reconstruction(scene.path, Similarity(1, tilt_rotation)),
        {"config": {"poses": "given"}},
    )
    tilted_scene = replace(
        scene,
        gaussians=scene.gaussians.apply_similarity(Similarity(1, tilt_rotation)),
        path=reconstruction,
        report=report,
    )
    assert (
        compute_psnr(tilted_scene.render(tilted_scene.cameras[3]), scene.render(scene.cameras[3]))
        > 60
    )
    export(tilted_scene, tmp_path / "a.ply", up=up)
    heights = read_ply(tmp_path / "a.ply").means[:, axis]
    assert np.corrcoef(heights, -scene.gaussians.means[:, 1])[0, 1] > 0.99


def test_crop_options_select_gaussians(result_directory, scene, tmp_path):
    command = ["export", str(result_directory), str(tmp_path / "a.ply"), "--overwrite"]
    means = scene.gaussians.means
    assert main([*command, "--crop-box", "1", "-2", "-1", "-1", "0", "1", "--sh-degree", "1"]) == 0
    is_inside = ((means - torch.tensor([0, -1, 0])).abs() <= 1).all(1)
    assert torch.equal(
        read_ply(tmp_path / "a.ply").harmonics[:, 1:], scene.gaussians.harmonics[is_inside, 1:4]
    )
    assert main([*command, "--crop-radius", "0.8"]) == 0
    is_near = np.linalg.norm(means.numpy() - find_subject(scene.path)[0], axis=1) <= 0.8
    assert 100 < is_near.sum() == len(read_ply(tmp_path / "a.ply"))


@pytest.mark.parametrize("degree", [0, 2])
def test_sh_reduction_preserves_mean_colour(scene, tmp_path, compute_psnr, degree):
    export(scene, tmp_path / "a.ply", sh_degree=degree)
    reduced_gaussians, truncated_gaussians, camera = (
        read_ply(tmp_path / "a.ply"),
        scene.gaussians.convert_to_degree(degree),
        scene.cameras[3],
    )
    reduced_psnr, truncated_psnr = (
        compute_psnr(render_image(gaussians, camera), scene.render(camera))
        for gaussians in (reduced_gaussians, truncated_gaussians)
    )
    assert reduced_gaussians.degree == degree
    assert reduced_psnr > truncated_psnr + 3


def test_pruning_drops_invisible_gaussians(scene, tmp_path, compute_psnr):
    invisible_gaussians = replace(
        scene.gaussians, means=scene.gaussians.means - torch.tensor([0, 0, 30])
    )
    invisible_gaussians.means[0, 0] = torch.nan
    padded_scene = replace(
        scene,
        gaussians=type(invisible_gaussians).concatenate_subsets(
            [invisible_gaussians, scene.gaussians]
        ),
    )
    export(padded_scene, tmp_path / "a.ply", max_gaussians=8000)
    pruned_gaussians, camera = read_ply(tmp_path / "a.ply"), scene.cameras[3]
    assert len(pruned_gaussians) == 8000
    assert pruned_gaussians.means[:, 2].min() > -10
    assert compute_psnr(render_image(pruned_gaussians, camera), scene.render(camera)) > 35


def test_colmap_data_set_images_match_pinhole_cameras(result_directory, tmp_path, compute_psnr):
    assert main(["export", str(result_directory), str(tmp_path), "--format", "colmap"]) == 0
    model = pycolmap.Reconstruction(tmp_path / "sparse/0")
    assert model.num_reg_images() == len(list((tmp_path / "images").iterdir())) == 11
    assert model.compute_mean_reprojection_error() < 0.01
    image, intrinsics = model.find_image_with_name("frame_000007.jpg"), model.camera(1)
    assert intrinsics.model.name == "PINHOLE"
    pose = Rigid.from_matrix(image.cam_from_world().matrix())
    expected = (
        Room()
        .render(Camera(Intrinsics(intrinsics.width, intrinsics.height, *intrinsics.params), pose))
        .colour
    )
    assert compute_psnr(np.array(Image.open(tmp_path / "images" / image.name)), expected) > 24


def test_nerfstudio_data_set_images_match_cameras(scene, tmp_path, compute_psnr):
    export(scene, tmp_path / "set", format="nerfstudio", max_frames=4, max_size=64)
    transforms = json.loads((tmp_path / "set/transforms.json").read_text())
    intrinsics = Intrinsics(*(transforms[key] for key in ("w", "h", "fl_x", "fl_y", "cx", "cy")))
    assert (len(transforms["frames"]), intrinsics.width) == (4, 64)
    for frame in transforms["frames"]:
        pose = Rigid.from_matrix(
            np.array(frame["transform_matrix"]) * [1, -1, -1, 1]
        ).compute_inverse()
        pixels = np.array(Image.open(tmp_path / "set" / frame["file_path"]))
        assert compute_psnr(pixels, Room().render(Camera(intrinsics, pose)).colour) > 27
    point_cloud = pycolmap.Reconstruction()
    point_cloud.import_PLY(tmp_path / "set" / transforms["ply_file_path"])
    np.testing.assert_allclose(point_cloud.point3D(3).xyz, scene.path.points[2], atol=1e-5)
    assert (point_cloud.point3D(3).color == scene.path.colours[2]).all()


def test_data_set_accepts_moved_input_and_rejects_other_video(result_directory, tmp_path):
    shutil.copytree(result_directory.parent, tmp_path / "moved")
    result = load(tmp_path / "moved/scene")
    video = result.source.rename(tmp_path / "renamed.mp4")
    with raises_code("input_not_found", match=r"no longer at .*moved.* --input"):
        export(result, tmp_path / "set", format="colmap")
    write_video(tmp_path / "other.mp4", np.full((12, 96, 128, 3), 200, np.uint8), (128, 96), 24)
    with raises_code("input_changed", match="not the one"):
        export(result, tmp_path / "set", format="colmap", input=tmp_path / "other.mp4")
    assert not (tmp_path / "set").exists()
    export(TrackResult(result.path, result.report), tmp_path / "set", format="colmap", input=video)
    assert (tmp_path / "set/images/frame_000011.jpg").exists()


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("export SCENE a.obj", "Cannot infer the format"),
        ("export SCENE existing.ply", "--overwrite"),
        ("export SCENE . --format colmap", "not empty"),
        ("export SCENE a.spz --crop-radius 0", "No Gaussian is left"),
        ("export SCENE a.spz --sh-degree 4", "from 0 to 3"),
        ("export SCENE a.glb --up z", "does not apply"),
        ("export SCENE set --format colmap --crop-radius 1", "does not apply"),
        ("export SCENE existing.ply/a.ply", "Cannot write"),
        ("export . a.ply", "not a VideoLifter result"),
        ("view missing", "missing does not exist"),
        ("render SCENE -o existing.mp4", "--overwrite"),
        ("render SCENE -o a.gif", "Cannot render to"),
        ("render SCENE --path orbitt", "no camera file"),
        ("render SCENE --path existing.ply", "numbers"),
        ("render SCENE --size 90000x100", "size must be"),
        ("render SCENE --size 8192x8192", "limit of 35,389,440 pixels"),
        ("render SCENE --seconds 3600 --fps 240", "limit of 108,000 frames"),
        ("render SCENE --fps 0", "fps must be"),
        ("render SCENE --path-start 0", "Specify --path FILE"),
        ("render SCENE --save-cameras existing.ply", "--overwrite"),
        ("render SCENE --save-cameras tour.mp4", "are both tour.mp4"),
        ("export SCENE a.txt --max-frames 4", "does not apply"),
        ("scale SCENE -o new", "No scale source"),
        ("scale SCENE -o new --camera-distance 0 5 1", "Frame 5 has no camera"),
        ("scale SCENE -o . --camera-distance 0 6 1", "not a VideoLifter result"),
    ],
)
def test_failure_prints_one_line_and_writes_no_files(
    result_directory, tmp_path, monkeypatch, capfd, arguments, expected_message
):
    monkeypatch.chdir(tmp_path)
    for name in ("existing.ply", "existing.mp4"):
        (tmp_path / name).write_text("existing")
    assert (
        main(
            [
                str(result_directory) if argument == "SCENE" else argument
                for argument in arguments.split()
            ]
        )
        == 1
    )
    stdout, stderr = capfd.readouterr()
    assert (stdout, stderr.count("\n")) == ("", 1)
    assert expected_message in stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["existing", "existing"]


def test_splat_export_rejects_result_without_scene(scene, tmp_path):
    with raises_code("scene_missing"):
        export(TrackResult(scene.path, {}), tmp_path / "a.ply")
