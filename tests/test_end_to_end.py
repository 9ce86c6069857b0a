"""From a video file to saved results, compared with the ray tracer's ground truth."""

import json
import subprocess
import sys

import av
import numpy as np
import pytest

import videolifter
from videolifter.cli import main
from videolifter.formats.project import PROJECT_FILE
from videolifter.formats.video import write_video
from videolifter.geometry import Camera, Intrinsics, Similarity, format_frame_name
from videolifter.scene.frame_selection import select_frames
from videolifter.synthetic import Room, arc, position_error

INTRINSICS = Intrinsics.centred(192, 144, focal=170)
CAMERAS = arc(INTRINSICS, 47, degrees=45)
INPUT_CAMERAS, NOVEL_CAMERAS = CAMERAS[::2], CAMERAS[1::2]
GPS_LOCATION = "+48.8577+002.2950/"


@pytest.fixture(scope="module")
def frames():
    return [Room().render(camera).colour for camera in INPUT_CAMERAS]


@pytest.fixture(scope="module")
def video_path(tmp_path_factory, frames):
    """Return the path of a video with a phone's GPS and device metadata."""
    output_directory = tmp_path_factory.mktemp("50% 日本語")
    write_video(output_directory / "plain.mp4", frames, (INTRINSICS.width, INTRINSICS.height), 24)
    with (
        av.open(output_directory / "plain.mp4") as source_container,
        av.open(output_directory / "walk.mov", "w") as tagged_container,
    ):
        tagged_container.metadata.update(location=GPS_LOCATION, make="Phonemaker")
        stream = tagged_container.add_stream_from_template(source_container.streams.video[0])
        for packet in source_container.demux():
            if packet.size:
                packet.stream = stream
                tagged_container.mux(packet)
    return output_directory / "walk.mov"


@pytest.fixture(scope="module")
def output_directory(video_path):
    output_directory = video_path.parent / "scene"
    assert (
        main(["reconstruct", str(video_path), "-o", str(output_directory), "--preset", "fast"]) == 0
    )
    return output_directory


def compute_psnr(image, reference):
    return 10 * np.log10(255**2 / np.square(image - reference.astype(float)).mean())


def test_cameras_match_ground_truth(output_directory):
    cameras = videolifter.load(output_directory).cameras
    assert [camera.name for camera in cameras] == [f"frame_{i:06d}.jpg" for i in range(24)]
    assert [camera.timestamp for camera in cameras] == pytest.approx(np.arange(24) / 24)
    assert cameras[0].intrinsics.fx == pytest.approx(INTRINSICS.fx, rel=0.03)
    assert position_error(cameras, INPUT_CAMERAS) < 0.01


def test_novel_views_match_ground_truth(output_directory):
    result = videolifter.load(output_directory)
    for index in (3, 11, 19):
        # Each pose is relative to the preceding frame, so that drift does not count twice.
        estimated_camera, reference_camera = result.cameras[index], INPUT_CAMERAS[index]
        centres = (
            np.array([camera.centre for camera in cameras])
            for cameras in (INPUT_CAMERAS, result.cameras)
        )
        relative_pose = (
            NOVEL_CAMERAS[index].cam_from_world @ reference_camera.cam_from_world.compute_inverse()
        )
        pose = (
            Similarity(Similarity.fit_to_points(*centres).scale).transform_pose(relative_pose)
            @ estimated_camera.cam_from_world
        )
        image = result.render(Camera(estimated_camera.intrinsics, pose))
        assert compute_psnr(image, Room().render(NOVEL_CAMERAS[index]).colour) > 24


def test_report_describes_run(output_directory):
    report = json.loads((output_directory / "report.json").read_text())
    assert report["config"]["preset"] == "fast"
    assert len(report["seconds"]) >= 2
    assert set(report["frames_used"]) <= {frame["index"] for frame in report["frames_posed"]}
    assert report["frames_not_posed"] == []


def test_result_omits_metadata_and_paths(video_path, output_directory):
    public_paths = [path for path in output_directory.rglob("*") if path.name != PROJECT_FILE]
    saved_bytes = b"".join(path.read_bytes() for path in public_paths if path.is_file())
    for metadata_value in (GPS_LOCATION, "Phonemaker"):
        assert metadata_value.encode() in video_path.read_bytes()
        assert metadata_value.encode() not in saved_bytes
    assert str(video_path.parent.parent).encode() not in saved_bytes
    assert video_path.name not in (output_directory / "report.json").read_text()
    assert videolifter.load(output_directory).source == video_path
    assert video_path.name not in (output_directory / "report.html").read_text()


def test_track_runs_without_torch(video_path, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "videolifter", "track", video_path]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "torch" not in process.stderr.split()
    assert process.stdout == "Saved to walk-cameras: 24 of 24 frames posed.\n"
    assert position_error(videolifter.load(tmp_path / "walk-cameras").cameras, INPUT_CAMERAS) < 0.01


def test_imported_poses_are_preserved_silently(output_directory, frames, capfd):
    expected_cameras = videolifter.load(output_directory).cameras
    result = videolifter.track(iter(frames), poses=output_directory)
    assert capfd.readouterr() == ("", "")
    assert len(result.path.points) > 100
    for actual_camera, expected_camera in zip(result.cameras, expected_cameras, strict=True):
        np.testing.assert_allclose(actual_camera.centre, expected_camera.centre, atol=1e-6)


def test_demo_saves_video_with_scene(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        "videolifter.diagnostics.demo._CAMERAS", arc(INTRINSICS.resized(128, 96), 12, degrees=24)
    )
    monkeypatch.chdir(tmp_path)
    assert main(["demo"]) == 0
    assert "12 of 12 frames posed" in capsys.readouterr().out
    result = videolifter.load("demo-scene")
    assert not (tmp_path / "demo-scene" / ".videolifter-work").exists()
    with av.open("demo-scene/demo.mp4") as container:
        first_frame = next(container.decode()).to_ndarray(format="rgb24")
    assert compute_psnr(result.render(result.cameras[0]), first_frame) > 24


def test_scene_is_upright_and_centred(output_directory):
    cameras = videolifter.load(output_directory).cameras
    for estimated_camera, reference_camera in zip(cameras, INPUT_CAMERAS, strict=True):
        # The room's y axis points down too, so both y axes agree in camera coordinates.
        assert (
            estimated_camera.cam_from_world.rotation[:, 1]
            @ reference_camera.cam_from_world.rotation[:, 1]
            > 0.998
        )
        pixel, depth = estimated_camera.project(np.zeros(3))
        assert np.abs(pixel - (INTRINSICS.cx, INTRINSICS.cy)).max() < 40
        assert 1.5 < depth < 2.5


def test_duplicate_frames_share_pose_and_train_once(frames):
    reconstruction = videolifter.track([frames[index // 3] for index in range(72)]).path
    assert (
        position_error(reconstruction.cameras, [INPUT_CAMERAS[index // 3] for index in range(72)])
        < 0.01
    )
    centres = np.reshape([camera.centre for camera in reconstruction.cameras], (24, 3, 3))
    assert np.ptp(centres, axis=1).max() < 0.005
    assert [index // 3 for index in select_frames(reconstruction, 300)] == list(range(24))


def test_crop_and_time_range_preserve_coordinates_and_names(frames, tmp_path):
    padded_frames = np.pad(frames, ((0, 0), (0, 0), (64, 64), (0, 0)))
    write_video(tmp_path / "a.mp4", padded_frames, (320, 144), 24)
    result = videolifter.lift(tmp_path / "a.mp4", preset="fast", start=0.25, end=0.875)
    assert [camera.name for camera in result.cameras] == [
        format_frame_name(i) for i in range(6, 21)
    ]
    camera, observations = result.cameras[7], result.path.observations[7]
    assert (camera.intrinsics.width, result.picture) == (320, (64, 0, 192, 144))
    assert camera.intrinsics.fx == pytest.approx(INTRINSICS.fx, rel=0.05)
    assert (
        np.median(
            np.abs(
                camera.project(result.path.points[observations.point_ids])[0] - observations.pixels
            )
        )
        < 1
    )
    assert compute_psnr(result.render(camera), padded_frames[13]) > 24

    result.save(tmp_path / "scene")
    retracked_result = videolifter.track(tmp_path / "a.mp4", poses=tmp_path / "scene", start=0.5)
    assert [camera.index for camera in retracked_result.cameras] == list(range(12, 21))
    assert retracked_result.cameras[1].intrinsics.cx == pytest.approx(camera.intrinsics.cx)
    np.testing.assert_allclose(retracked_result.cameras[1].centre, camera.centre, atol=1e-6)


def test_default_directory_rejects_different_input(video_path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "walk.mp4").write_bytes(video_path.with_name("plain.mp4").read_bytes())
    input_paths = video_path, video_path, "walk.mp4"
    assert [main(["track", "-q", str(path)]) for path in input_paths] == [0, 0, 1]
    assert "differs in: input" in capsys.readouterr().err
