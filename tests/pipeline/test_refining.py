"""`refine_scene` and the command `refine`."""

import json
import shutil
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image

import videolifter
from tests.assertions import raises_code
from tests.presets import shorten_presets
from videolifter import Advance, Note
from videolifter.cli import main
from videolifter.formats.project import PROJECT_FILE
from videolifter.geometry import Intrinsics
from videolifter.lifting.chunks import partition
from videolifter.lifting.pipeline import ChunkTrainer, LiftedChunk
from videolifter.support import checkpoints
from videolifter.support.staging import CHECKPOINT_DIRECTORY_NAME
from videolifter.synthetic import Room, arc

PREVIEW_SETTINGS = {"preset": "fast", "device": "cpu", "max_size": 64}
RECONSTRUCT_COMMAND = "reconstruct frames -o scene --masks masks --preset fast --max-size 64"


@pytest.fixture(scope="module", autouse=True)
def short_presets(short_preset):
    with (
        shorten_presets(["fast"], step_count=60, seed_count=500, max_gaussians=3000),
        shorten_presets(["default", "best"], step_count=200, seed_count=500, max_gaussians=8000),
    ):
        yield


@pytest.fixture(scope="module")
def clip_frames(frames):
    return frames[:16:2]


@pytest.fixture(scope="module")
def saved_inputs(short_presets, clip_frames, tmp_path_factory):
    """Return a directory with `frames`, `masks` and their `scene`."""
    directory = tmp_path_factory.mktemp("inputs")
    mask = np.full((144, 192), 255, np.uint8)
    mask[46:84, 76:114] = 0
    for name, images in ("frames", clip_frames), ("masks", [mask] * len(clip_frames)):
        (directory / name).mkdir()
        for index, image in enumerate(images):
            Image.fromarray(image).save(directory / name / f"{index}.png")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        assert run_command(RECONSTRUCT_COMMAND) == 0
    return directory


def run_command(command_line):
    return main([*command_line.split(), "--quiet", "--device", "cpu"])


@pytest.fixture
def working_directory(saved_inputs, tmp_path, monkeypatch):
    shutil.copytree(saved_inputs, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def preview(short_presets, clip_frames):
    return videolifter.lift(clip_frames, camera_distance=(0, 7, 1.5), **PREVIEW_SETTINGS)


@pytest.fixture(scope="module")
def refined_result(preview, clip_frames):
    return videolifter.refine_scene(preview, frames=clip_frames, device="cpu")


@pytest.fixture
def trainer_calls(monkeypatch):
    """Replace training by the identity, and record each chunk's trainer and training set."""
    calls = []

    def refine_chunk(trainer, training_set, gaussians, store):
        calls.append((trainer, training_set))
        rows = torch.arange(trainer.gaussian_count or len(gaussians)) % len(gaussians)
        return LiftedChunk(gaussians[rows], np.zeros(0, int), {})

    monkeypatch.setattr(ChunkTrainer, "refine_chunk", refine_chunk)
    return calls


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def test_refinement_improves_scene_in_same_coordinates(
    preview, refined_result, clip_frames, measure_psnr
):
    assert measure_psnr(refined_result, clip_frames) > measure_psnr(preview, clip_frames) + 2
    assert refined_result.metric
    for actual, expected in zip(refined_result.cameras, preview.cameras, strict=True):
        assert (actual.index, actual.name) == (expected.index, expected.name)
        np.testing.assert_allclose(actual.centre, expected.centre, atol=0.03)
    report = refined_result.report
    [record] = report["refinements"]
    assert record["config"]["preset"] == "default" and report["config"]["preset"] == "fast"
    assert record["initial_gaussian_count"] == len(preview.gaussians)
    assert record["gaussian_count"] == len(refined_result.gaussians) > len(preview.gaussians)
    assert report["details"]["working_size"] == [192, 144]
    assert list(refined_result.exposure_gains) == report["frames_used"]
    assert "refinements" not in preview.report


def test_resumed_refinement_is_bit_identical(
    preview, refined_result, clip_frames, tmp_path, monkeypatch
):
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    options = {"frames": clip_frames, "resume": tmp_path, "device": "cpu"}

    def interrupt_training(event):
        if isinstance(event, Advance) and event.stage == "polish" and event.done > 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        videolifter.refine_scene(preview, interrupt_training, **options)
    events = []
    result = videolifter.refine_scene(preview, events.append, **options)
    advances = [event for event in events if getattr(event, "stage", None) == "polish"]
    assert advances[1].done > 0.5
    assert torch.equal(result.gaussians.means, refined_result.gaussians.means)
    result.save(tmp_path)
    assert not (tmp_path / CHECKPOINT_DIRECTORY_NAME).exists()


def test_command_refines_in_place_and_is_idempotent(working_directory, capfd, monkeypatch):
    scene_directory = working_directory / "scene"
    expected_files = read_files(scene_directory)
    with monkeypatch.context() as patch:
        patch.setattr(ChunkTrainer, "refine_chunk", Mock(side_effect=KeyboardInterrupt))
        assert run_command("refine scene --preset default") == 130
    assert read_files(scene_directory) == expected_files

    assert run_command("refine scene --preset default") == 0
    result = videolifter.load("scene")
    assert result.report["details"]["preset"] == "default"
    assert str(working_directory) not in (scene_directory / "report.json").read_text()

    expected_files = read_files(scene_directory)
    capfd.readouterr()
    for command_line in "refine scene --preset default", RECONSTRUCT_COMMAND:
        assert run_command(command_line) == 0 and "already done" in capfd.readouterr().out
    assert run_command(f"{RECONSTRUCT_COMMAND} --seed 1") == 1
    assert "differs in: seed (refined)" in capfd.readouterr().err
    assert read_files(scene_directory) == expected_files


def test_command_finds_moved_inputs_and_writes_elsewhere(working_directory, trainer_calls, capfd):
    expected_files = read_files(working_directory / "scene")
    (working_directory / "scene" / PROJECT_FILE).unlink()
    del expected_files[PROJECT_FILE]
    assert run_command("refine scene") == 1 and "--input" in capfd.readouterr().err
    assert run_command("refine scene --input frames") == 1 and "--masks" in capfd.readouterr().err
    for _ in range(2):
        assert run_command("refine scene -o refined --input frames --masks masks") == 0
    assert len(trainer_calls) == 1 and "already done" in capfd.readouterr().out
    loss_weights = trainer_calls[0][1].views.get_image(0)[3]
    assert not loss_weights[55:75, 85:105].any() and loss_weights[10:40, 10:60].all()
    assert read_files(working_directory / "scene") == expected_files
    assert run_command("refine refined") == 0  # the new paths were recorded
    assert len(videolifter.load("refined").report["refinements"]) == 2


def test_changed_masks_are_rejected(working_directory):
    Image.new("L", (192, 144), 255).save("masks/0.png")
    with raises_code("input_changed", match="masks"):
        videolifter.refine_scene("scene")


def test_format_2_result_is_refined(preview, clip_frames, tmp_path, measure_psnr):
    """Formats 1 and 2 have no gains or digests, and may have a lower SH degree."""
    replace(preview, gaussians=preview.gaussians.convert_to_degree(0)).save(tmp_path)
    (tmp_path / PROJECT_FILE).unlink()
    report = json.loads((tmp_path / "report.json").read_text())
    del report["files"][PROJECT_FILE], report["coded_notes"], report["details"]
    report |= {"format_version": 2, "input": None, "config": {"preset": "fast"}}
    (tmp_path / "report.json").write_text(json.dumps(report))
    result = videolifter.refine_scene(tmp_path, frames=clip_frames, preset="fast", device="cpu")
    assert measure_psnr(result, clip_frames) > measure_psnr(preview, clip_frames)
    assert len(result.exposure_gains) == len(clip_frames)


def test_worse_scene_is_discarded(refined_result, clip_frames, monkeypatch):
    def remove_gaussians(trainer, training_set, gaussians, store):
        return LiftedChunk(gaussians[::2], np.zeros(0, int), {})

    monkeypatch.setattr(ChunkTrainer, "refine_chunk", remove_gaussians)
    with pytest.warns(videolifter.VideoLifterWarning, match="left unchanged"):
        result = videolifter.refine_scene(refined_result, frames=clip_frames, time_limit=600)
    assert result.gaussians is refined_result.gaussians
    assert result.cameras == refined_result.cameras
    assert result.report["details"] == refined_result.report["details"]


def test_max_gaussians_prunes_scene(refined_result, clip_frames, measure_psnr):
    result = videolifter.refine_scene(
        refined_result,
        frames=clip_frames,
        preset="fast",
        max_gaussians=1500,
        step_count=300,
        device="cpu",
    )
    assert len(result.gaussians) <= 1500 and measure_psnr(result, clip_frames) > 20


@pytest.mark.filterwarnings("ignore::videolifter.VideoLifterWarning")
def test_defaults_follow_result(preview, refined_result, clip_frames, trainer_calls):
    def get_config(result, **settings):
        result = videolifter.refine_scene(result, frames=clip_frames, **settings)
        return result.report["refinements"][-1]["config"]

    assert get_config(refined_result)["preset"] == "best"
    assert get_config(preview, time_limit=600)["preset"] == "best"
    best_result = preview.replace_report(config={"preset": "best", "without": "poses"})
    assert get_config(best_result).items() >= {"preset": "best", "without": "poses"}.items()

    get_config(replace(preview, exposure_gains={0: (1, 1, 1), 7: (1.7, 1, 1)}))
    _, training_set = trainer_calls[-1]
    np.testing.assert_allclose(training_set.views.gains[:, 0], 1 + np.arange(8) / 10, 1e-5)


def test_time_limit_repeats_training_while_it_improves(
    preview, refined_result, clip_frames, monkeypatch
):
    call_counts = []

    def return_refined_scene(trainer, training_set, gaussians, store):
        call_counts[-1] += 1
        return LiftedChunk(refined_result.gaussians, np.zeros(0, int), {})

    monkeypatch.setattr(ChunkTrainer, "refine_chunk", return_refined_scene)
    for preset in "best", None:
        call_counts.append(0)
        result = videolifter.refine_scene(
            preview, frames=clip_frames, time_limit=600, preset=preset
        )
    assert call_counts[0] == 1 < call_counts[1]
    assert result.report["details"]["preset"] == "fast"


def test_inputs_with_different_cameras(refined_result, clip_frames, measure_psnr):
    portrait_cameras = arc(Intrinsics.centred(120, 160, focal=190), 28, degrees=80)[8:24:2]
    dark_frames = [
        (0.7 * Room().render(camera).colour).astype(np.uint8) for camera in portrait_cameras
    ]
    inputs = [clip_frames, dark_frames]
    scene = videolifter.extend(refined_result, dark_frames, device="cpu", preset="fast")
    result = videolifter.refine_scene(scene, frames=inputs, device="cpu")
    for scene_input, input_frames in zip(result.inputs, inputs, strict=True):
        initial_psnr, final_psnr = (
            measure_psnr(candidate, input_frames, candidate.cameras[scene_input.rows])
            for candidate in (scene, result)
        )
        assert final_psnr > initial_psnr + 0.5
    assert [camera.name for camera in result.cameras] == [camera.name for camera in scene.cameras]
    assert [record["details"]["preset"] for record in result.report["inputs"]] == ["best"] * 2
    assert result.exposure_gains[result.cameras[-1].index][1] == pytest.approx(0.7, abs=0.1)


def test_chunked_scene_improves_and_resumes(
    walk_result, walk_frames, measure_psnr, tmp_path, monkeypatch, request
):
    scene = replace(walk_result, gaussians=walk_result.gaussians[::4])
    monkeypatch.setattr(partition, "COVERAGE_KEYFRAMES_PER_CHUNK", 2)
    options = {"frames": walk_frames, "resume": tmp_path, "device": "cpu"}

    def interrupt_second_chunk(event):
        if isinstance(event, Note) and event.code == "step_started" and "2 of" in event.text:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        videolifter.refine_scene(scene, interrupt_second_chunk, **options)
    events = []
    result = videolifter.refine_scene(scene, events.append, **options)
    chunk_count = result.report["details"]["sections"]
    assert chunk_count > 1
    assert [event.text for event in events if getattr(event, "code", "") == "step_started"] == [
        f"Section {number} of {chunk_count}." for number in range(2, chunk_count + 1)
    ]
    for rows in slice(0, 22, 3), slice(22, 44, 3), slice(44, None, 3):
        initial_psnr, final_psnr = (
            measure_psnr(candidate, walk_frames[rows], candidate.cameras[rows])
            for candidate in (scene, result)
        )
        assert final_psnr > initial_psnr + 1

    calls = request.getfixturevalue("trainer_calls")
    monkeypatch.setattr("videolifter.lifting.chunks.loader.MIN_CHUNK_GAUSSIANS", 1)
    pruned_result = videolifter.refine_scene(
        result, frames=walk_frames, gaussian_count=2000, step_count=1000
    )
    assert len(calls) == chunk_count and len(pruned_result.gaussians) == 2000
    assert sum(trainer.step_count for trainer, _ in calls) == 1000


def test_invalid_arguments_are_rejected(preview, clip_frames):
    for settings in {"start": 1}, {"preset": "paper"}, {"without": "tree"}, {"step_count": 0}:
        with raises_code("invalid_argument", match=next(iter(settings))):
            videolifter.refine_scene(preview, frames=clip_frames, **settings)
    with raises_code("input_not_found", match="no recorded path"):
        videolifter.refine_scene(preview)
    with raises_code("input_changed", match="different content"):
        videolifter.refine_scene(preview, frames=clip_frames[::-1])
    with raises_code("input_changed", match="has no frame"):
        videolifter.refine_scene(preview, frames=clip_frames[:-1])
    for result in (
        videolifter.TrackResult(preview.path, preview.report),
        replace(preview, gaussians=preview.gaussians[:0]),
    ):
        with raises_code("scene_missing"):
            videolifter.refine_scene(result, frames=clip_frames)
