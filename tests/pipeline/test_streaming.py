from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import videolifter
from tests.assertions import raises_code
from videolifter import Lifter, Note
from videolifter.geometry import Similarity
from videolifter.lifting.pose_propagation import propagate_poses


def test_stream_without_snapshots_matches_lift(frames, reference_result, measure_psnr):
    lifter, buffer = Lifter(preset="fast", device="cpu"), np.empty_like(frames[0])
    for frame in frames:
        buffer[:] = frame  # as a camera's driver reuses its buffer
        lifter.add(buffer)
    result = lifter.finish()
    assert measure_psnr(result, frames) == pytest.approx(
        measure_psnr(reference_result, frames), abs=0.4
    )
    assert lifter.finish() is lifter.snapshot() is result
    with raises_code("invalid_argument", match="finished"):
        lifter.add(frames[0])


def test_snapshots_render_and_preserve_final_quality(
    frames, reference_result, measure_psnr, tmp_path
):
    events, snapshots = [], {}
    with Lifter(events.append, preset="fast", device="cpu") as lifter:
        for frame_count, frame in enumerate(frames, 1):
            lifter.add(frame, timestamp=frame_count / 10)
            if frame_count in (1, 8, 9, 18, 28):
                snapshots[frame_count] = lifter.snapshot()
        repeated_snapshot, result = lifter.snapshot(), lifter.finish()
    assert snapshots.pop(1) is None
    assert any(event.code == "scene_not_ready" for event in events if isinstance(event, Note))
    for frame_count, snapshot in snapshots.items():
        assert measure_psnr(snapshot, frames[:frame_count]) > 18
    assert len(repeated_snapshot.gaussians) >= len(snapshots[28].gaussians)
    assert measure_psnr(result, frames) > measure_psnr(reference_result, frames) - 0.5
    assert [camera.timestamp for camera in result.cameras[:2]] == [0.1, 0.2]
    snapshots[18].save(tmp_path)
    assert len(videolifter.load(tmp_path).cameras) == 18


@pytest.fixture(scope="module")
def streaming_scene(frames):
    with Lifter(preset="fast", device="cpu") as lifter:
        for frame in frames:
            lifter.add(frame)
        lifter.snapshot()
        return lifter._streaming_scene


def test_streaming_scene_follows_pose_corrections(streaming_scene, frames):
    # As after a loop closure: the first pose is fixed, and the correction grows along the path.
    drift = Similarity(1.04, Rotation.from_rotvec([0, 0.06, 0]).as_matrix(), np.array([0.1, 0, 0]))
    corrected_reconstruction = propagate_poses(
        streaming_scene.reconstruction, [0, len(frames) - 1], [Similarity(), drift]
    )
    transformed_scene = streaming_scene.update_cameras(corrected_reconstruction)
    for keyframe in streaming_scene.keyframes:
        original_means, transformed_means = (
            scene.gaussians.means[scene.origin_frames == keyframe].numpy()
            for scene in (streaming_scene, transformed_scene)
        )
        pixels, depths = streaming_scene.reconstruction.cameras[keyframe].project(original_means)
        corrected_pixels, corrected_depths = corrected_reconstruction.cameras[keyframe].project(
            transformed_means
        )
        np.testing.assert_allclose(corrected_pixels, pixels, atol=0.05)
        np.testing.assert_allclose(
            corrected_depths / depths, 1 + 0.04 * keyframe / len(frames), rtol=0.02
        )
    assert len(streaming_scene.keyframes) > 2
    assert np.abs(transformed_means - original_means).mean() > 0.05

    dropped_keyframe = streaming_scene.keyframes[0]
    trimmed_reconstruction = replace(
        corrected_reconstruction,
        cameras=corrected_reconstruction.cameras[dropped_keyframe + 1 :],
        observations=corrected_reconstruction.observations[dropped_keyframe + 1 :],
    )
    trimmed_scene = streaming_scene.update_cameras(trimmed_reconstruction)
    assert trimmed_scene.keyframes == streaming_scene.keyframes[1:]
    assert torch.all(trimmed_scene.origin_frames > dropped_keyframe)


def test_filled_gap_invalidates_later_keyframes(streaming_scene):
    reconstruction, camera_indices = streaming_scene.reconstruction, [*range(8), *range(20, 28)]
    cameras, observations = (
        [values[index] for index in camera_indices]
        for values in (reconstruction.cameras, reconstruction.observations)
    )
    scene_with_gap = streaming_scene.update_cameras(
        replace(reconstruction, cameras=cameras, observations=observations)
    )
    assert scene_with_gap.keyframes[-1] >= 20
    assert scene_with_gap.update_cameras(reconstruction).keyframes == [
        keyframe for keyframe in streaming_scene.keyframes if keyframe < 8
    ]


def test_rejected_frame_or_finish_changes_no_state(frames):
    with Lifter(preset="fast", device="cpu") as lifter:
        for _ in range(4):
            lifter.add(frames[0])
        for frame, timestamp, message, code in [
            (frames[0][:100], None, "one size", "size_mismatch"),
            ("a.jpg", None, "Frame 4", "invalid_argument"),
            (frames[0], 1.5, "increasing", "invalid_argument"),
            (frames[0], float("nan"), "increasing", "invalid_argument"),
        ]:
            with raises_code(code, match=message):
                lifter.add(frame, timestamp)
        assert len(lifter) == 4 and lifter.snapshot() is None
        with raises_code("too_little_parallax", match="Move"):
            lifter.finish()
        for frame in frames[1:10]:
            lifter.add(frame)
        assert len(lifter.snapshot().cameras) == 13
    with raises_code("invalid_argument", match="complete input"):
        Lifter(start=2)
