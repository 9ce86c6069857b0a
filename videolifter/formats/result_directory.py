"""The output directory: written atomically, without overwriting user files.

The report lists each file that was written with its checksum. Only a file that still matches that
list is ever replaced.
"""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal

from videolifter.errors import VideoLifterError
from videolifter.formats.project import PROJECT_FILE, record_directory
from videolifter.formats.report import REPORT_FILE, read_report, write_report
from videolifter.progress import Note, NoteCallback
from videolifter.support.digests import compute_checksum
from videolifter.support.directory_commit import (
    build_locked_error,
    has_interrupted_commit,
    list_relative_files,
    recover_commit,
    write_directory_atomically,
)
from videolifter.support.staging import (
    CHECKPOINT_DIRECTORY_NAME,
    HIDDEN_PREFIX,
    explain_write_errors,
    is_empty_directory,
    sync_files,
)

SCENE_FILE = "scene.ply"
MODEL_DIRECTORY = "sparse/0"
TRAJECTORY_FILE = "trajectory.tum"
PAGE_FILE = "report.html"
CAMERA_FILE = "realestate10k.txt"
"""Only in the results of many clips."""

ReplacePolicy = Literal["nothing", "unmodified", "modified"]
"""Which files of an earlier result a save may replace. A modified `scene.ply` never is."""

_LOCK_FILE = f"{HIDDEN_PREFIX}lock"
_CONFLICT_ADVICE = "Move it, or specify a different output directory."

_locked_directories: ContextVar[frozenset[Path]] = ContextVar(
    "locked directories", default=frozenset()
)


def check_destination(
    directory: Path, names: Collection[str], replace_policy: ReplacePolicy = "unmodified"
) -> None:
    """Raise now if `write_directory` would refuse to write the files `names` into `directory`."""
    with lock_directory(directory), explain_write_errors(directory):
        _check_replaceable(directory, names, replace_policy)


def find_modified_files(directory: Path) -> list[str]:
    """Return the result files in `directory` that are missing or differ from their checksums.

    Users may delete the project file and the report page, so those count only if present.
    """
    return [
        name
        for name, checksum in (read_report(directory) or {}).get("files", {}).items()
        if name != PROJECT_FILE
        and not _has_checksum(directory / name, checksum)
        and (name != PAGE_FILE or (directory / name).exists())
    ]


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` against other runs. If it has to be created, remove it if it stays empty.

    The operating system releases the lock however the process ends.
    """
    resolved_directory, locked_directories = directory.resolve(), _locked_directories.get()
    if resolved_directory in locked_directories:
        yield
        return
    with ExitStack() as cleanup:
        with explain_write_errors(directory):
            for missing_directory in reversed(
                [
                    path
                    for path in (resolved_directory, *resolved_directory.parents)
                    if not path.exists()
                ]
            ):
                missing_directory.mkdir(exist_ok=True)
                cleanup.callback(_remove_if_empty, missing_directory)
            lock_file = cleanup.enter_context((resolved_directory / _LOCK_FILE).open("wb"))
            if not _try_acquire_lock(lock_file.fileno(), resolved_directory / _LOCK_FILE):
                raise build_locked_error(directory)
            cleanup.callback((resolved_directory / _LOCK_FILE).unlink, missing_ok=True)
            cleanup.callback(
                _locked_directories.reset,
                _locked_directories.set(locked_directories | {resolved_directory}),
            )
            recover_commit(resolved_directory, REPORT_FILE)
        yield


def _try_acquire_lock(descriptor: int, path: Path) -> bool:
    """Return False if another process holds the lock on the open file `path`, or deleted it."""
    from filelock import lock_descriptor  # slow to import, and loading takes no lock

    try:
        is_locked = lock_descriptor(descriptor, blocking=False)
        return is_locked and os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
    except OSError as error:  # some network file systems do not support locks
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):
            raise
        return True


def finish_interrupted_save(directory: Path) -> None:
    """Complete a save to `directory` whose process was killed while it renamed the files."""
    if has_interrupted_commit(directory):
        with lock_directory(directory):  # acquiring the lock recovers the commit
            pass


def write_directory(
    directory: Path,
    write_files: Callable[[Path], None],
    report: dict[str, Any],
    replace_policy: ReplacePolicy = "unmodified",
) -> None:
    """Call `write_files` on an empty staging directory, add the report, and commit the files."""
    with (
        lock_directory(directory),
        explain_write_errors(directory),
        write_directory_atomically(directory, REPORT_FILE) as new_directory,
    ):
        write_files(new_directory)
        if (new_directory / PROJECT_FILE).exists():
            record_directory(new_directory, directory)
            with suppress(OSError):  # FAT and some network file systems have no permissions
                (new_directory / PROJECT_FILE).chmod(0o600)
        checksums = {
            name: compute_checksum(new_directory / name)
            for name in list_relative_files(new_directory)
        }
        sync_files(new_directory)  # this is slow, so it precedes the check of `directory`
        recover_commit(directory, REPORT_FILE)
        write_report(
            new_directory,
            report
            | {"files": _check_replaceable(directory, checksums, replace_policy) | checksums},
        )


def remove_checkpoints(directory: Path, run_ids: Collection[str]) -> None:
    """Delete the checkpoints of `run_ids` in `directory`, and keep those of other runs."""
    for run_id in run_ids:
        shutil.rmtree(directory / CHECKPOINT_DIRECTORY_NAME / run_id, ignore_errors=True)
    _remove_if_empty(directory / CHECKPOINT_DIRECTORY_NAME)


def report_stale_checkpoints(directory: Path, record_note: NoteCallback) -> None:
    """Report the size and path of the checkpoints that unfinished runs left in `directory`."""
    root = directory / CHECKPOINT_DIRECTORY_NAME
    with suppress(OSError):  # another run may be deleting them
        paths = filter(Path.is_file, root.rglob("*"))
        if byte_count := sum(path.stat().st_size for path in paths):
            record_note(
                Note(
                    f"{root} contains {max(0.1, byte_count / 1e6):,.1f} MB of checkpoints "
                    "of other runs, which may include unmasked frames. "
                    "Delete that directory unless you will resume one of those runs.",
                    "stale_checkpoints",
                )
            )


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()


def _check_replaceable(
    directory: Path, names: Collection[str], replace_policy: ReplacePolicy
) -> dict[str, str]:
    """Return the checksums of an earlier result, or raise if writing `names` would lose data."""
    if not os.path.lexists(directory):
        return {}
    report = read_report(directory)
    if report is None and not is_empty_directory(directory):
        raise VideoLifterError(
            f"{directory} contains files that are not a VideoLifter result. "
            "Specify a new or empty output directory.",
            "output_exists",
        )
    if (
        report
        and "frames_posed" not in report
        and any(name.startswith(MODEL_DIRECTORY) for name in names)
    ):
        raise VideoLifterError(
            f"{directory} contains scores, or the results of many clips. {_CONFLICT_ADVICE}",
            "output_exists",
        )
    if (
        SCENE_FILE not in names
        and list(names) != [PROJECT_FILE]
        and (directory / SCENE_FILE).exists()
    ):
        raise VideoLifterError(
            f"{directory / SCENE_FILE} would not match the new cameras. {_CONFLICT_ADVICE}",
            "output_exists",
        )
    if report and replace_policy == "nothing":
        raise VideoLifterError(
            f"{directory} contains a finished result. "
            "Specify a different output directory, or pass --overwrite to replace it.",
            "output_exists",
        )
    checksums = (report or {}).get("files", {})
    for name in names:
        path = directory / name
        if name == PROJECT_FILE or (
            replace_policy == "modified" and name in checksums and name != SCENE_FILE
        ):
            continue
        if os.path.lexists(path) and not _has_checksum(path, checksums.get(name)):
            raise VideoLifterError(
                f"{path} was added or edited since the last run, or is corrupt. {_CONFLICT_ADVICE}",
                "output_exists",
            )
    return checksums


def _has_checksum(path: Path, checksum: str | None) -> bool:
    return path.is_file() and compute_checksum(path) == checksum
