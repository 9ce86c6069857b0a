"""Runs the merge tree's jobs on a Ray cluster."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Collection, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from videolifter.config import Device, Rasterizer
from videolifter.lifting.hierarchy.jobs import NodeJob, NodeResult
from videolifter.lifting.optimisation.schedule import Schedule
from videolifter.lifting.training_set import TrainingSet
from videolifter.splatting import Views, select_device, use_rasterizer

if TYPE_CHECKING:
    from videolifter.distributed import RayWorkers


@dataclass(frozen=True)
class RemoteExecutor:
    workers: RayWorkers
    device: Device
    rasterizer: Rasterizer

    def run_jobs(
        self, jobs: Sequence[NodeJob], training_set: TrainingSet, schedule: Schedule
    ) -> Generator[NodeResult]:
        """Yield the results in order. Pending jobs are bounded, since each copies its images."""
        pending_results: deque[Future[NodeResult]] = deque()
        for job in jobs:
            cpu_job = replace(job, children=[child.to("cpu") for child in job.children])
            subset = _ViewSubset.from_training_set(training_set, set(job.views))
            arguments = cpu_job, subset, schedule, self.device, self.rasterizer
            pending_results.append(self.workers.submit(_run_job, *arguments))
            if len(pending_results) > 2 * self.workers.capacity:
                yield pending_results.popleft().result()
        while pending_results:
            yield pending_results.popleft().result()


class _ViewSubset(NamedTuple):
    """A picklable training set that has the images and points of some views only."""

    metadata: TrainingSet
    records: np.ndarray
    images: dict[int, np.ndarray]

    @classmethod
    def from_training_set(
        cls, training_set: TrainingSet, view_indices: Collection[int]
    ) -> _ViewSubset:
        views = training_set.views
        images = {
            view_index: views.get_source_image(view_index).cpu().numpy()
            for view_index in view_indices
        }
        return cls(training_set.copy_without_views(view_indices), views.records.copy(), images)

    def to_training_set(self, device: torch.device) -> TrainingSet:
        training_set = copy.copy(self.metadata)
        images = (
            torch.tensor(self.images[view_index]) if view_index in self.images else None
            for view_index in range(len(self.records))
        )
        training_set.device = device
        training_set.views = Views(training_set.intrinsics, self.records, images, device)
        return training_set


def _run_job(
    job: NodeJob, subset: _ViewSubset, schedule: Schedule, device: Device, rasterizer: Rasterizer
) -> NodeResult:
    worker_device = select_device(device, rasterizer)
    with use_rasterizer(rasterizer):
        return job.compute_result(subset.to_training_set(worker_device), schedule).to("cpu")
