"""Saving is atomic, and never replaces a user's file."""

import errno
import os
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest

from tests.assertions import raises_code
from videolifter import Result, TrackResult, load
from videolifter.formats.project import PROJECT_FILE
from videolifter.formats.result_directory import check_destination, write_directory
from videolifter.pipeline.storage import RESULT_FILES, TRACK_RESULT_FILES


def read_files(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def assert_save_rejected(directory, result, message, code="output_exists"):
    expected_files = read_files(directory.parent)
    names = RESULT_FILES if isinstance(result, Result) else TRACK_RESULT_FILES
    for operation in (result.save, lambda directory: check_destination(directory, names)):
        with raises_code(code, match=message):
            operation(directory)
    assert read_files(directory.parent) == expected_files


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


def test_new_directory_contains_only_result_files(tmp_path, result):
    directory = tmp_path / "a" / "b"
    check_destination(directory, RESULT_FILES)
    assert not read_files(tmp_path)
    result.save(directory)
    files = {path for path, content in read_files(tmp_path).items() if content}
    assert files == {directory / name for name in (*RESULT_FILES, "report.json", PROJECT_FILE)}
    assert directory.stat().st_mode == directory.parent.stat().st_mode


@pytest.mark.parametrize("name", ["holiday.jpg", "scene.ply", "report.json", ".profile"])
def test_foreign_directory_is_rejected(output_directory, result, name):
    output_directory.mkdir()
    (output_directory / name).write_text("{}")
    assert_save_rejected(output_directory, result, "not a VideoLifter result")


def test_file_as_destination_is_rejected(output_directory, result):
    output_directory.write_text("user data")
    assert_save_rejected(output_directory, result, "Not a directory", "os_error")
    with raises_code("os_error", match="Cannot write"):
        check_destination(output_directory / "inside", RESULT_FILES)


def test_overwrite_preserves_user_files(output_directory, result):
    result.save(output_directory)
    user_paths = [output_directory / "notes.txt", output_directory / "sparse" / "0" / "project.ini"]
    for path in user_paths:
        path.write_text("user data")
    replace(result, report={"run": 2}).save(output_directory)
    assert load(output_directory).report == {"run": 2}
    assert [path.read_text() for path in user_paths] == ["user data", "user data"]
    assert list(output_directory.glob(".*")) == [output_directory / PROJECT_FILE]


@pytest.mark.parametrize("with_scene", [True, False], ids=["edited", "added"])
def test_modified_scene_is_not_replaced(output_directory, result, with_scene):
    (result if with_scene else TrackResult(result.path, {})).save(output_directory)
    (output_directory / "scene.ply").write_text("edited externally")
    assert_save_rejected(output_directory, result, "added or edited")


def test_track_result_cannot_replace_scene(output_directory, result):
    track_result = TrackResult(result.path, {})
    track_result.save(output_directory)
    result.save(output_directory)
    assert_save_rejected(output_directory, track_result, "would not match")


def test_save_preserves_working_directory_and_symlink(
    tmp_path, output_directory, result, monkeypatch
):
    output_directory.mkdir()
    (tmp_path / "link").symlink_to(output_directory)
    monkeypatch.chdir(output_directory)
    result.save(".")
    result.save(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert Path("scene.ply").exists()


def test_full_disk_leaves_no_files(tmp_path):
    def write_files(directory):
        (directory / "scene.ply").write_text("partial")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with raises_code("os_error", match="No space left"):
        write_directory(tmp_path / "a" / "b", write_files, {})
    assert not read_files(tmp_path)


@pytest.mark.parametrize("has_earlier_result", [True, False], ids=["overwrite", "empty"])
def test_interrupt_at_any_rename_rolls_back(tmp_path, result, monkeypatch, has_earlier_result):
    if has_earlier_result:
        TrackResult(replace(result.path, colours=result.path.colours // 2), {}).save(tmp_path)
    expected_files, rename = read_files(tmp_path), Path.replace

    def interrupt_after_renames(rename_count):
        calls = count()

        def rename_then_interrupt(source, target):
            rename(source, target)
            if next(calls) == rename_count:
                raise KeyboardInterrupt

        monkeypatch.setattr(Path, "replace", rename_then_interrupt)

    for rename_count in range(17 if has_earlier_result else 9):
        interrupt_after_renames(rename_count)
        with pytest.raises(KeyboardInterrupt):
            result.save(tmp_path)
        assert read_files(tmp_path) == expected_files
