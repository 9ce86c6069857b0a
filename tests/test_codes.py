"""Errors and notes have codes, and warnings reach the user exactly once."""

import ast
import json
import pickle
import re
import shutil
import warnings
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
from PIL import Image

import videolifter
from tests.assertions import raises_code
from videolifter import Advance, Note, VideoLifterError, VideoLifterWarning
from videolifter.cli import main
from videolifter.errors import ErrorCode, InfoCode, WarningCode
from videolifter.geometry import Intrinsics
from videolifter.pipeline.resume import open_checkpoint_store
from videolifter.progress import Progress, ignore_event, read_notes, read_warnings
from videolifter.support.checkpoints import CheckpointError, encode_json
from videolifter.synthetic import Room, arc

ROOT = Path(__file__).parents[1]
CODES = {
    "Errors": get_args(ErrorCode),
    "Warnings": get_args(WarningCode),
    "Information": get_args(InfoCode),
}
EXPECTED_CODES = ["bit_depth_guessed", "frames_not_posed"]

pytestmark = pytest.mark.filterwarnings("error::videolifter.VideoLifterWarning")


def list_warning_codes(notes):
    return [note.code for note in notes if isinstance(note, Note) and note.severity != "info"]


def record_warnings(function, *args, **kwargs):
    """Return the `VideoLifterWarning`s that the call issues."""
    with warnings.catch_warnings(record=True) as issued_warnings:
        warnings.simplefilter("always")
        function(*args, **kwargs)
    return [warning for warning in issued_warnings if warning.category is VideoLifterWarning]


def record_warning_codes(function, *args, **kwargs):
    return [warning.message.code for warning in record_warnings(function, *args, **kwargs)]


@pytest.fixture(scope="module")
def clip_directory(tmp_path_factory):
    """Return a directory of grey 12-bit frames in 16-bit files, of which the last is blank."""
    directory = tmp_path_factory.mktemp("clip")
    for camera in arc(Intrinsics.centred(160, 120, focal=150), 11, degrees=25):
        pixels = Room().render(camera).colour[..., 1].astype(np.uint16) * 16 * (camera.index < 10)
        Image.fromarray(pixels).save(directory / f"{camera.index:02d}.png")
    return directory


@pytest.fixture(scope="module")
def track_result(clip_directory):
    return videolifter.track(clip_directory, ignore_event)


def test_docs_list_every_code_under_its_severity():
    heading_parts = re.split(
        r"^## (\w+)$", (ROOT / "docs/codes.md").read_text(), flags=re.MULTILINE
    )
    documented_codes = {
        title: tuple(re.findall(r"^\| `(\w+)` \| \S", body, re.MULTILINE))
        for title, body in zip(heading_parts[1::2], heading_parts[2::2], strict=True)
    }
    assert documented_codes == CODES


def test_every_error_and_note_has_declared_code():
    used_codes = set()
    for path in (ROOT / "videolifter").rglob("*.py"):
        for call in ast.walk(ast.parse(path.read_text())):
            name = ast.unparse(call.func).split(".")[-1] if isinstance(call, ast.Call) else ""
            is_error = name in ("VideoLifterError", "CheckpointError", "TruncatedVideoError")
            if not (is_error or name == "Note") or path.name == "progress.py":
                continue
            assert len(call.args) == 2, f"{path}:{call.lineno} has no code"
            if isinstance(call.args[1], ast.Constant):
                code = call.args[1].value
                allowed_codes = (
                    CODES["Errors"] if is_error else CODES["Warnings"] + CODES["Information"]
                )
                assert code in allowed_codes, f"{path}:{call.lineno}"
                used_codes.add(code)
    assert sorted([*used_codes, "unspecified"]) == sorted(sum(CODES.values(), ()))


@pytest.mark.parametrize(
    ("original", "severity"),
    [
        (VideoLifterError("text", "timeout"), "error"),
        (CheckpointError("text", "checkpoint_damaged"), "error"),
        (VideoLifterWarning("text", "video_damaged"), "warning"),
        (Note("text", "resumed"), "info"),
    ],
)
def test_pickling_preserves_code(original, severity):
    restored = pickle.loads(pickle.dumps(original))
    assert (type(restored), str(restored)) == (type(original), "text")
    assert (restored.code, restored.severity) == (original.code, severity)


def test_note_supports_positional_pattern_matching():
    match Note("text", "resumed"):
        case Note(text):
            assert text == "text"
        case _:
            pytest.fail("The pattern did not match.")


def test_default_call_warns_once_at_callers_line(clip_directory):
    issued_warnings = record_warnings(videolifter.track, clip_directory)
    assert [warning.message.code for warning in issued_warnings] == EXPECTED_CODES
    assert {warning.filename for warning in issued_warnings} == {__file__}


def test_callback_replaces_warnings_module(clip_directory):
    events = []
    result = videolifter.track(clip_directory, events.append)
    assert (
        list_warning_codes(events)
        == list_warning_codes(read_notes(result.report))
        == EXPECTED_CODES
    )
    assert result.report["notes"] == [event.text for event in events if isinstance(event, Note)]


def test_quiet_rerun_prints_stored_warnings(clip_directory, tmp_path, capsys):
    for expected_output in ("Saved", "already done"):
        assert main(["track", str(clip_directory), "-o", str(tmp_path), "-q"]) == 0
        stored_warnings = read_warnings(json.loads((tmp_path / "report.json").read_text()))
        stdout, stderr = capsys.readouterr()
        assert list_warning_codes(stored_warnings) == EXPECTED_CODES and expected_output in stdout
        assert stderr.splitlines() == [f"Warning: {note.text}" for note in stored_warnings]


def test_resumed_run_repeats_warnings_once(clip_directory, tmp_path):
    videolifter.track(clip_directory, ignore_event, resume=tmp_path)
    events = []
    result = videolifter.track(clip_directory, events.append, resume=tmp_path)
    assert not any(isinstance(event, Advance) for event in events)
    assert (
        list_warning_codes(events)
        == list_warning_codes(read_notes(result.report))
        == EXPECTED_CODES
    )


def test_checkpoint_restores_only_unretracted_warnings(tmp_path):
    first_progress, events = Progress(ignore_event), []
    with open_checkpoint_store(tmp_path, {}, first_progress) as checkpoints:
        first_progress.record_note(Note("The video is truncated.", "video_damaged"))
        first_progress.record_note(Note("Frame 3 has no pose.", "frames_not_posed"))
        first_progress.retract_warning("frames_not_posed")
        checkpoints.write_arrays("features", {"count": encode_json(1)})
    with open_checkpoint_store(tmp_path, {}, Progress(events.append)):
        assert list_warning_codes(events) == ["video_damaged"]


def test_modified_result_warns_in_load_and_compare(track_result, tmp_path, capsys):
    track_result.save(tmp_path)
    (tmp_path / "trajectory.tum").write_text("")
    assert record_warning_codes(videolifter.load, tmp_path) == ["result_modified"]
    assert record_warning_codes(videolifter.compare, track_result, tmp_path) == ["result_modified"]
    assert main(["compare", str(tmp_path), str(tmp_path), "-q", "--json"]) == 0
    stdout, stderr = capsys.readouterr()
    [note] = read_warnings(json.loads(stdout))
    assert note.code == "result_modified" and stderr == f"Warning: {note.text}\n"


def test_motion_export_and_lifter_warn_by_default(clip_directory, track_result, tmp_path):
    assert record_warning_codes(videolifter.analyse_motion, clip_directory) == ["bit_depth_guessed"]
    assert "frames_not_posed" in record_warning_codes(
        videolifter.export, track_result, tmp_path / "cameras.txt"
    )
    with videolifter.Lifter(preset="fast", device="cpu") as lifter:
        for _ in range(4):
            lifter.add(np.asarray(Image.open(clip_directory / "00.png")))
        with (
            pytest.warns(VideoLifterWarning) as issued_warnings,
            raises_code("too_little_parallax"),
        ):
            lifter.finish()
    assert [warning.message.code for warning in issued_warnings] == ["bit_depth_guessed"]


def test_rescaling_removes_previous_scale_warning(track_result):
    with pytest.warns(VideoLifterWarning) as issued_warnings:
        uncertain_result = videolifter.scale(track_result, camera_distance=(0, 1, 0.1))
    assert [warning.message.code for warning in issued_warnings] == ["scale_uncertain"]
    assert list_warning_codes(read_notes(uncertain_result.report)) == [
        *EXPECTED_CODES,
        "scale_uncertain",
    ]
    rescaled_result = videolifter.scale(uncertain_result, camera_distance=(0, 9, 1))
    assert list_warning_codes(read_notes(rescaled_result.report)) == EXPECTED_CODES


def test_benchmark_stores_and_repeats_warnings(clip_directory, tmp_path):
    shutil.copytree(clip_directory, tmp_path / "data" / "room" / "images")
    arguments = "folder", tmp_path / "data", tmp_path / "out"
    settings = {"preset": "fast", "max_gaussians": 1000, "lpips": False}
    for removed_name in (None, None, "scores"):  # a new, a finished and an unscored scene
        if removed_name:
            shutil.rmtree(tmp_path / "out" / "room" / removed_name)
        issued_warnings = record_warnings(videolifter.benchmark, *arguments, **settings)
        assert [warning.message.code for warning in issued_warnings] == EXPECTED_CODES
        assert all(str(warning.message).startswith("room: ") for warning in issued_warnings)
        report = json.loads((tmp_path / "out" / "report.json").read_text())
        assert list_warning_codes(read_notes(report["scenes"]["room"])) == EXPECTED_CODES
    scene = videolifter.load(tmp_path / "out" / "room" / "scene")
    assert list_warning_codes(read_notes(scene.report)) == EXPECTED_CODES


@pytest.mark.parametrize("name", ["format_1", "format_2"])
def test_legacy_format_notes_load_unchanged(name):
    directory = ROOT / "tests" / "formats" / name
    expected_texts = json.loads((directory / "report.json").read_text())["notes"]
    report = videolifter.load(directory).report
    assert report["notes"] == expected_texts
    assert read_notes(report) == [Note(text, "unspecified") for text in expected_texts]
