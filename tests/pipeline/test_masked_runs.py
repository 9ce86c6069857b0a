"""Masked pixels affect no output, and transparent pixels stay empty."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pycolmap
import pytest
import torch
from PIL import Image

import videolifter
from tests.assertions import get_note_text, raises_code
from tests.presets import shorten_presets
from videolifter.capture import open_frame_source
from videolifter.capture.thumbnails import decode_jpeg
from videolifter.cli import main
from videolifter.formats.cameras.transforms_json import write_transforms
from videolifter.formats.video import write_video
from videolifter.geometry import Intrinsics
from videolifter.progress import read_notes
from videolifter.splatting import render_gaussians
from videolifter.support import checkpoints
from videolifter.synthetic import Room, arc, position_error

INTRINSICS = Intrinsics.centred(192, 144, focal=170)
CAMERAS = arc(INTRINSICS, 10, degrees=30)
NAMES = [f"frame_{index:06d}.png" for index in range(len(CAMERAS))]
MAGENTA = 255, 0, 255


def get_masked_region(index):
    """Return the region of an occluder that moves independently of the camera."""
    return np.s_[51:131, 21 + 9 * index : 70 + 9 * index]


def add_occluder(renderings, texture):
    frames = np.stack([rendering.colour for rendering in renderings])
    for index, frame in enumerate(frames):
        frame[get_masked_region(index)] = texture
    return frames


def write_images(directory, images):
    directory.mkdir(parents=True)
    for name, image in zip(NAMES, images, strict=True):
        Image.fromarray(image).save(directory / name)


def count_magenta_pixels(pixels):
    red, green, blue = np.moveaxis(np.asarray(pixels, int)[..., :3], -1, 0)
    return np.count_nonzero((red - green > 110) & (blue - green > 110))


def read_files(directory):
    paths = filter(lambda path: path.is_file(), directory.rglob("*"))
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


@pytest.fixture(scope="module", autouse=True)
def short_preset():
    with shorten_presets(["fast"], step_count=300, seed_count=1500, max_gaussians=10_000):
        yield


@pytest.fixture(scope="module")
def renderings():
    return [Room().render(camera) for camera in CAMERAS]


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory, renderings):
    """Return a directory whose `magenta/frames` and `noise/frames` differ only under `masks`."""
    data_directory = tmp_path_factory.mktemp("masked")
    masks = np.full((len(CAMERAS), 144, 192), 255, np.uint8)
    for index, mask in enumerate(masks):
        mask[get_masked_region(index)] = 0
    write_images(data_directory / "masks", masks)
    noise = np.random.default_rng(0).integers(0, 256, (20, 7, 3)).repeat(4, 0).repeat(7, 1)
    for variant, texture in ("magenta", MAGENTA), ("noise", noise):
        write_images(data_directory / variant / "frames", add_occluder(renderings, texture))
    return data_directory


@pytest.fixture(scope="module")
def recorded_checkpoints(data_directory, short_preset):
    """Reconstruct each variant into `scene`, and return the checkpoints that each wrote."""
    recorded_checkpoints = {"magenta": [], "noise": []}
    original_write = checkpoints.CheckpointStore.write_arrays
    for variant, entries in recorded_checkpoints.items():

        def record_write(self, name, arrays, entries=entries):
            if name != "identity":  # `identity` has the input's digest
                entries.append(
                    (name, {key: np.asarray(array).tobytes() for key, array in arrays.items()})
                )
            original_write(self, name, arrays)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(checkpoints.CheckpointStore, "write_arrays", record_write)
            patch.setattr(checkpoints, "SECONDS_BETWEEN_CHECKPOINTS", 1e9)
            patch.chdir(data_directory / variant)
            options = "--preset fast --device cpu --max-size 128 --masks ../masks -q"
            assert main(["reconstruct", "frames", "-o", "scene", *options.split()]) == 0
    return recorded_checkpoints


@pytest.fixture(scope="module")
def scene(data_directory, recorded_checkpoints):
    return videolifter.load(data_directory / "magenta/scene")


def test_checkpoints_are_independent_of_masked_pixels(recorded_checkpoints):
    magenta_entries, noise_entries = (
        sorted(entries, key=lambda entry: entry[0]) for entries in recorded_checkpoints.values()
    )
    assert {"path", "track-survey-00000"} <= {name for name, _ in magenta_entries}
    assert magenta_entries == noise_entries


def test_exports_are_independent_of_masked_pixels(data_directory, recorded_checkpoints, tmp_path):
    outputs = []
    for variant in recorded_checkpoints:
        result, directory = videolifter.load(data_directory / variant / "scene"), tmp_path / variant
        for name in ("a.ply", "a.spz", "a.splat", "a.glb", "a.txt"):
            videolifter.export(result, directory / name)
        videolifter.export(result, directory / "colmap", format="colmap")
        videolifter.export(result, directory / "nerfstudio", format="nerfstudio", max_size=100)
        timings = {"seconds": {"polish": 1.0}, "total_seconds": 1.0}
        replace(result, report=result.report | timings).save(directory / "scene")
        outputs.append(read_files(directory))
        del outputs[-1]["scene/.videolifter-project.json"]  # has the input's path and digest
        report = json.loads(outputs[-1]["scene/report.json"])
        report.get("files", {}).pop(".videolifter-project.json", None)
        outputs[-1]["scene/report.json"] = report
    assert outputs[0].keys() == outputs[1].keys()
    assert [name for name in outputs[0] if outputs[0][name] != outputs[1][name]] == []


def test_occluded_background_is_reconstructed(scene, renderings):
    region = get_masked_region(5)
    rendering = scene.render(scene.cameras[5])
    assert count_magenta_pixels(rendering) == count_magenta_pixels(scene.path.colours) == 0
    error = np.abs(rendering[region].astype(int) - renderings[5].colour[region]).mean()
    assert error < renderings[5].colour[region].mean() / 4
    assert scene.report["config"]["masks"] and scene.thumbnails
    assert "The masks hide 14.2% of the pixels." in scene.report["notes"]
    assert "14.2%" in get_note_text(read_notes(scene.report), "input_adjusted")
    assert "128×96, reduced from 192×144" in " ".join(scene.report["notes"])


def test_masked_regions_have_no_observations(scene):
    assert len(scene.cameras) == 10 and position_error(scene.cameras, CAMERAS) < 0.02
    for camera, observations in zip(scene.cameras, scene.path.observations, strict=True):
        rows, columns = get_masked_region(camera.index)
        min_corner = (columns.start - 1, rows.start - 1)
        max_corner = (columns.stop + 1, rows.stop + 1)
        assert (
            not ((observations.pixels > min_corner) & (observations.pixels < max_corner))
            .all(1)
            .any()
        )


def test_exported_data_sets_include_masks(scene, tmp_path):
    videolifter.export(scene, tmp_path / "colmap", format="colmap")
    videolifter.export(scene, tmp_path / "nerfstudio", format="nerfstudio")
    names = [
        image.name
        for image in pycolmap.Reconstruction(tmp_path / "colmap/sparse/0").images.values()
    ]
    frames = json.loads((tmp_path / "nerfstudio/transforms.json").read_text())["frames"]
    pairs = [(f"colmap/images/{name}", f"colmap/masks/{name}.png") for name in sorted(names)]
    pairs += [
        (f"nerfstudio/{frame['file_path']}", f"nerfstudio/{frame['mask_path']}") for frame in frames
    ]
    assert len(pairs) == 20
    for image_path, mask_path in pairs:
        image, mask = (np.asarray(Image.open(tmp_path / path)) for path in (image_path, mask_path))
        assert mask.shape == image.shape[:2] and set(np.unique(mask)) == {0, 255}
        assert (mask == 0).mean() == pytest.approx(0.15, abs=0.02)
        assert image[mask == 0].mean() < 2 and count_magenta_pixels(image) == 0


@pytest.mark.parametrize("has_thumbnails", [True, False])
def test_export_rejects_changed_input(scene, renderings, tmp_path, has_thumbnails):
    result = scene if has_thumbnails else replace(scene, thumbnails={})
    write_images(tmp_path / "reversed", add_occluder(renderings[::-1], MAGENTA))
    with raises_code("input_changed", match="not the one"):
        videolifter.export(result, tmp_path / "set", format="colmap", input=tmp_path / "reversed")
    write_images(tmp_path / "quantised", add_occluder(renderings, MAGENTA) & 0xFC)
    videolifter.export(result, tmp_path / "set", format="colmap", input=tmp_path / "quantised")
    assert len(list((tmp_path / "set/images").iterdir())) == 10


def test_export_requires_original_masks(data_directory, recorded_checkpoints, tmp_path):
    shutil.copytree(data_directory, tmp_path / "copy")
    result, output = videolifter.load(tmp_path / "copy/magenta/scene"), tmp_path / "set"
    for name in NAMES:
        Image.new("L", (192, 144), 255).save(tmp_path / "copy/masks" / name)
    with raises_code("input_changed", match="have changed"):
        videolifter.export(result, output, format="colmap")
    with raises_code("input_changed", match="masks hide less"):
        videolifter.export(result, output, format="colmap", masks=tmp_path / "copy/masks")
    shutil.rmtree(tmp_path / "copy/masks")
    for incomplete_result in result, replace(result, input_files=()):
        with raises_code("input_not_found", match=r"needs the masks.* --masks"):
            videolifter.export(incomplete_result, output, format="colmap")
    videolifter.export(result, output, format="colmap", masks=data_directory / "masks")
    assert count_magenta_pixels(Image.open(output / "images/frame_000004.jpg")) == 0


@pytest.mark.skipif(sys.platform == "win32", reason="needs RLIMIT_FSIZE")
def test_short_write_fails_data_set_export(data_directory, scene, tmp_path):
    # The model and the points fit within the limit, so only the last bytes of a JPEG are lost.
    script = """
import resource, sys, videolifter, dataclasses, pathlib
result = videolifter.load(sys.argv[1])
path = result.path
no_observations = [type(view)(view.point_ids[:0], view.pixels[:0]) for view in path.observations]
points, colours = path.points[:9], path.colours[:9]
path = dataclasses.replace(path, observations=no_observations, points=points, colours=colours)
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
for format_name in ("colmap", "nerfstudio"):
    try:
        videolifter.export(videolifter.TrackResult(
            path, result.report, source=result.source, input_files=result.input_files
        ), pathlib.Path(sys.argv[2], format_name), format=format_name)
    except videolifter.VideoLifterError as error:
        print(error.code, error)
"""
    videolifter.TrackResult(
        scene.path, scene.report, source=scene.source, input_files=scene.input_files
    ).save(tmp_path / "cameras")
    command = [sys.executable, "-B", "-c", script, tmp_path / "cameras", tmp_path / "sets"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert output.count("os_error") == output.count("File too large") == 2
    assert not read_files(tmp_path / "sets")


def test_video_accepts_one_based_masks(data_directory, renderings, tmp_path):
    write_video(tmp_path / "clip.mp4", add_occluder(renderings, MAGENTA), (192, 144), 10)
    (tmp_path / "masks").mkdir()
    for number, name in enumerate(NAMES, 1):
        shutil.copy(data_directory / "masks" / name, tmp_path / f"masks/{number:04d}.png")
    arguments = [tmp_path / "clip.mp4", "-o", tmp_path / "out", "--masks", tmp_path / "masks"]
    assert main(["track", "-q", *map(str, arguments)]) == 0
    result = videolifter.load(tmp_path / "out")
    videolifter.export(result, tmp_path / "set", format="colmap")
    for path in (tmp_path / "set/images").iterdir():  # chroma subsampling tints the mask's border
        assert count_magenta_pixels(Image.open(path)) < 130
    assert len(result.cameras) == 10


def test_stream_is_independent_of_masked_pixels(data_directory):
    gaussians = []
    for variant in ("magenta", "noise"):
        with videolifter.Lifter(
            preset="fast", max_size=64, masks=data_directory / "masks"
        ) as lifter:
            for frame in open_frame_source(data_directory / variant / "frames").iter_frames(
                indices=range(6)
            ):
                lifter.add(frame.pixels)
            gaussians.append(lifter.snapshot().gaussians)
    assert all(map(torch.equal, gaussians[0].get_tensors(), gaussians[1].get_tensors()))


def test_extension_uses_its_own_masks(data_directory, scene, tmp_path):
    result = videolifter.extend(
        scene, data_directory / "noise/frames", masks=data_directory / "masks", end=4
    )
    assert len(result.cameras) == 14
    assert position_error(result.cameras, CAMERAS + CAMERAS[:4]) < 0.02
    videolifter.export(result, tmp_path, format="colmap")
    image = np.asarray(Image.open(tmp_path / "images/input2/frame_000002.jpg"))
    assert image[get_masked_region(2)].mean() < 5


def test_nerfstudio_masks_are_used_with_their_poses(data_directory, tmp_path):
    shutil.copytree(data_directory / "magenta/frames", tmp_path / "images")
    shutil.copytree(data_directory / "masks", tmp_path / "segmentation")
    cameras = [replace(camera, name=NAMES[camera.index]) for camera in CAMERAS]
    del cameras[4]  # a frame that the file omits has no mask either
    mask_paths = [f"segmentation/{camera.name}" for camera in cameras]
    write_transforms(tmp_path / "transforms.json", cameras, "images", "points.ply", mask_paths)
    videolifter.track(tmp_path / "images", poses=tmp_path / "transforms.json").save(
        tmp_path / "out"
    )
    result = videolifter.load(tmp_path / "out")
    videolifter.export(result, tmp_path / "set", format="nerfstudio")
    images = [Image.open(path) for path in (tmp_path / "set/images").iterdir()]
    images += map(decode_jpeg, result.thumbnails.values())
    assert len(images) == 19 and not any(map(count_magenta_pixels, images))


@pytest.mark.parametrize(
    ("mask_value", "mask_count", "message", "code"),
    [
        (0, 10, "hide everything", "invalid_mask"),
        (255, 9, "no mask for the frame", "pairing_failed"),
    ],
)
def test_invalid_masks_are_rejected_before_tracking(
    data_directory, tmp_path, mask_value, mask_count, message, code
):
    for name in (NAMES[:4] + NAMES[5:] + NAMES[4:5])[:mask_count]:
        Image.new("L", (192, 144), mask_value).save(tmp_path / name)
    events = []
    with raises_code(code, match=message):
        videolifter.lift(data_directory / "noise/frames", events.append, masks=tmp_path)
    assert not events


def test_transparent_pixels_stay_empty(renderings, tmp_path):
    frames = []
    for camera, rendering in zip(CAMERAS, renderings, strict=True):
        x, y, z = np.moveaxis(
            camera.unproject(INTRINSICS.compute_pixel_centres(), rendering.depth), -1, 0
        )
        is_object = (np.hypot(x, z) < 2) & (y < -0.01)
        frames.append(np.dstack([rendering.colour, 255 * is_object.astype(np.uint8)]))
    write_images(tmp_path / "frames", frames)
    result = videolifter.lift(tmp_path / "frames", preset="fast", device="cpu", focal=INTRINSICS.fx)
    camera = result.cameras[5]
    pose = torch.from_numpy(camera.cam_from_world.as_matrix())
    opacity = render_gaussians(result.gaussians, INTRINSICS, pose).alpha.detach().numpy()
    is_opaque = frames[camera.index][..., 3] == 255
    assert opacity[~is_opaque].mean() < 0.03 and opacity[is_opaque].mean() > 0.93

    videolifter.export(result, tmp_path / "set", format="nerfstudio")
    exported_image = np.asarray(Image.open(tmp_path / "set/images" / camera.name))
    assert ((exported_image[..., 3] > 127) == is_opaque).mean() > 0.97
