"""Synthetic sequences with known cameras, one for each common failure mode of tracking."""

import cv2
import numpy as np
import pytest

from tests.assertions import get_note_text
from videolifter.geometry import Intrinsics
from videolifter.progress import Progress
from videolifter.synthetic import arc, create_cameras, look_at, orbit, position_error
from videolifter.tracking.sfm import finalisation, reconstructor
from videolifter.tracking.sfm.sparse_map import MAIN_SUBMAP


def assert_poses_match(
    reconstruction, reference_cameras, max_error_metres=0.01, unposed_indices=()
):
    assert [frame.index for frame in reconstruction.unposed] == list(unposed_indices)
    assert position_error(reconstruction.cameras, reference_cameras) < max_error_metres
    actual_rotations = [camera.cam_from_world.rotation for camera in reconstruction.cameras]
    expected_rotations = [
        reference_cameras[camera.index].cam_from_world.rotation for camera in reconstruction.cameras
    ]
    for actual_rotation, expected_rotation in zip(
        actual_rotations, expected_rotations, strict=True
    ):
        error_rotation = (actual_rotation @ actual_rotations[0].T) @ (
            expected_rotation @ expected_rotations[0].T
        ).T
        assert np.degrees(np.linalg.norm(cv2.Rodrigues(error_rotation)[0])) < 50 * max_error_metres


def count_shared_points(reconstruction, first_index, second_index):
    return len(
        np.intersect1d(
            reconstruction.observations[first_index].point_ids,
            reconstruction.observations[second_index].point_ids,
        )
    )


def create_noise_texture(seed, size=160):
    noise = np.random.default_rng(seed).integers(0, 256, (size // 5, size // 5, 3), np.uint8)
    return cv2.resize(noise, (size, size), interpolation=cv2.INTER_CUBIC)


def test_tracks_forward_motion(intrinsics, render_frames, track_frames):
    positions = [(0.02 * np.sin(i / 2), -2, -4 + 0.12 * i) for i in range(25)]
    targets = [(0.5 * np.sin(i / 6), -1, 4) for i in range(25)]
    reference_cameras = create_cameras(intrinsics, map(look_at, positions, targets))
    assert_poses_match(track_frames(render_frames(reference_cameras)), reference_cameras)


def test_tracks_after_static_start(arc_cameras, arc_frames, track_frames):
    rng = np.random.default_rng(0)
    frame_order = [0] * 15 + list(range(15))
    frames = [
        cv2.add(arc_frames[i], rng.integers(0, 6, (240, 320, 3), np.uint8)) for i in frame_order
    ]
    assert_poses_match(track_frames(frames), [arc_cameras[i] for i in frame_order])


def test_tracks_pure_rotation_without_triangulated_points(intrinsics, render_frames, track_frames):
    x_positions = [*np.linspace(-1, 0, 8), *[0] * 24, *np.linspace(0, 1, 8)]
    yaws = np.radians([*[0] * 8, *(100 * np.sin(np.linspace(0, np.pi, 24))), *[0] * 8])
    positions = np.array([(x, -1.5, -3) for x in x_positions])
    targets = positions + np.stack([np.sin(yaws), np.full(len(x_positions), 0.2), np.cos(yaws)], 1)
    reference_cameras = create_cameras(intrinsics, map(look_at, positions, targets))
    assert_poses_match(track_frames(render_frames(reference_cameras)), reference_cameras, 0.02)


def test_tracks_across_45_degree_jump(intrinsics, render_frames, track_frames):
    cameras = arc(intrinsics, 36, degrees=105)
    reference_cameras = cameras[:11] + cameras[25:]
    assert_poses_match(track_frames(render_frames(reference_cameras)), reference_cameras, 0.02)


def test_tracks_with_exposure_changes_and_blur(arc_cameras, arc_frames, track_frames):
    frames = []
    for i, frame in enumerate(arc_frames):
        if i % 7 == 3:
            frame = cv2.blur(frame, (9, 2 * (i % 2) + 1))
        frames.append(cv2.convertScaleAbs(frame, alpha=(1.3, 0.3, 0.8)[i // 4 % 3]))
    assert_poses_match(track_frames(frames), arc_cameras, 0.02)


def test_tracks_low_contrast_scene(arc_cameras, arc_frames, track_frames):
    """Scale the contrast by 0.05, except for one bright disc."""
    frames = [cv2.convertScaleAbs(frame, alpha=0.05, beta=150) for frame in arc_frames]
    for frame, camera in zip(frames, arc_cameras, strict=True):
        disc_centre, _ = camera.project(np.array([0, -1.6, 0]))
        cv2.circle(
            frame, (16 * disc_centre).astype(int).tolist(), 16 * 12, (255,) * 3, -1, cv2.LINE_AA, 4
        )
    assert_poses_match(track_frames(frames), arc_cameras, 0.02)


def test_tracks_repetitive_texture(arc_cameras, arc_frames, track_frames, draw_quad):
    tiled_texture = np.tile(create_noise_texture(0, 40), (14, 14, 1))
    floor_corners = [(-2, 0, -2), (2, 0, -2), (2, 0, 2), (-2, 0, 2)]
    frames = [
        draw_quad(*view, tiled_texture, floor_corners)
        for view in zip(arc_frames, arc_cameras, strict=True)
    ]
    assert_poses_match(track_frames(frames[::2]), arc_cameras[::2])


def test_calibrates_wide_angle_distortion(render_frames, track_frames):
    expected_intrinsics = Intrinsics.centred(400, 226, focal=190, k1=-0.25, k2=0.06)
    reference_cameras = arc(expected_intrinsics, 20, degrees=70)
    reconstruction = track_frames(render_frames(reference_cameras))
    assert_poses_match(reconstruction, reference_cameras)
    actual_intrinsics, pixels = (
        reconstruction.cameras[0].intrinsics,
        expected_intrinsics.compute_pixel_centres(),
    )
    assert (
        np.abs(actual_intrinsics.project(actual_intrinsics.compute_rays(pixels)) - pixels).max()
        < 1e-3
    )
    assert actual_intrinsics.fx == pytest.approx(expected_intrinsics.fx, rel=0.03)
    assert actual_intrinsics.k1 == pytest.approx(expected_intrinsics.k1, abs=0.03)


def deform_texture(texture, time_step):
    """Return `texture` deformed non-rigidly at `time_step`, to simulate a walking person."""
    y, x = np.mgrid[: len(texture), : len(texture)]
    lower_offset = 8 * np.square(y / len(texture)) * np.sin(time_step / 2) * np.sin(x / 30)
    x, y = (
        x + lower_offset + 2 * np.sin(y / 25 + 0.4 * time_step),
        y + np.sin(x / 25 + 0.3 * time_step),
    )
    return cv2.remap(texture, np.float32(x), np.float32(y), cv2.INTER_LINEAR)


@pytest.mark.parametrize(("start", "speed"), [(0.3, -0.05), (-1.5, 0.09)])
def test_tracking_ignores_moving_object(
    arc_cameras, arc_frames, track_frames, draw_quad, start, speed
):
    quad = np.array([(0, -1.7, -1.2), (0.7, -1.7, -1.2), (0.7, -0.2, -1.2), (0, -0.2, -1.2)])
    frames = []
    for i, view in enumerate(zip(arc_frames, arc_cameras, strict=True)):
        corners = quad + np.array([start + speed * i, 0.03 * np.sin(i), 0])
        frames.append(draw_quad(*view, deform_texture(create_noise_texture(1), i), corners))
    assert_poses_match(track_frames(frames), arc_cameras)


def test_tracking_ignores_text_overlay(arc_cameras, arc_frames, track_frames):
    frames = [frame.copy() for frame in arc_frames[:16]]
    for frame in frames:
        cv2.putText(frame, "REC 2024-05-17 4K", (20, 220), 0, 0.8, (255, 255, 255), 2)
    assert_poses_match(track_frames(frames), arc_cameras)


def test_tracks_duplicated_frames(arc_cameras, arc_frames, track_frames):
    frame_order = np.repeat(np.arange(0, 20, 2), 3)
    assert_poses_match(
        track_frames([arc_frames[i] for i in frame_order]), [arc_cameras[i] for i in frame_order]
    )


def test_tracks_three_frames(arc_cameras, arc_frames, track_frames):
    assert_poses_match(track_frames(arc_frames[:9:3]), arc_cameras[:9:3], 0.03)


def test_overlapping_submaps_merge_across_shot_boundaries(intrinsics, render_frames, track_frames):
    cameras = arc(intrinsics, 30, degrees=200)
    reference_cameras = cameras[:10] + cameras[20:] + cameras[8:22]
    assert_poses_match(track_frames(render_frames(reference_cameras)), reference_cameras, 0.02)


def test_tracking_resumes_after_black_frames(arc_cameras, arc_frames, track_frames):
    frames = [frame * np.uint8(not 12 <= i < 17) for i, frame in enumerate(arc_frames)]
    progress = Progress()
    reconstruction = track_frames(frames, progress)
    assert_poses_match(reconstruction, arc_cameras, unposed_indices=range(12, 17))
    assert {frame.reason for frame in reconstruction.unposed} == {"too little detail to track"}
    assert "frames 12 to 16" in get_note_text(progress.notes[:1], "frames_not_posed")


def test_perturbed_keyframe_is_relocalised(arc_cameras, arc_frames, track_frames, monkeypatch):
    def merge_and_perturb_submaps(sparse_map, *args):
        finalisation.merge_submaps(sparse_map, *args)
        frame_id = sparse_map.get_frame_ids(MAIN_SUBMAP)[4]
        sparse_map.centres[frame_id, 1] += 0.3 * sparse_map.depths[frame_id]
        sparse_map.replace_tracks(sparse_map.tracks, MAIN_SUBMAP)

    monkeypatch.setattr(reconstructor, "merge_submaps", merge_and_perturb_submaps)
    assert_poses_match(track_frames(arc_frames[::3]), arc_cameras[::3])


def test_segment_from_another_scene_is_excluded(
    arc_cameras, arc_frames, render_frames, track_frames
):
    progress = Progress()
    reconstruction = track_frames(
        arc_frames[:20] + render_frames(arc_cameras[20:], seed=1), progress
    )
    assert_poses_match(reconstruction, arc_cameras, unposed_indices=range(20, 30))
    assert "frames 20 to 29 (in a segment that has too little overlap" in get_note_text(
        progress.notes[:1], "frames_not_posed"
    )


def test_loop_closure_merges_tracks(intrinsics, render_frames, track_frames):
    reference_cameras = orbit(intrinsics, 48)
    reconstruction = track_frames(render_frames(reference_cameras))
    assert_poses_match(reconstruction, reference_cameras)
    assert count_shared_points(reconstruction, 0, -1) > 50


def test_loop_closure_rejects_duplicated_texture(
    intrinsics, render_frames, track_frames, draw_quad
):
    """Draw the same large texture at both ends of a wall."""
    positions = [(x, -1.8 + 0.05 * np.sin(4 * x), 2.2) for x in np.linspace(-2.8, 2.8, 36)]
    reference_cameras = create_cameras(
        intrinsics,
        [
            look_at(position, (position[0] + 0.3 * np.sin(2 * position[0]), -1.6, 4.5))
            for position in positions
        ],
    )
    frames = render_frames(reference_cameras)
    for x in (-3.3, 1.7):
        corners = [(x, -2.3, 4.2), (x + 1.6, -2.3, 4.2), (x + 1.6, -1, 4.2), (x, -1, 4.2)]
        frames = [
            draw_quad(*view, create_noise_texture(2), corners)
            for view in zip(frames, reference_cameras, strict=True)
        ]
    reconstruction = track_frames(frames)
    assert_poses_match(reconstruction, reference_cameras, 0.03)
    assert count_shared_points(reconstruction, 0, -1) == 0
