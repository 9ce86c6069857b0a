"""A finished result is replaced only with --overwrite, and contains no directory names."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

import videolifter
from tests.assertions import raises_code
from videolifter import Gaussians, Result, load
from videolifter.batch import tracking
from videolifter.capture import open_frame_source
from videolifter.cli import main
from videolifter.formats.project import PROJECT_FILE
from videolifter.formats.video import write_video
from videolifter.geometry import Intrinsics
from videolifter.scene.privacy import redact_text
from videolifter.support.processes import Outcome
from videolifter.support.staging import CHECKPOINT_DIRECTORY_NAME
from videolifter.synthetic import Room, arc

MARKER = "Zebulon"
CLIENT_DIRECTORY = f"{MARKER} & {MARKER} Ltd"


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def assert_no_marker(directory):
    files = read_files(directory)
    assert files
    for path, data in files.items():
        if path.name != PROJECT_FILE:
            assert MARKER.encode() not in data and MARKER not in str(path), path


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    """Return a directory with a video and masks in `CLIENT_DIRECTORY`, and a result in `out`."""
    root = tmp_path_factory.mktemp("reruns")
    mask_directory = root / CLIENT_DIRECTORY / f"{MARKER} masks"
    mask_directory.mkdir(parents=True)
    cameras = arc(Intrinsics.centred(160, 120, focal=150), 10, degrees=25)
    video_path = root / CLIENT_DIRECTORY / "walk.mp4"
    write_video(video_path, (Room().render(camera).colour for camera in cameras), (160, 120), 10)
    for camera in cameras:
        mask = Image.new("L", (160, 120), 255)
        mask.paste(0, (0, 0, 10, 10))
        mask.save(mask_directory / f"frame_{camera.index:06d}.png")
    assert (
        main(
            [
                "track",
                str(video_path),
                "--masks",
                str(mask_directory),
                "-o",
                str(root / "out"),
                "-q",
            ]
        )
        == 0
    )
    return root


@pytest.fixture(autouse=True)
def working_directory(template_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(template_directory, tmp_path / "copy"))


@pytest.fixture
def skip_computation(template_directory, monkeypatch):
    """Replace tracking and training by the template's cameras with a Gaussian at each point."""
    import torch

    track_result = load(template_directory / "out")
    means = torch.tensor(track_result.path.points, dtype=torch.float32)
    ones = torch.ones(len(means), 4)
    gaussians = Gaussians(means, -3 * ones[:, :3], ones, ones[:, 0], ones[:, None, :3])
    scene = Result(
        **{key: value for key, value in vars(track_result).items() if key != "inputs"},
        gaussians=gaussians,
    )
    # First, because importing `demo` later would bind it to the mocked `lift` permanently.
    monkeypatch.setattr("videolifter.diagnostics.demo.run_demo", lambda *_, **__: scene)
    monkeypatch.setattr("videolifter.api.track", lambda *_, **__: track_result)
    monkeypatch.setattr("videolifter.api.lift", lambda *_, **__: scene)
    monkeypatch.setattr("videolifter.api.extend", lambda *_, **__: scene)
    return scene


VIDEO_PATH, MASK_DIRECTORY = f"{CLIENT_DIRECTORY}/walk.mp4", f"{CLIENT_DIRECTORY}/{MARKER} masks"
TRACK_COMMAND = ["track", VIDEO_PATH, "--masks", MASK_DIRECTORY, "-o", "out"]


@pytest.mark.parametrize(
    ("command", "changed_options"),
    [
        (["reconstruct", VIDEO_PATH], ["--max-gaussians", "1000"]),
        (["track", VIDEO_PATH], ["--end", "0.5"]),
        (["demo"], ["--preset", "best"]),
        (
            ["scale", "out", "--camera-distance", "0", "9", "1"],
            ["--camera-distance", "0", "9", "2"],
        ),
        (["extend", "out", VIDEO_PATH], ["--seed", "1"]),
    ],
)
def test_finished_result_requires_overwrite(skip_computation, capsys, command, changed_options):
    command = [*command, "-o", "result"]
    assert main(command) == 0
    expected_files = read_files("result")
    capsys.readouterr()
    assert main(command) == 0
    assert "already done" in capsys.readouterr().out
    assert main([*command, *changed_options]) == 1
    message = capsys.readouterr().err
    assert "--overwrite" in message and changed_options[0][2:].replace("-", "_") in message
    assert read_files("result") == expected_files
    assert main([*command, *changed_options, "--overwrite"]) == 0
    assert read_files("result") != expected_files


def test_rerun_compares_contents_and_not_paths(capsys):
    os.rename(VIDEO_PATH, "renamed.mp4")
    assert main(["track", "renamed.mp4", *TRACK_COMMAND[2:]]) == 0
    assert "already done" in capsys.readouterr().out
    Path(VIDEO_PATH).write_bytes(Path("renamed.mp4").read_bytes()[:-1] + b"!")
    Image.new("L", (160, 120), 255).save(f"{MASK_DIRECTORY}/frame_000003.png")
    assert main(TRACK_COMMAND) == 1
    assert "differs in: input, masks." in capsys.readouterr().err


def test_rerun_detects_changed_nerfstudio_mask(skip_computation, capsys):
    assert main(["export", "out", "set", "--format", "nerfstudio"]) == 0
    command = ["track", "set", "--poses", "set/transforms.json", "-o", "result"]
    assert main(command) == 0
    mask_path = json.loads(Path("set/transforms.json").read_text())["frames"][0]["mask_path"]
    Image.new("L", (160, 120), 255).save(f"set/{mask_path}")
    assert main(command) == 1
    assert "differs in: input, poses." in capsys.readouterr().err


def test_rerun_preserves_scaled_result(capsys):
    assert main(["scale", "out", "--camera-distance", "0", "9", "1"]) == 0
    assert main(TRACK_COMMAND) == 1
    assert "of `videolifter scale`" in capsys.readouterr().err and load("out").metric


def test_rerun_detects_corrupt_result(skip_computation, capsys):
    os.truncate("out/sparse/0/images.bin", 100)
    assert main(TRACK_COMMAND) == 1
    assert "images.bin is missing, damaged or edited" in capsys.readouterr().err
    assert main([*TRACK_COMMAND, "--overwrite"]) == 0
    assert len(load("out").cameras) == 10


def test_save_replaces_unless_overwrite_is_false():
    result = load("out")
    with raises_code("output_exists", match="contains a finished result"):
        result.save("out", overwrite=False)
    replace(result, report={"run": 2}).save("out")
    assert load("out").report == {"run": 2}


def test_save_deletes_only_own_checkpoints():
    videolifter.track(VIDEO_PATH, poses="out", resume="result", seed=1)
    other_checkpoints = read_files(f"result/{CHECKPOINT_DIRECTORY_NAME}")
    with pytest.warns(videolifter.VideoLifterWarning, match="checkpoints of other runs"):
        videolifter.track(VIDEO_PATH, poses="out", resume="result").save("result")
    assert other_checkpoints
    assert read_files(f"result/{CHECKPOINT_DIRECTORY_NAME}") == other_checkpoints
    assert main(["scale", "result", "--camera-distance", "0", "9", "1"]) == 0
    assert read_files(f"result/{CHECKPOINT_DIRECTORY_NAME}") == other_checkpoints


def test_result_and_exports_omit_directory_names(skip_computation):
    assert main(["reconstruct", VIDEO_PATH, "-o", "shared/scene"]) == 0
    assert (
        main(["track", VIDEO_PATH, "--poses", f"{CLIENT_DIRECTORY}/../out", "-o", "shared/cameras"])
        == 0
    )
    for name in ("a.ply", "a.glb", "a.txt"):
        assert main(["export", "shared/scene", f"shared/{name}"]) == 0
    for name in ("colmap", "nerfstudio"):
        assert main(["export", "out", f"shared/{name}", "--format", name]) == 0
    assert_no_marker("shared")
    assert_no_marker("out")
    assert Path("shared/scene", PROJECT_FILE).stat().st_mode & 0o077 == 0


def test_batch_omits_directory_names(monkeypatch):
    monkeypatch.setattr(
        tracking,
        "run_in_processes",
        lambda jobs, *_: ((key, Outcome.from_call(task)) for key, task in jobs),
    )
    Path(CLIENT_DIRECTORY, "broken.mp4").write_text("not a video")
    shutil.copytree(MASK_DIRECTORY, f"{MARKER}-masks/walk")
    clips = [VIDEO_PATH, f"{CLIENT_DIRECTORY}/broken.mp4", f"{CLIENT_DIRECTORY}/missing.mp4"]
    monkeypatch.setattr(
        "videolifter.api.track", lambda source, *_, **__: open_frame_source(source) and load("out")
    )
    records = videolifter.track_many(clips, "batch", masks=os.path.abspath(f"{MARKER}-masks"))
    assert [record["status"] for record in records] == ["tracked", "failed", "failed"]
    assert_no_marker("batch")
    clip_paths = json.loads(Path("batch", PROJECT_FILE).read_text())["clips"]
    assert Path("batch", clip_paths[records[1]["id"]]).samefile(clips[1])


def test_project_file_stores_paths_digests_and_gains():
    replace(load("out"), exposure_gains={3: (1.0, 0.9, 1.25)}).save("saved")
    result = load("saved")
    assert result.source.samefile(VIDEO_PATH) and result.exposure_gains == {3: (1.0, 0.9, 1.25)}
    files = result.inputs[0].files
    assert files.paths["masks"].samefile(MASK_DIRECTORY)
    assert files.digests.keys() == {
        "source",
        "masks",
    }


def test_result_works_without_project_file(skip_computation, capsys):
    skip_computation.save("received")
    Path("received", PROJECT_FILE).unlink()
    events = []
    assert load("received", events.append).source is None and not events
    assert main(["export", "received", "a.splat"]) == 0
    assert main(["render", "received", "--size", "32x32", "--seconds", "0.1"]) == 0
    export_command = ["export", "received", "set", "--format", "colmap"]
    assert main(export_command) == 1
    assert "--input" in capsys.readouterr().err
    assert main([*export_command, "--input", VIDEO_PATH, "--masks", MASK_DIRECTORY]) == 0
    assert main(["scale", "received", "--camera-distance", "0", "9", "1"]) == 0


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{absolute}/walk.mp4 is empty.", "walk.mp4 is empty."),
        (f"{MASK_DIRECTORY} has 3 files.", "<private> has 3 files."),
        (f"No file: '{MASK_DIRECTORY}/a.png'", "No file: 'a.png'"),
        ("Cannot use /home/name/.cache/model.bin.", "Cannot use model.bin."),
        ("1/2 of sparse/0, https://a.org/b/c, org/model", None),
    ],
)
def test_redact_text_removes_directory_names(text, expected):
    text = text.format(absolute=os.path.abspath(CLIENT_DIRECTORY))
    assert redact_text(text, [VIDEO_PATH, os.path.abspath(MASK_DIRECTORY)]) == (expected or text)
