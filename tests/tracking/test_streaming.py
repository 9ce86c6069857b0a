"""Incremental reconstruction of a stream of frames."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from tests.assertions import raises_code
from videolifter.capture import open_frame_source
from videolifter.config import Config
from videolifter.progress import Progress
from videolifter.synthetic import orbit, position_error
from videolifter.tracking import Tracker
from videolifter.tracking.sfm import reconstructor


@pytest.fixture
def progress():
    return Progress()


@pytest.fixture
def tracker(intrinsics, progress):
    with closing(Tracker((intrinsics.width, intrinsics.height), Config(), progress)) as tracker:
        yield tracker


def test_stream_requires_parallax_and_retains_observations(tracker, arc_cameras, arc_frames):
    frame_order = [0] * 4 + list(range(16))
    reference_cameras, reconstructions = [arc_cameras[i] for i in frame_order], []
    buffer = np.empty_like(arc_frames[0])
    for frame in open_frame_source([arc_frames[i] for i in frame_order]).iter_frames():
        if frame.index in (0, 4):
            with raises_code(
                "too_little_parallax" if frame.index else "too_few_frames",
                match=r"only 0 frames|nearly static",
            ):
                tracker.compute_reconstruction()
        buffer[:] = frame.pixels
        tracker.add_frame(replace(frame, pixels=buffer))
        if frame.index in (14, 19):
            reconstructions.append(tracker.compute_reconstruction())
    assert [len(reconstruction.cameras) for reconstruction in reconstructions] == [15, 20]
    assert (
        max(
            position_error(reconstruction.cameras, reference_cameras)
            for reconstruction in reconstructions
        )
        < 0.005
    )
    for earlier_observations, later_observations in zip(
        *(reconstruction.observations for reconstruction in reconstructions), strict=False
    ):
        assert (
            len(
                np.intersect1d(
                    earlier_observations.pixels @ (1, 1j), later_observations.pixels @ (1, 1j)
                )
            )
            > 100
        )


def test_warm_start_closes_loop(tracker, intrinsics, render_frames, monkeypatch):
    cold_starts, initialise_intrinsics = [], reconstructor.initialise_intrinsics
    monkeypatch.setattr(
        reconstructor,
        "initialise_intrinsics",
        lambda *args: cold_starts.append(1) or initialise_intrinsics(*args),
    )
    reference_cameras = orbit(intrinsics, 40)
    for frame in open_frame_source(render_frames(reference_cameras)).iter_frames():
        tracker.add_frame(frame)
        if frame.index in (5, 24):
            tracker.compute_reconstruction()
    reconstruction = tracker.compute_reconstruction()
    assert len(cold_starts) == 2
    assert len(reconstruction.cameras) == 40
    assert position_error(reconstruction.cameras, reference_cameras) < 0.01
    assert (
        len(
            np.intersect1d(
                reconstruction.observations[0].point_ids, reconstruction.observations[-1].point_ids
            )
        )
        > 50
    )


def test_final_reconstruction_ignores_warm_starts(tracker, progress, intrinsics, arc_frames):
    frames = list(open_frame_source([*arc_frames[:10], 0 * arc_frames[0]]).iter_frames())
    with closing(
        Tracker((intrinsics.width, intrinsics.height), Config(), Progress())
    ) as reference_tracker:
        for frame in frames:
            reference_tracker.add_frame(frame)
        expected_reconstruction = reference_tracker.compute_reconstruction(final=True)
    for frame in frames:
        tracker.add(frame)
        if frame.index in (7, 10):
            tracker.path()
    assert not progress.notes
    for _ in range(2):
        assert np.array_equal(tracker.path(final=True).points, expected_reconstruction.points)
    assert len(progress.notes) == 1


def test_frame_size_mismatch_is_rejected(tracker, arc_frames):
    frame = next(open_frame_source(arc_frames[:2]).iter_frames((160, 120)))
    with raises_code("size_mismatch", match="160x120, but the other frames are 320x240"):
        tracker.add_frame(frame)
