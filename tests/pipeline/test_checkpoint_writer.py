import errno
import os
import threading
from unittest.mock import Mock

import numpy as np
import pytest

from videolifter.support import checkpoints
from videolifter.support.checkpoint_writer import CheckpointWriter
from videolifter.support.checkpoints import CheckpointError, CheckpointStore


def test_background_writes_are_nonblocking_and_flushed(tmp_path, monkeypatch):
    store = CheckpointStore(tmp_path)
    release_event = threading.Event()
    original_write = CheckpointStore.write_arrays
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_CHECKPOINTS", -1)
    monkeypatch.setattr(
        CheckpointStore,
        "write_arrays",
        lambda *arguments: release_event.wait(30) and original_write(*arguments),
    )
    with CheckpointWriter(store, in_background=True) as writer:
        assert writer.is_due()
        for value in range(3):
            writer.write_arrays("entry", {"value": np.array(value)})
        assert not store.list_names() and not writer.is_due()
        release_event.set()
    assert store.read_arrays("entry")["value"] == 2


def test_background_write_error_is_raised(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    writer = CheckpointWriter(CheckpointStore(tmp_path), in_background=True)
    with pytest.raises(CheckpointError), writer:
        writer.write_arrays("entry", {"value": np.array(0)})
