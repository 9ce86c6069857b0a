import numpy as np
from scipy.spatial.transform import Rotation

from videolifter.geometry import Similarity
from videolifter.lifting.pose_propagation import propagate_poses
from videolifter.scene.reconstruction import Observations, SparseReconstruction


def test_corrections_propagate_to_other_frames_and_points(small_cameras):
    points = np.random.default_rng(0).normal(0, 0.3, (20, 3))
    observations = [
        Observations(np.arange(20), camera.project(points)[0]) for camera in small_cameras
    ]
    reconstruction = SparseReconstruction(
        small_cameras, observations, np.ones(6), points, np.zeros((20, 3)), []
    )
    correction = Similarity(1.2, Rotation.from_rotvec([0.1, 0.3, 0]).as_matrix(), np.ones(3))

    corrected_reconstruction = propagate_poses(reconstruction, [1, 4], [correction, correction])
    np.testing.assert_allclose(
        corrected_reconstruction.points, correction.transform_points(points), atol=1e-6
    )
    for camera, expected in zip(corrected_reconstruction.cameras, observations, strict=True):
        np.testing.assert_allclose(
            camera.project(corrected_reconstruction.points)[0], expected.pixels, atol=1e-4
        )

    corrections = [Similarity(), Similarity(translation=np.array([3.0, 0, 0]))]
    corrected_reconstruction = propagate_poses(reconstruction, [1, 4], corrections)
    camera_pairs = zip(corrected_reconstruction.cameras, reconstruction.cameras, strict=True)
    offsets = [
        corrected_camera.centre[0] - original_camera.centre[0]
        for corrected_camera, original_camera in camera_pairs
    ]
    np.testing.assert_allclose(offsets, [0, 0, 1, 2, 3, 3], atol=1e-9)
