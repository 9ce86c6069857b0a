"""The emulator must detect the errors that would fail on a GPU."""

from pathlib import Path

import numpy as np
import pytest
from emulator import EmulatedDevice, build_library

from tests.assertions import raises_code
from videolifter.splatting.gpu.driver import Launch


@pytest.fixture(scope="module")
def run_kernel():
    cuda_device = EmulatedDevice(build_library(Path(__file__).with_name("faulty_kernels.cu")))
    cuda_device.load_module(b"")

    def run_kernel(kernel_name, thread_count=64):
        output = np.ones((4, 64), np.float32)
        cuda_device.launch_kernels(
            [Launch(kernel_name, 4, thread_count)], np.array(output.ctypes.data, np.uint64)
        )
        return output

    return run_kernel


@pytest.mark.parametrize("kernel_name", ["no_block_barrier", "no_warp_barrier"])
def test_missing_barrier_corrupts_every_block(run_kernel, kernel_name):
    assert np.isnan(run_kernel(kernel_name)).any(1).all()


@pytest.mark.parametrize("kernel_name", ["divergent_shuffle", "divergent_barrier"])
def test_divergence_is_reported(run_kernel, kernel_name):
    with raises_code("device_error", match="different barriers"):
        run_kernel(kernel_name)
    assert not run_kernel("correct").any()


def test_wrong_block_size_is_rejected(run_kernel):
    with raises_code("device_error", match="thread_count"):
        run_kernel("correct", thread_count=128)
