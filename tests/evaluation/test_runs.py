"""End-to-end evaluations and benchmarks, on a small clip of the synthetic room."""

import json
import os
import secrets
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

import videolifter
from tests.assertions import raises_code
from videolifter.capture import Frame
from videolifter.cli import main
from videolifter.evaluation import benchmark, evaluate, suite, trial
from videolifter.evaluation.datasets.published import PUBLISHED_DATASETS
from videolifter.evaluation.localisation import FrameLocator
from videolifter.evaluation.protocols import PUBLISHED_PROTOCOL
from videolifter.evaluation.tables import compute_mean_scores, format_table
from videolifter.formats.cameras.tum import write_tum
from videolifter.geometry import Intrinsics, Rigid
from videolifter.support.processes import run_isolated
from videolifter.synthetic import Room, arc

REFERENCE_CAMERAS = arc(Intrinsics.centred(160, 120, focal=150, k1=-0.05), 22, degrees=45)
PRIVATE_NAME = "Zebulon"
FAST_OPTIONS = ["--preset", "fast", "--max-gaussians", "4000", "--no-lpips", "-q"]
SETTINGS = {"preset": "fast", "max_gaussians": 4000, "lpips": False}


@pytest.fixture(scope="module")
def dataset_root(tmp_path_factory):
    dataset_root = tmp_path_factory.mktemp(f"{PRIVATE_NAME} data")
    (dataset_root / "room" / "images").mkdir(parents=True)
    for camera in REFERENCE_CAMERAS:
        Image.fromarray(Room().render(camera).colour).save(
            dataset_root / "room" / "images" / f"{camera.index:03d}.png"
        )
    write_tum(dataset_root / "room" / "reference.tum", REFERENCE_CAMERAS)
    (dataset_root / "broken.mp4").write_text("not a video")
    return dataset_root


@pytest.fixture(scope="module")
def benchmark_directory(dataset_root, tmp_path_factory):
    directory = tmp_path_factory.mktemp("benchmark")
    assert (
        main(["benchmark", "folder", str(dataset_root), "-o", str(directory), *FAST_OPTIONS]) == 1
    )
    return directory


@pytest.fixture
def output_directory(benchmark_directory, tmp_path):
    return shutil.copytree(benchmark_directory, tmp_path / "out")


@pytest.fixture(scope="module")
def result(benchmark_directory):
    return videolifter.load(benchmark_directory / "room" / "scene")


@pytest.fixture
def lift_calls(monkeypatch, result):
    """Replace `lift` with a stub that returns the cached result and records its arguments."""
    calls = []

    def record_lift(frame_source, progress, **settings):
        calls.append((frame_source, settings))
        return replace(result, report=dict(result.report))

    monkeypatch.setattr(trial, "lift", record_lift)
    return calls


def test_benchmark_continues_after_failure(benchmark_directory, result):
    report = json.loads((benchmark_directory / "report.json").read_text())
    assert list(report["failed"]) == ["broken"] and report["mean"] == {}
    assert report["failed_codes"] == {"broken": "input_damaged"}
    scores = report["scenes"]["room"]
    assert scores["protocol"] == "standard"
    assert scores["psnr"] > 24 and scores["ssim"] > 0.8 and scores["ate_percent"] < 2
    assert 0.1 < scores["peak_memory_gb"] < 3
    assert {camera.index for camera in result.cameras} == set(range(22)) - {4, 12, 20}
    table = (benchmark_directory / "table.md").read_text()
    assert f"{scores['psnr']:.2f}" in table and "broken failed" in table and "paper" not in table
    with Image.open(benchmark_directory / "room" / "scores" / "withheld_000012.jpg") as image:
        assert image.size == (320, 120)


def test_benchmark_resumes(dataset_root, output_directory):
    result_paths = (
        output_directory / "room" / "scene" / "scene.ply",
        output_directory / "room" / "scores" / "report.json",
    )
    modification_times = [path.stat().st_mtime_ns for path in result_paths]
    initial_report = benchmark(
        "folder", dataset_root, output_directory, scenes=["room"], **SETTINGS
    )
    assert [path.stat().st_mtime_ns for path in result_paths] == modification_times

    shutil.rmtree(output_directory / "room" / "scores")
    resumed_report = benchmark(
        "folder", dataset_root, output_directory, scenes=["room"], **SETTINGS
    )
    assert result_paths[0].stat().st_mtime_ns == modification_times[0]
    assert resumed_report["mean"] == pytest.approx(initial_report["mean"], abs=0.02)


def test_benchmark_resumes_with_ray(dataset_root, output_directory):
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())  # Ray reads it only once
    initial_report = json.loads((output_directory / "report.json").read_text())
    shutil.rmtree(output_directory / "room" / "scores")
    resumed_report = benchmark("folder", dataset_root, output_directory, ray="local", **SETTINGS)
    means = [
        compute_mean_scores(report["scenes"].values())
        for report in (initial_report, resumed_report)
    ]
    assert means[1] == pytest.approx(means[0], abs=0.02)
    assert resumed_report["failed"] == initial_report["failed"]
    assert resumed_report["failed_codes"] == {"broken": "input_damaged"}
    assert (output_directory / "room" / "scores" / "withheld_000012.jpg").is_file()


def test_changed_frames_are_not_resumed(dataset_root, output_directory, tmp_path):
    modified_root = shutil.copytree(dataset_root, tmp_path / "changed")
    (modified_root / "room" / "images" / "007.png").write_text("corrupt")
    report = benchmark("folder", modified_root, output_directory, scenes=["room"], **SETTINGS)
    assert report["failed_codes"] == {"room": "input_damaged"}
    assert "007.png" in report["failed"]["room"] and not report["scenes"]


def test_resume_rejects_changed_settings(dataset_root, output_directory):
    with raises_code("output_exists", match="whose seed is 0, not 1"):
        benchmark("folder", dataset_root, output_directory, seed=1, **SETTINGS)
    report = benchmark(
        "folder",
        dataset_root,
        output_directory,
        scenes=["broken"],
        restart=True,
        seed=1,
        **SETTINGS,
    )
    assert not report["scenes"]


def test_resume_rejects_changed_code(dataset_root, output_directory, monkeypatch):
    monkeypatch.setattr(suite, "digest_code", lambda: "other")
    with raises_code("output_exists", match="whose code_digest is"):
        benchmark("folder", dataset_root, output_directory, **SETTINGS)


def test_benchmark_redacts_directory_names(dataset_root, benchmark_directory, tmp_path):
    benchmark(
        "folder", dataset_root, tmp_path, scenes=["broken"], masks=dataset_root / "room", **SETTINGS
    )
    for path in (*benchmark_directory.rglob("*"), *tmp_path.rglob("*")):
        if path.is_file() and not path.name.startswith("."):
            assert PRIVATE_NAME.encode() not in path.read_bytes(), path


def test_isolated_process_reports_crash():
    with raises_code("worker_failed", match="died with status 1"):
        run_isolated(sys.exit, print)
    with raises_code("unexpected_error", match="Unexpected TypeError"):
        run_isolated(len, print)


def test_evaluate_writes_reuses_and_overwrites_scores(dataset_root, lift_calls, tmp_path, capsys):
    arguments = [
        "evaluate",
        str(dataset_root / "room"),
        "-o",
        str(tmp_path),
        "--protocol",
        "published",
    ]
    assert main([*arguments, *FAST_OPTIONS]) == 0
    assert capsys.readouterr().out.startswith("Published protocol: PSNR")
    ((frame_source, _),) = lift_calls
    assert [frame.index for frame in frame_source.iter_frames(indices=range(3, 14))] == [
        3,
        *range(5, 12),
        13,
    ]
    scores = json.loads((tmp_path / "scores" / "report.json").read_text())
    assert [row["name"] for row in scores["withheld"]] == ["004.png", "012.png", "020.png"]
    assert scores["ate"] == pytest.approx(scores["ate_percent"] / 100 / 19**0.5)

    assert main([*arguments, *FAST_OPTIONS]) == 0
    assert capsys.readouterr().out.startswith("Published protocol: PSNR") and len(lift_calls) == 1
    with raises_code("output_exists", match="differs in: end, protocol"):
        evaluate(dataset_root / "room", tmp_path, end=15, **SETTINGS)
    assert json.loads((tmp_path / "scores" / "report.json").read_text()) == scores
    assert not any(
        b"room" in path.read_bytes()
        for path in tmp_path.rglob("report.*")
        if path.suffix == ".json"
    )

    evaluate(dataset_root / "room", tmp_path, end=15, overwrite=True, **SETTINGS)
    image_names = sorted(path.name for path in (tmp_path / "scores").glob("*.jpg"))
    assert image_names == ["withheld_000004.jpg", "withheld_000012.jpg"]


def test_scores_exclude_masked_pixels(dataset_root, lift_calls, tmp_path):
    (mask_directory := tmp_path / "masks").mkdir()
    for camera in REFERENCE_CAMERAS:
        mask = Image.new("L", (160, 120), 0 if camera.index == 20 else 255)
        mask.paste(0, (0, 0, 64, 120))
        mask.save(mask_directory / f"{camera.index:03d}.png")
    scores = evaluate(dataset_root / "room", tmp_path / "out", masks=mask_directory, **SETTINGS)
    assert [row["index"] for row in scores["withheld"]] == [4, 12] and scores["psnr"] > 24
    with Image.open(tmp_path / "out" / "scores" / "withheld_000012.jpg") as image:
        assert np.asarray(image)[:, :56].max() <= 2


def test_focal_length_scales_with_downscaled_frames(lift_calls, tmp_path):
    clip = trial.Clip("Family", np.zeros((6, 32, 3200, 3), np.uint8))
    trial.Trial(clip, PUBLISHED_PROTOCOL, tmp_path, {"focal": 3000}, None).reconstruct_scene()
    ((frame_source, settings),) = lift_calls
    assert settings["focal"] == 1500
    assert [(frame.index, frame.pixels.shape) for frame in frame_source.iter_frames()] == [
        (index, (16, 1600, 3)) for index in (0, 2, 4)
    ]


@pytest.mark.parametrize(
    ("options", "message", "code"),
    [
        ({"poses": "sparse/0"}, "setting poses is not allowed", "invalid_argument"),
        ({"protocol": "unknown"}, "standard or published", "invalid_argument"),
        ({"reference": "absent.tum"}, "absent.tum does not exist", "input_not_found"),
        ({"end": 4}, "only 4 frames", "too_few_frames"),
    ],
)
def test_validation_precedes_reconstruction(
    dataset_root, lift_calls, tmp_path, options, message, code
):
    with raises_code(code, match=message):
        evaluate(dataset_root / "room", tmp_path / "out", **options)
    assert not lift_calls and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("degrees", "neighbour_indices"), [(1.5, (11, 13)), (4, (2, 21)), (12, (5,))]
)
def test_locator_converges_across_wide_baseline(result, degrees, neighbour_indices):
    """Use a rendering as the frame, so that its pose in the scene is known exactly."""
    cameras = {camera.index: camera for camera in result.cameras}
    rotation = Rotation.from_rotvec(
        [0.3 * degrees, degrees, 0.5 * degrees], degrees=True
    ).as_matrix()
    expected = replace(cameras[11], cam_from_world=Rigid(rotation) @ cameras[11].cam_from_world)
    frame = Frame(12, "", 12.0, (0.85 * result.render(expected)).astype(np.uint8))
    actual = FrameLocator(result.gaussians, [cameras[i] for i in neighbour_indices]).locate_frame(
        frame
    )
    points = result.path.points[result.path.observations[10].point_ids]
    assert np.median(np.abs(actual.project(points)[0] - expected.project(points)[0])) < 0.05


def format_tanks_table(protocol, frame_counts):
    scores = {"protocol": protocol, "psnr": 30.0, "ate": 0.001}
    scenes = {name: scores | {"frames": frame_count} for name, frame_count in frame_counts.items()}
    report = {"dataset": "tanks", "protocol": protocol, "config": {"preset": "fast"}, "failed": {}}
    return format_table(report | {"scenes": scenes, "mean": compute_mean_scores(scenes.values())})


def test_published_scores_require_matching_clips():
    frame_counts = PUBLISHED_DATASETS["tanks"].frame_counts
    assert "| 31.59 / 0.93" in " ".join(format_tanks_table("published", frame_counts).split())
    assert "31.59" not in format_tanks_table("standard", frame_counts)
    mismatched_table = " ".join(
        format_tanks_table("published", frame_counts | {"Barn": 410}).split()
    )
    assert "33.21" in mismatched_table and "Barn has 410 frames" in mismatched_table
    assert "30.53" not in mismatched_table and "| 31.59" not in mismatched_table


@pytest.mark.parametrize("dataset", ["co3d", "tanks", "mipnerf360", "tanks-3dgs", "deep-blending"])
def test_published_scores_average_to_published_means(dataset):
    published_dataset = PUBLISHED_DATASETS[dataset]
    scene_scores = np.array(list(published_dataset.scenes.values()), float)  # a missing ATE is NaN
    expected_mean = np.array(next(iter(published_dataset.means.values())), float)
    tolerance = 0.0006 if published_dataset.protocol == "3dgs" else 0.006
    differences = np.nan_to_num(scene_scores.mean(0) - expected_mean)
    assert (np.abs(differences) <= (0.006, tolerance, tolerance, 0.0006)).all()
