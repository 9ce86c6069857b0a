"""Hidden directories in which output is written before it is renamed to its destination.

A staging directory's name identifies its process, so that an abandoned one can be detected
without a file lock.
"""

from __future__ import annotations

import os
import re
import shutil
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from videolifter.errors import VideoLifterError, explain_os_error
from videolifter.support.digests import digest_text
from videolifter.support.system_files import is_system_name

HIDDEN_PREFIX = ".videolifter-"
CHECKPOINT_DIRECTORY_NAME = f"{HIDDEN_PREFIX}work"

_STAGING_PREFIX = f"{HIDDEN_PREFIX}staging-"
_STAGING_NAME = re.compile(re.escape(_STAGING_PREFIX) + r"(?P<host>\w+)-(?P<pid>\d{1,9})-\w+")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same file name, then flush it and rename it to `path`.

    `path.parent` must exist. An exception leaves `path` unchanged; `OSError` is not translated.
    """
    with create_staging_directory(path.parent) as staging:
        temporary_path = staging / path.name
        yield temporary_path
        sync_files(staging)
        temporary_path.replace(path)


@contextmanager
def explain_write_errors(path: Path) -> Iterator[None]:
    """Translate an `OSError` in the block into a `VideoLifterError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise VideoLifterError(
            f"Cannot write to {path}: {error.strerror or error}. {explain_os_error(error)}",
            "os_error",
        ) from error


def is_empty_directory(directory: Path) -> bool:
    """Return whether `directory` has only system files and this package's hidden files."""
    return all(
        name.startswith(HIDDEN_PREFIX) or is_system_name(name) for name in os.listdir(directory)
    )


@contextmanager
def create_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield a new directory in `parent`, and delete it afterwards unless it was renamed."""
    remove_abandoned_staging(parent)
    directory = parent / f"{_STAGING_PREFIX}{_get_host_id()}-{os.getpid()}-{uuid.uuid4().hex[:8]}"
    try:
        directory.mkdir()
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def remove_abandoned_staging(parent: Path) -> None:
    """Delete the staging directories in `parent` whose process is known to have ended."""
    for directory in parent.glob(f"{_STAGING_PREFIX}*"):
        if has_owner_exited(directory.name):
            shutil.rmtree(directory, ignore_errors=True)


def has_owner_exited(staging_name: str) -> bool:
    """Return whether the creator of `staging_name` has exited; False if it is on another host."""
    if (pid := get_local_owner_pid(staging_name)) is None:
        return False
    try:
        with suppress(PermissionError):  # `pid` belongs to another user
            os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


def get_local_owner_pid(staging_name: str) -> int | None:
    """Return the id of the process that created `staging_name`, if it ran on this host."""
    match = _STAGING_NAME.fullmatch(staging_name)
    return int(match["pid"]) if match and match["host"] == _get_host_id() else None


def sync_files(root: Path) -> None:
    """Flush every file below `root`. Network file systems report a failed write only then."""
    for path in root.rglob("*"):
        if path.is_file():
            with path.open("r+b") as file:
                os.fsync(file.fileno())


def _get_host_id() -> str:
    """Return a digest of the host name and pid namespace, as containers can share a name."""
    return digest_text(socket.gethostname(), _get_pid_namespace())[:8]


def _get_pid_namespace() -> str:
    with suppress(OSError):
        return os.readlink("/proc/self/ns/pid")
    return ""
