import threading

import numpy as np
import pytest

import videolifter
from videolifter.distributed import RayWorkers
from videolifter.evaluation.metrics.image import compute_psnr
from videolifter.geometry import Intrinsics
from videolifter.synthetic import Room, arc


def test_cluster_matches_local_run_after_worker_kill(two_node_cluster, monkeypatch):
    cameras = arc(Intrinsics.centred(160, 120, focal=150), 24, degrees=90)
    frames = [Room().render(camera).colour for camera in cameras]
    submitted_jobs, original_submit = [], RayWorkers.submit
    monkeypatch.setattr(
        RayWorkers, "submit", lambda *args: submitted_jobs.append(args[2]) or original_submit(*args)
    )
    killed_pids = []
    killer_thread = threading.Thread(
        target=lambda: killed_pids.append(two_node_cluster.kill_busy_worker())
    )
    killer_thread.start()
    distributed_result = videolifter.lift(
        frames, preset="fast", device="cpu", ray=two_node_cluster.address
    )
    killer_thread.join()
    local_result = videolifter.lift(frames, preset="fast", device="cpu")

    def compute_mean_psnr(result):
        return np.mean(
            [compute_psnr(result.render(camera), frames[camera.index]) for camera in result.cameras]
        )

    # Initialisation, leaf and merge jobs have 0, 1 and 2 children.
    assert killed_pids and {len(job.children) for job in submitted_jobs} == {0, 1, 2}
    assert compute_mean_psnr(distributed_result) == pytest.approx(
        compute_mean_psnr(local_result), abs=0.1
    )
    assert compute_mean_psnr(local_result) > 26
    assert two_node_cluster.address not in str(distributed_result.report)
