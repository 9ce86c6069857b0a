"""Gap bridging, with a fake prior that returns the true geometry plus noise."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from tests.assertions import get_note_text
from videolifter.capture import open_frame_source
from videolifter.capture.frame_subset import FrameSubset
from videolifter.config import Config
from videolifter.geometry import Intrinsics, Rigid, Similarity
from videolifter.pipeline.gap_bridging import bridge_gaps
from videolifter.priors import PlaneSweep, Prediction
from videolifter.progress import Progress
from videolifter.scene.reconstruction import UnposedFrame
from videolifter.synthetic import Room, arc, create_cameras, position_error
from videolifter.tracking import track_footage
from videolifter.tracking.sfm.diagnosis import describe_gaps

INTRINSICS = Intrinsics.centred(320, 240, focal=280)
ARC_CAMERAS = arc(INTRINSICS, 61, degrees=120)
# Eight frames, a jump of 46 degrees with one black frame in it, and six more.
REFERENCE_CAMERAS = create_cameras(
    INTRINSICS,
    [
        camera.cam_from_world
        for camera in [*ARC_CAMERAS[10:18], ARC_CAMERAS[30], *ARC_CAMERAS[40:46]]
    ],
)


class FakePrior:
    """Has its own coordinates, and errors of 1.5 degrees, 6 cm, 4% depth and 5% focal length."""

    def __init__(self, frames, roll_degrees=0.0):
        self.frames, self.roll_degrees, self.rng = frames, roll_degrees, np.random.default_rng(1)

    def predict(self, images):
        arrays = (255 * images).round().byte().permute(0, 2, 3, 1).numpy()
        cameras = [
            REFERENCE_CAMERAS[[np.array_equal(array, frame) for frame in self.frames].index(True)]
            for array in arrays
        ]
        prior_from_world = Similarity(0.4, Rotation.from_rotvec([1, 2, 0]).as_matrix(), np.ones(3))
        poses, depths = [], []
        for camera in cameras:
            rotation_vector, translation = self.rng.normal(size=(2, 3)) / 3**0.5
            rotation_vector = 1.5 * rotation_vector + (0, 0, self.roll_degrees * (camera.index > 8))
            error = Rigid(
                Rotation.from_rotvec(rotation_vector, degrees=True).as_matrix(), 0.06 * translation
            )
            poses.append(prior_from_world.transform_pose(error @ camera.cam_from_world))
            depth_noise = cv2.resize(self.rng.normal(1, 0.04, (4, 5)), (160, 120))
            reduced_camera = replace(camera, intrinsics=INTRINSICS.resized(160, 120))
            depths.append(
                prior_from_world.scale * depth_noise * Room().render(reduced_camera).depth
            )
        depth = torch.tensor(np.array(depths)).float()
        return Prediction(
            depth, torch.ones_like(depth), poses, 1.05 * INTRINSICS.fx / INTRINSICS.width
        )


@pytest.fixture(scope="module")
def frames():
    frames = [Room().render(camera).colour for camera in REFERENCE_CAMERAS]
    frames[8] = np.zeros_like(frames[8])
    return frames


def track_subset(frames, indices):
    """Track the frames at `indices`, and mark all others as unposed."""
    reconstruction = track_footage(
        FrameSubset(open_frame_source(frames), indices), Config(focal=280), Progress()
    )
    unposed_frames = [
        UnposedFrame(camera.index, camera.name, camera.timestamp, "lost")
        for camera in REFERENCE_CAMERAS
        if camera.index not in indices
    ]
    return replace(reconstruction, unposed=unposed_frames)


@pytest.fixture(scope="module")
def first_segment(frames):
    return track_subset(frames, range(8))


def run_bridging(frames, reconstruction, prior, progress=None):
    return bridge_gaps(
        open_frame_source(frames), reconstruction, prior, Config(), progress or Progress()
    )


@pytest.mark.parametrize("is_backward", [False, True])
def test_bridging_is_more_accurate_than_prior(frames, first_segment, is_backward):
    segment, progress = (
        track_subset(frames, range(9, 15)) if is_backward else first_segment,
        Progress(),
    )
    progress.notes.append(describe_gaps(segment.unposed))  # the note that tracking emits
    reconstruction = run_bridging(frames, segment, FakePrior(frames), progress)
    assert progress.warnings == [describe_gaps(reconstruction.unposed)]
    assert [frame.index for frame in reconstruction.unposed] == [8]
    assert [camera.index for camera in reconstruction.cameras] == [*range(8), *range(9, 15)]
    assert position_error(reconstruction.cameras, REFERENCE_CAMERAS) < 0.01
    actual = (
        reconstruction.cameras[8].cam_from_world
        @ reconstruction.cameras[7].cam_from_world.compute_inverse()
    )
    expected = (
        REFERENCE_CAMERAS[9].cam_from_world @ REFERENCE_CAMERAS[7].cam_from_world.compute_inverse()
    )
    assert np.degrees(Rotation.from_matrix(actual.rotation @ expected.rotation.T).magnitude()) < 0.3
    for camera, observations in zip(
        reconstruction.cameras, reconstruction.observations, strict=True
    ):
        assert (
            np.median(
                np.abs(
                    camera.project(reconstruction.points[observations.point_ids])[0]
                    - observations.pixels
                )
            )
            < 0.3
        )
    assert f"joined frames {'0 to 7' if is_backward else '9 to 14'}" in get_note_text(
        progress.notes[:1], "gap_bridged"
    )


def test_bridging_rejects_different_texture(frames, first_segment):
    frames = frames[:9] + [Room(seed=1).render(camera).colour for camera in REFERENCE_CAMERAS[9:]]
    assert run_bridging(frames, first_segment, FakePrior(frames)) is first_segment


def test_bridging_rejects_wrong_prior_pose(frames, first_segment):
    assert run_bridging(frames, first_segment, FakePrior(frames, roll_degrees=70)) is first_segment


def test_bridging_is_skipped_for_prior_without_poses(frames, first_segment):
    assert run_bridging(frames, first_segment, PlaneSweep()) is first_segment
