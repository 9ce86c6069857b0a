"""Initialisation of a GPU: the kernels are compiled, checked, and cached if they pass."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from pathlib import Path

import torch

from videolifter.errors import VideoLifterError
from videolifter.splatting.gpu.compiler import OPTIONS, Compiler, compute_source_digest
from videolifter.splatting.gpu.driver import CudaDevice
from videolifter.splatting.gpu.gsplat_backend import GsplatBackend
from videolifter.splatting.gpu.kernels import CudaBackend
from videolifter.splatting.self_check import get_first_line, run_self_check
from videolifter.support.staging import write_atomically

MIN_ARCHITECTURE = 75
_CACHE_ERRORS = (OSError, ImportError)
"""Without a writable cache, or without platformdirs, start-up only takes longer."""


def open_device(device: torch.device) -> CudaDevice:
    if torch.version.cuda is None:
        raise VideoLifterError(f"torch {torch.__version__} is not a CUDA build.", "device_error")
    if not torch.cuda.is_available():
        raise VideoLifterError("torch finds no NVIDIA GPU with a working driver.", "device_error")
    try:
        # Fails where this build of torch has no code for the GPU, or its memory is full.
        torch.ones(1, device=device).add_(1).item()
        return CudaDevice(device)
    except (OSError, RuntimeError) as error:
        raise VideoLifterError(
            f"{device} cannot be used: {get_first_line(error)}.", "device_error"
        ) from error


def create_checked_backend(cuda_device: CudaDevice) -> CudaBackend:
    if cuda_device.architecture < MIN_ARCHITECTURE:
        raise VideoLifterError(
            f"{cuda_device.name} is sm_{cuda_device.architecture}, but the kernels need "
            f"Turing (sm_{MIN_ARCHITECTURE}) or newer.",
            "device_error",
        )
    backend, compiler = CudaBackend(cuda_device), Compiler()
    cache_key = (
        compute_source_digest(),
        OPTIONS,
        compiler.version,
        cuda_device.name,
        cuda_device.driver_version,
    )
    file_name = hashlib.sha256(repr(cache_key).encode()).hexdigest()[:32]
    with suppress(*_CACHE_ERRORS):
        cached_bytes = (get_cache_directory() / file_name).read_bytes()
        # The driver takes a binary without its length, so it must never be given a corrupt one.
        if cached_bytes == _prepend_digest(binary := cached_bytes[hashlib.sha256().digest_size :]):
            cuda_device.load_module(binary)
            return backend
    binary = compiler.compile_kernels(cuda_device.architecture).binary
    cuda_device.load_module(binary)
    run_self_check(backend, cuda_device.device)
    with suppress(*_CACHE_ERRORS):
        path = get_cache_directory() / file_name
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(_prepend_digest(binary))
    return backend


def create_checked_gsplat_backend(native_backend: CudaBackend) -> GsplatBackend:
    try:
        backend = GsplatBackend(native_backend)
        run_self_check(backend, native_backend.cuda_device.device)
    except ImportError as error:
        raise VideoLifterError(
            f"gsplat cannot be imported ({error}). Install VideoLifter with its `gsplat` extra.",
            "dependency_missing",
        ) from error
    except (AttributeError, OSError) as error:
        # gsplat builds itself at first use. Without a toolkit, it fails on an attribute of None.
        raise VideoLifterError(
            f"gsplat does not run ({get_first_line(error)}). It needs the CUDA toolkit to build.",
            "device_error",
        ) from error
    return backend


def get_cache_directory() -> Path:
    import platformdirs  # importing `splatting` needs only torch and numpy

    return platformdirs.user_cache_path("videolifter") / "kernels"


def _prepend_digest(binary: bytes) -> bytes:
    return hashlib.sha256(binary).digest() + binary
