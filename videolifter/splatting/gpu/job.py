"""The kernels' working memory and their one argument. `cuda/gpu/job.h` defines both."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from videolifter.splatting import layout

WARP_SIZE, BLOCK_SIZE, SMALL_BLOCK_SIZE = 32, 256, 128
TILE, SEGMENT = 16, 64
COLOUR_PLANES, PARTIAL_PLANES = 3, 9

BUFFERS = (
    "status", "steps", "views", "target", "splats", "visible_indices", "first_cells", "cells",
    "counters", "ranges", "keys", "checkpoints", "segments", "image", "partials", "d_image",
    "sums", "accumulators", "d_parameters", "conic_gradients",
)  # fmt: skip
JOB = np.dtype(
    [
        ("model", layout.MODEL),
        ("target_images", "u8"),
        ("target_size", "i4", 2),
        ("size", "i4", 2),
        ("capacity", "i4", 2),
        *((name, "u8") for name in BUFFERS),
    ]
)
STATUS = np.dtype(
    [
        ("current_counts", "u8", 2),
        ("max_counts", "u8", 2),
        ("segments", "i4", 2),
        ("step", "i4"),
        ("is_halted", "i4"),
        ("twist", "f4", 6),
        ("gain", "f4", 3),
        ("loss", "f4"),
    ]
)


class Capacity(NamedTuple):
    cells: int
    """Tiles in the visible Gaussians' boxes."""
    pairs: int
    """Cells that their Gaussian's ellipse intersects."""


class Job:
    """The buffers of one call. They are tensors, so they use torch's caching allocator."""

    def __init__(
        self,
        device: torch.device,
        model: np.ndarray,
        image_size: tuple[int, int],
        views: np.ndarray,
        steps: np.ndarray,
        plane_count: int,
    ) -> None:
        self.device, self.model, self.image_size, self.plane_count = (
            device,
            model,
            image_size,
            plane_count,
        )
        self.gaussian_count, self.degree = int(model["count"]), int(model["degree"])
        self.step_count = len(steps)
        self.plane_shape = layout.pad_size(image_size[1]), layout.pad_size(image_size[0])
        self.tile_count = self.plane_shape[0] * self.plane_shape[1] // TILE**2
        self.capacity = Capacity(0, 0)
        self.buffers = {
            "status": self._allocate_bytes(1, STATUS.itemsize).zero_(),
            "steps": self._upload_records(steps),
            "views": self._upload_records(views),
            "splats": self._allocate_bytes(self.gaussian_count, 48),
            "visible_indices": self._allocate_bytes(self.gaussian_count, 4),
            "first_cells": self._allocate_bytes(self.gaussian_count, 4),
            "counters": self._allocate_bytes(self.tile_count, 128).zero_(),
            "ranges": self._allocate_bytes(self.tile_count, 8),
            "image": self._allocate_planes(plane_count),
            "accumulators": self._allocate_bytes(WARP_SIZE, 64).zero_(),
        }

    def add_backward_buffers(self, **buffers: Tensor) -> None:
        self.buffers |= {"sums": self._allocate_bytes(self.gaussian_count, 64).zero_(), **buffers}

    def add_loss_buffers(self, target_images: Tensor) -> None:
        target = self._allocate_bytes(
            self.plane_shape[0] * self.plane_shape[1], layout.TARGET_PLANES
        )
        partials, d_image = (
            self._allocate_planes(PARTIAL_PLANES),
            self._allocate_planes(COLOUR_PLANES),
        )
        self.add_backward_buffers(
            target_images=target_images, target=target, partials=partials, d_image=d_image
        )

    def allocate_capacity(self, capacity: Capacity) -> None:
        """Resize the buffers, and reset a halted job to repeat the step that overflowed."""
        segment_count = capacity.pairs // SEGMENT + 1
        buffer_shapes = {"cells": (capacity.cells, 16), "keys": (capacity.pairs, 8)}
        if "sums" in self.buffers:
            buffer_shapes["checkpoints"] = segment_count, 4 * (self.plane_count + 1) * BLOCK_SIZE
            buffer_shapes["segments"] = segment_count + self.tile_count, 16
        if buffer_shapes.keys() <= self.buffers.keys():
            status = self.read_status()
            status["current_counts"] = status["is_halted"] = 0
            self.buffers["status"] = self._upload_records(status)
            for name in buffer_shapes:
                del self.buffers[name]
        self.buffers |= {
            name: self._allocate_bytes(*shape) for name, shape in buffer_shapes.items()
        }
        self.capacity = capacity

    def pack_argument(self) -> np.ndarray:
        record = np.zeros((), JOB)
        record["model"], record["size"], record["capacity"] = (
            self.model,
            self.image_size,
            self.capacity,
        )
        for name, buffer in self.buffers.items():
            record[name] = get_device_address(self.device, buffer)
        if "target_images" in self.buffers:
            record["target_size"] = self.buffers["target_images"].shape[:-3:-1]
        return record

    def read_status(self) -> np.ndarray:
        """Return the `STATUS` record. Like `read_views`, this waits for the kernels."""
        return self.buffers["status"].cpu().numpy().view(STATUS).reshape(()).copy()

    def read_views(self) -> np.ndarray:
        return self.buffers["views"].cpu().numpy().view(layout.VIEW)

    def _allocate_bytes(self, item_count: int, item_bytes: int) -> Tensor:
        return torch.empty(item_count * item_bytes, dtype=torch.uint8, device=self.device)

    def _allocate_planes(self, plane_count: int) -> Tensor:
        return torch.empty(plane_count, *self.plane_shape, dtype=torch.float32, device=self.device)

    def _upload_records(self, records: np.ndarray) -> Tensor:
        host_bytes = torch.frombuffer(bytearray(records.tobytes()), dtype=torch.uint8)
        return host_bytes.to(self.device, copy=True)


def get_device_address(device: torch.device, tensor: Tensor) -> int:
    """Return `tensor`'s address, checked because another device's would crash the CUDA context."""
    if tensor.device != device or not tensor.is_contiguous():
        raise ValueError(f"expected a contiguous tensor on {device}, got one on {tensor.device}")
    return tensor.data_ptr()
