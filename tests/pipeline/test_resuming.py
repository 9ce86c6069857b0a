import errno
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import videolifter
from tests.assertions import raises_code
from videolifter import Advance, Note
from videolifter.formats.project import PROJECT_FILE
from videolifter.formats.result_directory import lock_directory
from videolifter.lifting.optimisation import optimiser
from videolifter.support import checkpoints
from videolifter.support.staging import CHECKPOINT_DIRECTORY_NAME

SETTINGS = {"preset": "fast", "device": "cpu"}


@pytest.fixture(autouse=True)
def checkpoint_every_batch(monkeypatch):
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_CHECKPOINTS", 0)


def interrupt_lift(frames, directory, stage, fraction, **settings):
    def handle_event(event):
        if isinstance(event, Advance) and event.stage == stage and event.done > fraction:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        videolifter.lift(frames, handle_event, resume=directory, **SETTINGS | settings)


def collect_initial_notes(frames, directory, **settings):
    notes = []

    def handle_event(event):
        if isinstance(event, Advance):
            raise KeyboardInterrupt
        if isinstance(event, Note):
            notes.append(event)

    with pytest.raises(KeyboardInterrupt):
        videolifter.lift(frames, handle_event, resume=directory, **SETTINGS | settings)
    return {note.code: note.text for note in notes}


def test_resumed_run_is_bit_identical(frames, reference_result, tmp_path, monkeypatch):
    interruptions = [("merge fragments", 0.3), ("polish", 0.2), ("polish", 0.6), ("polish", 0.9)]
    for stage, fraction in interruptions:
        interrupt_lift(frames, tmp_path, stage, fraction)
    step_counts, original_create_steps = [], optimiser._create_steps
    monkeypatch.setattr(
        optimiser,
        "_create_steps",
        lambda *arguments: (
            step_counts.append(len(arguments[1])) or original_create_steps(*arguments)
        ),
    )
    result = videolifter.lift(frames, resume=tmp_path, **SETTINGS)
    assert all(
        map(torch.equal, result.gaussians.get_tensors(), reference_result.gaussians.get_tensors())
    )
    np.testing.assert_array_equal(result.cameras[-1].centre, reference_result.cameras[-1].centre)
    assert sum(step_counts) < 0.15 * reference_result.report["details"]["planned_steps"]
    assert result.thumbnails == reference_result.thumbnails
    result.save(tmp_path)
    assert not (tmp_path / CHECKPOINT_DIRECTORY_NAME).exists()


def test_changed_identity_preserves_existing_checkpoints(frames, tmp_path):
    interrupt_lift(frames, tmp_path, "merge fragments", 0.1)
    assert (
        "differs in: seed." in collect_initial_notes(frames, tmp_path, seed=1)["checkpoint_ignored"]
    )
    assert (
        "differs in: input." in collect_initial_notes(frames[::-1], tmp_path)["checkpoint_ignored"]
    )
    assert "resumed" in collect_initial_notes(frames, tmp_path)


def test_corrupt_checkpoint_is_reported(frames, tmp_path):
    interrupt_lift(frames, tmp_path, "merge fragments", 0.3)
    for pattern in ("*node*", "path*", "identity*"):
        checkpoint_path = min((tmp_path / CHECKPOINT_DIRECTORY_NAME).glob(f"*/{pattern}"))
        original_data = checkpoint_path.read_bytes()
        for corrupt_data in (
            b"",
            original_data[: len(original_data) // 2],
            original_data[:200] + bytes(64) + original_data[264:],
        ):
            checkpoint_path.write_bytes(corrupt_data)
            with raises_code(
                "checkpoint_damaged", match=f"{checkpoint_path.name} is corrupt. Delete"
            ):
                videolifter.lift(frames, resume=tmp_path, **SETTINGS)
        checkpoint_path.write_bytes(original_data)


def test_full_disk_preserves_result_and_checkpoints(
    frames, reference_result, tmp_path, monkeypatch
):
    reference_result.save(tmp_path)
    expected_ply = (tmp_path / "scene.ply").read_bytes()
    remaining_calls = iter(range(6))
    original_fsync = os.fsync

    def fail_after_six_calls(file_descriptor):
        if next(remaining_calls, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        original_fsync(file_descriptor)

    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_CHECKPOINTS", 1000)
    with monkeypatch.context() as patch, raises_code("os_error", match="Free some space"):
        patch.setattr(os, "fsync", fail_after_six_calls)
        videolifter.lift(frames, resume=tmp_path, **SETTINGS)
    assert (tmp_path / "scene.ply").read_bytes() == expected_ply
    assert not list(tmp_path.rglob("*.draft"))
    assert "resumed" in collect_initial_notes(frames, tmp_path)


def test_locked_directory_rejects_second_run(tmp_path):
    command = [sys.executable, "-m", "videolifter", "track", "any.mp4", "-o", tmp_path]
    with lock_directory(tmp_path):
        second_process = subprocess.run(command, capture_output=True, text=True)
    assert second_process.returncode == 1 and "Another run is using" in second_process.stderr


@pytest.mark.parametrize("rename_count", [1, 6])
def test_killed_save_is_completed_on_load(frames, tmp_path, rename_count):
    videolifter.track(frames[:8]).save(tmp_path / "old")
    videolifter.track(frames[:10]).save(tmp_path / "new")
    script = f"""
import os, pathlib, videolifter
result, replace = videolifter.load("new"), pathlib.Path.replace
remaining_calls = iter(range({rename_count} - 1))
def replace_then_exit(*paths):
    replace(*paths)
    next(remaining_calls, None) is None and os._exit(9)
pathlib.Path.replace = replace_then_exit
result.save("old")
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 9
    assert len(videolifter.load(tmp_path / "old").cameras) == 10
    assert [path.name for path in (tmp_path / "old").glob(".*")] == [PROJECT_FILE]
