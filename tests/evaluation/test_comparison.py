import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from tests.assertions import raises_code
from videolifter import compare
from videolifter.cli import main
from videolifter.evaluation.metrics.trajectory import align_trajectories, compute_trajectory_errors
from videolifter.formats.cameras.colmap import write_model
from videolifter.formats.cameras.realestate import write_realestate
from videolifter.formats.cameras.transforms_json import write_transforms
from videolifter.formats.cameras.tum import write_tum
from videolifter.formats.video import write_video
from videolifter.geometry import Intrinsics, Rigid, Similarity
from videolifter.scene.reconstruction import Observations, SparseReconstruction, UnposedFrame
from videolifter.scene.result import TrackResult
from videolifter.synthetic import arc, create_cameras
from videolifter.synthetic.motion_clips import generate_cameras, render_clip

INTRINSICS = Intrinsics.centred(64, 48, 60)
CAMERAS = [replace(camera, timestamp=camera.index / 30) for camera in arc(INTRINSICS, 12)]
SIMILARITY = Similarity(3.7, Rotation.from_rotvec([0.4, -1, 2]).as_matrix(), np.array([5, -2, 1]))


def build_cameras(centres, yaws=None):
    rotations = Rotation.from_rotvec(
        np.outer(yaws or np.zeros(len(centres)), [0, 1, 0])
    ).as_matrix()
    poses = (
        Rigid(rotation, np.array(centre, float)).compute_inverse()
        for rotation, centre in zip(rotations, centres, strict=True)
    )
    return create_cameras(INTRINSICS, poses)


def transform_cameras(cameras):
    return [
        replace(camera, cam_from_world=SIMILARITY.transform_pose(camera.cam_from_world))
        for camera in cameras
    ]


def set_timestamps(cameras, get_timestamp):
    return [replace(camera, timestamp=get_timestamp(camera.index)) for camera in cameras]


def build_result(cameras, unposed=()):
    observations = [Observations(np.zeros(0, int), np.zeros((0, 2)))] * len(cameras)
    unposed_frames = [
        UnposedFrame(camera.index, camera.name, camera.timestamp, "blurred") for camera in unposed
    ]
    points = np.zeros((0, 3))
    reconstruction = SparseReconstruction(
        cameras, observations, np.ones(len(cameras)), points, points.astype("u1"), unposed_frames
    )
    return TrackResult(reconstruction, {})


@pytest.fixture
def save_cameras(tmp_path):
    writers = {
        "tum": write_tum,
        "txt": write_realestate,
        "json": lambda path, cameras: write_transforms(path, cameras, "images", "points.ply"),
        "colmap": lambda path, cameras: write_model(path, build_result(cameras).path),
    }

    def save_cameras(cameras, file_format="tum"):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.{file_format}"
        writers[file_format](path, cameras)
        return path

    return save_cameras


def test_errors_match_closed_form_values(save_cameras):
    reference = build_cameras([(0, 0, 0), (1, 0, 0), (2, 0, 0), (4, 0, 0)], [0, 0.1, 0.2, 0.3])
    # Scaled by its first step, the errors are 0, 0, 3 and 4, and the furthest camera is at 8.
    estimate = build_cameras([(0, 0, 0), (2, 0, 0), (4, 6, 0), (16, 0, 0)], [0, 0.15, 0.1, 0.3])
    comparison = compare(save_cameras(transform_cameras(estimate)), save_cameras(reference))
    assert comparison.rot_err == pytest.approx(0.05 + 0.1)
    assert comparison.rot_err_mean_degrees == pytest.approx(np.degrees(0.15 / 4))
    assert comparison.trans_err == pytest.approx(3 + 4)
    assert comparison.trans_err_squared == pytest.approx(9 + 16)
    assert comparison.trans_err_normalised == pytest.approx(1 / 8 + np.hypot(1 / 4, 3 / 8))
    assert comparison.rpe_degrees == pytest.approx(
        np.degrees(np.sqrt(np.mean([25, 225, 100]))) / 100
    )
    assert comparison.coded_notes[0]["code"] == "measurement_unreliable"
    assert "first step gives 2 times" in comparison.notes[0]


def test_errors_match_published_formulas(save_cameras):
    rng = np.random.default_rng(0)
    matrices = np.tile(np.eye(4), (2, 9, 1, 1))
    matrices[..., :3, :3] = Rotation.random(18, rng).as_matrix().reshape(2, 9, 3, 3)
    matrices[..., :3, 3] = rng.normal(size=(2, 9, 3))
    paths = [
        create_cameras(INTRINSICS, map(Rigid.from_matrix, pose_matrices))
        for pose_matrices in matrices
    ]
    comparison = compare(*(save_cameras(path, "txt") for path in paths))
    actual, expected = (matrices[:, :1] @ np.linalg.inv(matrices))[:, 1:]
    traces = np.einsum("nij,nij->n", actual[:, :3, :3], expected[:, :3, :3])
    scale = np.linalg.norm(expected[0, :3, 3]) / np.linalg.norm(actual[0, :3, 3])
    assert comparison.rot_err == pytest.approx(np.arccos((traces - 1) / 2).sum())
    assert comparison.trans_err == pytest.approx(
        np.linalg.norm(expected[:, :3, 3] - scale * actual[:, :3, 3], axis=1).sum()
    )


@pytest.mark.parametrize("reference_format", ["tum", "txt", "json", "colmap"])
@pytest.mark.parametrize("estimate_format", ["tum", "txt", "json", "colmap"])
def test_errors_are_invariant_to_format_and_similarity(
    save_cameras, estimate_format, reference_format
):
    comparison = compare(
        save_cameras(transform_cameras(CAMERAS), estimate_format),
        save_cameras(CAMERAS, reference_format),
    )
    assert comparison.poses_compared == len(CAMERAS)
    assert (
        max(comparison.rot_err, comparison.trans_err, comparison.ate, comparison.rpe_translation)
        < 1e-5
    )


def test_compare_handles_collinear_path_with_zero_first_step(save_cameras):
    collinear_cameras = build_cameras([(0, 0, z) for z in (0, 0, 1, 2, 3)])
    comparison = compare(
        save_cameras(transform_cameras(collinear_cameras)), save_cameras(collinear_cameras)
    )
    assert (
        max(
            comparison.trans_err, comparison.ate, comparison.rpe_translation, comparison.rpe_degrees
        )
        < 1e-5
    )


def test_compare_handles_paths_without_translation(save_cameras):
    static_path, moving_path = (
        save_cameras(transform_cameras(build_cameras([(1, 2, 3)] * 3, [0, 1, 2])), "txt"),
        build_cameras(np.eye(3)),
    )
    self_comparison = compare(static_path, static_path)
    assert (self_comparison.trans_err, self_comparison.ate_percent) == (0, None)
    assert compare(static_path, save_cameras(moving_path)).trans_err == pytest.approx(2 * 2**0.5)
    undefined_scale_comparison = compare(save_cameras(moving_path), static_path)
    assert (
        undefined_scale_comparison.trans_err,
        undefined_scale_comparison.ate,
        undefined_scale_comparison.rpe_translation,
    ) == (None, None, None)
    assert undefined_scale_comparison.rot_err == pytest.approx(3)


@pytest.mark.parametrize(
    ("reference", "file_format", "paired_by", "expected_count"),
    [
        (CAMERAS, "colmap", "name", 10),
        (CAMERAS[:2] + CAMERAS[4:], "json", "name", 8),
        (
            [replace(camera, name=f"frame_{camera.index + 1:06d}.png") for camera in CAMERAS],
            "json",
            "order",
            10,
        ),
        (CAMERAS[3:], "tum", "time", 8),
        (set_timestamps(CAMERAS[3:], float), "tum", "time", 8),
        (set_timestamps(CAMERAS, lambda i: i / 8), "tum", "order", 10),
        (set_timestamps(CAMERAS, lambda i: 158 + i / 4), "txt", "order", 10),
        (set_timestamps(CAMERAS, lambda i: 0), "txt", "order", 10),
    ],
)
def test_pairing_skips_unposed_frames(
    save_cameras, reference, file_format, paired_by, expected_count
):
    result = build_result(transform_cameras(CAMERAS[1:5] + CAMERAS[6:]), [CAMERAS[0], CAMERAS[5]])
    comparison = compare(result, save_cameras(reference, file_format))
    assert (comparison.paired_by, comparison.poses_compared, comparison.frames_not_posed) == (
        paired_by,
        expected_count,
        2,
    )
    # Interpolation follows the arc closely, but the unposed first frame is off by one step.
    step_rotation = CAMERAS[0].cam_from_world.rotation @ CAMERAS[1].cam_from_world.rotation.T
    expected_error = Rotation.from_matrix(step_rotation).magnitude() * (reference[0].index == 0)
    assert comparison.rot_err == pytest.approx(expected_error, abs=0.005)
    assert "frames_not_posed" in [note["code"] for note in comparison.coded_notes]


@pytest.mark.parametrize(
    ("reference", "file_format"),
    [
        (set_timestamps(CAMERAS[:9], lambda i: 158 + i / 4), "txt"),
        (set_timestamps(CAMERAS[:9], lambda i: i / 24), "txt"),
        (CAMERAS[3:], "json"),
        (
            [
                replace(camera, name=f"frame_{camera.index // 4 + 1:06d}.png")
                for camera in CAMERAS[::4]
            ],
            "json",
        ),
    ],
)
def test_rejects_ambiguous_pairing(save_cameras, reference, file_format):
    with raises_code("pairing_failed", match="--pair-by"):
        compare(build_result(CAMERAS), save_cameras(reference, file_format))


def test_pair_by_resolves_ambiguous_pairing(save_cameras):
    estimate, reference = (
        save_cameras(CAMERAS),
        save_cameras(set_timestamps(CAMERAS, lambda i: (i + 1) / 30)),
    )
    with raises_code("pairing_failed", match="11 match by time"):
        compare(estimate, reference)
    assert compare(estimate, reference, pair_by="order").rot_err < 1e-5
    assert compare(estimate, reference, pair_by="time").poses_compared == 11
    with raises_code("pairing_failed", match="share no names"):
        compare(estimate, reference, pair_by="name")


@pytest.mark.parametrize("unposed_rows", [range(6, 12), range(4), range(1, 11, 2), range(4, 9)])
@pytest.mark.parametrize("file_format", ["result", "tum", "txt"])
def test_unposed_frames_do_not_reduce_comparison_errors(save_cameras, file_format, unposed_rows):
    rng = np.random.default_rng(0)
    estimate = []
    for camera in CAMERAS:
        drift = Rotation.from_rotvec([0.003 * camera.index, 0, 0]).as_matrix()
        error = Rigid(drift, rng.normal(0, 0.004, 3) * (camera.index > 1))
        estimate.append(replace(camera, cam_from_world=error @ camera.cam_from_world))
    posed_cameras = [camera for camera in estimate if camera.index not in unposed_rows]
    partial_result = build_result(posed_cameras, [estimate[row] for row in unposed_rows])
    reference = save_cameras(CAMERAS)
    complete_comparison = compare(build_result(estimate), reference)
    incomplete_comparison = compare(
        partial_result if file_format == "result" else save_cameras(posed_cameras, file_format),
        reference,
    )
    assert incomplete_comparison.poses_compared == len(posed_cameras)
    keys = ["rot_err", "trans_err", "trans_err_normalised"]
    for key in keys + ["ate", "rpe_translation"] * (file_format == "result"):
        assert getattr(incomplete_comparison, key) >= getattr(complete_comparison, key), key


@pytest.mark.parametrize("unit_norm", [False, True])
def test_unposed_frames_do_not_reduce_trajectory_errors(unit_norm):
    reference = {camera.index: camera.cam_from_world for camera in CAMERAS}
    drifting_cameras = [
        replace(
            camera,
            cam_from_world=Rigid(translation=np.eye(3)[1] * camera.index**3 / 5e3)
            @ camera.cam_from_world,
        )
        for camera in CAMERAS
    ]
    complete_errors = compute_trajectory_errors(
        align_trajectories(drifting_cameras, reference), unit_norm
    )
    incomplete_errors = compute_trajectory_errors(
        align_trajectories(drifting_cameras[:6], reference, range(6, 12)), unit_norm
    )
    assert incomplete_errors["poses_compared"] == 6
    assert all(
        incomplete_errors[key] > complete_errors[key]
        for key in ("ate", "ate_percent", "rpe_translation")
    )


def test_denser_reference_adds_no_unposed_frames(save_cameras):
    def save_sampled_path(sample_rate, sample_count):
        cameras = build_cameras(
            [(i / sample_rate, (i / sample_rate) ** 2, 0) for i in range(sample_count)]
        )
        return save_cameras(set_timestamps(cameras, lambda i: 1305031102 + i / sample_rate))

    comparison = compare(save_sampled_path(30, 30), save_sampled_path(100, 150))
    assert (comparison.poses_compared, comparison.notes) == (30, [])
    assert comparison.ate < 1e-4


def test_trimmed_result_has_no_unposed_frames(save_cameras):
    result = replace(build_result(CAMERAS[4:9]), report={"config": {"start": 0.12, "end": 0.3}})
    for reference in save_cameras(CAMERAS), save_cameras(CAMERAS, "json"), build_result(CAMERAS):
        comparison = compare(result, reference)
        assert (comparison.frames, comparison.poses_compared, comparison.notes) == (5, 5, [])
        assert comparison.rot_err < 1e-5


@pytest.mark.parametrize(
    ("camera_motion", "ball_size", "rotation_only"),
    [("slide", "none", False), ("pan", "none", True), ("fixed", "large", True)],
)
def test_video_matches_its_reference(
    tmp_path, save_cameras, capsys, camera_motion, ball_size, rotation_only
):
    cameras = generate_cameras(camera_motion, 0, frame_count=14)
    write_video(tmp_path / "a.mp4", render_clip(cameras, ball_size, 0), (320, 200), 8)
    assert (
        main(["compare", str(tmp_path / "a.mp4"), str(save_cameras(cameras, "txt")), "--json"]) == 0
    )
    comparison = json.loads(capsys.readouterr().out)
    assert (comparison["poses_compared"], comparison["rotation_only"]) == (14, rotation_only)
    assert comparison["rot_err_mean_degrees"] < 0.2
    assert comparison["trans_err_normalised"] < 0.1


def test_rejects_blank_frames(save_cameras):
    with raises_code("too_little_texture", match="nothing to track"):
        compare(np.zeros((12, 64, 64, 3), np.uint8), save_cameras(CAMERAS))
