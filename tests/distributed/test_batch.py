"""`track` on many clips, in processes on this machine."""

import fcntl
import json
import os
import shutil
import time
from dataclasses import replace
from functools import partial

import av
import pytest

from tests.assertions import raises_code
from videolifter import VideoLifterWarning, api, load
from videolifter.batch import tracking
from videolifter.batch.tracking import track_many
from videolifter.capture.clip_discovery import find_clips, is_clip_collection
from videolifter.cli import main
from videolifter.formats.cameras.realestate import read_realestate
from videolifter.progress import read_warnings
from videolifter.scene.reconstruction import UnposedFrame
from videolifter.support.processes import Outcome, run_in_processes


def parse_json_lines(text):
    return [json.loads(record) for record in text.splitlines()]


@pytest.fixture
def clip_directory(small_video, tmp_path):
    for name in "ab":
        (tmp_path / "clips" / name).mkdir(parents=True)
        shutil.copy(small_video, tmp_path / "clips" / name)
    (tmp_path / "clips" / "broken.mp4").write_text("not a video")
    return tmp_path / "clips"


@pytest.fixture
def attempted_clips(monkeypatch):
    """Run the jobs in this process, and list the directory and name of each attempted clip."""
    names = []

    def run_jobs_inline(jobs, worker_count, thread_count, timeout_seconds):
        for key, task in jobs:
            names.append("/".join(key[0].path.parts[-2:]))
            yield key, Outcome.from_call(task)

    monkeypatch.setattr(tracking, "run_in_processes", run_jobs_inline)
    return names


def test_command_writes_record_and_directory_per_clip(clip_directory, tmp_path, capsys):
    output_directory = tmp_path / "out"
    assert main(["track", str(clip_directory), "-o", str(output_directory), "--workers", "1"]) == 1
    first_record, second_record, failed_record = records = parse_json_lines(capsys.readouterr().out)
    assert first_record["clip"] == str(clip_directory / "a" / "room.mp4")
    stored_records = [record | {"clip": os.path.basename(record["clip"])} for record in records]
    assert stored_records == parse_json_lines((output_directory / "clips.jsonl").read_text())
    assert [record["status"] for record in records] == ["tracked", "tracked", "failed"]
    assert [record["error_code"] for record in records] == [None, None, "input_damaged"]
    assert "broken.mp4" in failed_record["error"] and first_record.keys() == failed_record.keys()
    assert first_record["folder"] != second_record["folder"]
    assert [first_record[key] for key in ("frames", "frames_posed", "metric")] == [10, 10, False]
    saved_cameras = load(output_directory / first_record["folder"]).cameras
    exported_cameras = read_realestate(
        output_directory / first_record["folder"] / "realestate10k.txt"
    )
    assert exported_cameras[-1].centre == pytest.approx(saved_cameras[-1].centre, abs=1e-6)


def test_batch_resumes_from_manifest(clip_directory, tmp_path, attempted_clips):
    output_directory = tmp_path / "out"
    initial_records = track_many(clip_directory, output_directory)
    manifest_path = output_directory / "clips.jsonl"
    tracked_line, truncated_line, failed_line = manifest_path.read_text().splitlines(keepends=True)
    manifest_path.write_text(failed_line + tracked_line + truncated_line[:40])
    attempted_clips.clear()
    assert track_many(clip_directory, output_directory)[0] == initial_records[0]
    assert attempted_clips == ["b/room.mp4", "clips/broken.mp4"]

    attempted_clips.clear()
    (clip_directory / "a" / "room.mp4").write_text("changed")
    assert [record["status"] for record in track_many(clip_directory, output_directory)] == [
        "failed",
        "tracked",
        "failed",
    ]
    assert attempted_clips == ["a/room.mp4", "clips/broken.mp4"]
    assert len(parse_json_lines(manifest_path.read_text())) == 3

    with raises_code("output_exists", match="whose seed is 0, not 1"):
        track_many(clip_directory, output_directory, seed=1)
    track_many(clip_directory / "broken.mp4", output_directory, seed=1, restart=True)
    assert len(parse_json_lines(manifest_path.read_text())) == 1


def test_invalid_arguments_fail_before_tracking(clip_directory, tmp_path, attempted_clips):
    output_directory = tmp_path / "out"
    for directory, options, message, code in (
        (
            output_directory,
            {"camera_distance": (0, 5, 1.0)},
            "is for a single clip",
            "invalid_argument",
        ),
        (
            output_directory,
            {"metric_depth": tmp_path},
            "2 clips are named room",
            "invalid_argument",
        ),
        (output_directory, {"workers": 0}, "at least 1", "invalid_argument"),
        (clip_directory / "a", {}, "not a VideoLifter result", "output_exists"),
    ):
        with raises_code(code, match=message):
            track_many(clip_directory, directory, **options)
    assert not output_directory.exists()
    output_directory.mkdir()
    with (output_directory / ".videolifter-lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with raises_code("output_locked"):
            track_many(clip_directory, output_directory)
    assert not attempted_clips


def test_finds_clips_in_directories_and_lists(tmp_path):
    file_names = (
        "v10.mp4",
        "v2.MOV",
        "cover.jpg",
        ".v.mp4",
        "f/1.png",
        "f/2.png",
        "deep/s/images/1.png",
    )
    for name in (*file_names, "out/film.mp4"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "deep" / "loop").symlink_to(tmp_path)
    expected_clips = [tmp_path / name for name in ("deep/s", "f", "v2.MOV", "v10.mp4")]
    assert find_clips([tmp_path, tmp_path / "f"], tmp_path / "out") == expected_clips
    list_path = tmp_path / "deep" / "list.txt"
    list_path.write_bytes(b"\xef\xbb\xbf../v2.MOV\r\n\r\nnot here.mp4\r\n")
    assert find_clips([list_path], tmp_path / "out") == [
        expected_clips[2],
        tmp_path / "deep/not here.mp4",
    ]
    assert is_clip_collection(tmp_path) and not any(map(is_clip_collection, expected_clips))


def test_crash_fails_only_its_job():
    jobs = enumerate([os.getpid, os.getpid, partial(os._exit, 7), os.getpid])
    outcomes = dict(run_in_processes(jobs, worker_count=1, thread_count=1))
    assert "died with status 7" in str(outcomes[2].error)
    assert outcomes[0].value == outcomes[1].value != outcomes[3].value
    assert outcomes[3].error is None


def test_other_commands_preserve_batch_consistency(
    clip_directory, attempted_clips, tmp_path, capsys
):
    output_directory, clip = tmp_path / "out", next((clip_directory / "a").iterdir())
    [record] = track_many([clip], output_directory)
    assert main(["track", str(clip), "-o", str(output_directory)]) == 1
    assert "many clips" in capsys.readouterr().err
    assert (
        main(
            ["scale", str(output_directory / record["folder"]), "--camera-distance", "0", "9", "7"]
        )
        == 0
    )
    first_camera, *_, last_camera = read_realestate(
        output_directory / record["folder"] / "realestate10k.txt"
    )
    assert sum((last_camera.centre - first_camera.centre) ** 2) == pytest.approx(7**2)


def test_video_thumbnails_are_not_a_clip(tmp_path):
    for name in ("a.mp4", "a.jpg", "b.mp4", "b.jpg"):
        (tmp_path / name).touch()
    assert find_clips([tmp_path], tmp_path / "out") == [tmp_path / "a.mp4", tmp_path / "b.mp4"]


@pytest.fixture(scope="module")
def tracked_clip(small_video):
    return api.track(small_video)


@pytest.fixture
def skip_tracking(monkeypatch, attempted_clips, tracked_clip):
    monkeypatch.setattr(api, "track", lambda source, *_, **__: replace(tracked_clip, source=source))


def test_truncated_video_fails(small_video, tmp_path, attempted_clips):
    clip = tmp_path / "download.mp4"
    options = {"movflags": "faststart"}
    with (
        av.open(small_video) as input_container,
        av.open(clip, "w", options=options) as output_container,
    ):
        stream = output_container.add_stream_from_template(input_container.streams.video[0])
        for packet in input_container.demux():
            if packet.size:
                packet.stream, last_packet_size = stream, packet.size
                output_container.mux(packet)
    os.truncate(clip, clip.stat().st_size - last_packet_size // 2)
    [record] = track_many([clip], tmp_path / "out")
    assert record["error_code"] == "input_damaged"
    assert record["status"] == "failed" and "truncated" in record["error"]


def test_truncated_result_is_tracked_again(small_video, tmp_path, attempted_clips, skip_tracking):
    [record] = track_many([small_video], tmp_path)
    os.truncate(tmp_path / record["folder"] / "sparse/0/points3D.bin", 100)
    [record] = track_many([small_video], tmp_path)
    assert (len(attempted_clips), record["status"]) == (2, "tracked")
    assert len(load(tmp_path / record["folder"]).cameras) == 10

    os.truncate(tmp_path / record["folder"] / "realestate10k.txt", 100)
    [record] = track_many([small_video], tmp_path)
    assert record["error_code"] == "output_exists"
    assert record["status"] == "failed" and "realestate10k.txt" in record["error"]


def test_scaled_clip_is_replaced_only_by_restart(clip_directory, tmp_path, skip_tracking):
    clip, output_directory = clip_directory / "a" / "room.mp4", tmp_path / "out"
    directory = output_directory / track_many([clip], output_directory)[0]["folder"]
    assert main(["scale", str(directory), "--camera-distance", "0", "9", "7"]) == 0
    os.utime(clip, (0, 0))
    assert track_many([clip], output_directory)[0]["status"] == "failed"
    assert load(directory).metric
    assert (
        main(["track", str(clip_directory / "a"), "-o", str(output_directory), "--overwrite"]) == 0
    )
    assert not load(directory).metric


def test_record_has_camera_file_warnings(
    small_video, tmp_path, attempted_clips, tracked_clip, monkeypatch
):
    intrinsics = replace(tracked_clip.cameras[0].intrinsics, k1=-0.2)
    cameras = [replace(camera, intrinsics=intrinsics) for camera in tracked_clip.cameras]
    unposed = [UnposedFrame(10, "frame_000010.jpg", 1.0, "too blurred")]
    reconstruction = replace(tracked_clip.path, cameras=cameras, unposed=unposed)
    monkeypatch.setattr(api, "track", lambda *_: replace(tracked_clip, path=reconstruction))
    expected_codes = ["frames_not_posed", "distortion_dropped"]
    for _ in range(2):  # the second call finds the clip done
        with pytest.warns(VideoLifterWarning) as issued_warnings:
            track_many([small_video], tmp_path)
        assert [warning.message.code for warning in issued_warnings] == expected_codes
        assert all(small_video.stem in str(warning.message) for warning in issued_warnings)
        [record] = parse_json_lines((tmp_path / "clips.jsonl").read_text())
        assert [note.code for note in read_warnings(record)] == expected_codes
        assert record["notes"] == [note["text"] for note in record["coded_notes"]]
    assert len(attempted_clips) == 1


def test_changed_code_is_not_resumed(small_video, tmp_path, skip_tracking, monkeypatch):
    track_many([small_video], tmp_path)
    monkeypatch.setattr(tracking, "digest_code", lambda: "other")
    with raises_code("output_exists", match="whose code_digest is"):
        track_many([small_video], tmp_path)


def test_hung_clip_times_out(small_video, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tracking._Clip, "create_task", lambda clip: partial(time.sleep, 600))
    assert main(["track", str(small_video), "-o", str(tmp_path), "--clip-timeout", "0.5"]) == 1
    [record] = parse_json_lines(capsys.readouterr().out)
    assert record["error_code"] == "timeout"
    assert record["status"] == "failed" and "timeout of 0.5 s" in record["error"]
    for invalid_timeout in (0, float("nan")):
        with raises_code("invalid_argument", match="clip_timeout must be"):
            track_many([small_video], tmp_path, clip_timeout=invalid_timeout)
