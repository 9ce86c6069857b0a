"""The lifting pipeline and the GPU benchmarks run on an emulated GPU."""

import subprocess
import sys
from dataclasses import replace

import gsplat_mocks
import pytest
import torch
from emulator import create_emulated_backend
from mock_device import DEVICE, MockDeviceMode

from benchmarks import gpu_check, gpu_fragments, gpu_step
from videolifter.lifting.hierarchy import executor
from videolifter.lifting.optimisation.budgets import CPU_BUDGETS
from videolifter.splatting import devices

CPU = torch.device("cpu")


def lift_synthetic_scene(device):
    training_views = gpu_fragments.render_training_views(
        device, (64, 48), frame_count=6, degrees=40
    )
    budget = replace(CPU_BUDGETS["fast"], seed_count=150, step_count=40, max_gaussians=5000)
    return gpu_fragments.lift_views(training_views, budget)


@pytest.fixture(autouse=True)
def single_worker(monkeypatch):
    """Train one node at a time, as on a GPU."""
    monkeypatch.setattr(executor, "MAX_WORKERS", 1)


def test_lifting_on_cuda_kernels_matches_cpu(monkeypatch):
    expected, emulated_backend = lift_synthetic_scene(CPU), create_emulated_backend()
    monkeypatch.setattr(devices, "_get_cpu_backend", lambda: emulated_backend)
    actual = lift_synthetic_scene(CPU)
    assert actual.fragment_count > 1 and actual.psnr > 16
    assert actual.psnr == pytest.approx(expected.psnr, abs=0.5)


def test_lifting_does_not_mix_device_and_host_tensors():
    with MockDeviceMode():
        with pytest.raises(RuntimeError, match="mixes"):
            torch.ones(2, device=DEVICE).exp() + torch.ones(2)
        with pytest.raises(TypeError, match="cannot become an array"):
            torch.ones(2).to(DEVICE).numpy()
        assert lift_synthetic_scene(DEVICE).fragment_count > 1


def test_benchmark_renders_same_scene_as_gsplat(monkeypatch, capsys):
    gsplat_mocks.install_mocks(monkeypatch)
    monkeypatch.setattr("gsplat.optimizers.selective_adam.adam", lambda *arguments: None)
    monkeypatch.setattr(gpu_step, "ROUND_COUNT", 1)
    (timing,) = gpu_step.run_benchmark(create_emulated_backend(), [(200, (32, 18))], step_count=8)
    assert timing.render_difference < 1e-3 and timing.pair_count > 100
    assert "blend_backward_3" in timing.kernel_ms and "gsplat's speed" in capsys.readouterr().out


def test_gpu_command_continues_after_failure_or_timeout():
    with gpu_check.StageRunner(60) as stages:
        stages.run_stage("passing", ["true"], 30)
        stages.run_stage("failing", ["false"], 30)
        stages.run_stage("hanging", ["sleep", "600"], 0.1)
        background_process = stages.start_process(["sleep", "600"])
    assert list(stages.outcomes.values()) == ["passed", "FAILED", "FAILED: timeout"]
    assert background_process.poll() is not None


def test_gpu_command_needs_only_torch_and_numpy():
    blocked_modules = [
        "av",
        "cv2",
        "natsort",
        "PIL",
        "pi_heif",
        "pycolmap",
        "rich",
        "scipy",
        "gsplat",
    ]
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({blocked_modules}));"
        "import benchmarks.gpu_fragments, benchmarks.gpu_step, videolifter.diagnostics.doctor"
    )
    subprocess.run([sys.executable, "-c", script], cwd=gpu_check.ROOT, check=True)
