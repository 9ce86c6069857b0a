"""Runs the real kernel sources and launch code on the CPU, through a mock of libcuda."""

import subprocess
import sys
import tempfile
from ctypes import c_void_p
from functools import cache
from pathlib import Path

import pytest
import torch

from videolifter.splatting.gpu.compiler import get_source_directory
from videolifter.splatting.gpu.driver import CudaDevice
from videolifter.splatting.gpu.kernels import CudaBackend

EMULATOR_DIRECTORY = Path(__file__).parent
# A GPU faults on a misaligned access, which a CPU would tolerate.
SANITIZER_FLAGS = ["-fsanitize=alignment,bounds", "-fno-sanitize-recover"]


def build_library(kernel_path):
    """Return the bytes of a library with the mock driver and the kernels of a source file."""
    headers = [
        path for directory in sys.path for path in Path(directory).glob("nvidia/*/include/cuda.h")
    ]
    if sys.platform != "linux" or not headers:
        pytest.skip("the emulator needs Linux and the nvidia-cuda-runtime package")
    with tempfile.NamedTemporaryFile() as library:
        command = [
            "c++",
            "-std=c++17",
            "-O1",
            "-shared",
            "-fPIC",
            "-fno-gnu-unique",
            *SANITIZER_FLAGS,
        ]
        command += ["-fno-strict-aliasing", "-Wl,-Bsymbolic", "-Wno-unknown-pragmas"]
        command += [
            "-I",
            headers[0].parent,
            "-include",
            EMULATOR_DIRECTORY / "device.h",
            "-o",
            library.name,
        ]
        subprocess.run(
            [*command, *EMULATOR_DIRECTORY.glob("*.cpp"), "-x", "c++", kernel_path], check=True
        )
        return Path(library.name).read_bytes()


class EmulatedDevice(CudaDevice):
    def __init__(self, library):
        with tempfile.NamedTemporaryFile() as file:
            file.write(library)
            file.flush()
            super().__init__(torch.device("cpu"), file.name)

    def _get_stream(self):
        return c_void_p()


@cache
def build_real_kernels():
    return build_library(get_source_directory() / "gpu" / "kernels.cu")


@cache
def get_emulated_device():
    cuda_device = EmulatedDevice(build_real_kernels())
    cuda_device.load_module(b"")
    return cuda_device


def create_emulated_backend(min_capacity=64):
    """Return a back end whose small capacity makes most tests overflow and repeat a step."""
    return CudaBackend(get_emulated_device(), min_capacity)
