import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import wait
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray

from tests.assertions import raises_code
from videolifter import VideoLifterError, load
from videolifter.batch.tracking import track_many
from videolifter.distributed import open_ray_workers
from videolifter.distributed import workers as workers_module
from videolifter.distributed.connection import connect_to_cluster
from videolifter.distributed.file_staging import StagedJob, run_staged_jobs
from videolifter.formats.report import read_report
from videolifter.formats.result_directory import write_directory
from videolifter.support import optional_dependencies


@pytest.fixture(scope="module", autouse=True)
def unrelated_endpoints():
    """Return the connections that earlier tests left open, such as that of a model download."""
    return {(socket.laddr, socket.raddr) for socket in psutil.Process().net_connections()}


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def double_in_place(array):
    array *= 2
    return array


def raise_expected_error():
    raise VideoLifterError("No corners were detected.", "too_little_texture")


def get_thread_count():
    import torch

    return torch.get_num_threads()


def copy_then_fail(source, directory):
    write_directory(
        directory,
        lambda staging_directory: shutil.copy(source, staging_directory / "copy"),
        {"worker_path": str(source)},
    )
    raise VideoLifterError(f"{source} is bad.", "input_damaged")


def hang_on_first_attempt(marker_path):
    if not marker_path.exists():
        marker_path.touch()
        time.sleep(600)
    return "done"


class TestWithExistingConnection:
    @pytest.fixture(scope="class", autouse=True)
    @staticmethod
    def connection(two_node_cluster):
        handler = signal.getsignal(signal.SIGTERM)
        with connect_to_cluster(two_node_cluster.address):
            assert signal.getsignal(signal.SIGTERM) == handler
            yield
        assert not ray.is_initialized()

    def test_returns_results_and_errors(self, two_node_cluster):
        with open_ray_workers(two_node_cluster.address, use_gpu=True) as workers:
            assert (workers.capacity, workers.gpus_per_task) == (2, 0)
            futures = (
                workers.submit(double_in_place, np.arange(10**5)),
                workers.submit(raise_expected_error),
            )
            assert not wait(futures).not_done
            assert futures[0].result()[-1] == 2 * (10**5 - 1)
            assert futures[0].result().flags.writeable
            error = futures[1].exception()
            assert (type(error), str(error)) == (VideoLifterError, "No corners were detected.")
            assert error.code == "too_little_texture"
            assert isinstance(workers.submit(divmod, 1, 0).exception(), ZeroDivisionError)
            assert workers.submit(get_thread_count).result() == 1
        assert ray.is_initialized()

    def test_killed_worker_is_replaced(self, two_node_cluster, tmp_path):
        with open_ray_workers(two_node_cluster.address, use_gpu=False) as workers:
            future = workers.submit(hang_on_first_attempt, tmp_path / "marker")
            wait_until((tmp_path / "marker").exists)
            two_node_cluster.kill_busy_worker()
            assert future.result(60) == "done"

    def test_exit_cancels_running_and_queued_tasks(self, two_node_cluster):
        with open_ray_workers(two_node_cluster.address, use_gpu=False) as workers:
            futures = [workers.submit(time.sleep, 600) for _ in range(3)]
            wait_until(two_node_cluster.list_busy_workers)
        assert all(future.cancelled() for future in futures)
        wait_until(lambda: not two_node_cluster.list_busy_workers())

    def test_source_digest_mismatch_is_rejected(self, two_node_cluster, monkeypatch):
        monkeypatch.setattr(workers_module, "digest_source_code", lambda: "0123abcd")
        with (
            raises_code("version_mismatch", match=r"different source code.* digest 0123abcd"),
            open_ray_workers(two_node_cluster.address, use_gpu=False),
        ):
            pass

    def test_stages_inputs_and_results(self, two_node_cluster, tmp_path):
        source, output_directory = tmp_path / "in" / "a.txt", tmp_path / "out"
        source.parent.mkdir()
        source.write_text("content")
        jobs = [
            (
                name,
                StagedJob(
                    partial(copy_then_fail, source, output_directory / name),
                    (output_directory / name,),
                ),
            )
            for name in "abcde"
        ]
        with open_ray_workers(two_node_cluster.address, use_gpu=False) as workers:
            outcomes = dict(run_staged_jobs(jobs, workers))
        assert {str(outcome.error) for outcome in outcomes.values()} == {f"{source} is bad."}
        assert [(output_directory / name / "copy").read_text() for name in "abcde"] == [
            "content"
        ] * 5
        worker_path = Path(read_report(output_directory / "a")["worker_path"])
        assert worker_path != source and not worker_path.exists()

    def test_timeout_fails_only_the_hung_jobs(self, two_node_cluster):
        """Block both workers, so that the last job is queued for longer than the timeout."""
        tasks = [partial(time.sleep, 600), partial(time.sleep, 600), partial(abs, -7)]
        with open_ray_workers(two_node_cluster.address, use_gpu=False) as workers:
            jobs = enumerate(StagedJob(task, ()) for task in tasks)
            outcomes = dict(run_staged_jobs(jobs, workers, timeout_seconds=2))
        assert all("timeout of 2 s" in str(outcomes[index].error) for index in (0, 1))
        assert outcomes[2] == (7, None)

    def test_clips_are_tracked(self, two_node_cluster, small_video, tmp_path):
        inputs = [small_video, tmp_path / "absent.mp4"]
        tracked_record, failed_record = track_many(
            inputs, tmp_path / "out", ray=two_node_cluster.address
        )
        assert failed_record["error_code"] == "input_not_found"
        assert failed_record["error"].startswith("absent.mp4 does not exist")
        result = load(tmp_path / "out" / tracked_record["folder"])
        assert (len(result.cameras), result.source) == (tracked_record["frames"], small_video)

    def test_cluster_is_loopback_only_without_dashboard(
        self, two_node_cluster, unrelated_endpoints
    ):
        sockets, process_titles = [], []
        for process in (psutil.Process(), *two_node_cluster.list_processes()):
            try:
                process_titles.append(" ".join(process.cmdline()[:3]))
                sockets += process.net_connections()
            except psutil.NoSuchProcess:
                continue
        assert sum(connection.status == "LISTEN" for connection in sockets) >= 6
        addresses = {
            endpoint.ip
            for connection in sockets
            for endpoint in (connection.laddr, connection.raddr)
            if endpoint and (connection.laddr, connection.raddr) not in unrelated_endpoints
        }
        assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
        assert not [
            title for title in process_titles if "dashboard.py" in title or "DashboardHead" in title
        ]


def test_node_reports_missing_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "videolifter", None)
    assert "has no VideoLifter" in workers_module._create_task_runner("1.0", "0123abcd")(b"")


def test_tasks_of_lost_node_are_rescheduled(disposable_cluster, tmp_path):
    marker_paths = [tmp_path / name for name in "ab"]
    with open_ray_workers(disposable_cluster.address, use_gpu=False) as workers:
        futures = [
            workers.submit(hang_on_first_attempt, marker_path) for marker_path in marker_paths
        ]
        wait_until(lambda: all(map(Path.exists, marker_paths)))
        disposable_cluster.kill_second_node()
        wait_until(lambda: len(disposable_cluster.list_busy_workers()) == 1)
        disposable_cluster.kill_busy_worker()
        assert [future.result(120) for future in futures] == ["done"] * 2


def test_killed_driver_leaves_no_process_or_file():
    program = """
import tempfile, time
from videolifter.distributed import open_ray_workers
with open_ray_workers("local", use_gpu=False) as workers:
    directory = workers.submit(tempfile.gettempdir).result()
    workers.submit(time.sleep, 600)
    print(directory, flush=True)
    time.sleep(600)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as driver:
        directory = Path(os.fsdecode(driver.stdout.readline().strip()))
        child_processes = psutil.Process(driver.pid).children(recursive=True)
        driver.kill()
    assert len(child_processes) >= 4

    def has_exited(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(has_exited, child_processes)))
    assert not directory.exists()


def test_rejects_invalid_addresses():
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        closed_address = f"127.0.0.1:{unused_socket.getsockname()[1]}"
        for address, message, code in (
            (closed_address, "No Ray cluster answers", "cluster_unavailable"),
            ("lokal", "HOST:PORT", "invalid_argument"),
        ):
            with raises_code(code, match=message), open_ray_workers(address, use_gpu=False):
                pass


def test_error_names_missing_extra(monkeypatch):
    monkeypatch.setattr(optional_dependencies, "find_spec", lambda name: None)
    with (
        raises_code("dependency_missing", match=r"\[ray\]"),
        open_ray_workers("local", use_gpu=False),
    ):
        pass
