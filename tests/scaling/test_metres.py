import json
import subprocess
import sys

import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.assertions import raises_code
from videolifter import Config, TrackResult, load
from videolifter.capture import open_frame_source
from videolifter.cli import main
from videolifter.pipeline.extension import append_input
from videolifter.pipeline.scaling import (
    apply_scale_settings,
    check_scale_after_tracking,
    check_scale_before_tracking,
    scale,
)
from videolifter.pipeline.scaling.fitting import fit_l1_factor
from videolifter.pipeline.scaling.metres import scale_result
from videolifter.progress import Progress
from videolifter.scene.reconstruction import Observations, SparseReconstruction
from videolifter.synthetic import Room

INPUT_SCALE = 0.37


@pytest.fixture(scope="module")
def depths(small_cameras):
    return [Room().render(camera).depth for camera in small_cameras]


@pytest.fixture(scope="module")
def track_result(small_cameras, depths):
    """Return the synthetic room scaled by `INPUT_SCALE`, with 300 points per camera."""
    rng, points, observations = np.random.default_rng(0), [], []
    for camera, depth in zip(small_cameras, depths, strict=True):
        rows, columns = rng.integers(depth.shape, size=(300, 2)).T
        pixels = np.column_stack([columns, rows]) + 0.5
        points.append(camera.unproject(pixels, depth[rows, columns]))
        observations.append(Observations(300 * camera.index + np.arange(300), pixels))
    points = np.concatenate(points)
    reconstruction = SparseReconstruction(
        small_cameras, observations, np.ones(6), points, np.uint8(0 * points), []
    )
    return scale_result(TrackResult(reconstruction, {}), INPUT_SCALE)


def save_depth_maps(directory, depth_maps, suffix=".npy"):
    directory.mkdir(exist_ok=True)
    for index, depth_map in enumerate(depth_maps):
        (np.save if suffix == ".npy" else cv2.imwrite)(
            f"{directory}/frame_{index:06d}{suffix}", depth_map
        )
    return directory


def get_relative_factor(result):
    return result.report["scale"]["factor"] * INPUT_SCALE


def test_l1_factor_minimises_absolute_error():
    depths, metric_depths = np.random.default_rng(0).lognormal(size=(2, 201))
    expected = min(
        metric_depths / depths,
        key=lambda candidate: np.abs(candidate * depths - metric_depths).sum(),
    )
    assert fit_l1_factor(depths, metric_depths) == expected != np.median(metric_depths / depths)


@pytest.mark.parametrize(
    ("suffix", "dtype", "units_per_metre", "unit"),
    [(".npy", "f4", 1, None), (".png", "u2", 1000, 0.001), (".png", "u2", 5000, 0.0002)],
)
def test_factor_tolerates_noise_outliers_and_holes(
    track_result, depths, tmp_path, suffix, dtype, units_per_metre, unit
):
    rng = np.random.default_rng(1)
    depth_maps = depths * rng.normal(1, 0.05, np.shape(depths))
    depth_maps = np.where(
        rng.random(depth_maps.shape) < 0.2,
        depth_maps * rng.uniform(1, 10, depth_maps.shape),
        depth_maps,
    )
    depth_maps[:, :, :50] = 0
    save_depth_maps(tmp_path, (units_per_metre * depth_maps[:5]).astype(dtype), suffix)
    result = scale(track_result, metric_depth=tmp_path, metric_depth_unit=unit)
    assert get_relative_factor(result) == pytest.approx(1, rel=0.01)
    assert (result.metric, track_result.metric, result.report["scale"]["frames"]) == (
        True,
        False,
        5,
    )


def test_distant_points_do_not_bias_factor(track_result, depths, tmp_path):
    result_with_distant_points = scale_result(track_result, 1)
    result_with_distant_points.path.points[:3] = 1e5 * (
        result_with_distant_points.path.points[:3] - result_with_distant_points.cameras[0].centre
    )
    assert get_relative_factor(
        scale(result_with_distant_points, metric_depth=save_depth_maps(tmp_path, depths))
    ) == pytest.approx(1)


def test_disparity_maps_warn(track_result, depths, tmp_path):
    events = []
    scale(track_result, events.append, metric_depth=save_depth_maps(tmp_path, 1 / np.array(depths)))
    assert any("unreliable" in getattr(event, "text", "") for event in events)


def test_renamed_input_uses_own_maps(track_result, depths, tmp_path):
    duplicated_result = append_input(track_result, track_result)
    assert (
        scale(duplicated_result, metric_depth=save_depth_maps(tmp_path, depths)).report["scale"][
            "frames"
        ]
        == 6
    )
    save_depth_maps(tmp_path / "input2", depths)
    assert scale(duplicated_result, metric_depth=tmp_path).report["scale"]["frames"] == 12
    assert append_input(scale(track_result, metric_depth=tmp_path), track_result).metric


def test_scale_command_runs_without_torch(track_result, small_cameras, tmp_path):
    track_result.save(tmp_path)
    distance_metres = np.linalg.norm(small_cameras[1].centre - small_cameras[5].centre)
    assert main(["scale", str(tmp_path), "--camera-distance", "0", "2", "70"]) == 0
    script = (
        "import sys; from videolifter.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    )
    options = ["scale", tmp_path, "--camera-distance", "5", "1", str(distance_metres)]
    subprocess.run([sys.executable, "-c", script, *options], check=True)
    result = load(tmp_path)
    assert_allclose(
        [camera.centre for camera in result.cameras],
        [camera.centre for camera in small_cameras],
        atol=1e-9,
    )
    assert_allclose(result.path.points, track_result.path.points / INPUT_SCALE, atol=1e-9)
    assert get_relative_factor(result) == pytest.approx(1)
    assert json.loads((tmp_path / "report.json").read_text())["metric"] is True


def test_no_scale_setting_returns_same_result(track_result, small_frames):
    assert (
        apply_scale_settings(track_result, open_frame_source(small_frames), Config(), Progress())
        is track_result
    )


@pytest.mark.parametrize(
    ("depth_map", "message", "code"),
    [
        (np.full((64, 96), 200, "u1"), "8 bits", "invalid_depth"),
        (np.full((64, 96), 2500, "f4"), "metres or millimetres", "scale_undetermined"),
        (np.ones((96, 64)), "not the shape", "size_mismatch"),
    ],
)
def test_ambiguous_maps_are_rejected_before_tracking(
    small_frames, tmp_path, depth_map, message, code
):
    with raises_code(code, match=message):
        check_scale_before_tracking(
            Config(metric_depth=save_depth_maps(tmp_path, [depth_map])),
            open_frame_source(small_frames),
        )


def test_scale_errors_precede_training(track_result, small_frames, tmp_path):
    with raises_code("invalid_argument", match="frame 6"):
        check_scale_before_tracking(
            Config(camera_distance=(0, 6, 1)), open_frame_source(small_frames)
        )
    with raises_code("scale_undetermined", match="same position"):
        check_scale_after_tracking(
            Config(camera_distance=(0, 6, 1)), append_input(track_result, track_result)
        )
    with raises_code("invalid_depth", match="valid values at tracked points"):
        check_scale_after_tracking(
            Config(metric_depth=save_depth_maps(tmp_path, [np.zeros((64, 96))])), track_result
        )


def save_model(directory, estimation_type):
    """Save a tiny Depth Anything model that predicts a constant depth of 6 m."""
    transformers = pytest.importorskip("transformers")
    backbone = transformers.Dinov2Config(
        hidden_size=8, num_hidden_layers=4, num_attention_heads=1, image_size=28,
        out_indices=[1, 2, 3, 4], reshape_hidden_states=False,
    )  # fmt: skip
    config = transformers.DepthAnythingConfig(
        backbone_config=backbone, reassemble_hidden_size=8, neck_hidden_sizes=[4] * 4,
        fusion_hidden_size=4, head_hidden_size=4, depth_estimation_type=estimation_type,
        max_depth=12,
    )  # fmt: skip
    model = transformers.DepthAnythingForDepthEstimation(config)
    for parameter in model.head.conv3.parameters():
        parameter.data.zero_()
    model.save_pretrained(directory)
    processor = {"image_processor_type": "DPTImageProcessor", "size": {"height": 28, "width": 42}}
    (directory / "preprocessor_config.json").write_text(json.dumps(processor))
    return directory


def test_depth_model_matches_equivalent_maps(track_result, small_frames, tmp_path):
    config = Config(metric_model=save_model(tmp_path / "tiny", "metric"))
    with pytest.warns(UserWarning, match="is approximate"):
        result = apply_scale_settings(
            track_result, open_frame_source(small_frames), config, Progress()
        )
    expected = scale(
        track_result, metric_depth=save_depth_maps(tmp_path, np.full((6, 64, 96), 6.0))
    )
    assert get_relative_factor(result) == pytest.approx(get_relative_factor(expected))
    assert result.report["scale"]["metric_model"] == "tiny"


def test_non_metric_model_is_rejected_before_tracking(small_frames, tmp_path):
    relative_model_directory = save_model(tmp_path / "relative", "relative")
    for name, message in (
        (relative_model_directory, "not known to"),
        (tmp_path, "Cannot load"),
        ("./x", "neither"),
    ):
        with raises_code("invalid_model", match=message):
            check_scale_before_tracking(Config(metric_model=name), open_frame_source(small_frames))
