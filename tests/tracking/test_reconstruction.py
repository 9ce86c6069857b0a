"""The accuracy and invariants of a reconstruction, and frame selection."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from tests.assertions import raises_code
from videolifter.capture import open_frame_source
from videolifter.config import Config
from videolifter.geometry import Similarity
from videolifter.progress import Progress
from videolifter.scene.frame_selection import select_frames
from videolifter.synthetic import Room, create_cameras, look_at, position_error
from videolifter.tracking import triangulate_from_cameras


def compute_reprojection_errors(reconstruction):
    for camera, observations in zip(
        reconstruction.cameras, reconstruction.observations, strict=True
    ):
        pixels, depths = camera.project(reconstruction.points[observations.point_ids])
        assert depths.min() > 0
        yield np.linalg.norm(pixels - observations.pixels, axis=1)


def test_all_frames_are_posed_with_subpixel_error(arc_cameras, arc_reconstruction):
    assert [camera.name for camera in arc_reconstruction.cameras] == [
        camera.name for camera in arc_cameras
    ]
    assert position_error(arc_reconstruction.cameras, arc_cameras) < 0.002
    assert arc_reconstruction.cameras[0].intrinsics.fx == pytest.approx(280, rel=0.01)
    for errors in compute_reprojection_errors(arc_reconstruction):
        assert len(errors) > 100
        assert np.median(errors) < 0.2


def test_point_colours_match_observed_pixels(arc_frames, arc_reconstruction):
    observations = arc_reconstruction.observations[-1]
    x, y = observations.pixels.astype(int).T
    colours = arc_reconstruction.colours[observations.point_ids].astype(int)
    assert np.abs(colours - arc_frames[-1][y, x]).mean() < 30


def test_tracking_is_deterministic(arc_frames, arc_reconstruction, track_frames):
    repeated_reconstruction = track_frames(arc_frames)
    assert np.array_equal(repeated_reconstruction.points, arc_reconstruction.points)
    assert np.array_equal(
        [camera.centre for camera in repeated_reconstruction.cameras],
        [camera.centre for camera in arc_reconstruction.cameras],
    )


@pytest.mark.parametrize(
    "settings", [{"focal": 285}, {"fov": np.degrees(2 * np.arctan(160 / 285))}]
)
def test_known_focal_length_is_fixed(arc_frames, track_frames, settings):
    intrinsics = track_frames(arc_frames[:10], **settings).cameras[0].intrinsics
    assert (intrinsics.fx, intrinsics.fy) == pytest.approx((285, 285))


def test_unobservable_focal_length_emits_note(intrinsics, render_frames, track_frames):
    poses = [look_at((x, -1.5, -3), (x, -0.8, 0)) for x in np.linspace(-0.6, 0.6, 10)]
    progress = Progress()
    assert not track_frames(render_frames(create_cameras(intrinsics, poses)), progress).unposed
    assert progress.notes[0].code == "focal_length_guessed"


def test_input_poses_are_fixed_and_points_match_depth(arc_cameras, arc_frames):
    to_millimetres = Similarity(1000.0)
    input_cameras = [
        replace(camera, cam_from_world=to_millimetres.transform_pose(camera.cam_from_world))
        for camera in arc_cameras[1::2]
    ]
    reconstruction = triangulate_from_cameras(
        open_frame_source(arc_frames), input_cameras, Config(), Progress()
    )
    assert [frame.index for frame in reconstruction.unposed] == list(range(0, 30, 2))
    assert np.allclose(
        [camera.centre for camera in reconstruction.cameras],
        [camera.centre for camera in input_cameras],
    )
    assert reconstruction.cameras[0].intrinsics == input_cameras[0].intrinsics
    observations = reconstruction.observations[7]
    x, y = observations.pixels.astype(int).T
    depths = (
        reconstruction.cameras[7].project(reconstruction.points[observations.point_ids])[1] / 1000
    )
    assert len(depths) > 100
    assert np.median(np.abs(depths / Room().render(arc_cameras[15]).depth[y, x] - 1)) < 0.01


def test_inconsistent_input_poses_are_rejected(arc_cameras, arc_frames):
    frame_order = np.random.default_rng(0).permutation(30)
    input_cameras = [
        replace(arc_cameras[source_index], index=i)
        for i, source_index in enumerate(frame_order[:15])
    ]
    with raises_code("invalid_poses", match="do not fit the input frames"):
        triangulate_from_cameras(
            open_frame_source(arc_frames[:15]), input_cameras, Config(), Progress()
        )


def reindex_frames(reconstruction, frame_order):
    return replace(
        reconstruction,
        cameras=[reconstruction.cameras[i] for i in frame_order],
        observations=[reconstruction.observations[i] for i in frame_order],
        sharpness=reconstruction.sharpness[frame_order],
    )


def test_frame_selection_skips_duplicates(arc_reconstruction):
    frame_order = [0] * 40 + list(range(30))
    assert [
        frame_order[i] for i in select_frames(reindex_frames(arc_reconstruction, frame_order), 100)
    ] == list(range(30))


@pytest.mark.parametrize("max_count", [1, 2, 10, 29])
def test_frame_selection_is_uniform_in_view_change(arc_reconstruction, max_count):
    frame_order = list(range(15)) + [15] * 100 + list(range(16, 30))
    selected_indices = [
        frame_order[i]
        for i in select_frames(reindex_frames(arc_reconstruction, frame_order), max_count)
    ]
    assert len(set(selected_indices)) == len(selected_indices) == max_count
    assert np.diff([0, *selected_indices, 29]).max() <= 2 * 30 / max_count


def test_frame_selection_skips_blurred_frames(arc_reconstruction):
    sharpness = np.where(np.arange(30) % 2, 0.6, 1.0)
    assert all(
        i % 2 == 0 for i in select_frames(replace(arc_reconstruction, sharpness=sharpness), 10)
    )


def test_tracking_does_not_import_torch():
    program = "import sys, videolifter.tracking; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
