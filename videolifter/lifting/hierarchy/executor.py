"""Runs the merge tree's jobs on local threads or on a cluster, and checkpoints their results."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from videolifter.lifting.checkpointing import (
    decode_similarities,
    encode_similarities,
    load_or_compute,
)
from videolifter.lifting.hierarchy.jobs import NodeJob, NodeResult
from videolifter.lifting.hierarchy.merging import Node
from videolifter.lifting.hierarchy.remote import RemoteExecutor
from videolifter.lifting.optimisation.schedule import Schedule
from videolifter.lifting.training_set import TrainingSet, ViewState
from videolifter.splatting import Gaussians
from videolifter.support.checkpoint_writer import CheckpointWriter
from videolifter.support.checkpoints import Arrays, CheckpointStore

MAX_WORKERS = 8
"""More threads would contend for the GIL, so each worker's kernels use the remaining cores."""


@dataclass(frozen=True)
class MergeExecutor:
    training_set: TrainingSet
    schedule: Schedule
    checkpoints: CheckpointStore
    remote_executor: RemoteExecutor | None = None

    def run_jobs(
        self, jobs: list[NodeJob], is_thread_safe: bool = True, allows_remote: bool = True
    ) -> Iterator[NodeResult]:
        """Yield the results of `jobs` in order. Jobs that have a checkpoint are not rerun."""
        device, checkpoints = self.training_set.device, self.checkpoints
        stored_names = set(checkpoints.list_names())
        pending_jobs = [job for job in jobs if job.name not in stored_names]
        # A single job has no parallelism to offset the transfer to a worker.
        if self.remote_executor is not None and allows_remote and len(pending_jobs) > 1:
            results = self.remote_executor.run_jobs(pending_jobs, self.training_set, self.schedule)
        else:
            results = self._run_locally(pending_jobs, is_thread_safe and device.type == "cpu")
        writer = CheckpointWriter(checkpoints, device.type != "cpu")
        with closing(results), writer:
            for job in jobs:
                yield load_or_compute(
                    checkpoints, job.name, lambda: next(results), _encode_result, _decode_result,
                    writer,
                ).to(device)  # fmt: skip

    def _run_locally(self, jobs: list[NodeJob], is_concurrent: bool) -> Generator[NodeResult]:
        """Run one job per thread: nodes near the leaves are too small to use several cores."""
        run_job = partial(
            NodeJob.compute_result, training_set=self.training_set, schedule=self.schedule
        )
        core_count = torch.get_num_threads()
        worker_count = min(core_count, len(jobs), MAX_WORKERS) if is_concurrent else 1
        if worker_count <= 1:
            yield from map(run_job, jobs)
            return
        pool = ThreadPoolExecutor(
            worker_count, initializer=_set_thread_count, initargs=(core_count // worker_count,)
        )
        try:
            yield from pool.map(run_job, jobs)
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(core_count)


def _set_thread_count(thread_count: int) -> None:
    torch.get_num_threads()  # a thread's first call would otherwise reset the count
    torch.set_num_threads(thread_count)


def _encode_result(result: NodeResult) -> Arrays:
    node, transform = result.node, result.node.last_transform
    return {
        **node.gaussians.to_arrays(),
        **result.view_state._asdict(),
        "views": np.array([node.views.start, node.views.stop]),
        "keyframes": np.array(node.keyframes),
        "origins": node.origin_frames.cpu().numpy(),
        "last_move": encode_similarities([] if transform is None else [transform]),
    }


def _decode_result(arrays: Arrays) -> NodeResult:
    node = Node(
        Gaussians.from_arrays(arrays),
        range(*arrays["views"]),
        arrays["keyframes"].tolist(),
        torch.from_numpy(arrays["origins"]),
        *decode_similarities(arrays["last_move"]),
    )
    return NodeResult(node, ViewState(arrays["records"], arrays["scales"]))
