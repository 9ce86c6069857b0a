"""Image lists, invalid profiles, transparent frames, shifted numbers and containers' durations."""

import av
import numpy as np
import pytest
from PIL import Image, ImageCms

import videolifter
from tests.assertions import get_note_text, raises_code
from tests.capture.pairing.test_rule import format_names, make_image_listing, pair_names
from tests.capture.video.test_ffmpeg_reference import make_frame, write_frames
from videolifter.capture import open_frame_source
from videolifter.capture.pairing.files import pair_files
from videolifter.capture.sources import split_into_clips
from videolifter.capture.video.container import check_not_truncated


def write_images(directory, names, pixels, **options):
    paths = [directory / name for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path, **options)
    return paths


@pytest.mark.parametrize(
    ("last_name", "expected_names"),
    [
        ("2.png", ["0.png", "1.png", "2.png"]),
        ("0.png", ["directory1/0.png", "directory1/1.png", "directory2/0.png"]),
    ],
)
def test_image_list_omits_directory_names(tmp_path, small_frames, last_name, expected_names):
    names = ["ACME/day1/0.png", "ACME/day1/1.png", f"card/{last_name}"]
    listing = open_frame_source(write_images(tmp_path, names, small_frames[0])).list_frames()
    assert [frame.name for frame in listing.frames] == expected_names
    mask_paths = write_images(tmp_path / "masks", names, small_frames[0])
    actual = pair_files(tmp_path / "masks", listing, "mask", [".png"])
    assert actual == dict(zip(expected_names, mask_paths, strict=True))


def test_sidecars_in_a_list_are_ignored(tmp_path, small_frames):
    paths = write_images(tmp_path, format_names("IMG_{}.JPG", range(3)), small_frames[0])
    sidecar_paths = [tmp_path / "IMG_0.AAE", tmp_path / "IMG_1.JPG.xmp"]
    for path in sidecar_paths:
        path.write_text("<?xml version='1.0'?>")
    assert open_frame_source(sorted(paths + sidecar_paths)).count == 3
    assert split_into_clips(["a.MOV", "a.AAE", "b.MOV"]) == ["a.MOV", "b.MOV"]


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_invalid_icc_profile_emits_warning(tmp_path, small_frames, suffix):
    profile, notes = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), []
    write_images(tmp_path, [f"0.{suffix}"], small_frames[0])
    write_images(tmp_path, [f"{i}.{suffix}" for i in (1, 2)], small_frames[0], icc_profile=profile)
    open_frame_source(tmp_path, notes.append)
    assert notes == []
    write_images(tmp_path, [f"3.{suffix}"], small_frames[0], icc_profile=profile[:100])
    assert len(list(open_frame_source(tmp_path, notes.append).iter_frames())) == 4
    assert f"3.{suffix}" in get_note_text(notes, "colour_profile_ignored")


def test_transparent_frames_report_alpha_channel(small_frames):
    frames = np.pad(small_frames, [(0, 0)] * 3 + [(0, 1)])
    with raises_code("too_little_texture", match="alpha channel"):
        videolifter.track(frames)
    with videolifter.Lifter(device="cpu") as lifter:
        for frame in frames:
            lifter.add(frame)
        with raises_code("too_little_texture", match="alpha channel"):
            lifter.finish()


def test_one_based_entries_require_numbered_from():
    listing = make_image_listing(format_names("{:05d}.png", range(24)))
    names = format_names("{:05d}.npy", range(1, 17))
    with raises_code("pairing_failed", match="count from 1 while"):
        pair_names(listing, names)
    assert pair_names(listing, names, numbered_from=0) == dict(enumerate(names, 1))
    assert pair_names(listing, names, numbered_from=1) == dict(enumerate(names))


def write_video_with_longer_track(path, pixels):
    """Write 1 s of video, and 3 s of audio for ASF or of subtitles for Matroska."""
    with av.open(path, "w") as container:
        video = container.add_stream("mpeg4", 25, width=96, height=64)
        if path.suffix == ".wmv":
            audio = container.add_stream("wmav2", 8000, layout="mono", bit_rate=32000)
            samples = av.AudioFrame.from_ndarray(np.zeros((1, 24000), np.float32), "fltp", "mono")
            samples.sample_rate, samples.pts = 8000, 0
            packets = [*audio.encode(samples), *audio.encode()]
        else:
            subtitle_path = path.with_suffix(".srt")
            subtitle_path.write_text("1\n00:00:00,900 --> 00:00:03,000\nCaption\n\n")
            with av.open(subtitle_path) as subtitles:
                packets = [next(subtitles.demux())]
                packets[0].stream = container.add_stream_from_template(subtitles.streams[0])
        for index in range(25):
            frame = av.VideoFrame.from_ndarray(np.roll(pixels, 9 * index, 0), "rgb24")
            frame.pts = index
            packets += video.encode(frame)
        container.mux(sorted(packets, key=lambda packet: packet.pts * packet.time_base))


@pytest.mark.parametrize("name", ["a.mkv", "a.wmv"])
def test_longer_track_is_not_truncation(tmp_path, small_frames, name):
    path, notes = tmp_path / name, []
    write_video_with_longer_track(path, small_frames[0])
    check_not_truncated(path)
    assert len(list(open_frame_source(path, notes.append).iter_frames())) == 25 and notes == []


def test_truncation_is_detected_with_subtitles(tmp_path, small_frames):
    write_video_with_longer_track(path := tmp_path / "a.mkv", small_frames[0])
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with raises_code("input_damaged", match="truncated"):
        check_not_truncated(path)


@pytest.mark.parametrize("codec", ["libx264", "mpeg2video"])
def test_transport_stream_truncation_between_packets_is_detected(tmp_path, codec):
    noise = np.random.default_rng(0).integers(0, 256, (6, 128, 192, 3), np.uint8)
    path = write_frames(tmp_path / "a.ts", list(map(make_frame, noise)), codec)
    check_not_truncated(path)
    path.write_bytes(path.read_bytes()[: -6 * 188])
    with raises_code("input_damaged", match="truncated"):
        check_not_truncated(path)
    notes = []
    list(open_frame_source(path, notes.append).iter_frames())
    assert "truncated" in get_note_text(notes, "video_damaged")


def test_hevc_transport_stream_truncation_is_detected(tmp_path):
    noise = np.random.default_rng(0).integers(100, 164, (6, 128, 192, 3), np.uint8)
    path = write_frames(tmp_path / "a.ts", list(map(make_frame, noise)), "libx265")
    check_not_truncated(path)
    data = path.read_bytes()
    # The decoder accepts many truncated slices, so only some truncations are detectable.
    with raises_code("input_damaged", match="truncated"):
        for size in range(len(data), len(data) // 2, -188):
            path.write_bytes(data[:size])
            check_not_truncated(path)
