import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from videolifter import Intrinsics, Rigid
from videolifter.geometry import Similarity
from videolifter.scene.orientation import VIEWING_DISTANCE, orient_upright, transform_reconstruction
from videolifter.scene.reconstruction import Observations, SparseReconstruction
from videolifter.synthetic import orbit
from videolifter.synthetic.paths import create_cameras, look_at

INTRINSICS = Intrinsics.centred(320, 240, 280)
RNG = np.random.default_rng(0)
SUBJECT_POINTS = RNG.normal((0, -0.6, 0), 0.15, (400, 3))
FLOOR_POINTS = RNG.uniform(-3, 3, (600, 3)) * (1, 0.002, 1)
WALL_POINTS = RNG.uniform(-3, 3, (1500, 3)) * (1, 1, 0.002) + (0, -3, 2)


def create_lateral_cameras(view_direction):
    positions = [np.array([x, -1.5, -2]) for x in np.linspace(-1, 1, 20)]
    return create_cameras(
        INTRINSICS, [look_at(position, position + view_direction) for position in positions]
    )


def normalise_perturbed_copy(cameras, points):
    """Perturb `cameras` and `points`, and return them upright, with the true up vector."""
    rolls = Rotation.from_euler("z", np.random.default_rng(1).normal(0, 0.03, (len(cameras), 1)))
    poses = [
        Rigid(roll_matrix) @ camera.cam_from_world
        for roll_matrix, camera in zip(rolls.as_matrix(), cameras, strict=True)
    ]
    observations = [Observations(np.arange(len(points)), points[:, :2])] * len(cameras)
    reconstruction = SparseReconstruction(
        create_cameras(INTRINSICS, poses),
        observations,
        np.ones(len(observations)),
        points,
        points,
        [],
    )
    perturbation = Similarity(37, Rotation.random(rng=2).as_matrix(), np.array([5.0, 60, -7]))
    upright_reconstruction = orient_upright(transform_reconstruction(reconstruction, perturbation))
    return upright_reconstruction, Similarity.fit_to_points(
        points, upright_reconstruction.points
    ).rotation @ (0, -1, 0)


@pytest.mark.parametrize(
    ("cameras", "points"),
    [
        pytest.param(orbit(INTRINSICS, 40), SUBJECT_POINTS, id="orbit"),
        pytest.param(
            create_lateral_cameras((0, 1.5, 2)),
            np.vstack([SUBJECT_POINTS, FLOOR_POINTS, WALL_POINTS]),
            id="looking down",
        ),
        pytest.param(create_lateral_cameras((0, 0, 1)), WALL_POINTS, id="along a wall"),
    ],
)
def test_up_direction_is_estimated(cameras, points):
    assert np.degrees(np.arccos(-normalise_perturbed_copy(cameras, points)[1][1])) < 2


def test_subject_is_centred_and_scaled():
    reconstruction = normalise_perturbed_copy(
        orbit(INTRINSICS, 40), np.vstack([SUBJECT_POINTS, FLOOR_POINTS])
    )[0]
    assert np.linalg.norm(reconstruction.points[: len(SUBJECT_POINTS)].mean(0)) < 0.1
    distances = [np.linalg.norm(camera.centre) for camera in reconstruction.cameras]
    assert np.median(distances) == pytest.approx(VIEWING_DISTANCE, rel=0.1)
    assert reconstruction.cameras[0].cam_from_world.rotation[2, 2] > 0.9
