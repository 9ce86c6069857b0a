import numpy as np
import pycolmap
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

from videolifter.geometry import Camera, Intrinsics, Rigid, Similarity

POINTS = np.random.default_rng(0).normal(size=(2, 10, 3))


def generate_vectors(max_magnitude):
    return st.tuples(*[st.floats(-max_magnitude, max_magnitude)] * 3).map(np.array)


rotations = (generate_vectors(np.pi) | generate_vectors(1e-7)).map(
    lambda v: Rotation.from_rotvec(v).as_matrix()
)
rigids = st.builds(Rigid, rotations, generate_vectors(10))
similarities = st.builds(Similarity, st.floats(0.01, 100), rotations, generate_vectors(10))
random_intrinsics = st.builds(
    Intrinsics, st.integers(40, 64), st.integers(30, 48), st.floats(60, 200), st.floats(60, 200),
    st.floats(28, 34), st.floats(20, 26), st.floats(-0.2, 0.3), st.floats(0, 0.05),
)  # fmt: skip


@pytest.mark.parametrize("transforms", [rigids, similarities], ids=["rigid", "similarity"])
@given(data=st.data())
def test_composition_and_inverse_are_consistent(transforms, data):
    c_from_b, b_from_a = data.draw(transforms), data.draw(transforms)
    points_b = b_from_a.transform_points(POINTS)
    assert_allclose(
        (c_from_b @ b_from_a).transform_points(POINTS),
        c_from_b.transform_points(points_b),
        atol=1e-8,
    )
    assert_allclose(b_from_a.compute_inverse().transform_points(points_b), POINTS, atol=1e-9)


@given(rigids)
def test_matrix_conversion_round_trips(rigid):
    homogeneous = np.append(POINTS[0], np.ones((10, 1)), 1)
    assert_allclose(
        (homogeneous @ rigid.as_matrix().T)[:, :3], rigid.transform_points(POINTS[0]), atol=1e-12
    )
    assert_allclose(Rigid.from_matrix(rigid.as_matrix()[:3]).as_matrix(), rigid.as_matrix())


@given(similarities, st.sampled_from([(1, 1, 1), (1, 1, 0)]))
def test_fit_recovers_similarity_from_planar_points(expected_transform, axis_scales):
    source = POINTS[0] * axis_scales
    estimated_transform = Similarity.fit_to_points(
        source, expected_transform.transform_points(source)
    )
    assert_allclose(
        estimated_transform.transform_points(POINTS),
        expected_transform.transform_points(POINTS),
        atol=1e-8,
    )


def test_fit_returns_no_reflection():
    estimated_transform = Similarity.fit_to_points(POINTS[0], POINTS[0] * (1, 1, -1))
    assert np.linalg.det(estimated_transform.rotation) == pytest.approx(1)


@given(similarities, rigids)
def test_transformed_pose_preserves_view_directions(new_from_old, cam_from_old):
    camera_points = new_from_old.transform_pose(cam_from_old).transform_points(
        new_from_old.transform_points(POINTS)
    )
    assert_allclose(
        camera_points, new_from_old.scale * cam_from_old.transform_points(POINTS), atol=1e-8
    )


@given(random_intrinsics, rigids)
def test_unproject_inverts_project(intrinsics, pose):
    camera, pixels = Camera(intrinsics, pose), intrinsics.compute_pixel_centres()
    depths = np.linspace(0.5, 20, pixels[..., 0].size).reshape(intrinsics.height, intrinsics.width)
    actual_pixels, actual_depths = camera.project(camera.unproject(pixels, depths))
    assert_allclose(actual_pixels, pixels, atol=1e-8)
    assert_allclose(actual_depths, depths)
    assert_allclose(pose.transform_points(camera.centre), 0, atol=1e-12)


@given(random_intrinsics)
def test_resized_projection_matches_colmap(intrinsics):
    colmap_camera = pycolmap.Camera(
        model="OPENCV",
        width=intrinsics.width,
        height=intrinsics.height,
        params=[
            intrinsics.fx,
            intrinsics.fy,
            intrinsics.cx,
            intrinsics.cy,
            intrinsics.k1,
            intrinsics.k2,
            0,
            0,
        ],
    )
    colmap_camera.rescale(101, 37)
    points = POINTS[0] + (0, 0, 8)
    assert_allclose(intrinsics.resized(101, 37).project(points), colmap_camera.img_from_cam(points))
