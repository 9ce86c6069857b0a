"""Checkpoints: named sets of arrays from which an interrupted run resumes."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from videolifter.errors import VideoLifterError
from videolifter.support.staging import write_atomically

Arrays = Mapping[str, np.ndarray]

SECONDS_BETWEEN_CHECKPOINTS = 10.0
INTERVAL_PER_WRITE_SECOND, MAX_INTERVAL_FACTOR = 2.5, 2.5
"""A write that takes longer than 0.4 s lengthens the interval in proportion, up to 25 s."""
_SUFFIX = ".npz"


class CheckpointError(VideoLifterError):
    """A failure of a checkpoint file or its disk, as opposed to one of the input frames."""


class CheckpointStore:
    """Stores each checkpoint as one atomically written file, or nothing if `directory` is None."""

    def __init__(self, directory: Path | None = None, prefix: str = "") -> None:
        self.directory, self._prefix, self._last_write_time = directory, prefix, time.monotonic()
        self._interval_factor = 1.0

    def create_scope(self, name: str) -> CheckpointStore:
        """Return a view of the store that prefixes each checkpoint name with `name`."""
        return CheckpointStore(self.directory, f"{self._prefix}{name}-")

    def is_due(self) -> bool:
        """Return whether the checkpoint interval has elapsed since the last write."""
        elapsed_seconds = time.monotonic() - self._last_write_time
        interval_seconds = self._interval_factor * SECONDS_BETWEEN_CHECKPOINTS
        return self.directory is not None and elapsed_seconds > interval_seconds

    def list_names(self, prefix: str = "") -> list[str]:
        if self.directory is None:
            return []
        paths = self.directory.glob(f"{self._prefix}{prefix}*{_SUFFIX}")
        return sorted(path.stem.removeprefix(self._prefix) for path in paths)

    def read_arrays(self, name: str) -> Arrays | None:
        if self.directory is None or not (path := self._get_path(name)).exists():
            return None
        try:
            # The archive has a checksum for each array.
            with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return dict(archive)
        except Exception as error:  # zipfile and numpy raise many exception types for a bad file
            raise CheckpointError(
                f"The checkpoint {path} is corrupt. "
                f"Delete {self.directory} and run again to restart.",
                "checkpoint_damaged",
            ) from error

    def write_arrays(self, name: str, arrays: Arrays) -> None:
        if self.directory is None:
            return
        start_time = time.monotonic()
        try:
            with write_atomically(self._get_path(name)) as path, path.open("wb") as file:
                np.savez(file, allow_pickle=False, **arrays)
        except OSError as error:
            raise CheckpointError(
                f"Cannot write a checkpoint to {self.directory}: {error.strerror or error}. "
                "Free some space on that disk, and run the same command again to resume.",
                "os_error",
            ) from error
        self._last_write_time = time.monotonic()
        interval_factor = INTERVAL_PER_WRITE_SECOND * (self._last_write_time - start_time)
        self._interval_factor = min(max(1.0, interval_factor), MAX_INTERVAL_FACTOR)

    def delete_checkpoints(self, prefix: str = "") -> None:
        for name in self.list_names(prefix):
            self._get_path(name).unlink()

    def _get_path(self, name: str) -> Path:
        assert self.directory is not None
        return self.directory / f"{self._prefix}{name}{_SUFFIX}"


def encode_json(value: Any) -> np.ndarray:
    """Return the JSON encoding of `value` as a uint8 array."""
    return np.frombuffer(json.dumps(value, default=lambda scalar: scalar.item()).encode(), np.uint8)


def decode_json(array: np.ndarray) -> Any:
    return json.loads(array.tobytes())
