"""Registration of new frames in an existing scene, given only rendered views of it."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from tests.assertions import raises_code
from videolifter.capture import open_frame_source
from videolifter.config import Config
from videolifter.geometry import Intrinsics, Similarity
from videolifter.progress import Progress
from videolifter.synthetic import Room, arc, create_cameras, look_at
from videolifter.tracking import ReferenceView, register_footage


def render_reference_views(cameras, scale=1.0):
    """Yield blurred views from `cameras` with noisy depth, as rendered from Gaussians."""
    rng = np.random.default_rng(0)
    for camera in cameras:
        colour, depth = Room().render(camera)
        depth_noise = cv2.resize(rng.normal(1, 0.05, (6, 8)), depth.shape[::-1])
        scaled_camera = replace(
            camera, cam_from_world=Similarity(scale).transform_pose(camera.cam_from_world)
        )
        yield ReferenceView(
            scaled_camera, cv2.GaussianBlur(colour, (0, 0), 0.8), scale * depth * depth_noise
        )


def register_frames(frames, reference_views):
    return register_footage(open_frame_source(frames), reference_views, Config(), Progress())


def compute_max_position_error(reconstruction, reference_cameras, scale=1.0):
    """Return the largest position error against `reference_cameras`, without alignment."""
    return max(
        np.linalg.norm(camera.centre / scale - reference_cameras[camera.index].centre)
        for camera in reconstruction.cameras
    )


def test_registration_fits_drifted_scene_with_new_intrinsics(intrinsics, render_frames):
    new_intrinsics = Intrinsics.centred(400, 226, focal=260, k1=-0.08)
    positions = [(x, -1.8 + 0.05 * np.sin(4 * x), 3.2) for x in np.linspace(-2.8, 2.8, 22)]
    poses = [
        look_at(position, (position[0] + 0.2 * np.sin(2 * position[0]), -1.6, 4.5))
        for position in positions
    ]
    scene_cameras, reference_cameras = (
        create_cameras(intrinsics, poses),
        create_cameras(new_intrinsics, poses[2:-2]),
    )
    # The scene has drifted, so no similarity fits both of its ends.
    drift = Similarity(1.0, cv2.Rodrigues(np.array([0.01, 0, 0.015]))[0])
    drifted_views = [
        replace(
            view, camera=replace(camera, cam_from_world=drift.transform_pose(camera.cam_from_world))
        )
        for camera, view in zip(
            scene_cameras[-3:], render_reference_views(scene_cameras[-3:]), strict=True
        )
    ]
    reconstruction = register_frames(
        render_frames(reference_cameras),
        iter([*render_reference_views(scene_cameras[:3]), *drifted_views]),
    )
    assert len(reconstruction.cameras) == 18
    assert reconstruction.cameras[0].intrinsics.fx == pytest.approx(260, rel=0.03)
    for index, transform in ((0, Similarity()), (-1, drift)):
        pixels = new_intrinsics.compute_pixel_centres()[::20, ::20]
        points = reference_cameras[index].unproject(
            pixels, Room().render(reference_cameras[index]).depth[::20, ::20]
        )
        errors = np.linalg.norm(
            reconstruction.cameras[index].project(transform.transform_points(points))[0] - pixels,
            axis=2,
        )
        assert np.median(errors) < 1


def test_disjoint_submaps_are_registered_in_scene_units(intrinsics, render_frames):
    cameras = arc(intrinsics, 48, degrees=240)
    reference_cameras = cameras[:5] + cameras[-5:]
    reconstruction = register_frames(
        render_frames(reference_cameras),
        render_reference_views(cameras[5:9:2] + cameras[-8:-5:2], scale=1000),
    )
    assert len(reconstruction.cameras) == 10
    assert compute_max_position_error(reconstruction, reference_cameras, scale=1000) < 0.03


def test_registration_rejects_another_scene(arc_cameras, render_frames):
    with raises_code("too_little_overlap", match="No frame of the new input matches"):
        register_frames(
            render_frames(arc_cameras[:10:2], seed=1), render_reference_views(arc_cameras[:10:4])
        )


def test_registration_rejects_empty_reference_views(arc_frames):
    with raises_code("too_little_overlap", match="No frame of the new input matches"):
        register_frames(arc_frames[:9:3], [])


def test_registration_rejects_duplicated_texture(arc_cameras, render_frames, draw_quad):
    noise = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    duplicated_texture = cv2.resize(noise, (160, 160), interpolation=cv2.INTER_CUBIC)
    corners = [(-1, -1.7, -0.5), (0.8, -1.7, -0.5), (0.8, -0.2, -0.5), (-1, -0.2, -0.5)]
    cameras = arc_cameras[10:20:2]
    frames = [
        draw_quad(*view, duplicated_texture, corners)
        for view in zip(render_frames(cameras, 1), cameras, strict=True)
    ]
    reference_views = []
    for view in render_reference_views(cameras[::2]):
        camera, intrinsics = view.camera, view.camera.intrinsics
        is_covered = (
            draw_quad(0 * view.pixels, camera, 0 * duplicated_texture + 255, corners)[..., 0] > 128
        )
        rays = (
            intrinsics.compute_rays(intrinsics.compute_pixel_centres())
            @ camera.cam_from_world.rotation
        )
        depth = np.where(is_covered, (-0.5 - camera.centre[2]) / rays[..., 2], view.depth)
        reference_views.append(
            ReferenceView(
                camera, draw_quad(view.pixels, camera, duplicated_texture, corners), depth
            )
        )
    with raises_code("too_little_overlap", match="treated as a different location"):
        register_frames(frames, reference_views)
