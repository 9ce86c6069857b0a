import signal
import subprocess
import sys
from dataclasses import fields

import pytest
from PIL import Image

import videolifter
from videolifter import Advance, Config, Note
from videolifter.cli import display, main
from videolifter.formats.video import write_video


@pytest.fixture
def input_directory(tmp_path, small_frames, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "text.mp4").write_text("not a video " * 100)
    (tmp_path / "no-frames").mkdir()
    (tmp_path / "one-frame").mkdir()
    Image.fromarray(small_frames[0]).save(tmp_path / "one-frame" / "a.png")
    write_video(tmp_path / "one-frame.mp4", small_frames[:1], (96, 64), 24)
    write_video(tmp_path / "still.mp4", small_frames[[0] * 12], (96, 64), 24)
    (tmp_path / "unfinished.mp4").write_bytes((tmp_path / "still.mp4").read_bytes()[:2000])
    return tmp_path


@pytest.mark.parametrize("command", ["reconstruct", "track"])
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("missing.mp4", "does not exist"),
        ("empty.mp4", "is empty"),
        ("text.mp4", "not a video"),
        ("unfinished.mp4", "never finished"),
        ("no-frames", "no images"),
        ("one-frame", "single frame"),
        ("one-frame/a.png", "single frame"),
        ("one-frame.mp4", "single frame"),
        ("still.mp4", "Move the camera"),
        ("still.mp4 --fov 400", "fov must be"),
        ("still.mp4 --poses missing", "no poses at"),
        ("still.mp4 -o one-frame", "not a VideoLifter result"),
    ],
)
def test_failure_prints_one_line_and_writes_no_files(
    input_directory, capfd, command, arguments, cause
):
    expected_paths = set(input_directory.rglob("*"))
    assert main([command, "--quiet", *arguments.split()]) == 1
    stdout, stderr = capfd.readouterr()
    assert (stdout, stderr.count("\n")) == ("", 1)
    assert cause in stderr
    assert set(input_directory.rglob("*")) == expected_paths


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_interrupt_leaves_no_files(input_directory, capfd, monkeypatch, signal_number):
    monkeypatch.setattr(
        display._ProgressLog, "__call__", lambda *_: signal.raise_signal(signal_number)
    )
    expected_paths = set(input_directory.rglob("*"))
    # Background jobs and nohup ignore these signals.
    default_handler = (
        signal.default_int_handler if signal_number == signal.SIGINT else signal.SIG_DFL
    )
    previous_handler = signal.signal(signal_number, default_handler)
    try:
        assert main(["track", "still.mp4"]) == 130
    finally:
        signal.signal(signal_number, previous_handler)
    assert capfd.readouterr().err == "videolifter: Interrupted.\n"
    assert set(input_directory.rglob("*")) == expected_paths


def test_traceback_requires_option(input_directory, capfd, monkeypatch):
    monkeypatch.setattr("videolifter.pipeline.run.track_footage", lambda *_: 1 / 0)
    assert main(["track", "still.mp4"]) == 1
    assert "--traceback" in capfd.readouterr().err
    with pytest.raises(ZeroDivisionError):
        main(["track", "still.mp4", "--traceback"])


def test_every_setting_is_an_option(capsys):
    with pytest.raises(SystemExit):
        main(["reconstruct", "--help"])
    text = capsys.readouterr().out
    assert all(f"--{field.name.replace('_', '-')}" in text for field in fields(Config))


def test_help_imports_no_libraries():
    command = [sys.executable, "-X", "importtime", "-m", "videolifter", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert not {"numpy", "torch", "av", "cv2", "pycolmap", "rich"} & set(imports)


def test_every_public_name_exists():
    assert all(getattr(videolifter, name) for name in videolifter.__all__)


def test_non_interactive_progress_prints_lines(capsys, monkeypatch):
    monkeypatch.setenv("TTY_INTERACTIVE", "0")
    timestamps = iter([0, 1, 20, 21, 40, 40])
    monkeypatch.setattr(display, "monotonic", lambda: next(timestamps))
    with display.open_progress_display(quiet=False) as show_event:
        for completed_units in (0, 1, 4):
            show_event(Advance("tracking", completed_units, 10))
        show_event(Note("[bold] stays"))
        show_event(Advance("tracking", 10, 10))
        show_event(Advance("tracking", 11, 11))
    assert capsys.readouterr().err.splitlines() == [
        "tracking: started",
        "tracking: 40%, about 30 s left",
        "[bold] stays",
        "tracking: done in 40.0 s",
    ]


def test_interactive_progress_draws_bars(capsys, monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    with display.open_progress_display(quiet=False) as show_event:
        show_event(Advance("tracking", 0, 10))
        show_event(Advance("tracking", 4, 10))
    stderr = capsys.readouterr().err
    assert all(text in stderr for text in ("tracking", "━", "40%", "left"))
