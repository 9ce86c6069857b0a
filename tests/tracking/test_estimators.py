"""Estimator code paths that short synthetic sequences rarely reach."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from videolifter.geometry import Similarity
from videolifter.synthetic import orbit
from videolifter.tracking.estimators import schur
from videolifter.tracking.estimators.bundle_adjustment import Bundle, adjust_bundle
from videolifter.tracking.estimators.intrinsics_prior import IntrinsicsPrior
from videolifter.tracking.estimators.pose_graph import (
    Sim3Poses,
    concatenate_edges,
    optimise_pose_graph,
)
from videolifter.tracking.estimators.robust_pose import (
    estimate_absolute_pose,
    estimate_fundamental_matrix,
)
from videolifter.tracking.loops.continuity import is_motion_continuous


@pytest.fixture
def orbit_poses(intrinsics):
    cameras = orbit(intrinsics, 40)
    rotations = np.array([camera.cam_from_world.rotation for camera in cameras])
    return Sim3Poses(rotations, np.array([camera.centre for camera in cameras]), np.full(40, 3.0))


def transform_tail(poses, start_index, transform):
    rotations, centres, depths = (column.copy() for column in vars(poses).values())
    rotations[start_index:] = rotations[start_index:] @ transform.rotation.T
    centres[start_index:], depths[start_index:] = (
        transform.transform_points(centres[start_index:]),
        transform.scale * depths[start_index:],
    )
    return Sim3Poses(rotations, centres, depths)


def compute_max_aligned_error(actual_centres, expected_centres):
    return np.linalg.norm(
        Similarity.fit_to_points(actual_centres, expected_centres).transform_points(actual_centres)
        - expected_centres,
        axis=1,
    ).max()


def test_pose_graph_confines_error_to_outlier_edge(orbit_poses):
    rotation = Rotation.from_euler("y", 25, degrees=True).as_matrix()
    pivot = orbit_poses.centres[20]
    drifted_poses = transform_tail(
        orbit_poses, 20, Similarity(1.5, rotation, pivot - 1.5 * rotation @ pivot)
    )
    pairs = np.stack([np.arange(39), np.arange(1, 40)], 1)
    odometry_edges = drifted_poses.compute_edges(pairs, np.where(pairs[:, 1] == 20, 10.0, 200.0))
    loop_edges = orbit_poses.compute_edges(np.array([[0, 39]]), np.array([200.0]))
    assert (
        compute_max_aligned_error(
            optimise_pose_graph(
                drifted_poses, concatenate_edges(odometry_edges, loop_edges)
            ).centres,
            orbit_poses.centres,
        )
        < 0.03
    )


def test_continuity_rejects_rotated_submap(orbit_poses):
    frame_ids = np.delete(np.arange(40), 19)
    half_rotation = Similarity(1.0, np.diag([-1.0, 1.0, -1.0]), np.zeros(3))
    assert is_motion_continuous(orbit_poses, frame_ids, frame_ids >= 20).tolist() == [True]
    flipped_poses = transform_tail(orbit_poses, 20, half_rotation)
    assert is_motion_continuous(flipped_poses, frame_ids, frame_ids >= 20).tolist() == [False]


@pytest.mark.parametrize(
    "limits",
    [{}, {"_MAX_DENSE_CAMERAS": 0}, {"_MAX_PRODUCTS_PER_CAMERA": 0}],
    ids=["dense", "sparse", "cg"],
)
def test_each_linear_solver_recovers_cameras_and_intrinsics(
    orbit_poses, intrinsics, limits, monkeypatch
):
    for name, value in limits.items():
        monkeypatch.setattr(schur, name, value)
    rng = np.random.default_rng(0)
    points = rng.uniform(-1, 1, (600, 3)) - (0, 0.6, 0)
    point_indices = np.repeat(np.arange(600), 6)
    camera_indices = (rng.integers(40, size=(600, 1)) + np.arange(6)).ravel() % 40
    camera_points = np.einsum(
        "nij,nj->ni",
        orbit_poses.rotations[camera_indices],
        points[point_indices] - orbit_poses.centres[camera_indices],
    )
    initial_intrinsics = replace(intrinsics, fx=290, fy=290)
    bundle = Bundle(
        initial_intrinsics,
        orbit_poses.rotations,
        orbit_poses.centres + rng.normal(0, 0.01, (40, 3)),
        points + rng.normal(0, 0.01, points.shape),
        camera_indices,
        point_indices,
        intrinsics.project(camera_points),
        np.ones(len(point_indices)),
    )
    adjusted_bundle = adjust_bundle(
        bundle,
        40,
        20,
        prior=IntrinsicsPrior.from_intrinsics(initial_intrinsics, is_focal_known=False),
    )
    assert adjusted_bundle.intrinsics.fx == pytest.approx(intrinsics.fx, rel=0.002)
    assert compute_max_aligned_error(adjusted_bundle.centres, orbit_poses.centres) < 0.003


def test_fundamental_matrix_falls_back_after_opencv_error(monkeypatch):
    find_fundamental_matrix = cv2.findFundamentalMat

    def find_matrix_with_ransac_only(first_pixels, second_pixels, method, *args):
        if method != cv2.FM_RANSAC:
            raise cv2.error("!model.empty()")
        return find_fundamental_matrix(first_pixels, second_pixels, method, *args)

    monkeypatch.setattr(cv2, "findFundamentalMat", find_matrix_with_ransac_only)
    rng = np.random.default_rng(0)
    first_pixels = rng.uniform(0, 300, (50, 2))
    second_pixels = first_pixels + rng.uniform(5, 30, (50, 1)) * (1, 0)
    assert estimate_fundamental_matrix(first_pixels, second_pixels, 1.0, is_sorted=True)[1].all()


def test_absolute_pose_tolerates_outliers(small_cameras):
    points, pose = np.random.default_rng(0).normal(0, 0.5, (40, 3)), small_cameras[0].cam_from_world
    camera_points = pose.transform_points(points)
    camera_points[:10] = camera_points[9::-1].copy()
    estimate = estimate_absolute_pose(camera_points / camera_points[:, 2:], points, 1e-3, seed=0)
    np.testing.assert_allclose(estimate.pose.as_matrix(), pose.as_matrix(), atol=1e-4)


def test_absolute_pose_rejects_points_on_one_ray():
    rays = np.tile([0.1, 0.2, 1.0], (12, 1))
    points = rays * np.linspace(2, 3, 12)[:, None]
    assert estimate_absolute_pose(rays, points, 1e-2, seed=0).inlier_count == 0
