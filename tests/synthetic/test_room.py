import numpy as np
import pytest
from scipy.ndimage import map_coordinates

from videolifter.geometry import Camera, Intrinsics, Similarity
from videolifter.synthetic import Room, arc, create_cameras, look_at, orbit, position_error

INTRINSICS = Intrinsics.centred(160, 120, focal=140)


@pytest.mark.parametrize("k1", [0, -0.15])
def test_views_agree_after_depth_reprojection(k1):
    source_camera, target_camera = arc(Intrinsics.centred(160, 120, 140, k1), 2, degrees=8)
    source_view, target_view = Room().render(source_camera), Room().render(target_camera)
    pixels, depths = target_camera.project(
        source_camera.unproject(source_camera.intrinsics.compute_pixel_centres(), source_view.depth)
    )

    def sample_image(image):
        return map_coordinates(image * 1.0, pixels.T[::-1] - 0.5, order=1, cval=np.nan).T

    depth_ratio = sample_image(target_view.depth) / depths
    is_visible = np.abs(depth_ratio - 1) < 0.002
    assert is_visible.mean() > 0.7
    assert (depth_ratio < 0.8).mean() > 0.02, "objects should occlude the background"
    assert (
        np.abs(sample_image(target_view.colour[..., 1]) - source_view.colour[..., 1])[
            is_visible
        ].mean()
        < 7
    )


def test_depth_is_along_optical_axis():
    depth = Room().render(Camera(INTRINSICS, look_at((0, -2, 2.5), (0, -2, 9)))).depth
    np.testing.assert_allclose(depth, 2, rtol=1e-5)


def test_rendering_is_antialiased():
    camera = arc(INTRINSICS, 2)[0]
    supersampled = Room().render(Camera(INTRINSICS.resized(640, 480), camera.cam_from_world)).colour
    box_filtered = supersampled.reshape(120, 4, 160, 4, 3).mean((1, 3))

    def compute_rms_error(image):
        return np.sqrt(np.square(image - box_filtered).mean())

    assert compute_rms_error(Room().render(camera).colour) < 0.5 * compute_rms_error(
        supersampled[2::4, 2::4]
    )


def test_seed_changes_only_textures():
    camera = arc(INTRINSICS, 2)[0]
    baseline_view, same_seed_view, other_seed_view = (
        Room(seed).render(camera) for seed in (0, 0, 1)
    )
    assert np.array_equal(baseline_view.colour, same_seed_view.colour)
    assert np.array_equal(baseline_view.depth, other_seed_view.depth)
    assert (baseline_view.colour != other_seed_view.colour).mean() > 0.5


def test_orbit_is_closed():
    centres = np.array([camera.centre for camera in orbit(INTRINSICS, 36)])
    step_lengths = np.linalg.norm(centres - np.roll(centres, 1, 0), axis=1)
    assert step_lengths.max() < 1.3 * step_lengths.min()


def test_position_error_ignores_only_a_similarity():
    reference_cameras = arc(INTRINSICS, 10)
    new_from_old = Similarity(3.0, reference_cameras[2].cam_from_world.rotation, np.ones(3))
    estimated_cameras = create_cameras(
        INTRINSICS,
        [new_from_old.transform_pose(camera.cam_from_world) for camera in reference_cameras],
    )
    assert position_error(estimated_cameras[3:], reference_cameras) < 1e-9
    assert position_error(arc(INTRINSICS, 10, degrees=120), reference_cameras) > 0.05
