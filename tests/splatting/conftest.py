"""Every test that takes `kernels` runs on each back end that this machine has."""

from typing import NamedTuple

import gsplat_mocks
import pytest
import torch
from emulator import create_emulated_backend

from videolifter import VideoLifterError
from videolifter.splatting import Backend, get_backend
from videolifter.splatting.cpu import CpuBackend, list_instruction_sets
from videolifter.splatting.devices import get_current_gpu, use_rasterizer
from videolifter.splatting.gpu.gsplat_backend import GsplatBackend

CPU = torch.device("cpu")
BACKEND_NAMES = ["baseline", "avx2", "avx512", "emulated", "emulated gsplat"]
if torch.cuda.is_available():
    BACKEND_NAMES += ["cuda", "cuda gsplat"]

# gsplat's conics cancel in single precision, and it does not define its behaviour for NaN.
UNSUPPORTED_BY_GSPLAT = ("anisotropic", "huge", "non_finite")


class BackendFixture(NamedTuple):
    backend: Backend
    device: torch.device


@pytest.fixture(params=BACKEND_NAMES)
def kernels(request, monkeypatch):
    backend_name = request.param
    if "gsplat" in backend_name and any(
        keyword in request.node.name for keyword in UNSUPPORTED_BY_GSPLAT
    ):
        pytest.skip("gsplat does not support this case")
    if backend_name == "emulated":
        return BackendFixture(create_emulated_backend(), CPU)
    if backend_name == "emulated gsplat":
        gsplat_mocks.install_mocks(monkeypatch)
        return BackendFixture(GsplatBackend(create_emulated_backend()), CPU)
    if backend_name == "cuda":
        return BackendFixture(get_backend(get_current_gpu()), get_current_gpu())
    if backend_name == "cuda gsplat":
        try:
            with use_rasterizer("gsplat"):
                return BackendFixture(get_backend(get_current_gpu()), get_current_gpu())
        except VideoLifterError as error:
            pytest.skip(str(error))
    if backend_name not in list_instruction_sets():
        pytest.skip(f"this processor has no {backend_name}")
    return BackendFixture(CpuBackend(backend_name, thread_count=3), CPU)
