"""Inputs are identified by content: a moved input is recognised, and a changed one is rejected."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import videolifter
from tests.assertions import raises_code
from videolifter import Gaussians, Result, VideoLifterWarning, api, load, track_many
from videolifter.batch import tracking
from videolifter.capture import open_frame_source
from videolifter.cli import main
from videolifter.evaluation import suite, trial
from videolifter.formats.video import write_video
from videolifter.geometry import Intrinsics
from videolifter.pipeline.inputs.input_files import InputFiles
from videolifter.pipeline.run import InputRun
from videolifter.pipeline.scaling import metres
from videolifter.progress import ignore_event, read_warnings
from videolifter.scene.privacy import redact_text
from videolifter.support.processes import Outcome
from videolifter.support.staging import CHECKPOINT_DIRECTORY_NAME
from videolifter.synthetic import Room, arc

FRAME_SIZE = 160, 120
TRACK_COMMAND = ["track", "walk.mp4", "--masks", "masks", "-o", "out"]
EXPORT_COMMAND = ["export", "out", "data_set", "--format", "colmap", "--max-frames", "3"]


def read_files(directory):
    paths = (
        path for path in Path(directory).rglob("*") if CHECKPOINT_DIRECTORY_NAME not in path.parts
    )
    return {path: path.read_bytes() for path in paths if path.is_file()}


def attach_gaussians(track_result):
    means = torch.tensor(track_result.path.points, dtype=torch.float32)
    ones = torch.ones(len(means), 4)
    gaussians = Gaussians(means, -3 * ones[:, :3], ones, ones[:, 0], ones[:, None, :3])
    return Result(
        **{key: value for key, value in vars(track_result).items() if key != "inputs"},
        gaussians=gaussians,
    )


@pytest.fixture(scope="module")
def frames():
    return [
        Room().render(camera).colour
        for camera in arc(Intrinsics.centred(*FRAME_SIZE, 150), 10, degrees=25)
    ]


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory, frames):
    """Return a directory with two videos, the masks of `walk.mp4`, and its result in `out`."""
    root = tmp_path_factory.mktemp("identity") / "template"
    (root / "masks").mkdir(parents=True)
    write_video(root / "walk.mp4", frames, FRAME_SIZE, 10)
    write_video(root / "other.mp4", frames[::-1], FRAME_SIZE, 10)
    mask = Image.new("L", FRAME_SIZE, 255)
    mask.paste(0, (0, 0, 10, 10))
    for index in range(len(frames)):
        mask.save(root / "masks" / f"frame_{index:06d}.png")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        assert main([*TRACK_COMMAND, "-q"]) == 0
    return root.rename(root.with_name("moved"))  # so that copies cannot find these inputs


@pytest.fixture(autouse=True)
def working_directory(template_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(template_directory, tmp_path / "copy"))


@pytest.fixture
def tracked_names(monkeypatch):
    """Run a batch of `clips/` in this process with stored cameras, and list the tracked clips."""
    names, result = [], load("out")

    def track_clip(source, *_, **settings):
        names.append(source.name)
        return replace(result, source=source, report=result.report | {"run": len(names)})

    monkeypatch.setattr(api, "track", track_clip)
    monkeypatch.setattr(
        tracking,
        "run_in_processes",
        lambda jobs, *_: ((key, Outcome.from_call(job)) for key, job in jobs),
    )
    os.mkdir("clips")
    for name in ("a.mp4", "b.mp4"):
        shutil.copy("walk.mp4", f"clips/{name}")
    return names


def test_batch_replaces_changed_clip_only_with_overwrite(tracked_names):
    directory = Path("batch", track_many("clips", "batch")[0]["folder"])
    expected_files = read_files(directory)
    shutil.copy("other.mp4", "clips/a.mp4")
    os.utime("clips/b.mp4", (0, 0))
    changed_record, touched_record = track_many("clips", "batch")
    assert changed_record["error_code"] == "output_exists"
    assert "--overwrite" in changed_record["error"]
    assert changed_record["error"].startswith(f"{directory.name} holds a finished result")
    assert (touched_record["status"], touched_record["frames_posed"]) == ("tracked", 10)
    assert read_files(directory) == expected_files
    assert main(["track", "clips", "-o", "batch", "--overwrite"]) == 0
    assert tracked_names == ["a.mp4", "b.mp4", "a.mp4"]
    os.remove("clips/a.mp4")
    assert track_many(["clips/a.mp4"], "batch")[0]["error_code"] == "input_not_found"


def test_batch_detects_changed_masks_of_data_set(tracked_names, frames):
    for name in ("images", "masks"):
        os.makedirs(f"set/{name}")
    for index, pixels in enumerate(frames[:3]):
        Image.fromarray(pixels).save(f"set/images/{index}.jpg")
        shutil.copy("masks/frame_000000.png", f"set/masks/{index}.jpg.png")
    assert track_many(["set"], "batch")[0]["status"] == "tracked"
    Image.new("L", FRAME_SIZE, 255).save("set/masks/1.jpg.png")
    assert track_many(["set"], "batch")[0]["error_code"] == "output_exists"


def test_batch_without_manifest_preserves_results(tracked_names):
    track_many("clips", "batch")
    os.remove("batch/clips.jsonl")
    with raises_code("output_exists", match="whose end is None, not 0.5"):
        track_many("clips", "batch", end=0.5)
    assert [record["status"] for record in track_many("clips", "batch")] == ["tracked"] * 2
    assert tracked_names == ["a.mp4", "b.mp4"]


def test_interrupted_batch_overwrite_resumes(tracked_names):
    def raise_interrupt(record):
        raise KeyboardInterrupt

    track_many("clips", "batch")
    tracked_names.clear()
    with pytest.raises(KeyboardInterrupt):
        track_many("clips", "batch", seed=1, overwrite=True, on_clip=raise_interrupt)
    records = track_many("clips", "batch", seed=1)
    assert [record["error_code"] for record in records] == [None, "output_exists"]
    records = track_many("clips", "batch", seed=1, overwrite=True)
    assert [record["status"] for record in records] == ["tracked"] * 2
    assert tracked_names == ["a.mp4", "b.mp4"]


def test_batch_detects_new_weights_of_hub_model(tracked_names, monkeypatch):
    os.mkdir("snapshot")
    Path("snapshot/config.json").write_text("{}")
    (weights_path := Path("snapshot/model.safetensors")).write_text("first revision")
    monkeypatch.setattr(
        "videolifter.pipeline.scaling.depth_model.download_weights", lambda *_: weights_path
    )
    track_many("clips", "batch", metric_model="default")
    Path("snapshot/preprocessor_config.json").write_text("{}")  # the first load downloads it
    track_many("clips", "batch", metric_model="default")
    weights_path.write_text("second revision")
    with raises_code("output_exists", match="whose weights_digest is"):
        track_many("clips", "batch", metric_model="default")
    assert len(tracked_names) == 2


def test_interrupted_overwrite_preserves_result_and_resumes(monkeypatch, capsys):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    command, expected_files = [*TRACK_COMMAND, "--end", "0.75"], read_files("out")
    with monkeypatch.context() as patch:
        patch.setattr(InputRun, "build_track_result", raise_interrupt)
        assert main([*command, "--overwrite"]) == 130
    assert main(command) == 1
    assert read_files("out") == expected_files
    capsys.readouterr()

    assert main([*TRACK_COMMAND, "-q"]) == 0
    stdout, stderr = capsys.readouterr()
    assert "already done" in stdout and f"out/{CHECKPOINT_DIRECTORY_NAME} contains " in stderr

    monkeypatch.setattr(
        InputRun, "estimate_reconstruction", lambda *_: pytest.fail("The run did not resume.")
    )
    assert main([*command, "--overwrite"]) == 0
    assert len(load("out").cameras) == 8 and not Path("out", CHECKPOINT_DIRECTORY_NAME).exists()
    assert CHECKPOINT_DIRECTORY_NAME not in capsys.readouterr().err
    assert main(command) == 0


def test_save_reports_stale_checkpoints():
    Path("out", CHECKPOINT_DIRECTORY_NAME, "other_run").mkdir(parents=True)
    Path("out", CHECKPOINT_DIRECTORY_NAME, "other_run", "path.npz").write_bytes(bytes(2_500_000))
    with pytest.warns(
        VideoLifterWarning, match=f"out/{CHECKPOINT_DIRECTORY_NAME} contains 2.5 MB"
    ) as issued_warnings:
        load("out").save("out")
    assert [warning.message.code for warning in issued_warnings] == ["stale_checkpoints"]
    assert CHECKPOINT_DIRECTORY_NAME not in Path("out/report.json").read_text()


def test_extend_compares_contents(monkeypatch):
    monkeypatch.setattr(api, "_lift_input", lambda run, existing_result, *_: existing_result)
    scene = attach_gaussians(load("out"))
    shutil.copy("walk.mp4", "renamed.mp4")
    for settings in ({}, {"start": 0}):
        with raises_code("invalid_argument", match="part of the scene already"):
            api.extend(scene, "renamed.mp4", **settings)
    with raises_code("invalid_argument", match="part of the scene already"):
        api.lift(["walk.mp4", "renamed.mp4"])
    assert api.extend(scene, "renamed.mp4", start=0.3).cameras
    shutil.copy("other.mp4", "walk.mp4")
    assert api.extend(scene, "walk.mp4").cameras
    with raises_code("invalid_argument", match="part of the scene already"):
        api.extend(replace(scene, input_files=(InputFiles(),)), "walk.mp4")  # formats 1 and 2


def test_extend_rejects_duplicate_image_list(frames, monkeypatch):
    paths = [f"{index}.png" for index in range(len(frames))]
    for path, pixels in zip(paths, frames, strict=True):
        Image.fromarray(pixels).save(path)
    scene = attach_gaussians(load("out"))
    monkeypatch.setattr(
        api, "_lift_input", lambda run, *_: replace(scene, **run._get_input_fields())
    )
    with raises_code("invalid_argument", match="part of the scene already"):
        api.extend(api.lift(paths), paths)


def test_moved_result_finds_its_inputs(capsys):
    load("out").save("saved")
    os.renames("saved", "deep/er/saved")
    export_command = [EXPORT_COMMAND[0], "deep/er/saved", *EXPORT_COMMAND[2:]]
    os.rename("walk.mp4", "away.mp4")
    assert main(export_command) == 1
    assert f"no longer at {Path('walk.mp4').resolve()}" in capsys.readouterr().err
    os.rename("away.mp4", "walk.mp4")
    assert main(export_command) == 0


def test_rerun_records_moved_inputs(capsys):
    os.renames("walk.mp4", "archive/renamed.mp4")
    os.rename("masks", "archive/masks")
    command = ["track", "archive/renamed.mp4", "--masks", "archive/masks", "-o", "out"]
    for _ in range(2):
        assert main(command) == 0
        assert "already done" in capsys.readouterr().out
    assert main(EXPORT_COMMAND) == 0


def test_rerun_records_moved_input_of_scene(monkeypatch):
    scene = attach_gaussians(load("out"))
    monkeypatch.setattr(api, "lift", lambda *_, **__: scene)
    assert main(["reconstruct", "walk.mp4", "-o", "scene"]) == 0
    os.rename("walk.mp4", "renamed.mp4")
    assert main(["reconstruct", "renamed.mp4", "-o", "scene"]) == 0
    result = load("scene", pytest.fail)  # a modified file would give a note
    assert result.source.samefile("renamed.mp4") and len(result.gaussians) == len(scene.gaussians)


def test_unrelated_files_do_not_change_masks(capsys):
    for name in ("masks/Thumbs.db", "masks/desktop.ini", "masks/labels.json"):
        Path(name).write_text("not a mask")
    assert main(TRACK_COMMAND) == 0
    assert "already done" in capsys.readouterr().out
    assert main(EXPORT_COMMAND) == 0


def test_model_scale_accepts_moved_masks_and_warns(monkeypatch, capsys):
    class ConstantDepthModel:
        def __init__(self, name, device):
            self.name = name

        def predict_depth(self, pixels):
            assert not pixels[:10, :10].any()
            return np.full(pixels.shape[:2], 6.0)

    monkeypatch.setattr(metres, "MetricDepthModel", ConstantDepthModel)
    os.rename("masks", "moved")
    command = ["scale", "out", "--metric-model", "default", "-q"]
    assert main(command) == 1
    assert "--masks" in capsys.readouterr().err
    assert main([*command, "--masks", "moved"]) == 0
    assert "is approximate" in capsys.readouterr().err
    result = load("out")
    assert "scale_approximate" in [note.code for note in read_warnings(result.report)]
    assert not read_warnings(videolifter.scale(result, camera_distance=(0, 9, 1)).report)


@pytest.fixture
def skip_training(monkeypatch):
    def lift_without_training(frame_source, progress, **settings):
        return attach_gaussians(api.track(frame_source, ignore_event))

    monkeypatch.setattr(trial, "lift", lift_without_training)


def test_evaluate_scores_crop_box_and_records_input(frames, skip_training):
    letterboxed_frames = [np.pad(pixels, ((40, 40), (0, 0), (0, 0))) for pixels in frames]
    write_video(Path("bars.mp4"), letterboxed_frames, (160, 200), 10)
    scores = videolifter.evaluate("bars.mp4", "evaluation", ignore_event, lpips=False)
    _, top, width, height = scores["picture"]
    assert top >= 40 and top + height <= 160
    with Image.open("evaluation/scores/withheld_000004.jpg") as image:
        comparison = np.asarray(image).astype(float)
    assert comparison.shape[:2] == (height, 2 * width)
    expected = next(open_frame_source("bars.mp4").iter_frames(None, [4])).pixels[top : top + height]
    assert np.abs(comparison[:, :width] - expected).mean() < 8
    assert main([EXPORT_COMMAND[0], "evaluation/scene", *EXPORT_COMMAND[2:]]) == 0


def test_benchmark_preserves_scene_of_changed_input(skip_training, monkeypatch):
    monkeypatch.setattr(suite, "run_isolated", lambda task, callback: task(callback))
    monkeypatch.setattr(trial, "plot_trajectory", lambda *_: None)
    os.renames("walk.mp4", "data/walk.mp4")
    arguments = "folder", "data", "benchmark", ignore_event
    assert not suite.benchmark(*arguments, lpips=False)["failed"]
    expected_files = read_files("benchmark/walk")
    shutil.copy("other.mp4", "data/walk.mp4")
    assert suite.benchmark(*arguments, lpips=False)["failed_codes"] == {"walk": "output_exists"}
    assert read_files("benchmark/walk") == expected_files
    assert "--restart" in json.loads(Path("benchmark/report.json").read_text())["failed"]["walk"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Masks in /absent/jo/My Client/a.png differ.", "Masks in a.png differ."),
        ("{root}/Acme, Inc. (2026)/my masks has 3 files/frame.", "<private> has 3 files/frame."),
        ("{root}/Acme, Inc. (2026)/my masks/a b.png is empty.", "a b.png is empty."),
        ("{root}/walk.mp4 has 30 frames/s", "walk.mp4 has 30 frames/s"),
        ("/absent/a.mp4 or /absent/b c/d.mp4, and/or e", "a.mp4 or d.mp4, and/or e"),
        ("frames/a.mp4 has 30 frames/s and/or more", "a.mp4 has 30 frames/s and/or more"),
        ("frames/my clip.mp4 and frames/b.png", "my clip.mp4 and b.png"),
    ],
)
def test_redact_text_handles_unlisted_paths(text, expected):
    os.makedirs("Acme, Inc. (2026)/my masks")
    known_paths = ["frames/a.mp4", "frames/my clip.mp4"]
    assert redact_text(text.format(root=os.getcwd()), known_paths) == expected
