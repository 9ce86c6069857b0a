"""Reference poses in a scene that training has moved, on exact geometry."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from videolifter.evaluation.pose_transfer import PoseTransfer
from videolifter.geometry import Camera, Intrinsics, Rigid, Similarity
from videolifter.scene.reconstruction import Observations, SparseReconstruction

INTRINSICS = Intrinsics.centred(1200, 800, focal=1000, k1=-0.03)
# The centres are collinear, so they alone do not determine the scene's rotation.
REFERENCE_CAMERAS = {
    index: Camera(INTRINSICS, Rigid(translation=np.array([-0.3 * index, 0, 0])), index)
    for index in range(65)
}
POINTS = np.random.default_rng(0).uniform((-3, -1.5, 3), (22, 1.5, 6), (3000, 3))
WITHHELD_INDICES = range(0, 65, 8)


def find_visible_points(camera):
    pixels = replace(camera, intrinsics=replace(INTRINSICS, k1=0)).project(POINTS)[0]
    return np.flatnonzero(((pixels > 0) & (pixels < (1200, 800))).all(1))


def create_reconstruction(points, transform_camera):
    cameras = [camera for index, camera in REFERENCE_CAMERAS.items() if index % 8]
    observations = [
        Observations(point_ids, np.zeros((len(point_ids), 2)))
        for point_ids in map(find_visible_points, cameras)
    ]
    scene_cameras = list(map(transform_camera, cameras))
    return SparseReconstruction(
        scene_cameras, observations, np.ones(len(cameras)), points, points, []
    )


def measure_pixel_errors(reconstruction, transfer_pose=None):
    """Return each withheld view's mean distance between the scene's and the reference's pixels."""
    transfer_pose = transfer_pose or PoseTransfer(reconstruction, REFERENCE_CAMERAS).transfer_pose
    errors = []
    for index in WITHHELD_INDICES:
        reference_camera = REFERENCE_CAMERAS[index]
        point_ids = find_visible_points(reference_camera)
        camera = replace(reconstruction.cameras[0], cam_from_world=transfer_pose(reference_camera))
        actual = camera.project(reconstruction.points[point_ids])[0]
        expected = reference_camera.project(POINTS[point_ids])[0]
        errors.append(np.linalg.norm(actual - expected, axis=1).mean())
    return np.array(errors)


def apply_similarity(similarity, camera):
    return replace(camera, cam_from_world=similarity.transform_pose(camera.cam_from_world))


@pytest.mark.parametrize(
    "similarity",
    [Similarity(), Similarity(2.5, Rotation.from_rotvec([0.4, 0.1, 0]).as_matrix(), np.ones(3))],
)
def test_transfer_is_exact_under_similarity(similarity):
    reconstruction = create_reconstruction(
        similarity.transform_points(POINTS), lambda camera: apply_similarity(similarity, camera)
    )
    assert measure_pixel_errors(reconstruction).max() < 1e-4

    transfer = PoseTransfer(reconstruction, REFERENCE_CAMERAS)
    backward_pose = Rigid(np.diag([-1.0, 1, -1]), np.array([3.0, 0, 0]))  # it sees no point
    np.testing.assert_allclose(
        transfer.transfer_pose(Camera(INTRINSICS, backward_pose)).as_matrix(),
        similarity.transform_pose(backward_pose).as_matrix(),
        atol=1e-9,
    )


def test_transfer_follows_local_drift():
    def compute_twist(x):
        return Rotation.from_rotvec(np.multiply.outer(4e-5 * (x - 10) ** 2, [1, 0, 0]))

    def twist_camera(camera):
        return apply_similarity(Similarity(1, compute_twist(camera.centre[0]).as_matrix()), camera)

    reconstruction = create_reconstruction(compute_twist(POINTS[:, 0]).apply(POINTS), twist_camera)
    # The twist varies within a view, so the exactly twisted cameras have an error too.
    expected_errors = measure_pixel_errors(
        reconstruction, lambda camera: twist_camera(camera).cam_from_world
    )
    assert measure_pixel_errors(reconstruction).mean() < 1.1 * expected_errors.mean()
    untransformed_errors = measure_pixel_errors(
        reconstruction, lambda camera: camera.cam_from_world
    )
    assert untransformed_errors.mean() > 2 * expected_errors.mean()


def test_transfer_averages_independent_pose_corrections():
    rng = np.random.default_rng(0)

    def perturb_camera(camera):  # by about 1.25 pixels
        rotation = Rotation.from_rotvec(rng.normal(0, 1e-3, 3)).as_matrix()
        return replace(camera, cam_from_world=Rigid(rotation) @ camera.cam_from_world)

    assert measure_pixel_errors(create_reconstruction(POINTS, perturb_camera)).mean() < 0.5


def test_transfer_follows_refined_focal_length():
    intrinsics, points = replace(INTRINSICS, fx=1005, fy=1005), POINTS * (1, 1, 1.005)
    reconstruction = create_reconstruction(
        points, lambda camera: replace(camera, intrinsics=intrinsics)
    )
    assert measure_pixel_errors(reconstruction).max() < 0.05
