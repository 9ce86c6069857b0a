from dataclasses import replace

import numpy as np
import pytest

from tests.assertions import raises_code
from videolifter.geometry import Intrinsics
from videolifter.scene.reconstruction import UnposedFrame
from videolifter.synthetic import create_cameras, look_at
from videolifter.tracking.sfm.diagnosis import describe_gaps


def apply_zoom(cameras, max_zoom):
    focals = np.geomspace(280, 280 * max_zoom, len(cameras))
    all_intrinsics = [Intrinsics.centred(320, 240, focal) for focal in focals]
    return [
        replace(camera, intrinsics=intrinsics)
        for camera, intrinsics in zip(cameras, all_intrinsics, strict=True)
    ]


def test_rejects_too_few_frames(arc_frames, track_frames):
    with raises_code("too_few_frames", match="only 2 frames"):
        track_frames(arc_frames[:2])


@pytest.mark.parametrize("shape", [(240, 320, 3), (16, 16, 3), (16, 4000, 3)])
def test_rejects_blank_frames(track_frames, shape):
    with raises_code("too_little_texture"):
        track_frames([np.full(shape, 90, np.uint8)] * 5)


def test_rejects_frames_without_overlap(track_frames):
    noise = np.random.default_rng(0).integers(0, 256, (5, 120, 160, 3), np.uint8)
    with raises_code("too_little_overlap", match="Too few frames overlap"):
        track_frames(list(noise))


def test_rejects_static_camera(arc_frames, track_frames):
    with raises_code("too_little_parallax", match="nearly static"):
        track_frames(arc_frames[:1] * 10)


def test_rejects_static_camera_with_moving_object(arc_cameras, arc_frames, track_frames, draw_quad):
    quad = np.array([(0, -1.5, -1), (0.6, -1.5, -1), (0.6, -0.2, -1), (0, -0.2, -1)])
    texture = arc_frames[-1][40:200, 100:220].copy()
    quads = [quad + np.array([0.07 * i - 1.3, 0, 0]) for i in range(20)]
    with raises_code("too_little_parallax", match="nearly static"):
        track_frames(
            [draw_quad(arc_frames[0], arc_cameras[0], texture, corners) for corners in quads]
        )


@pytest.mark.parametrize("k1", [0, -0.1])
def test_rejects_pure_rotation(intrinsics, render_frames, track_frames, k1):
    poses = [look_at((0, -1.5, -3), (x, -0.8, 0)) for x in np.linspace(-2.5, 2.5, 16)]
    with raises_code("too_little_parallax", match="only rotates"):
        track_frames(render_frames(create_cameras(replace(intrinsics, k1=k1), poses)))


def test_rejects_zoom_without_translation(arc_cameras, render_frames, track_frames):
    with raises_code("lens_zooms"):
        track_frames(render_frames(apply_zoom(arc_cameras[:1] * 14, 1.6)))


def test_rejects_zoom_with_translation(arc_cameras, render_frames, track_frames):
    with raises_code("lens_zooms"):
        track_frames(render_frames(apply_zoom(arc_cameras[:20], 1.5)))


def test_unposed_note_lists_time_ranges():
    unposed_frames = [UnposedFrame(i, "", i / 10, "too blurred to track") for i in (3, 20, 21, 22)]
    note = describe_gaps(unposed_frames)
    assert note.code == "frames_not_posed"
    assert note.text == (
        "Frames without a pose are excluded: frame 3, 0.3 s (too blurred to track); "
        "frames 20 to 22, 2.0 to 2.2 s (too blurred to track)."
    )
