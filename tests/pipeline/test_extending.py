import shutil

import numpy as np
import pytest
import torch

import videolifter
from tests.assertions import raises_code
from videolifter.cli import main
from videolifter.formats.video import write_video
from videolifter.geometry import Intrinsics
from videolifter.synthetic import Room, arc, position_error
from videolifter.synthetic.gallery import Gallery, walk


@pytest.fixture(scope="module")
def first_half_result(frames):
    return videolifter.lift(frames[:14], preset="fast", device="cpu")


@pytest.fixture
def clip_directory(frames, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "a.mp4", frames[:14], (192, 144), 10)
    write_video(tmp_path / "b.mp4", frames[14:], (192, 144), 10)
    unrelated_frames = map(Gallery().render, walk(Intrinsics.centred(192, 144, 170), 90)[::5])
    write_video(tmp_path / "unrelated.mp4", unrelated_frames, (192, 144), 10)
    return tmp_path


def read_files(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def test_extension_matches_single_run_quality(
    first_half_result, reference_result, frames, cameras, measure_psnr
):
    expected_means = first_half_result.gaussians.means.clone()
    result = videolifter.extend(first_half_result, frames[14:], device="cpu")
    assert measure_psnr(result, frames) > measure_psnr(reference_result, frames) - 1
    assert position_error(result.cameras, cameras) < 0.02
    assert result.cameras[:14] == first_half_result.cameras
    assert torch.equal(first_half_result.gaussians.means, expected_means)
    assert result.inputs[1].config["preset"] == "fast"


def test_extension_with_different_camera(first_half_result, frames, measure_psnr):
    """Extend with portrait frames that have a longer focal length, fewer pixels and lower gain."""
    portrait_cameras = arc(Intrinsics.centred(120, 160, focal=190), 28, degrees=80)[10:]
    dark_frames = [
        (0.7 * Room().render(camera).colour).astype(np.uint8) for camera in portrait_cameras
    ]
    result = videolifter.extend(first_half_result, dark_frames, device="cpu")
    existing_cameras, new_cameras = result.cameras[:14], result.cameras[14:]
    assert new_cameras[0].intrinsics.fx == pytest.approx(190, rel=0.05)
    assert (
        measure_psnr(result, frames[:14], existing_cameras)
        > measure_psnr(first_half_result, frames[:14]) - 1
    )
    assert measure_psnr(result, dark_frames, new_cameras) > 26
    assert result.render(new_cameras[-1]).mean() == pytest.approx(
        dark_frames[-1].mean() / 0.7, rel=0.1
    )


def test_extend_and_multi_input_commands(clip_directory, capfd):
    def run_command(command_line):
        return main([*command_line.split(), "--quiet", "--device", "cpu"])

    assert run_command("reconstruct a.mp4 --preset fast") == 0
    shutil.move("a.mp4", "moved.mp4")  # the first input is not needed
    expected_files = read_files(clip_directory / "a-scene")
    assert run_command("extend a-scene unrelated.mp4") == 1
    assert "No frame of the new input matches" in capfd.readouterr().err
    assert read_files(clip_directory / "a-scene") == expected_files
    assert run_command("extend a-scene b.mp4") == 0
    assert run_command("extend a-scene b.mp4") == 1 and "already" in capfd.readouterr().err
    shutil.move("moved.mp4", "a.mp4")
    assert run_command("reconstruct a.mp4 --preset fast") == 1 and "b.mp4" in capfd.readouterr().err

    assert run_command("reconstruct a.mp4 b.mp4 -o both --preset fast --max-gaussians 5000") == 0
    for directory in "a-scene", "both":
        result = videolifter.load(directory)
        assert len({camera.name for camera in result.cameras}) == 28
    assert 3500 < len(result.gaussians) <= 5000


def test_invalid_extension_arguments_are_rejected(first_half_result, clip_directory):
    with raises_code("invalid_argument", match="start applies to a single input"):
        videolifter.lift(["a.mp4", "b.mp4"], start=1)
    with raises_code("input_not_found", match="does not exist"):
        videolifter.lift(["a.mp4", "missing.mp4"])
    with raises_code("invalid_argument", match="keeps its coordinates"):
        videolifter.extend(first_half_result, "b.mp4", camera_distance=(0, 5, 1))
    with raises_code("invalid_argument", match="is too small"):
        videolifter.extend(
            first_half_result, "b.mp4", max_gaussians=len(first_half_result.gaussians)
        )
