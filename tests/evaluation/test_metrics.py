from dataclasses import replace

import numpy as np
import pytest
import torch
from evo.core import metrics
from evo.core.trajectory import PosePath3D
from scipy.spatial import procrustes
from scipy.spatial.transform import Rotation
from skimage.data import astronaut
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from tests.assertions import raises_code
from videolifter.errors import VideoLifterError
from videolifter.evaluation.metrics.image import (
    compute_psnr,
    compute_psnr_after_gains,
    compute_ssim,
)
from videolifter.evaluation.metrics.perceptual import Lpips, check_lpips_weights
from videolifter.evaluation.metrics.trajectory import align_trajectories, compute_trajectory_errors
from videolifter.evaluation.prerequisites import download_vgg_weights
from videolifter.evaluation.protocols import PUBLISHED_PROTOCOL, STANDARD_PROTOCOL
from videolifter.geometry import Intrinsics, Rigid, Similarity
from videolifter.synthetic import arc, create_cameras

IMAGE = astronaut()
SHIFTED_PAIR = IMAGE[40:141, 170:293].copy(), IMAGE[42:143, 171:294].copy()
POSTERISED_PAIR = IMAGE[:421, 200:235].copy(), IMAGE[:421, 200:235] // 32 * 32
INTRINSICS = Intrinsics.centred(64, 48, 60)
SIMILARITY = Similarity(
    3.7, Rotation.from_rotvec([0.3, -2.0, 1.1]).as_matrix(), np.array([5.0, -2, 9])
)


def test_psnr_matches_scikit_image():
    assert compute_psnr(*SHIFTED_PAIR) == pytest.approx(
        peak_signal_noise_ratio(*SHIFTED_PAIR), abs=1e-9
    )
    assert compute_psnr(IMAGE, IMAGE) == 100


def test_gains_compensate_only_exposure():
    tinted_image = (IMAGE * (0.7, 0.8, 0.9)).round().astype(np.uint8)
    assert (
        compute_psnr(tinted_image, IMAGE) < 20 < 50 < compute_psnr_after_gains(tinted_image, IMAGE)
    )
    assert compute_psnr_after_gains(*SHIFTED_PAIR) == pytest.approx(
        compute_psnr(*SHIFTED_PAIR), abs=0.1
    )


def test_standard_ssim_matches_scikit_image():
    expected = structural_similarity(
        *SHIFTED_PAIR, channel_axis=2, gaussian_weights=True, use_sample_covariance=False
    )
    assert compute_ssim(*SHIFTED_PAIR, padded=False) == pytest.approx(expected, abs=1e-9)


def test_published_ssim_uses_zero_padding():
    padded_images = [np.pad(image, ((5, 5), (5, 5), (0, 0))) for image in SHIFTED_PAIR]
    expected = structural_similarity(
        *padded_images, channel_axis=2, gaussian_weights=True, use_sample_covariance=False
    )
    assert compute_ssim(*SHIFTED_PAIR, padded=True) == pytest.approx(expected, abs=1e-9)
    assert (
        compute_ssim(*SHIFTED_PAIR, padded=True) > compute_ssim(*SHIFTED_PAIR, padded=False) + 0.01
    )


@pytest.fixture(scope="module")
def vgg_weights():
    try:
        return download_vgg_weights()
    except VideoLifterError:
        pytest.skip("needs VGG16's weights from Hugging Face")


# Values of lpips 0.1.4: LPIPS(net="vgg")(image, target, normalize=centred), for images in [0, 1].
@pytest.mark.parametrize(
    ("pair", "centred", "expected"),
    [
        (SHIFTED_PAIR, True, 0.12985052),
        (SHIFTED_PAIR, False, 0.11439120),
        (POSTERISED_PAIR, True, 0.21165788),
        (POSTERISED_PAIR, False, 0.16659525),
    ],
)
@pytest.mark.parametrize("strip_pixels", [2**20, 1])
def test_lpips_matches_reference_implementation(vgg_weights, pair, centred, expected, strip_pixels):
    actual = Lpips(vgg_weights, torch.device("cpu"), strip_pixels)(*pair, centred)
    assert actual == pytest.approx(expected, abs=2e-6)


def test_changed_lpips_weights_are_never_unpickled(vgg_weights, tmp_path, monkeypatch):
    torch.save({}, tmp_path / "vgg.pth", _use_new_zipfile_serialization=False)
    monkeypatch.setattr(
        "videolifter.evaluation.metrics.perceptual._LINEAR_WEIGHTS_FILE", str(tmp_path / "vgg.pth")
    )
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("the file was unpickled"))
    with raises_code("invalid_model", match="SHA-256"):
        check_lpips_weights(vgg_weights)


def test_truncated_vgg_weights_are_reported(vgg_weights, tmp_path):
    with vgg_weights.open("rb") as file:
        (tmp_path / vgg_weights.name).write_bytes(file.read(10**5))
    with raises_code("invalid_model", match="corrupt"):
        check_lpips_weights(tmp_path / vgg_weights.name)


def transform_cameras(cameras):
    return [
        replace(camera, cam_from_world=SIMILARITY.transform_pose(camera.cam_from_world))
        for camera in cameras
    ]


def get_poses(cameras):
    return {camera.index: camera.cam_from_world for camera in cameras}


@pytest.fixture(scope="module")
def reference_cameras():
    return arc(INTRINSICS, 30, degrees=200)


@pytest.fixture(scope="module")
def noisy_cameras(reference_cameras):
    rng = np.random.default_rng(0)

    def sample_perturbation():
        rotation_vector, translation = 0.02 * rng.normal(size=(2, 3))
        return Rigid(Rotation.from_rotvec(rotation_vector).as_matrix(), translation)

    return transform_cameras(
        [
            replace(camera, cam_from_world=sample_perturbation() @ camera.cam_from_world)
            for camera in reference_cameras
        ]
    )


@pytest.mark.parametrize("unit_norm", [False, True])
@pytest.mark.parametrize("is_collinear", [False, True])
def test_errors_are_invariant_to_similarity(reference_cameras, unit_norm, is_collinear):
    if is_collinear:
        reference_cameras = create_cameras(
            INTRINSICS, [Rigid(translation=np.array([0.0, 0, -z])) for z in range(9)]
        )
    errors = compute_trajectory_errors(
        align_trajectories(transform_cameras(reference_cameras)[1:], get_poses(reference_cameras)),
        unit_norm,
    )
    assert errors.pop("poses_compared") == len(reference_cameras) - 1
    assert max(errors.values()) < 1e-5


def test_standard_errors_match_evo(reference_cameras, noisy_cameras):
    expected, actual = (
        PosePath3D(
            poses_se3=[camera.cam_from_world.compute_inverse().as_matrix() for camera in cameras]
        )
        for cameras in (reference_cameras, noisy_cameras)
    )
    actual.align(expected, correct_scale=True)
    errors = compute_trajectory_errors(
        align_trajectories(noisy_cameras, get_poses(reference_cameras)), unit_norm=False
    )
    for name, metric in {
        "ate": metrics.APE(metrics.PoseRelation.translation_part),
        "rpe_translation": metrics.RPE(metrics.PoseRelation.translation_part),
        "rpe_degrees": metrics.RPE(metrics.PoseRelation.rotation_angle_deg),
    }.items():
        metric.process_data((expected, actual))
        assert errors[name] == pytest.approx(metric.get_all_statistics()["rmse"], rel=1e-9)


def test_published_errors_use_unit_norm(reference_cameras, noisy_cameras):
    errors = compute_trajectory_errors(
        align_trajectories(noisy_cameras, get_poses(reference_cameras)), unit_norm=True
    )
    *_, disparity = procrustes(
        *([camera.centre for camera in cameras] for cameras in (reference_cameras, noisy_cameras))
    )
    assert errors["ate"] == pytest.approx((disparity / len(reference_cameras)) ** 0.5)
    assert errors["ate_percent"] == pytest.approx(100 * disparity**0.5)
    assert compute_trajectory_errors(
        align_trajectories(noisy_cameras, get_poses(transform_cameras(reference_cameras))), True
    ) == pytest.approx(errors)


def test_static_reference_has_no_alignment(reference_cameras):
    assert align_trajectories(reference_cameras, dict.fromkeys(range(30), Rigid())) is None
    assert align_trajectories(reference_cameras, {}) is None


def test_protocols_define_splits_and_frame_sizes():
    assert list(STANDARD_PROTOCOL.select_withheld_positions("Family", 22)) == [4, 12, 20]
    assert list(PUBLISHED_PROTOCOL.select_withheld_positions("Barn", 22)) == [4, 12, 20]
    assert list(PUBLISHED_PROTOCOL.select_withheld_positions("Family", 7)) == [1, 3, 5]
    assert len(PUBLISHED_PROTOCOL.select_withheld_positions("34_1403_4393", 202)) == 25
    assert PUBLISHED_PROTOCOL.get_frame_size((3840, 2160)) == (1600, 900)
    assert PUBLISHED_PROTOCOL.get_frame_size((1065, 1895)) == (1065, 1895)
    assert STANDARD_PROTOCOL.get_frame_size((3840, 2160)) == (3840, 2160)
