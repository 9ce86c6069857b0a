import sys

import pytest
import torch
from emulator import get_emulated_device

from videolifter.splatting.devices import get_backend, get_current_gpu
from videolifter.splatting.gpu.compiler import Compiler


@pytest.fixture(params=["emulated", *["cuda"] * torch.cuda.is_available()])
def cuda_device(request):
    return (
        get_emulated_device()
        if request.param == "emulated"
        else get_backend(get_current_gpu()).cuda_device
    )


@pytest.fixture(scope="session")
def compiler():
    if sys.platform != "linux":
        pytest.skip("NVRTC is only used on Linux")
    return Compiler()
