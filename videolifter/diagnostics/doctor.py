"""Describes this installation, and compares each of its back ends with the reference."""

from __future__ import annotations

import platform
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from typing import NamedTuple

import torch

from videolifter import __version__
from videolifter.errors import VideoLifterError
from videolifter.splatting import Backend, get_backend, use_rasterizer
from videolifter.splatting.cpu import CpuBackend, list_instruction_sets
from videolifter.splatting.devices import get_current_gpu, get_free_memory
from videolifter.splatting.gpu.compiler import Compiler
from videolifter.splatting.self_check import run_self_check

_PACKAGES = ("numpy", "av", "opencv-python-headless", "pycolmap", "gsplat", "ray")


class CheckResult(NamedTuple):
    topic: str
    text: str
    has_failed: bool = False

    def __str__(self) -> str:
        return f"{self.topic:<24}{'FAILED: ' * self.has_failed}{self.text}"


def check_installation() -> Iterator[CheckResult]:
    """Yield each result as its check ends. A missing GPU is not a failure; an unusable one is."""
    yield CheckResult("videolifter", __version__)
    yield CheckResult("Python", f"{platform.python_version()} on {platform.platform()}")
    yield CheckResult("torch", torch.__version__)  # unlike the metadata, it names the CUDA build
    for package in _PACKAGES:
        yield CheckResult(package, _get_package_version(package) or "not installed")
    yield from _check_cpu()
    yield from check_gpus()


def check_gpus(with_gsplat: bool = True) -> Iterator[CheckResult]:
    if not torch.cuda.is_available():
        yield _check_backend(
            "GPU", partial(get_backend, get_current_gpu()), get_current_gpu()
        )._replace(has_failed=False)
        return
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        yield (check_result := _check_backend(str(device), partial(get_backend, device), device))
        if not check_result.has_failed:
            free_text = f"{get_free_memory(device) / 2**30:.1f} GiB free"
            yield CheckResult(
                "", f"{free_text}, CUDA {torch.version.cuda}, NVRTC {Compiler().version}"
            )
    if with_gsplat and _get_package_version("gsplat"):
        yield _check_backend("--rasterizer gsplat", _create_gsplat_backend, get_current_gpu())


def _check_cpu() -> Iterator[CheckResult]:
    try:
        instruction_sets = list_instruction_sets()
    except VideoLifterError as error:
        yield CheckResult("CPU", str(error), has_failed=True)
        return
    yield CheckResult("instruction set", instruction_sets[-1])
    for instruction_set in instruction_sets:
        yield _check_backend(
            f"cpu {instruction_set}", partial(CpuBackend, instruction_set), torch.device("cpu")
        )


def _create_gsplat_backend() -> Backend:
    with use_rasterizer("gsplat"):
        return get_backend(get_current_gpu())


def _check_backend(
    topic: str, create_backend: Callable[[], Backend], device: torch.device
) -> CheckResult:
    try:
        backend = create_backend()
        max_error = run_self_check(backend, device)
    except VideoLifterError as backend_error:
        return CheckResult(topic, str(backend_error), has_failed=True)
    return CheckResult(topic, f"{backend.description} is within {max_error:.0e} of the reference")


def _get_package_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
