import pytest
import torch
from emulator import create_emulated_backend

from videolifter import VideoLifterError
from videolifter.cli import main
from videolifter.diagnostics import doctor
from videolifter.splatting.cpu import list_instruction_sets


@pytest.mark.skipif(torch.cuda.is_available(), reason="describes a machine without a GPU")
def test_doctor_passes_without_gpu(capsys):
    assert main(["doctor"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert sum("of the reference" in line for line in lines) == len(list_instruction_sets())
    assert any(line.startswith("torch") and torch.__version__ in line for line in lines)
    assert lines[-1].startswith("GPU") and "FAILED" not in lines[-1]


def test_doctor_checks_each_gpu_and_reports_failure(capsys, monkeypatch):
    def get_mock_backend(device):
        if device.index:
            raise VideoLifterError("The architecture is unsupported.", "device_error")
        return create_emulated_backend()

    original_self_check = doctor.run_self_check
    monkeypatch.setattr(
        doctor,
        "run_self_check",
        lambda backend, _: original_self_check(backend, torch.device("cpu")),
    )
    monkeypatch.setattr(doctor, "get_backend", get_mock_backend)
    monkeypatch.setattr(doctor, "get_free_memory", lambda device: 3 << 30)
    monkeypatch.setattr(doctor, "_get_package_version", lambda package: None)
    monkeypatch.setattr(doctor, "_check_cpu", list)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert main(["doctor"]) == 1
    stdout, stderr = capsys.readouterr()
    assert "Emulator (sm_75) is within" in stdout and "3.0 GiB free" in stdout
    assert "FAILED: The architecture is unsupported." in stdout and "failed for cuda:1" in stderr
