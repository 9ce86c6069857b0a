import numpy as np
import torch
from scipy.spatial.transform import Rotation

from videolifter.geometry import Rigid, Similarity
from videolifter.splatting import reference
from videolifter.splatting.random_scene import RandomScene


def test_transform_preserves_view_dependent_rendering():
    scene = RandomScene.generate_from_seed(0, count=40, size=(20, 16))
    rotation = Rotation.from_rotvec([0.3, -1.1, 0.7]).as_matrix()
    new_from_old = Similarity(2.5, rotation, np.array([1.0, -2.0, 0.5]))
    source_pose = Rigid.from_matrix(scene.cam_from_world.numpy())
    transformed_pose = torch.from_numpy(new_from_old.transform_pose(source_pose).as_matrix())
    expected = reference.render_gaussians(scene.gaussians, scene.intrinsics, scene.cam_from_world)
    actual = reference.render_gaussians(
        scene.gaussians.apply_similarity(new_from_old), scene.intrinsics, transformed_pose
    )
    torch.testing.assert_close(actual.colour, expected.colour)
    torch.testing.assert_close(actual.depth, 2.5 * expected.depth)


def test_scaling_keeps_quaternions_and_sh_coefficients():
    gaussians = RandomScene.generate_from_seed(0).gaussians
    scaled = gaussians.apply_similarity(Similarity(3.0))
    assert torch.equal(scaled.means, 3 * gaussians.means)
    assert torch.equal(scaled.quats_wxyz, gaussians.quats_wxyz)
    assert torch.equal(scaled.harmonics, gaussians.harmonics)
