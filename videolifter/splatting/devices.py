"""Selection of the device and of its back end."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import psutil
import torch

from videolifter.config import Device, Rasterizer
from videolifter.errors import VideoLifterError
from videolifter.progress import Note, NoteCallback, ignore_event
from videolifter.splatting import layout
from videolifter.splatting.cpu import CpuBackend
from videolifter.splatting.gpu.kernels import CudaBackend
from videolifter.splatting.protocol import Backend

_thread_state = threading.local()
_rasterizer: ContextVar[Rasterizer] = ContextVar("rasterizer", default="native")


@contextmanager
def use_rasterizer(rasterizer: Rasterizer) -> Iterator[None]:
    """Make `get_backend` return `rasterizer` for GPUs, in this thread and this block."""
    token = _rasterizer.set(rasterizer)
    try:
        yield
    finally:
        _rasterizer.reset(token)


def select_device(
    requested_device: Device, rasterizer: Rasterizer = "native", note: NoteCallback = ignore_event
) -> torch.device:
    """Return a device with working kernels, and pass it and any fallback reason to `note`."""
    device, fallback_reason = torch.device("cpu"), ""
    if requested_device != "cpu":
        backend_or_error = _get_gpu_backend(get_current_gpu(), rasterizer)
        if not isinstance(backend_or_error, VideoLifterError):
            device = get_current_gpu()
        elif rasterizer == "gsplat":
            raise VideoLifterError(
                f"{backend_or_error} Omit --rasterizer gsplat, which needs a GPU.",
                backend_or_error.code,
            )
        elif requested_device == "cuda":
            raise VideoLifterError(f"{backend_or_error} Use --device cpu.", backend_or_error.code)
        else:
            fallback_reason = f" No GPU is used: {backend_or_error}"
    with use_rasterizer(rasterizer):
        note(
            Note(
                f"Optimising on {get_backend(device).description}.{fallback_reason}",
                "training_setup",
            )
        )
    return device


def get_current_gpu() -> torch.device:
    # Querying would initialise CUDA, which may fail. Until it is initialised, GPU 0 is current.
    return torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)


def get_backend(device: torch.device) -> Backend:
    if device.type == "cpu":
        return _get_cpu_backend()
    if device.type != "cuda":
        raise VideoLifterError(
            f"No kernels support device={device}. Move the Gaussians to a cpu or cuda device.",
            "device_error",
        )
    backend_or_error = _get_gpu_backend(
        get_current_gpu() if device.index is None else device, _rasterizer.get()
    )
    if isinstance(backend_or_error, VideoLifterError):
        raise backend_or_error
    return backend_or_error


def get_free_memory(device: torch.device) -> int:
    """Return the bytes available to new tensors, including torch's unused cache on a GPU."""
    if device.type == "cpu":
        return int(psutil.virtual_memory().available)
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes


def estimate_max_gaussians(device: torch.device, degree: int) -> int:
    """Return how many Gaussians can be trained in the free memory of `device`."""
    table_bytes = 4 * (layout.SH_ROW + 3 * (degree + 1) ** 2 + layout.MOMENT_ROWS)
    # Densification and checkpoints each copy the tables, and the rest is a step's buffers.
    return get_free_memory(device) // (3 * table_bytes + (1000 if device.type == "cuda" else 300))


def _get_cpu_backend() -> Backend:
    """Return this thread's back end, whose thread count is torch's for this thread."""
    thread_count = torch.get_num_threads()
    if getattr(_thread_state, "thread_count", None) != thread_count:
        _thread_state.thread_count, _thread_state.backend = (
            thread_count,
            CpuBackend(thread_count=thread_count),
        )
    return _thread_state.backend


@cache
def _get_gpu_backend(device: torch.device, rasterizer: Rasterizer) -> Backend | VideoLifterError:
    """Return the back end or its error. Both are cached, so failed kernels are never retried."""
    from videolifter.splatting.gpu import startup  # not needed on a CPU

    try:
        if rasterizer == "native":
            return startup.create_checked_backend(startup.open_device(device))
        native_backend = _get_gpu_backend(device, "native")
        return (
            startup.create_checked_gsplat_backend(native_backend)
            if isinstance(native_backend, CudaBackend)
            else native_backend
        )
    except VideoLifterError as error:
        return error
