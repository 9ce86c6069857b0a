import numpy as np
import torch
from numpy.testing import assert_allclose

from videolifter.geometry import Camera, Intrinsics, Rigid
from videolifter.geometry.plucker import plucker_rays

# The centre of the pixel in row 0 and column 2 lies on the ray (2, -1, 2), whose length is 3.
INTRINSICS = Intrinsics(3, 2, fx=1, fy=1, cx=1.5, cy=1)
FACING_X_ROTATION = np.array([[0.0, 0, 1], [0, 1, 0], [-1, 0, 0]])
REFERENCE_CAMERA = Camera(
    INTRINSICS, Rigid(FACING_X_ROTATION, np.array([1.0, 2, 3])).compute_inverse()
)
TRANSLATED_CAMERA = Camera(INTRINSICS, Rigid(np.eye(3), np.array([4.0, 2, 3])).compute_inverse())


def test_world_rays_match_analytic_values():
    ray_maps = plucker_rays([REFERENCE_CAMERA, TRANSLATED_CAMERA], relative=False)
    assert (ray_maps.shape, ray_maps.dtype) == ((2, 6, 2, 3), torch.float32)
    assert_allclose(3 * ray_maps[0, :, 0, 2], [-1, 8, -5, 2, -1, -2], atol=1e-5)
    assert_allclose(3 * ray_maps[1, :, 0, 2], [7, -2, -8, 2, -1, 2], atol=1e-5)


def test_rays_are_relative_to_first_camera_by_default():
    ray_maps = plucker_rays([REFERENCE_CAMERA, TRANSLATED_CAMERA])
    assert_allclose(3 * ray_maps[0, :, 0, 2], [0, 0, 0, 2, -1, 2], atol=1e-5)
    # TRANSLATED_CAMERA is 3 units ahead of REFERENCE_CAMERA, and rotated to its left.
    assert_allclose(3 * ray_maps[1, :, 0, 2], [3, -6, 0, -2, -1, 2], atol=1e-5)


def test_different_aspect_ratio_crops_view():
    wide_camera = Camera(Intrinsics.centred(160, 90, focal=100), Rigid())
    uncropped_maps = plucker_rays([wide_camera], (16, 9))
    assert_allclose(plucker_rays([wide_camera], (10, 9)), uncropped_maps[..., 3:13], atol=1e-6)
    assert_allclose(plucker_rays([wide_camera], (16, 5)), uncropped_maps[..., 2:7, :], atol=1e-6)
