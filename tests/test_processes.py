"""Timeouts of tasks in worker processes."""

import os
import signal
import time
from functools import partial

import pytest

from tests.assertions import raises_code
from videolifter import Note
from videolifter.support import processes
from videolifter.support.processes import Outcome, run_in_processes, run_isolated

TIMEOUT_SECONDS = 2


def stop_process():
    """Block all signal handlers, as a hang in native code does."""
    os.kill(os.getpid(), signal.SIGSTOP)


def send_events_forever(marker_path, callback):
    try:
        while True:
            callback(Note("still running", "step_started"))
            time.sleep(0.01)
    finally:
        marker_path.touch()


def test_timeout_fails_only_the_hung_job(monkeypatch):
    monkeypatch.setattr(processes, "_CLEANUP_TIMEOUT_SECONDS", 0.1)
    jobs = enumerate([os.getpid, stop_process, os.getpid])
    outcomes = dict(run_in_processes(jobs, 1, 1, TIMEOUT_SECONDS))
    assert "timeout of 2 s" in str(outcomes[1].error)
    assert outcomes[0].error is outcomes[2].error is None
    with pytest.raises(ProcessLookupError):
        os.kill(outcomes[0].value, 0)


def test_timeout_ignores_events_and_runs_cleanup(tmp_path):
    task, events = partial(send_events_forever, tmp_path / "marker"), []
    with raises_code("timeout", match="timeout of 2 s"):
        run_isolated(task, events.append, TIMEOUT_SECONDS)
    assert events and (tmp_path / "marker").exists()


def test_dead_idle_worker_is_replaced():
    jobs = enumerate([os.getpid, os.getpid])
    outcomes = run_in_processes(jobs, 1, 1)
    _, first_outcome = next(outcomes)
    os.kill(first_outcome.value, signal.SIGKILL)
    time.sleep(1)
    [(_, second_outcome)] = outcomes
    assert second_outcome.error is None and second_outcome.value != first_outcome.value


def test_very_long_timeout_is_accepted():
    assert dict(run_in_processes([(0, int)], 1, 1, 1e9)) == {0: Outcome(0)}


def test_failed_allocation_reports_out_of_memory():
    assert str(Outcome.from_call(partial(bytearray, 2**60)).error).startswith("Out of memory")
