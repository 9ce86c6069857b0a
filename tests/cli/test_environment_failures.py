"""Signals, closed pipes, memory limits and failed downloads."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import cv2
import huggingface_hub
import numpy as np
import pytest
import torch

from tests.assertions import raises_code
from videolifter import Note
from videolifter.cli import main
from videolifter.cli.display import open_progress_display
from videolifter.formats.video import write_video
from videolifter.support.optional_dependencies import download_weights

HOST_PROGRAM = """
import faulthandler, signal
from concurrent.futures import ThreadPoolExecutor
import videolifter

faulthandler.enable()
signal.signal(signal.SIGTERM, lambda *_: print("host handler", flush=True))
with ThreadPoolExecutor(1) as pool:
    list(pool.map(lambda name: getattr(videolifter, name), videolifter.__all__))
signal.raise_signal(signal.SIGTERM)
signal.raise_signal(signal.SIGFPE)
"""
MEMORY_LIMITED_PROGRAM = """
import resource, sys
from videolifter.cli import main

used_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 2**25,) * 2)
sys.exit(main(["doctor"]))
"""


@pytest.fixture
def run_as_command(monkeypatch, capsys):
    """Return a runner that calls a function as a command, and returns its status and stderr."""

    def run_command(function):
        monkeypatch.setattr(
            "videolifter.diagnostics.doctor.check_installation", lambda: [function()][:0]
        )
        return main(["doctor"]), capsys.readouterr().err

    return run_command


@pytest.fixture
def closed_pipe():
    """Yield a broken pipe. As at interpreter exit, closing it fails if output is buffered."""
    read_end, write_end = os.pipe()
    os.close(read_end)
    with open(write_end, "w") as pipe:
        yield pipe


def test_imports_preserve_host_signal_handlers(tmp_path):
    command = [sys.executable, "-c", HOST_PROGRAM]
    host_process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert host_process.stdout == "host handler\n"
    assert host_process.stderr.startswith("Fatal Python error")


def test_repeated_sighup_does_not_abort_cleanup(run_as_command):
    call_log = []

    def raise_sighup_twice():
        try:
            signal.raise_signal(signal.SIGHUP)
        finally:
            signal.raise_signal(signal.SIGHUP)
            call_log.append("cleanup")

    previous_handler = signal.signal(signal.SIGHUP, lambda *_: call_log.append("previous handler"))
    try:
        assert run_as_command(raise_sighup_twice) == (130, "videolifter: Interrupted.\n")
        signal.raise_signal(signal.SIGHUP)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # as under nohup
        assert run_as_command(raise_sighup_twice) == (0, "")
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
    assert call_log == ["cleanup", "previous handler", "cleanup"]


@pytest.mark.parametrize("text", ["buffered", "larger than the buffer" * 10**4], ids=len)
def test_broken_pipe_exits_with_141(run_as_command, closed_pipe, text):
    with redirect_stdout(closed_pipe):
        exit_status, message = run_as_command(partial(print, text))
    assert exit_status == 141 and "closed the pipe" in message


def test_broken_progress_pipe_does_not_abort_command(run_as_command, closed_pipe):
    def show_progress():
        with open_progress_display(quiet=False) as show_event:
            show_event(Note("tracking"))

    with redirect_stderr(closed_pipe):
        assert run_as_command(show_progress) == (0, "")


@pytest.mark.parametrize(
    "allocate",
    [
        partial(torch.empty, 2**58),
        partial(cv2.resize, np.zeros((2, 2), np.float32), (2**28, 2**28)),
    ],
    ids=["torch", "opencv"],
)
def test_failed_allocation_reports_out_of_memory(run_as_command, allocate):
    exit_status, message = run_as_command(allocate)
    assert exit_status == 1 and message.startswith("videolifter: Out of memory.")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_import_failure_reports_memory_limit():
    command = [sys.executable, "-c", MEMORY_LIMITED_PROGRAM]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 1
    assert "ulimit -v" in process.stderr and "bug" not in process.stderr


def test_deleted_input_is_not_reported_as_permission_error(
    tmp_path, small_frames, monkeypatch, capsys
):
    video_path = tmp_path / "walk.mp4"
    write_video(video_path, small_frames, (96, 64), 24)
    monkeypatch.setattr(
        "videolifter.cli.display._ProgressLog.__call__",
        lambda *_: video_path.unlink(missing_ok=True),
    )
    assert main(["track", str(video_path), "-o", str(tmp_path / "out")]) == 1
    message = capsys.readouterr().err
    assert "deleted" in message and "permission" not in message


class TruncatingHubHandler(BaseHTTPRequestHandler):
    """Sends a file's headers, and closes the connection before its body."""

    def do_HEAD(self):
        self.send_response(200)
        for name, value in {"X-Repo-Commit": "a" * 40, "ETag": "b", "Content-Length": 99}.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()


def test_truncated_download_raises_download_failed(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), TruncatingHubHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        download = partial(
            huggingface_hub.hf_hub_download, endpoint=endpoint, cache_dir=tmp_path, token=False
        )
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        # Telemetry would contact the real hub, and leave that connection open.
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # between retries
        with raises_code("download_failed", match="Cannot download owner/model") as exception_info:
            download_weights("owner/model", "")
        server.shutdown()
    assert not isinstance(exception_info.value.__cause__, OSError)
