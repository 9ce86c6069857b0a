"""Cache keys change with code and weights, and with nothing else."""

import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import videolifter
from videolifter.pipeline import resume
from videolifter.pipeline.object_digest import digest_object
from videolifter.support import digests

PRIOR_SOURCE = """
import dataclasses, logging, threading, torch
torch.manual_seed(0)
NETWORK = torch.nn.Sequential(torch.nn.Conv2d(3, 1, 3), torch.nn.BatchNorm2d(1))

@dataclasses.dataclass
class Prior:
    labels = {"sky", "wall", "floor"}
    lock, log = threading.Lock(), logging.getLogger("prior")

    @torch.no_grad()
    def estimate(self, window):
        return NETWORK(window.images) + 1
"""


class LazyPrior:
    def __init__(self, weights):
        self.weights, self.lock = weights, threading.Lock()


def create_prior(source):
    """Return the `Prior` that `source` defines. As in a notebook, it has no source file."""
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return namespace["Prior"]()


@pytest.mark.parametrize("source_edit", [("seed(0)", "seed(1)"), ("+ 1", "+ 2"), ("sky", "sea")])
def test_prior_digest_covers_code_and_weights(source_edit):
    expected_digest = digest_object(create_prior(PRIOR_SOURCE))
    assert digest_object(create_prior(PRIOR_SOURCE)) == expected_digest
    assert digest_object(create_prior(PRIOR_SOURCE.replace(*source_edit))) != expected_digest


@pytest.mark.parametrize("name", ["model.safetensors", "."])
def test_prior_digest_covers_weights_file(tmp_path, name):
    prior = LazyPrior(tmp_path / name)
    (tmp_path / "model.safetensors").write_bytes(b"first")
    expected_digest = digest_object(prior)
    (tmp_path / "log.txt").touch()
    assert digest_object(prior) == expected_digest
    (tmp_path / "model.safetensors").write_bytes(b"second")
    assert digest_object(prior) != expected_digest


def test_source_digest_depends_on_contents_only(tmp_path):
    package_directory = Path(videolifter.__file__).parent
    shutil.copytree(
        package_directory, tmp_path / "videolifter", ignore=shutil.ignore_patterns("*.so", "*.pyc")
    )
    script = "import videolifter.support.digests as d; print(d.digest_source_code(), end='')"

    def digest_copy():
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        command = [sys.executable, "-c", script]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    assert digest_copy() == digests.digest_source_code()
    with (tmp_path / "videolifter/config.py").open("a") as file:
        file.write("CHANGED = True\n")
    assert digest_copy() != digests.digest_source_code()


def test_checkpoints_are_keyed_on_code_and_prior_weights(frames, tmp_path, monkeypatch):
    prior = LazyPrior(torch.ones(3))

    def collect_tracking_notes():
        notes = []

        def stop_after_tracking(event):
            if isinstance(event, videolifter.Note):
                notes.append(event)
            elif list(tmp_path.rglob("path.npz")):
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            videolifter.lift(frames[:6], stop_after_tracking, resume=tmp_path, prior=prior)
        return {note.code: note.text for note in notes}

    collect_tracking_notes()
    assert "resumed" in collect_tracking_notes()
    with monkeypatch.context() as patch:
        patch.setattr(resume, "digest_code", lambda: "other")
        assert "differs in: code." in collect_tracking_notes()["checkpoint_ignored"]
    prior.weights[0] = 2
    assert "differs in: prior code or weights." in collect_tracking_notes()["checkpoint_ignored"]
