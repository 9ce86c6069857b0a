"""Writes a set of files into a directory as one transaction: stage, flush, then rename.

The staging directory has `new/` for the files to commit, `old/` for the files that they replace,
and `owner`, which identifies the process. Renaming it to `_COMMIT_DIRECTORY` starts the commit.
Once `old/` exists, `new/` is complete, so `recover_commit` can finish the commit after a crash.
"""

from __future__ import annotations

import errno
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from videolifter.errors import VideoLifterError
from videolifter.support.staging import (
    HIDDEN_PREFIX,
    create_staging_directory,
    get_local_owner_pid,
    has_owner_exited,
    remove_abandoned_staging,
    sync_files,
)

_COMMIT_DIRECTORY = f"{HIDDEN_PREFIX}saving"
_NEW_DIRECTORY, _OLD_DIRECTORY, _OWNER_FILE = "new", "old", "owner"
_COMMIT_TIMEOUT_SECONDS = 10.0


@contextmanager
def write_directory_atomically(directory: Path, marker_name: str | None = None) -> Iterator[Path]:
    """Yield an empty directory, then flush its files and rename them into `directory`.

    The file `marker_name` is renamed last, and other files in `directory` are preserved.
    `directory.parent` must exist. An exception leaves `directory` unchanged; `OSError` is not
    translated.
    """
    with create_staging_directory(directory if directory.is_dir() else directory.parent) as staging:
        (new_directory := staging / _NEW_DIRECTORY).mkdir()
        (staging / _OWNER_FILE).write_text(staging.name)
        yield new_directory
        sync_files(staging)
        if directory.exists():
            _commit_staging(staging, directory, marker_name)
        else:
            new_directory.rename(directory)


def has_interrupted_commit(directory: Path) -> bool:
    """Return whether a process was killed while it renamed files into `directory`."""
    _wait_for_commit(directory)
    return (directory / _COMMIT_DIRECTORY / _OLD_DIRECTORY).exists()


def recover_commit(directory: Path, marker_name: str | None = None) -> None:
    """Complete or discard an interrupted commit in `directory`, renaming `marker_name` last."""
    if has_interrupted_commit(directory):
        _swap_files(directory, marker_name)
    if (directory / _COMMIT_DIRECTORY).exists():
        shutil.rmtree(directory / _COMMIT_DIRECTORY)
    remove_abandoned_staging(directory)


def list_relative_files(directory: Path) -> list[str]:
    """Return the sorted paths of all files below `directory`, relative to it."""
    paths = filter(Path.is_file, directory.rglob("*"))
    return sorted(path.relative_to(directory).as_posix() for path in paths)


def build_locked_error(directory: Path) -> VideoLifterError:
    return VideoLifterError(
        f"Another run is using {directory}. Wait for it, or choose another output directory.",
        "output_locked",
    )


def _commit_staging(staging: Path, directory: Path, marker_name: str | None) -> None:
    """Commit `staging`. Its rename fails during another commit, so no lock is needed."""
    commit_directory = directory / _COMMIT_DIRECTORY
    try:
        staging.rename(commit_directory)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            raise build_locked_error(directory) from error
        raise
    try:
        with _roll_back_on_failure(directory):
            _swap_files(directory, marker_name)
    except BaseException:
        if not (commit_directory / _OLD_DIRECTORY).exists():  # else `recover_commit` completes it
            commit_directory.rename(staging)
        raise
    with suppress(OSError):  # the commit is complete, and `recover_commit` removes any remainder
        commit_directory.rename(staging)


def _wait_for_commit(directory: Path) -> None:
    """Wait while another live process commits to `directory`, which takes milliseconds."""
    deadline = time.monotonic() + _COMMIT_TIMEOUT_SECONDS
    while True:
        try:
            staging_name = (directory / _COMMIT_DIRECTORY / _OWNER_FILE).read_text()
        except (FileNotFoundError, NotADirectoryError):
            return
        if has_owner_exited(staging_name) or get_local_owner_pid(staging_name) == os.getpid():
            return
        if time.monotonic() > deadline:
            return
        time.sleep(0.05)


def _get_swap_directories(directory: Path) -> tuple[Path, Path]:
    """Return the `new/` and `old/` directories of the commit to `directory`."""
    commit_directory = directory / _COMMIT_DIRECTORY
    return commit_directory / _NEW_DIRECTORY, commit_directory / _OLD_DIRECTORY


def _swap_files(directory: Path, marker_name: str | None) -> None:
    """Swap file by file, since `directory` may contain user files or be a working directory."""
    new_directory, old_directory = _get_swap_directories(directory)
    for name in sorted(list_relative_files(new_directory), key=lambda name: name == marker_name):
        for parent in (directory / name).parent, (old_directory / name).parent:
            parent.mkdir(parents=True, exist_ok=True)
        if (directory / name).exists():
            (directory / name).replace(old_directory / name)
        (new_directory / name).replace(directory / name)


@contextmanager
def _roll_back_on_failure(directory: Path) -> Iterator[None]:
    """Reverse each rename into `directory`, so that `recover_commit` can resume at any point."""
    new_directory, old_directory = _get_swap_directories(directory)
    names = list_relative_files(new_directory)
    missing_directories = {
        parent for name in names for parent in (directory / name).parents if not parent.exists()
    }
    try:
        yield
    except BaseException:
        for name in names:
            if not (new_directory / name).exists():
                (directory / name).replace(new_directory / name)
            if (old_directory / name).exists():
                (old_directory / name).replace(directory / name)
        for parent in sorted(filter(Path.exists, missing_directories), reverse=True):
            parent.rmdir()
        shutil.rmtree(old_directory, ignore_errors=True)
        raise
