"""Device selection and the self-check before a GPU's first use, with the emulator as the GPU."""

import sys

import gsplat_mocks
import pytest
import torch
from emulator import EmulatedDevice, build_real_kernels

from tests.assertions import get_note_text, raises_code
from videolifter import Config
from videolifter.splatting import devices, get_backend, select_device, use_rasterizer
from videolifter.splatting.gpu import startup
from videolifter.splatting.gpu.compiler import CompiledKernels, Compiler
from videolifter.splatting.gpu.kernels import CudaBackend

GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def clear_caches(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    devices._get_gpu_backend.cache_clear()
    yield
    devices._get_gpu_backend.cache_clear()


@pytest.fixture
def compilations(monkeypatch, compiler):
    """Replace the GPU with the emulator, and list the architectures that are compiled for."""
    architectures = []

    def compile_stub(_, architecture):
        architectures.append(architecture)
        return CompiledKernels(b"machine code", "")

    monkeypatch.setattr(startup, "open_device", lambda device: EmulatedDevice(build_real_kernels()))
    monkeypatch.setattr(Compiler, "compile_kernels", compile_stub)
    return architectures


@pytest.fixture
def disabled_self_check(monkeypatch):
    monkeypatch.setattr(startup, "run_self_check", lambda *_: 0.0)


def choose_device_with_note(requested_device, rasterizer="native"):
    notes = []
    return select_device(requested_device, rasterizer, notes.append).type, get_note_text(
        notes, "training_setup"
    )


def test_without_gpu_auto_reports_reason_and_cuda_fails(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    device, note = choose_device_with_note("auto")
    assert device == "cpu" and "on CPU" in note and "no NVIDIA GPU" in note
    assert "GPU" not in choose_device_with_note("cpu")[1]
    with raises_code("device_error", match=r"no NVIDIA GPU.*--device cpu"):
        choose_device_with_note("cuda")
    with raises_code("device_error", match=r"no NVIDIA GPU.*--rasterizer"):
        choose_device_with_note("auto", "gsplat")
    with raises_code("invalid_argument", match="only on a GPU"):
        Config(device="cpu", rasterizer="gsplat")


def test_auto_selects_working_gpu_and_requested_rasterizer(compilations, monkeypatch):
    gsplat_mocks.install_mocks(monkeypatch)
    assert choose_device_with_note("auto") == ("cuda", "Optimising on Emulator (sm_75).")
    assert "with gsplat" in choose_device_with_note("auto", "gsplat")[1]
    with use_rasterizer("gsplat"):
        assert "gsplat" in get_backend(GPU).description
    assert "gsplat" not in get_backend(GPU).description
    assert compilations == [75]


@pytest.mark.parametrize("omitted_kernel", ["sort_pairs", "update_3"])
def test_kernels_failing_self_check_are_not_used_or_cached(
    compilations, monkeypatch, omitted_kernel
):
    get_step_launches = CudaBackend.get_step_launches
    monkeypatch.setattr(
        CudaBackend,
        "get_step_launches",
        lambda *arguments: [
            launch for launch in get_step_launches(*arguments) if launch.kernel != omitted_kernel
        ],
    )
    device, note = choose_device_with_note("auto")
    assert device == "cpu" and "disagree with the reference" in note
    with raises_code("device_error", match="disagree"):
        get_backend(GPU)
    assert compilations == [75] and not startup.get_cache_directory().exists()


def test_auto_falls_back_to_cpu_after_kernel_fault(compilations, monkeypatch):
    def raise_cuda_error(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered\nFor debugging")

    monkeypatch.setattr(CudaBackend, "render_planes", raise_cuda_error)
    device, note = choose_device_with_note("auto")
    assert device == "cpu" and note.endswith("an illegal memory access was encountered.")


def test_cache_is_used_until_corrupt_or_stale(compilations, disabled_self_check, monkeypatch):
    def start_and_count_compilations():
        startup.create_checked_backend(startup.open_device(GPU))
        return len(compilations)

    assert start_and_count_compilations() == start_and_count_compilations() == 1
    (cache_path,) = startup.get_cache_directory().iterdir()
    cache_path.write_bytes(cache_path.read_bytes()[:-1])
    assert start_and_count_compilations() == start_and_count_compilations() == 2
    monkeypatch.setattr(startup, "compute_source_digest", lambda: "edited")
    assert start_and_count_compilations() == 3


def test_unwritable_cache_is_skipped(compilations, disabled_self_check, tmp_path):
    (tmp_path / "videolifter").write_text("a file, not a directory")
    assert choose_device_with_note("cuda")[0] == "cuda"


def test_gpu_before_turing_is_rejected(compilations):
    cuda_device = startup.open_device(GPU)
    cuda_device.architecture = 61
    with raises_code("device_error", match="Turing"):
        startup.create_checked_backend(cuda_device)


def test_free_memory_includes_torch_cache(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1 << 30, 8 << 30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 5 << 30)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 2 << 30)
    assert devices.get_free_memory(GPU) == 4 << 30
    assert (
        500_000
        < devices.estimate_max_gaussians(GPU, 3)
        < devices.estimate_max_gaussians(GPU, 0)
        < 5_000_000
    )


def test_missing_gsplat_names_the_extra(compilations, disabled_self_check, monkeypatch):
    monkeypatch.setitem(sys.modules, "gsplat", None)
    with raises_code("dependency_missing", match="`gsplat` extra"):
        choose_device_with_note("cuda", "gsplat")
