"""Tracking that is interrupted and resumed from its checkpoints."""

from dataclasses import astuple, replace

import numpy as np
import pytest

from tests.assertions import raises_code
from videolifter.capture import open_frame_source
from videolifter.config import Config
from videolifter.progress import Progress
from videolifter.scene.reconstruction import (
    UnposedFrame,
    deserialise_reconstruction,
    serialise_reconstruction,
)
from videolifter.support.checkpoints import CheckpointStore
from videolifter.synthetic import position_error
from videolifter.tracking import track_footage
from videolifter.tracking.frontend.feature_tracker import FeatureTracker


class SimulatedCrash(BaseException):
    pass


class CrashingCheckpointStore(CheckpointStore):
    """Requests a checkpoint at every opportunity, and raises after the fourth write."""

    write_count = 0

    def is_due(self):
        return True

    def write_arrays(self, name, arrays):
        super().write_arrays(name, arrays)
        self.write_count += 1
        if self.write_count == 4:
            raise SimulatedCrash


def test_resumed_tracking_processes_each_frame_once(
    tmp_path, arc_cameras, arc_frames, track_frames, monkeypatch
):
    frame_source, expected_reconstruction = (
        open_frame_source(arc_frames[:8]),
        track_frames(arc_frames[:8]),
    )
    processed_indices, process_frame = [], FeatureTracker._process_frame
    monkeypatch.setattr(
        FeatureTracker,
        "_process_frame",
        lambda *args: processed_indices.append(args[1].index) or process_frame(*args),
    )
    reconstruction, crash_count = None, 0
    while reconstruction is None and crash_count < 30:
        try:
            reconstruction = track_footage(
                frame_source, Config(), Progress(), CrashingCheckpointStore(tmp_path)
            )
        except SimulatedCrash:
            crash_count += 1
    assert 4 < crash_count < 30
    assert processed_indices == list(range(8))
    assert position_error(reconstruction.cameras, arc_cameras) < 0.003
    for actual_observations, expected_observations in zip(
        reconstruction.observations, expected_reconstruction.observations, strict=True
    ):
        assert (
            np.isin(
                expected_observations.pixels @ (1, 1j), actual_observations.pixels @ (1, 1j)
            ).mean()
            > 0.9
        )


def test_missing_checkpoint_entry_is_reported(tmp_path, arc_frames):
    frame_source = open_frame_source(arc_frames[:8])
    with pytest.raises(SimulatedCrash):
        track_footage(frame_source, Config(), Progress(), CrashingCheckpointStore(tmp_path))
    checkpoints = CheckpointStore(tmp_path)
    checkpoints.delete_checkpoints(checkpoints.list_names()[1])
    with raises_code("checkpoint_damaged"):
        track_footage(frame_source, Config(), Progress(), checkpoints)


@pytest.mark.parametrize("unposed", [[], [UnposedFrame(30, "é.jpg", 1.5, "underexposed")]])
def test_reconstruction_round_trips_through_checkpoint(tmp_path, arc_reconstruction, unposed):
    reconstruction = replace(arc_reconstruction, unposed=unposed)
    CheckpointStore(tmp_path).write_arrays("path", serialise_reconstruction(reconstruction))
    restored_reconstruction = deserialise_reconstruction(
        CheckpointStore(tmp_path).read_arrays("path")
    )
    np.testing.assert_equal(astuple(restored_reconstruction), astuple(reconstruction))
