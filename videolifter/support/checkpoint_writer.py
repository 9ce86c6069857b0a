"""Writes checkpoints without making training wait for the disk."""

from __future__ import annotations

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager

from videolifter.support.checkpoints import Arrays, CheckpointStore

MAX_PENDING_WRITES = 16


class CheckpointWriter(AbstractContextManager["CheckpointWriter"]):
    """Every checkpoint is on disk, or its error has been raised, when the `with` block ends."""

    def __init__(self, checkpoints: CheckpointStore, in_background: bool) -> None:
        """Wrap `checkpoints`. With `in_background`, written arrays must not change afterwards."""
        self._checkpoints = checkpoints
        self._executor = ThreadPoolExecutor(1) if in_background else None
        self._pending: deque[Future[None]] = deque()

    def is_due(self) -> bool:
        """Return whether a periodic checkpoint is due and the previous one has been written."""
        return all(future.done() for future in self._pending) and self._checkpoints.is_due()

    def write_arrays(self, name: str, arrays: Arrays) -> None:
        if self._executor is None:
            return self._checkpoints.write_arrays(name, arrays)
        pending = self._pending
        while pending and (pending[0].done() or len(pending) >= MAX_PENDING_WRITES):
            pending.popleft().result()
        pending.append(self._executor.submit(self._checkpoints.write_arrays, name, arrays))

    def __exit__(self, *exception: object) -> None:
        if self._executor is not None:
            self._executor.shutdown()
        while self._pending:
            self._pending.popleft().result()
