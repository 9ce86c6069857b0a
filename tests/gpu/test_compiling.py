"""The kernels compile as on a user's machine, and fit the GPUs' resources."""

import re

import pytest

from tests.assertions import raises_code
from videolifter.splatting.gpu import compiler as compiler_module

# Only autograd and gsplat use these kernels. The others run at every training step.
COLD_KERNELS = ("differentiate", "blend_backward_5", "convert_conic_gradients")
TURING_SHARED_BYTES = 64 * 1024


@pytest.mark.parametrize("architecture", [75, 86, 90])
def test_hot_kernels_do_not_spill_registers(compiler, architecture):
    binary, log = compiler.compile_kernels(architecture)
    assert binary.startswith(b"\x7fELF") and "warning" not in log, log
    reports = dict(re.findall(r"Function properties for (\w+)\n(.*\n.*)", log))
    assert {
        "project_3",
        "blend_3",
        "blend_backward_3",
        "compute_loss",
        "update_3",
    } <= reports.keys()
    for kernel, report in reports.items():
        if not kernel.startswith(COLD_KERNELS):
            assert " 0 bytes stack frame, 0 bytes spill stores" in report, (kernel, report)
        shared_memory_match = re.search(r"(\d+) bytes smem", report)
        assert not shared_memory_match or 2 * int(shared_memory_match[1]) <= TURING_SHARED_BYTES, (
            kernel,
            report,
        )


def test_gpu_newer_than_nvrtc_gets_ptx(compiler):
    binary = compiler.compile_kernels(990).binary
    assert b".entry blend_3(" in binary and binary.endswith(b"\0")


def test_compile_error_includes_log(compiler, monkeypatch, tmp_path):
    (tmp_path / "gpu").mkdir()
    (tmp_path / "gpu" / "kernels.cu").write_text("#error injected failure\n")
    monkeypatch.setattr(compiler_module, "get_source_directory", lambda: tmp_path)
    with raises_code("device_error", match="injected failure"):
        compiler.compile_kernels(75)
