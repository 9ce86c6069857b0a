"""The CUDA back end: the order of the kernels, and the capacity of their buffers."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from videolifter.splatting import layout
from videolifter.splatting.gpu.driver import CudaDevice, Launch
from videolifter.splatting.gpu.job import (
    BLOCK_SIZE,
    COLOUR_PLANES,
    SMALL_BLOCK_SIZE,
    WARP_SIZE,
    Capacity,
    Job,
    get_device_address,
)
from videolifter.splatting.model import GaussianModel
from videolifter.splatting.views import Views

STEPS_PER_SYNC = 64
"""Bounds the replays that are wasted after a step that overflowed, and the latency of Ctrl-C."""
MAX_CELLS = 1 << 30
CAPACITY_GROWTH_FACTOR = 1.25

FINISH_LAUNCH = Launch("finish_step", 1, WARP_SIZE)


def create_launch(kernel_name: str, item_count: int, thread_count: int = BLOCK_SIZE) -> Launch:
    """Return a launch with one thread for each of `item_count` items."""
    return Launch(kernel_name, -(-item_count // thread_count), thread_count)


def get_loss_launches(job: Job) -> list[Launch]:
    loss_tile_count = job.plane_shape[0] * job.plane_shape[1] // layout.IMAGE_PADDING**2
    loss_launches = [
        Launch(kernel_name, COLOUR_PLANES * loss_tile_count, BLOCK_SIZE)
        for kernel_name in ("compute_loss", "compute_loss_backward")
    ]
    return [Launch("sample_target", loss_tile_count, BLOCK_SIZE), *loss_launches]


def get_update_launches(job: Job, kernel_name: str = "update") -> list[Launch]:
    return [
        create_launch(f"{kernel_name}_{job.degree}", job.gaussian_count, SMALL_BLOCK_SIZE),
        FINISH_LAUNCH,
    ]


class CudaBackend:
    def __init__(self, cuda_device: CudaDevice, min_capacity: int = 1 << 20) -> None:
        """Create a back end on `cuda_device`, which must have the kernels loaded."""
        self.cuda_device = cuda_device
        self.description = f"{cuda_device.name} (sm_{cuda_device.architecture})"
        self._min_capacity = min_capacity
        self.capacity = Capacity(min_capacity, min_capacity)

    def render_planes(
        self,
        parameters: Tensor,
        gaussian_count: int,
        view_record: np.ndarray,
        image_size: tuple[int, int],
    ) -> Tensor:
        job = self._create_rendering_job(parameters, gaussian_count, view_record, image_size)
        self._run_job(job, [*self._get_forward_launches(job), FINISH_LAUNCH])
        return job.buffers["image"]

    def compute_gradients(
        self,
        parameters: Tensor,
        gaussian_count: int,
        view_record: np.ndarray,
        image_size: tuple[int, int],
        d_image: Tensor,
    ) -> tuple[Tensor, Tensor]:
        job = self._create_rendering_job(parameters, gaussian_count, view_record, image_size)
        job.add_backward_buffers(d_image=d_image, d_parameters=torch.zeros_like(parameters))
        backward_launches = [
            self._get_blend_backward_launch(job),
            *get_update_launches(job, "differentiate"),
        ]
        status = self._run_job(job, [*self._get_forward_launches(job), *backward_launches])
        return job.buffers["d_parameters"], parameters.new_tensor(status["twist"].tolist())

    def run_steps(self, model: GaussianModel, views: Views, steps: np.ndarray) -> None:
        if len(steps):
            job = self.create_training_job(model, views, steps)
            self._run_job(job, self.get_step_launches(job))
            views.records[...] = job.read_views()

    def create_training_job(self, model: GaussianModel, views: Views, steps: np.ndarray) -> Job:
        record = self._create_model_record(
            model.count, model.parameters, model.moments, model.stats_table
        )
        steps = views.validate_steps(steps)
        intrinsics = views.intrinsics.subsample_pixels(int(steps["stride"][0]))
        image_size = intrinsics.width, intrinsics.height
        job = Job(self.cuda_device.device, record, image_size, views.records, steps, COLOUR_PLANES)
        job.add_loss_buffers(views.images)
        return job

    def get_step_launches(self, job: Job) -> list[Launch]:
        backward_launches = [self._get_blend_backward_launch(job), *get_update_launches(job)]
        return [*self._get_forward_launches(job), *get_loss_launches(job), *backward_launches]

    def _create_rendering_job(
        self,
        parameters: Tensor,
        gaussian_count: int,
        view_record: np.ndarray,
        image_size: tuple[int, int],
    ) -> Job:
        record = self._create_model_record(gaussian_count, parameters)
        noop_step = layout.create_step_records(1)
        return Job(
            self.cuda_device.device, record, image_size, view_record, noop_step, layout.ALL_PLANES
        )

    def _create_model_record(self, gaussian_count: int, *tables: Tensor) -> np.ndarray:
        for table in tables:
            get_device_address(self.cuda_device.device, table)
        return layout.create_model_record(gaussian_count, *tables)

    def _get_forward_launches(self, job: Job) -> list[Launch]:
        # A whole number of waves, whether a multiprocessor holds 4, 6 or 8 of these blocks.
        block_count = 24 * self.cuda_device.multiprocessor_count
        return [
            create_launch(f"project_{job.degree}", job.gaussian_count),
            Launch("count_pairs", block_count, BLOCK_SIZE),
            create_launch("allocate_ranges", job.tile_count),
            Launch("scatter_pairs", block_count, BLOCK_SIZE),
            Launch("sort_pairs", job.tile_count, BLOCK_SIZE),
            Launch(f"blend_{job.plane_count}", job.tile_count, BLOCK_SIZE),
        ]

    def _get_blend_backward_launch(self, job: Job) -> Launch:
        return Launch(
            f"blend_backward_{job.plane_count}",
            4 * self.cuda_device.multiprocessor_count,
            SMALL_BLOCK_SIZE,
        )

    def _run_job(self, job: Job, launches: list[Launch]) -> np.ndarray:
        """Run all of the job's steps, growing the buffers whenever one overflows."""
        capacity, completed_steps = self.capacity, 0
        while completed_steps < job.step_count:
            job.allocate_capacity(capacity)
            status = self._run_until_halted(job, launches, completed_steps)
            completed_steps = int(status["step"])
            required_capacity = Capacity(*map(int, status["max_counts"]))
            if required_capacity.cells > MAX_CELLS:
                raise MemoryError(
                    f"the Gaussians cover {required_capacity.cells} tiles in one view, "
                    f"above MAX_CELLS={MAX_CELLS}"
                )
            target_capacity = [int(CAPACITY_GROWTH_FACTOR * count) for count in required_capacity]
            capacity = Capacity(*map(max, capacity, target_capacity))
        # Start the next call with this capacity, decayed so that an outlier view does not pin it.
        self.capacity = Capacity(
            *(
                max(target, int(0.9 * current), self._min_capacity)
                for target, current in zip(target_capacity, capacity, strict=True)
            )
        )
        return status

    def _run_until_halted(
        self, job: Job, launches: list[Launch], completed_steps: int
    ) -> np.ndarray:
        if job.step_count == 1:
            self.cuda_device.launch_kernels(launches, job.pack_argument())
            return job.read_status()
        with self.cuda_device.capture_graph(launches, job.pack_argument()) as graph:
            while True:
                self.cuda_device.replay_graph(
                    graph, min(STEPS_PER_SYNC, job.step_count - completed_steps)
                )
                status = job.read_status()
                completed_steps = int(status["step"])
                if status["is_halted"] or completed_steps == job.step_count:
                    return status
