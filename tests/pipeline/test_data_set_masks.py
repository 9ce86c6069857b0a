"""A data set's own masks apply without an option, and rotate with its images."""

import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.assertions import get_note_text
from tests.formats.cameras.test_exif_poses import (
    QUARTER_TURNS,
    UPRIGHT,
    build_reconstruction,
    get_sensor_camera,
    write_oriented_images,
)
from videolifter import load
from videolifter.capture import open_frame_source
from videolifter.capture.core.frame_source import get_masks
from videolifter.capture.depth_maps import pair_depth_maps
from videolifter.cli import main
from videolifter.config import Config
from videolifter.formats.cameras.colmap import write_model
from videolifter.formats.cameras.transforms_json import write_transforms
from videolifter.geometry import Intrinsics
from videolifter.pipeline.inputs.input_files import digest_source
from videolifter.pipeline.inputs.masking import apply_masks, reopen_masks
from videolifter.pipeline.run import InputRun
from videolifter.progress import Progress
from videolifter.synthetic import Room, arc

EXPECTED_MASK = np.full((48, 64), 255, np.uint8)
EXPECTED_MASK[:10, :20] = 0


def write_masks(directory, pattern, orientation=1):
    directory.mkdir()
    mask = Image.fromarray(np.rot90(EXPECTED_MASK, QUARTER_TURNS[orientation]))
    names = [pattern.format(name=camera.name, index=camera.index) for camera in UPRIGHT]
    for name in names:
        mask.save(directory / name)
    return [f"{directory.name}/{name}" for name in names]


def write_data_set(root, data_set_format, orientation=1):
    """Write poses and masks that describe the stored pixels, as COLMAP and Nerfstudio do."""
    cameras = [get_sensor_camera(camera, orientation) for camera in UPRIGHT]
    write_oriented_images(root / "images", cameras, [orientation] * 3)
    pattern = "{name}.png" if data_set_format == "colmap" else "frame_{index:06d}.png"
    mask_names = write_masks(root / "masks", pattern, orientation)
    if data_set_format != "json":
        write_model(root / "sparse/0", build_reconstruction(cameras))
    if data_set_format != "colmap":
        write_transforms(root / "transforms.json", cameras, "images", "points.ply", mask_names)


def assert_masked(frame_source):
    assert [np.array_equal(frame.mask, EXPECTED_MASK) for frame in frame_source.iter_frames()] == [
        True
    ] * 3


@pytest.mark.parametrize("data_set_format", ["colmap", "json", "both"])
@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
def test_masks_follow_exif_orientation(tmp_path, data_set_format, orientation):
    write_data_set(tmp_path, data_set_format, orientation)
    copy_directory = shutil.copytree(tmp_path / "images", tmp_path / "copy")
    poses_path = tmp_path / ("transforms.json" if data_set_format == "json" else "sparse/0")
    for source, settings in [
        (tmp_path, {}),
        (tmp_path / "images", {"poses": tmp_path}),
        (copy_directory, {"poses": poses_path}),
        (copy_directory, {"masks": tmp_path / "masks"}),
    ]:
        progress = Progress(print)
        run = InputRun.from_input(source, Config(**settings), progress)
        assert_masked(run.uncropped_frames)
        assert progress.warnings == []
        masks = reopen_masks(run.input_files.paths["masks"], open_frame_source(source), None)
        assert np.array_equal(masks.read_keep_mask(UPRIGHT[0].name), EXPECTED_MASK)


def test_masks_of_upright_copies_are_not_rotated(tmp_path):
    write_data_set(tmp_path, "json")
    cameras = [get_sensor_camera(camera, 3) for camera in UPRIGHT]
    image_source = open_frame_source(
        write_oriented_images(tmp_path / "oriented_images", cameras, [3] * 3)
    )
    assert_masked(apply_masks(image_source, Config(poses=tmp_path), print))


def test_undetectable_orientation_warns(tmp_path):
    image_source = open_frame_source(
        write_oriented_images(tmp_path / "oriented_images", UPRIGHT, [3] * 3)
    )
    notes = []
    write_masks(tmp_path / "maps", "{name}.png")
    assert_masked(apply_masks(image_source, Config(masks=tmp_path / "maps"), notes.append))
    assert "masks" in get_note_text(notes, "orientation_assumed")
    notes.clear()
    pair_depth_maps(tmp_path / "maps", image_source.list_frames(), None, notes.append)
    assert "depth maps" in get_note_text(notes, "orientation_assumed")


def test_undeclared_segmentation_is_not_applied(tmp_path):
    write_oriented_images(tmp_path / "images", UPRIGHT, [1] * 3)
    write_masks(tmp_path / "masks", "frame_{index:06d}.png")
    progress = Progress(print)
    assert get_masks(InputRun.from_input(tmp_path, Config(), progress).uncropped_frames) is None
    assert "--masks" in get_note_text(progress.notes, "masks_unused")


@pytest.mark.parametrize("data_set_format", ["colmap", "json"])
def test_source_digest_covers_the_masks(tmp_path, data_set_format):
    write_data_set(tmp_path, data_set_format)
    sources = [tmp_path, tmp_path / "images", sorted((tmp_path / "images").iterdir())]
    digests = set(map(digest_source, sources))
    ImageOps.flip(Image.fromarray(EXPECTED_MASK)).save(next((tmp_path / "masks").iterdir()))
    assert digests.isdisjoint(map(digest_source, sources))


def test_export_round_trip_preserves_masks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "frames", "input_masks":
        (tmp_path / name).mkdir()
    for camera in arc(Intrinsics.centred(192, 144, focal=170), 6, degrees=18):
        Image.fromarray(Room().render(camera).colour).save(f"frames/{camera.index}.png")
        Image.fromarray(EXPECTED_MASK).save(f"input_masks/{camera.index}.png")
    for command in [
        "track frames --masks input_masks -o first",
        "export first first_set --format colmap",
        "track first_set --poses first_set -o second",
        "export second second_set --format colmap",
    ]:
        assert main([*command.split(), "-q"]) == 0
    assert load("second").report["config"]["masks"]
    masks = [np.asarray(Image.open(f"{name}_set/masks/0.jpg.png")) for name in ("first", "second")]
    assert np.array_equal(*masks) and masks[0].min() == 0
