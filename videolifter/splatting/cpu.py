"""The binding to the CPU kernels in `cuda/cpu`."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from videolifter.errors import VideoLifterError
from videolifter.splatting import layout
from videolifter.splatting.model import GaussianModel
from videolifter.splatting.views import Views

STAGES = ("project", "sort", "blend", "loss", "blend backward", "project backward + Adam")


@cache
def _load_library(instruction_set: str) -> ctypes.CDLL:
    path = Path(__file__).with_name(f"_kernels_{instruction_set}.so")
    if not path.exists():
        raise VideoLifterError(
            f"The kernels are not built: {path} is missing. "
            "Run `pip install -e .` in the checkout.",
            "dependency_missing",
        )
    library = ctypes.CDLL(str(path))
    library.vl_create.restype = ctypes.c_void_p
    for function in (library.vl_render, library.vl_differentiate, library.vl_train):
        function.restype = ctypes.c_bool
    return library


def list_instruction_sets() -> list[str]:
    """Return the instruction sets that this processor supports, slowest first."""
    return ["baseline", "avx2", "avx512"][: _load_library("baseline").vl_best_instruction_set() + 1]


def _get_address(array: Tensor | np.ndarray) -> ctypes.c_void_p:
    return ctypes.c_void_p(array.data_ptr() if isinstance(array, Tensor) else array.ctypes.data)


class CpuBackend:
    def __init__(self, instruction_set: str | None = None, thread_count: int | None = None) -> None:
        instruction_set = instruction_set or list_instruction_sets()[-1]
        thread_count = thread_count or torch.get_num_threads()
        self.description = (
            f"CPU ({instruction_set}, {thread_count} thread{'s' * (thread_count > 1)})"
        )
        self._library = _load_library(instruction_set)
        self._engine = ctypes.c_void_p(self._library.vl_create(thread_count))
        # An engine keeps its buffers between calls, and ctypes releases the GIL.
        self._lock = threading.Lock()
        weakref.finalize(self, _destroy_engine, self._library, self._engine, os.getpid())

    def render_planes(
        self,
        parameters: Tensor,
        gaussian_count: int,
        view_record: np.ndarray,
        image_size: tuple[int, int],
    ) -> Tensor:
        image = parameters.new_empty(layout.ALL_PLANES, *map(layout.pad_size, image_size[::-1]))
        self._call_library(
            "vl_render",
            layout.create_model_record(gaussian_count, parameters),
            view_record,
            *image_size,
            image,
        )
        return image

    def compute_gradients(
        self,
        parameters: Tensor,
        gaussian_count: int,
        view_record: np.ndarray,
        image_size: tuple[int, int],
        d_image: Tensor,
    ) -> tuple[Tensor, Tensor]:
        gradients = torch.zeros_like(parameters), parameters.new_zeros(6)
        model = layout.create_model_record(gaussian_count, parameters)
        self._call_library("vl_differentiate", model, view_record, *image_size, d_image, *gradients)
        return gradients

    def run_steps(self, model: GaussianModel, views: Views, steps: np.ndarray) -> None:
        steps = views.validate_steps(steps)
        record = layout.create_model_record(
            model.count, model.parameters, model.moments, model.stats_table
        )
        image_size = views.intrinsics.width, views.intrinsics.height
        self._call_library(
            "vl_train", record, views.records, *image_size, views.images, steps, len(steps)
        )

    def pop_stage_seconds(self) -> dict[str, float]:
        """Return each stage's mean seconds per thread since the last call."""
        seconds = np.zeros(len(STAGES))
        with self._lock:
            self._library.vl_pop_stage_seconds(self._engine, _get_address(seconds))
        return dict(zip(STAGES, seconds.tolist(), strict=True))

    def _call_library(self, function_name: str, *arguments: int | Tensor | np.ndarray) -> None:
        c_arguments = [
            argument if isinstance(argument, int) else _get_address(argument)
            for argument in arguments
        ]
        with self._lock:
            if not getattr(self._library, function_name)(self._engine, *c_arguments):
                raise MemoryError(f"the CPU kernels ran out of memory in {function_name}")


def _destroy_engine(library: ctypes.CDLL, engine: ctypes.c_void_p, owner_pid: int) -> None:
    # A forked child has no worker threads to join.
    if os.getpid() == owner_pid:
        library.vl_destroy(engine)
