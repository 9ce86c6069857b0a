"""Runs functions in other processes, which isolates their crashes and their peak memory.

A general process pool does not do this: pebble's fails as a whole when an idle worker dies, exits
without cleanup on a timeout, and has no channel for progress events.
"""

from __future__ import annotations

import atexit
import math
import multiprocessing
import os
import pickle
import resource
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection, Generator, Iterable
from contextlib import closing, suppress
from functools import cache, partial
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from videolifter.errors import VideoLifterError, describe_unexpected_error, explain_error
from videolifter.progress import Advance, Event, Note
from videolifter.support.signals import raise_on_termination

_CLEANUP_TIMEOUT_SECONDS = 10
_MAX_WAIT_SECONDS = 3600  # `poll` overflows on a timeout of weeks
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM",
)  # fmt: skip


class Outcome(NamedTuple):
    """The return value of a task, or the error that ended it."""

    value: Any = None
    error: VideoLifterError | None = None

    @classmethod
    def from_call(cls, task: Callable[[], Any]) -> Outcome:
        try:
            return cls(task())
        except VideoLifterError as error:
            return cls(error=error)
        except OSError as error:
            return cls(error=explain_error(error) or VideoLifterError(str(error), "os_error"))
        except Exception as error:
            if explained_error := explain_error(error):
                return cls(error=explained_error)
            failure = VideoLifterError(describe_unexpected_error(error), "unexpected_error")
            failure.add_note(traceback.format_exc())
            return cls(error=failure)


def run_isolated(
    task: Callable[..., Any],
    callback: Callable[[Event], None],
    timeout_seconds: float | None = None,
) -> Any:
    """Return `task(callback)`. Any failure, and a timeout, raises `VideoLifterError`."""
    with closing(_Worker()) as worker:
        worker.start_task(task, timeout_seconds)
        while not isinstance(message := worker.receive_message(), Outcome):
            callback(message)
    if message.error:
        raise message.error
    return message.value


def run_with_timeout(task: Callable[[], Any], timeout_seconds: float) -> Outcome:
    """Run `task` in a child process that later calls reuse, so that it imports libraries once."""
    if not _get_shared_worker().is_alive():
        _get_shared_worker.cache_clear()
    worker = _get_shared_worker()
    worker.start_task(partial(_call_without_callback, task), timeout_seconds)
    return worker.receive_message()


def run_in_processes[Key](
    jobs: Iterable[tuple[Key, Callable[[], Any]]],
    worker_count: int,
    thread_count: int,
    timeout_seconds: float | None = None,
) -> Generator[tuple[Key, Outcome], None, None]:
    """Yield the outcomes of `jobs` in completion order. A crash or timeout fails only its job."""
    idle_workers: list[_Worker] = []
    busy_workers: dict[_Worker, Key] = {}

    def wait_for_outcome() -> tuple[Key, Outcome]:
        worker = _wait_for_worker(busy_workers)
        outcome = worker.receive_message()
        idle_workers.append(worker)
        return busy_workers.pop(worker), outcome

    try:
        for key, task in jobs:
            while idle_workers and not idle_workers[-1].is_alive():
                idle_workers.pop().close()
            worker = idle_workers.pop() if idle_workers else _Worker(thread_count)
            busy_workers[worker] = key
            worker.start_task(partial(_call_without_callback, task), timeout_seconds)
            if len(busy_workers) == worker_count:
                yield wait_for_outcome()
        while busy_workers:
            yield wait_for_outcome()
    finally:
        for worker in (*busy_workers, *idle_workers):
            worker.close()


def limit_threads(thread_count: int) -> None:
    """Limit the libraries' thread pools to `thread_count`, in this process and its children."""
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(thread_count)))
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(thread_count)
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(thread_count)


def get_peak_memory_gb() -> float:
    """Return the peak resident memory of this process in GB."""
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes / 1e9, 2)


class _Worker:
    def __init__(self, thread_count: int | None = None) -> None:
        # A process that is forked or spawned from this one would inherit its peak memory.
        context = multiprocessing.get_context("forkserver")
        self.connection, child_connection = context.Pipe()
        self._process = context.Process(target=_serve_tasks, args=(child_connection, thread_count))
        self._process.start()
        self._is_busy = False
        self._timeout_seconds = self.deadline = math.inf
        child_connection.close()

    def is_alive(self) -> bool:
        return self._process.is_alive()

    def start_task(self, task: Callable[..., Any], timeout_seconds: float | None) -> None:
        self._is_busy = True
        self._timeout_seconds = math.inf if timeout_seconds is None else timeout_seconds
        self.deadline = time.monotonic() + self._timeout_seconds
        with suppress(ConnectionError):  # `receive_message` reports the cause
            self.connection.send(task)

    def receive_message(self) -> Any:
        """Return the next event, or the `Outcome` once the task has ended or timed out."""
        _wait_for_worker([self])
        message = self._read_message() if self.connection.poll() else None
        if isinstance(message, Outcome):
            self._is_busy = False
        elif message is None or time.monotonic() >= self.deadline:
            self.close()
            message = Outcome(
                error=VideoLifterError(
                    f"The task exceeded the timeout of {self._timeout_seconds:g} s, "
                    "so its process was killed.",
                    "timeout",
                )
            )
        return message

    def close(self) -> None:
        if self._is_busy:
            self._is_busy = False
            self._process.terminate()
            self._wait_for_disconnect()
        else:
            self.connection.close()
            self._process.join(_CLEANUP_TIMEOUT_SECONDS)
        self.connection.close()
        self._process.kill()
        self._process.join()

    def _read_message(self) -> Any:
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            self._process.join()
            exit_code = self._process.exitcode or 0
            hint = ", probably because memory ran out" if exit_code == -signal.SIGKILL else ""
            return Outcome(
                error=VideoLifterError(
                    f"The worker process died with status {exit_code}{hint}.", "worker_failed"
                )
            )

    def _wait_for_disconnect(self) -> None:
        """Wait for the pipe to close: `join` does not wait if the fork server has been killed."""
        deadline = time.monotonic() + _CLEANUP_TIMEOUT_SECONDS
        with suppress(EOFError, OSError):
            while (remaining_seconds := deadline - time.monotonic()) > 0 and self.connection.poll(
                remaining_seconds
            ):
                self.connection.recv_bytes()


@cache
def _get_shared_worker() -> _Worker:
    worker = _Worker()
    atexit.register(worker.close)  # before multiprocessing joins its children
    return worker


def _wait_for_worker(workers: Collection[_Worker]) -> _Worker:
    """Return one of `workers` that has a message, or else the first to pass its deadline."""
    workers_by_connection: dict[Any, _Worker] = {worker.connection: worker for worker in workers}
    next_to_expire = min(workers, key=lambda worker: worker.deadline)
    while (remaining_seconds := next_to_expire.deadline - time.monotonic()) > 0:
        if ready_connections := wait(
            list(workers_by_connection), min(remaining_seconds, _MAX_WAIT_SECONDS)
        ):
            return workers_by_connection[ready_connections[0]]
    return next_to_expire


def _serve_tasks(connection: Connection, thread_count: int | None) -> None:
    # A terminal signals both processes. This one waits for its parent's SIGTERM.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    if thread_count:
        limit_threads(thread_count)

    def forward_event(event: Event) -> None:
        if isinstance(event, Advance | Note):
            connection.send(event)

    def run_task(task: bytes) -> Any:
        return pickle.loads(task)(forward_event)

    with raise_on_termination(SystemExit), suppress(EOFError, ConnectionError):
        while True:
            connection.send(Outcome.from_call(partial(run_task, connection.recv_bytes())))


def _exit_with_parent() -> None:
    """Exit when the parent does: an orphan would write into a directory that a later run owns."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _call_without_callback(task: Callable[[], Any], callback: Callable[[Event], None]) -> Any:
    return task()
