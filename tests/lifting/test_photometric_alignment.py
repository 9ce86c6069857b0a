import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from videolifter.lifting.photometric_alignment import (
    compute_cauchy_weights,
    compute_huber_weights,
    compute_point_gradients,
    compute_pose_jacobian,
    solve_normal_equations,
)

pytestmark = pytest.mark.parametrize("create_array", [np.array, torch.tensor])


def test_pose_jacobian_matches_finite_differences(create_array):
    rng, focal_lengths = np.random.default_rng(0), np.array([90.0, 110.0])
    points, image_gradients = rng.uniform(1, 2, (5, 3)), rng.normal(size=(5, 2))

    def sample_linear_image(twist):
        transformed = Rotation.from_rotvec(twist[3:]).apply(points) + twist[:3]
        return (image_gradients * focal_lengths * transformed[:, :2] / transformed[:, 2:]).sum(1)

    differences = [
        sample_linear_image(twist) - sample_linear_image(-twist) for twist in 1e-6 * np.eye(6)
    ]
    rays, inverse_depths = create_array(points / points[:, 2:]), create_array(1 / points[:, 2:])
    point_gradients = compute_point_gradients(
        create_array(image_gradients), create_array(focal_lengths), rays
    )
    actual = compute_pose_jacobian(point_gradients, rays, inverse_depths)
    np.testing.assert_allclose(actual, np.transpose(differences) / 2e-6, atol=1e-5)


def test_robust_weights_decrease_with_residual(create_array):
    residuals = create_array([0.0, -1.0, 4.0])
    assert compute_cauchy_weights(residuals).tolist() == pytest.approx([1, 1 / 2, 1 / 17])
    assert compute_huber_weights(residuals, threshold=2).tolist() == [1, 1, 0.5]


def test_normal_equations_ignore_zero_weight_rows(create_array):
    jacobian, expected = np.random.default_rng(0).normal(size=(6, 2)), [2, -3]
    residuals, weights = jacobian @ expected, np.ones(6)
    residuals[0], weights[0] = 100, 0
    actual = solve_normal_equations(*map(create_array, (jacobian, residuals, weights)))
    np.testing.assert_allclose(actual, expected)
