"""Each container, codec and display transform decodes to the source frames."""

import wave
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from tests.assertions import raises_code
from videolifter.capture import open_frame_source
from videolifter.capture.core import limits
from videolifter.capture.video import decoder
from videolifter.capture.video.tone_mapping import HLG, PQ, apply_tone_mapping
from videolifter.formats.video import write_video

# By H.273 code: the weights of red and blue in luma.
BT709, BT601, BT2020 = 1, 6, 9
LUMA = {BT709: (0.2126, 0.0722), BT601: (0.299, 0.114), BT2020: (0.2627, 0.0593)}


def encode_video(
    path,
    frames,
    codec="libx264",
    pix_fmt="yuv444p",
    pts_values=None,
    configure_stream=None,
    **options,
):
    with av.open(f"file:{path}", "w", options=options) as container:
        codec_options = {"crf": "4"} if codec.startswith("lib") else {}
        codec_options |= {"x265-params": "log-level=none"} if codec == "libx265" else {}
        stream = container.add_stream(codec, 10, codec_options)
        frames = [
            frame
            if isinstance(frame, av.VideoFrame)
            else av.VideoFrame.from_ndarray(np.array(frame), "rgb24")
            for frame in frames
        ]
        context = stream.codec_context
        context.width, context.height, context.pix_fmt = frames[0].width, frames[0].height, pix_fmt
        if configure_stream:
            configure_stream(stream)
        for frame, pts in zip(frames, pts_values or range(len(frames)), strict=True):
            frame.pts, frame.time_base = pts, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def encode_yuv(path, signal, matrix, full_range, transfer):
    """Write 10-bit video from R'G'B' in [0, 1], converted independently of FFmpeg."""
    red, blue = LUMA[matrix]
    luma = signal @ (red, 1 - red - blue, blue)
    cb, cr = (signal[..., 2] - luma) / (2 - 2 * blue), (signal[..., 0] - luma) / (2 - 2 * red)
    black, luma_range, chroma = (0, 1023, 1023) if full_range else (64, 876, 896)
    planes = np.stack([black + luma_range * luma, 512 + chroma * cb, 512 + chroma * cr], 1)
    frames = [av.VideoFrame(planes.shape[3], planes.shape[2], "yuv444p10le") for _ in planes]
    for frame, values in zip(frames, np.rint(planes).astype("<u2"), strict=True):
        for plane, value in zip(frame.planes, values, strict=True):
            plane.update(np.pad(value, ((0, 0), (0, plane.line_size // 2 - plane.width))))

    def set_colour_tags(stream):
        for target in (stream.codec_context, *frames):
            target.colorspace, target.color_range = matrix, 1 + full_range
            target.color_trc = transfer

    return encode_video(path, frames, "ffv1", "yuv444p10le", configure_stream=set_colour_tags)


def decode_video(path, **options):
    return np.stack([frame.pixels for frame in open_frame_source(path).iter_frames(**options)])


def compute_mean_error(actual, expected):
    assert actual.shape == expected.shape
    return np.abs(actual.astype(float) - expected).mean()


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt"),
    [
        ("a.mp4", "libx264", "yuv444p"),
        ("a.MOV", "libx265", "yuv444p10le"),
        ("a.mov", "prores_ks", "yuv444p10le"),
        ("av1.mkv", "libsvtav1", "yuv420p"),
        ("a.webm", "libvpx-vp9", "yuv444p"),
        ("a.mkv", "ffv1", "bgr0"),
        ("a.avi", "ffvhuff", "rgb24"),
        ("a.ts", "libx264", "yuv444p"),
        ("a.h264", "libx264", "yuv444p"),
        ("12:30 50%d 日本語.mp4", "libx264", "yuv444p"),
    ],
)
def test_containers_and_codecs(tmp_path, small_frames, name, codec, pix_fmt):
    path, notes = encode_video(tmp_path / name, small_frames, codec, pix_fmt), []
    frames = list(open_frame_source(path, notes.append).iter_frames())
    tolerance = 9 if pix_fmt == "yuv420p" else 4
    assert (
        compute_mean_error(np.stack([frame.pixels for frame in frames]), small_frames) < tolerance
    )
    assert [frame.name for frame in frames[:2]] == ["frame_000000.jpg", "frame_000001.jpg"]
    assert frames[0].timestamp == 0
    assert all(np.diff([frame.timestamp for frame in frames]) > 0)
    assert not notes


def test_audio_and_data_tracks_are_ignored(tmp_path, small_frames):
    reference, notes = encode_video(tmp_path / "clean.mp4", small_frames), []
    with av.open(reference) as source, av.open(tmp_path / "a.mov", "w") as container:
        audio_streams = [container.add_stream("pcm_s16le", 8000, layout="mono") for _ in range(2)]
        video_stream = container.add_stream_from_template(source.streams.video[0])
        video_stream.metadata["timecode"] = "01:00:00:00"  # which becomes a data track
        for audio_stream in audio_streams:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 16000), np.int16), layout="mono")
            silence.sample_rate = 8000
            container.mux(audio_stream.encode(silence))
        for packet in source.demux():
            if packet.size:
                packet.stream = video_stream
                container.mux(packet)
    with av.open(tmp_path / "a.mov") as container:
        assert [stream.type for stream in container.streams] == ["audio", "audio", "video", "data"]
    actual = [
        frame.pixels for frame in open_frame_source(tmp_path / "a.mov", notes.append).iter_frames()
    ]
    assert np.array_equal(actual, decode_video(reference))
    assert not notes


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi"])
@pytest.mark.parametrize("gop", ["open-gop=0", "open-gop=1"])
def test_time_range_matches_full_decode(tmp_path, small_frames, name, gop):
    def set_short_gop(stream):
        stream.codec_context.options = {
            "x264-params": f"keyint=8:scenecut=0:bframes=3:b-adapt=0:{gop}"
        }

    frames = [np.roll(small_frames[0], shift, 1) for shift in range(40)]
    path, notes = encode_video(tmp_path / name, frames, configure_stream=set_short_gop), []
    all_frames = list(open_frame_source(path).iter_frames())
    for start_index, stop_index in [(0, 9), (7, 12), (8, 17), (15, 18), (17, 33), (30, None)]:
        start, end = (
            all_frames[start_index].timestamp,
            stop_index and all_frames[stop_index].timestamp,
        )
        range_frames = list(open_frame_source(path, notes.append, start, end).iter_frames())
        for actual, expected in zip(range_frames, all_frames[start_index:stop_index], strict=True):
            assert (actual.index, actual.name) == (expected.index, expected.name)
            assert actual.timestamp == expected.timestamp
            assert np.array_equal(actual.pixels, expected.pixels)
        listing = open_frame_source(path, notes.append, start, end).list_frames()
        assert listing.selected_indices == range(40)[start_index:stop_index]
        assert [frame.timestamp for frame in listing.frames] == pytest.approx(
            [frame.timestamp for frame in all_frames]
        )
    assert not notes


def test_late_start_skips_decoding_and_frame_limit(tmp_path, small_frames, monkeypatch):
    path = encode_video(
        tmp_path / "a.mp4", np.concatenate([small_frames] * 10), "mjpeg", "yuvj420p"
    )
    decoded_frames, decode_packets = [], decoder._decode_packets
    monkeypatch.setattr(
        decoder,
        "_decode_packets",
        lambda *arguments: (
            decoded_frames.append(frame) or frame for frame in decode_packets(*arguments)
        ),
    )
    monkeypatch.setattr(limits, "MAX_FRAMES", 20)
    assert [frame.index for frame in open_frame_source(path, start=5.7).iter_frames()] == [
        57,
        58,
        59,
    ]
    assert len(decoded_frames) < 10
    with raises_code("too_few_frames", match=r"6\.0 s long.* from 9 s to its end, has no frames"):
        open_frame_source(path, start=9)


def test_written_video_preserves_colours(tmp_path):
    frames = np.ones((2, 32, 48, 3), np.uint8) * np.uint8([200, 40, 90])
    write_video(tmp_path / "a.mp4", frames, (48, 32), 24)
    assert compute_mean_error(decode_video(tmp_path / "a.mp4"), frames) < 1.5


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_display_matrix_is_applied_once(tmp_path, small_frames, quarter_turns, is_mirrored):
    stored_frames = np.rot90(
        small_frames[:, :, ::-1] if is_mirrored else small_frames, -quarter_turns, (1, 2)
    )
    path = encode_video(
        tmp_path / "a.mp4",
        stored_frames,
        configure_stream=lambda stream: stream.set_display_rotation(
            90 * quarter_turns, is_mirrored
        ),
    )
    assert open_frame_source(path).size == (96, 64)
    assert compute_mean_error(decode_video(path), small_frames) < 3
    half_size_frames = small_frames.reshape(-1, 32, 2, 48, 2, 3).mean((2, 4))
    assert compute_mean_error(decode_video(path, size=(48, 32)), half_size_frames) < 3


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize("matrix", [BT709, BT601])
def test_colour_range_and_matrix(tmp_path, small_frames, matrix, full_range):
    path = encode_yuv(tmp_path / "a.mkv", small_frames / 255, matrix, full_range, transfer=1)
    assert compute_mean_error(decode_video(path), small_frames) < 0.5


def encode_hdr_signal(nits, transfer):
    """Return BT.2100's encoding of BT.2020 display light."""
    if transfer == PQ:
        power = (nits / 10_000) ** (2610 / 16384)
        return ((3424 + 77216 * power) / (4096 + 76544 * power)) ** (2523 / 32)
    luminance = (nits / 1000 @ (0.2627, 0.6780, 0.0593))[..., None]
    scene_light = nits / 1000 * np.maximum(luminance, 1e-12) ** (-0.2 / 1.2)
    log_segment = 0.17883277 * np.log(np.maximum(12 * scene_light - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene_light <= 1 / 12, np.sqrt(3 * scene_light), log_segment)


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_hdr_preserves_sdr_colours(tmp_path, small_frames, transfer):
    reference = small_frames // 2 + 20
    linear = ((reference / 255 + 0.055) / 1.055) ** 2.4
    bt2020_from_bt709 = [
        [0.6274, 0.3293, 0.0433],
        [0.0691, 0.9195, 0.0114],
        [0.0164, 0.088, 0.8956],
    ]
    signal = encode_hdr_signal(300 * linear @ np.transpose(bt2020_from_bt709), transfer)
    path = encode_yuv(tmp_path / "a.mkv", signal, BT2020, False, transfer)
    assert compute_mean_error(decode_video(path), reference) < 1.5


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_hdr_highlights_remain_distinct(transfer):
    greys = np.array([[0, 100, 200, 400, 700, 1000]])[..., None] * np.ones(3)
    tone_mapped = apply_tone_mapping(
        np.uint16(encode_hdr_signal(greys, transfer).clip(0, 1) * 65535), transfer
    )
    assert all(np.diff(tone_mapped[0, :, 1].astype(int)) >= 3)


def test_non_square_pixels_are_resampled(tmp_path, small_frames):
    anamorphic_frames = [
        np.array(Image.fromarray(frame).resize((48, 64))) for frame in small_frames
    ]

    def set_pixel_aspect(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    assert (
        compute_mean_error(
            decode_video(
                encode_video(
                    tmp_path / "a.mp4", anamorphic_frames, configure_stream=set_pixel_aspect
                )
            ),
            small_frames,
        )
        < 10
    )


def test_variable_frame_rate_timestamps(tmp_path, small_frames):
    path = encode_video(tmp_path / "a.mkv", small_frames, pts_values=[5, 6, 7, 11, 12, 20])
    timestamps = [frame.timestamp for frame in open_frame_source(path).iter_frames()]
    assert timestamps == pytest.approx([0, 0.1, 0.2, 0.6, 0.7, 1.5])


def test_selected_indices_match_full_pass(tmp_path, small_frames):
    frame_source = open_frame_source(encode_video(tmp_path / "a.mp4", small_frames))
    all_frames, selected_frames = (
        list(frame_source.iter_frames()),
        list(frame_source.iter_frames(indices=np.array([4, 1, 99]))),
    )
    assert [frame.index for frame in selected_frames] == [1, 4]
    assert all(
        np.array_equal(frame.pixels, all_frames[frame.index].pixels) for frame in selected_frames
    )
    assert list(frame_source.iter_frames(indices=[])) == []


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_truncated_file_decodes_prefix_and_warns_once(tmp_path, small_frames, name):
    frames, notes = np.concatenate([small_frames] * 5), []
    muxer_options = {"movflags": "faststart"} if name == "a.mp4" else {}
    path = encode_video(tmp_path / name, frames, "ffv1", "yuv420p", **muxer_options)
    all_frames = decode_video(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    frame_source = open_frame_source(path, notes.append)
    for _ in range(2):
        actual = np.stack([frame.pixels for frame in frame_source.iter_frames()])
        assert 8 <= len(actual) <= 20
        assert np.array_equal(actual, all_frames[: len(actual)])
    assert len(notes) == 1
    assert notes[0].code == "video_damaged"


@pytest.mark.parametrize("name", ["list.m3u8", "list.mp4"])
@pytest.mark.parametrize(
    "text",
    [
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nreal.ts\n#EXT-X-ENDLIST\n",
        "ffconcat version 1.0\nfile real.ts\n",
    ],
)
def test_playlist_is_rejected(tmp_path, small_frames, name, text):
    encode_video(tmp_path / "real.ts", small_frames)
    (tmp_path / name).write_text(text)
    with raises_code("input_damaged", match="not a video"):
        open_frame_source(tmp_path / name)


def test_url_is_rejected(tmp_path, small_frames):
    with raises_code("input_not_found", match="Only local files"):
        open_frame_source(encode_video(tmp_path / "a.mp4", small_frames).as_uri())


def test_audio_only_file_is_rejected(tmp_path):
    with wave.open(str(tmp_path / "a.wav"), "wb") as audio_stream:
        audio_stream.setparams((1, 2, 8000, 0, "NONE", ""))
        audio_stream.writeframes(bytes(8000))
    with raises_code("input_damaged", match="not a video"):
        open_frame_source(tmp_path / "a.wav")


@pytest.mark.parametrize(("limit", "value"), [("MAX_FRAMES", 5), ("MAX_PIXELS", 6000)])
@pytest.mark.parametrize("name", ["a.mp4", "a.h264"])
def test_limits_are_enforced(tmp_path, small_frames, monkeypatch, name, limit, value):
    monkeypatch.setattr(limits, limit, value)
    with raises_code("limit_exceeded", match="limit"):
        decode_video(encode_video(tmp_path / name, small_frames))


@pytest.mark.parametrize(
    ("name", "size", "has_sky"),
    [
        ("hlg-rotated.MOV", (720, 1280), True),
        ("hdr10-vfr.mp4", (1920, 1080), True),
        ("portrait-4k60.mp4", (2160, 3840), False),
    ],
)
def test_phone_clips_are_upright_and_unclipped(shared_data, name, size, has_sky):
    frame_source = open_frame_source(shared_data / "clips" / name)
    pixels = next(frame_source.iter_frames((size[0] // 10, size[1] // 10))).pixels
    assert frame_source.size == size
    assert (pixels == 255).mean() < 0.01
    assert not has_sky or pixels[:20].mean() > 1.5 * pixels[-20:].mean()


def test_non_utf8_tags_are_ignored(tmp_path, small_frames):
    path = encode_video(
        tmp_path / "a.avi",
        small_frames,
        configure_stream=lambda stream: stream.metadata.update(title="Cafe"),
    )
    reference = decode_video(path)
    assert b"Cafe" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Cafe", "Café".encode("latin-1")))
    assert compute_mean_error(decode_video(path), reference) == 0
