"""A save that fails or is killed preserves the previous result, and a corrupt one does not load."""

import errno
import fcntl
import os
import pkgutil
import resource
import subprocess
import sys
from contextlib import contextmanager
from contextvars import Context
from dataclasses import replace
from itertools import count

import numpy as np
import pycolmap
import pytest

from tests.assertions import get_note_text, raises_code
from videolifter import VideoLifterWarning, load
from videolifter.cli import main
from videolifter.formats import result_directory
from videolifter.formats.cameras.colmap import MODEL_FILES, read_model
from videolifter.formats.cameras.colmap_layout import find_corrupt_file
from videolifter.formats.splats.ply import write_ply
from videolifter.pipeline.storage import write_result
from videolifter.progress import read_notes
from videolifter.support.atomic_files import create_output_directory, write_image


def read_files(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@contextmanager
def limit_file_size(byte_count):
    """Limit files to `byte_count` as `ulimit -f` does, so that writes in C and C++ fail too."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture
def saved_directory(tmp_path, result):
    write_result(result, tmp_path / "scene", "nothing", with_camera_file=True)
    return tmp_path / "scene"


def run_scale(directory, metres="3"):
    return main(["scale", str(directory), "-q", "--camera-distance", "0", "5", metres])


@pytest.mark.parametrize(
    ("writer", "name"),
    [
        *(("videolifter.pipeline.storage.write_model", f"sparse/0/{name}") for name in MODEL_FILES),
        ("videolifter.pipeline.storage.write_tum", "trajectory.tum"),
        ("pathlib.Path.write_bytes", "report.html"),
        ("videolifter.formats.splats.ply.write_ply", "scene.ply"),
        ("videolifter.pipeline.storage.write_project", ".videolifter-project.json"),
        ("videolifter.pipeline.storage.write_realestate", "realestate10k.txt"),
        ("videolifter.formats.result_directory.write_report", "report.json"),
    ],
)
def test_short_write_preserves_previous_result(saved_directory, monkeypatch, capsys, writer, name):
    expected_files, write_file = read_files(saved_directory), pkgutil.resolve_name(writer)

    def write_with_limit(*arguments):
        with limit_file_size((saved_directory / name).stat().st_size // 2):
            write_file(*arguments)
            if hasattr(arguments[0], "flush"):
                arguments[0].flush()

    monkeypatch.setattr(writer, write_with_limit)
    assert run_scale(saved_directory) == 1
    assert "Cannot write to" in capsys.readouterr().err
    assert read_files(saved_directory) == expected_files
    assert not load(saved_directory).metric


@pytest.mark.parametrize("operation", ["os.fsync", "os.replace", "os.rename", "os.mkdir"])
def test_each_failed_system_call_preserves_previous_result(saved_directory, monkeypatch, operation):
    expected_files, system_call = read_files(saved_directory), pkgutil.resolve_name(operation)
    for failing_index in count():
        call_indices = count()

        def inject_single_failure(*arguments, indices=call_indices, failing_index=failing_index):
            is_noop = operation == "os.mkdir" and os.path.exists(arguments[0])
            if not is_noop and next(indices) == failing_index:
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return system_call(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(operation, inject_single_failure)
            exit_status = run_scale(saved_directory)
        if exit_status == 0:
            break
        assert read_files(saved_directory) == expected_files
    assert (
        failing_index > 0
        and load(saved_directory).metric
        and not result_directory.find_modified_files(saved_directory)
    )


def test_short_image_write_raises(tmp_path, small_frames):
    with limit_file_size(500), pytest.raises(OSError, match="too large"):
        write_image(tmp_path / "frame.jpg", small_frames[0])


@pytest.mark.parametrize("metres", ["1e40", "1e20", "1e-40"])
def test_unrepresentable_scale_is_rejected(saved_directory, capsys, metres):
    expected_files = read_files(saved_directory)
    assert run_scale(saved_directory, metres) == 1
    assert "Check the distance" in capsys.readouterr().err
    assert read_files(saved_directory) == expected_files


@pytest.mark.parametrize("metres", ["1e-5", "1e8"])
def test_extreme_accepted_scale_renders_same_image(saved_directory, result, metres):
    assert run_scale(saved_directory, metres) == 0
    scaled_result = load(saved_directory)
    expected_image = result.render(result.cameras[0])
    np.testing.assert_allclose(
        scaled_result.render(scaled_result.cameras[0]), expected_image, atol=2
    )


def test_second_scale_updates_report_page(saved_directory):
    assert [run_scale(saved_directory, metres) for metres in ("3", "300")] == [0, 0]
    note = get_note_text(read_notes(load(saved_directory).report), "scale_applied")
    assert load(saved_directory).report["notes"].count(note) == 1
    page = (saved_directory / "report.html").read_text()
    assert note in page and page.count("path spans") == 1
    assert float(note.split("spans ")[1].split()[0]) >= 300


@pytest.mark.parametrize("name", MODEL_FILES)
def test_load_rejects_changed_model_file(saved_directory, name):
    path = saved_directory / "sparse/0" / name
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with raises_code("result_damaged", match=f"{name} differs from its checksum"):
        load(saved_directory)


def test_load_reports_edited_scene(saved_directory, result):
    with (saved_directory / "scene.ply").open("wb") as file:
        write_ply(file, result.gaussians[:5])
    events = []
    assert len(load(saved_directory, events.append).gaussians) == 5
    assert [event.code for event in events] == ["result_modified"]
    assert ["scene.ply differs" in event.text for event in events] == [True]
    with pytest.warns(VideoLifterWarning, match="scene.ply") as recorded_warnings:
        load(saved_directory)
    assert [warning.message.code for warning in recorded_warnings] == ["result_modified"]


@pytest.mark.parametrize("name", MODEL_FILES)
def test_read_model_rejects_truncation_and_huge_count(saved_directory, name):
    path = saved_directory / "sparse/0" / name
    data = path.read_bytes()
    truncations = (data[:length] for length in range(0, len(data), 1 + len(data) // 100))
    for corrupt_data in (*truncations, data[:-1], b"\xff" * 8 + data[8:]):
        path.write_bytes(corrupt_data)
        with raises_code("invalid_poses", match=f"{name} is truncated or corrupt"):
            read_model(path.parent)


def test_layout_check_accepts_colmap_rig_model(tmp_path):
    options = pycolmap.SyntheticDatasetOptions(num_rigs=2, num_cameras_per_rig=3)
    pycolmap.synthesize_dataset(options).write_binary(tmp_path)
    assert (tmp_path / "rigs.bin").exists() and find_corrupt_file(tmp_path) is None


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (None, "does not exist"),
        (".videolifter-work", "was interrupted"),
        (".videolifter-lock", "has not finished"),
        ("photos", "is not a VideoLifter result"),
    ],
)
def test_load_explains_missing_result(tmp_path, entry, message):
    if entry:
        (tmp_path / "out" / entry).mkdir(parents=True)
    with raises_code("result_not_found", match=message) as failure:
        load(tmp_path / "out")
    assert "damaged" not in str(failure.value)


def test_export_succeeds_after_sigkill(tmp_path):
    script = """
import os, pathlib, signal, sys
from videolifter.support.staging import create_staging_directory
with create_staging_directory(pathlib.Path(sys.argv[1])) as staging:
    (staging / "partial.jpg").touch()
    os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -9
    assert list(tmp_path.rglob("partial.jpg"))
    with create_output_directory(tmp_path) as staging:
        (staging / "complete.jpg").touch()
    assert [path.name for path in tmp_path.iterdir()] == ["complete.jpg"]


@pytest.fixture
def unsupported_locks(monkeypatch):
    def fail_to_lock(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", fail_to_lock)


def test_concurrent_save_without_locks_preserves_staged_files(
    saved_directory, result, unsupported_locks, monkeypatch
):
    compute_checksum = result_directory.compute_checksum

    def save_other_result(path):
        monkeypatch.setattr(result_directory, "compute_checksum", compute_checksum)
        Context().run(replace(result, report={"run": "second"}).save, saved_directory)
        return compute_checksum(path)

    monkeypatch.setattr(result_directory, "compute_checksum", save_other_result)
    replace(result, report={"run": "first"}).save(saved_directory)
    assert load(saved_directory).report == {
        "run": "first"
    } and not result_directory.find_modified_files(saved_directory)


def test_remote_host_staging_is_preserved(saved_directory, result, unsupported_locks):
    staged_file = saved_directory / ".videolifter-staging-0000beef-999999999-0a" / "scene.ply"
    staged_file.parent.mkdir()
    staged_file.touch()
    result.save(saved_directory)
    assert staged_file.exists()


def test_failed_rename_rolls_back_export(tmp_path, monkeypatch):
    replace_file = os.replace

    def fail_on_second_file(source, target):
        if target.name == "b.jpg":
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        replace_file(source, target)

    monkeypatch.setattr(os, "replace", fail_on_second_file)
    with raises_code("os_error"), create_output_directory(tmp_path) as staging:
        (staging / "a.jpg").touch()
        (staging / "b.jpg").touch()
    assert not read_files(tmp_path)


def test_export_discards_unstarted_commit(tmp_path):
    (tmp_path / ".videolifter-saving" / "new").mkdir(parents=True)
    with create_output_directory(tmp_path) as staging:
        (staging / "a.jpg").touch()
    assert [path.name for path in tmp_path.iterdir()] == ["a.jpg"]
