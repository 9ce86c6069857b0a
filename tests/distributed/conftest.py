import os
import secrets
import time

import pytest

from videolifter.distributed.connection import start_local_cluster
from videolifter.distributed.workers import TASK_NAME
from videolifter.formats.video import write_video
from videolifter.geometry import Intrinsics
from videolifter.synthetic import Room, arc

pytest.importorskip("ray")
psutil = pytest.importorskip("psutil")  # Ray vendors it

# Ray would otherwise write a token to the home directory. It reads this once, so it stays set.
os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())


class TwoNodeCluster:
    """A real Ray cluster on loopback, whose nodes have one CPU each."""

    def __init__(self, cluster):
        self.address = cluster.address
        self._supervisor = psutil.Process(cluster.pid)

    def list_processes(self):
        return [self._supervisor, *self._supervisor.children(recursive=True)]

    def list_busy_workers(self):
        return [
            process
            for process in self.list_processes()
            if _get_process_title(process).startswith(f"ray::{TASK_NAME}")
        ]

    def kill_busy_worker(self, timeout_seconds=120):
        """Wait until a worker runs a task, kill it, and return its process id."""
        deadline = time.monotonic() + timeout_seconds
        while not (busy_workers := self.list_busy_workers()):
            assert time.monotonic() < deadline, "no worker became busy"
            time.sleep(0.02)
        busy_workers[0].kill()
        return busy_workers[0].pid

    def kill_second_node(self):
        [raylet] = [
            process
            for process in self._supervisor.children()
            if process.name() == "raylet" and "--head" not in process.cmdline()
        ]
        for process in (raylet, *raylet.children(recursive=True)):
            process.kill()


def _get_process_title(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


@pytest.fixture(scope="module")
def two_node_cluster():
    with start_local_cluster([1, 1]) as cluster:
        yield TwoNodeCluster(cluster)


@pytest.fixture
def disposable_cluster():
    with start_local_cluster([1, 1]) as cluster:
        yield TwoNodeCluster(cluster)


@pytest.fixture(scope="session")
def small_video(tmp_path_factory):
    video_path = tmp_path_factory.mktemp("clip") / "room.mp4"
    cameras = arc(Intrinsics.centred(160, 120, focal=150), 10, degrees=25)
    write_video(video_path, (Room().render(camera).colour for camera in cameras), (160, 120), 10)
    return video_path
