"""Compares decoded video with FFmpeg's filters and with the source frames."""

import struct
from fractions import Fraction
from itertools import product

import av
import numpy as np
import pytest
from PIL import Image, ImageFilter

from tests.assertions import raises_code
from videolifter.capture import open_frame_source
from videolifter.capture.core import limits
from videolifter.capture.video import decoder
from videolifter.capture.video.container import TruncatedVideoError, check_not_truncated
from videolifter.capture.video.tone_mapping import HLG, PQ, apply_tone_mapping

BT709, UNSPECIFIED, BT601, YCGCO, BT2020, DISPLAY_P3, LINEAR = 1, 2, 6, 8, 9, 12, 8
LIMITED_RANGE, FULL_RANGE = 1, 2
MATRIX_NAMES = {BT709: "bt709", BT601: "smpte170m", BT2020: "bt2020nc"}


def apply_filters(frame, *filters):
    graph = av.filter.Graph()
    graph.threads = 1
    nodes = [graph.add(*description.split("=", 1)) for description in filters]
    source = graph.add_buffer(frame, time_base=Fraction(1, 25))
    graph.link_nodes(source, *nodes, graph.add("buffersink")).configure()
    graph.vpush(frame)
    return graph.vpull()


def make_frame(pixels, pixel_format="yuv420p", matrix=BT601, color_range=LIMITED_RANGE):
    frame = av.VideoFrame.from_ndarray(np.array(pixels), {3: "rgb24", 4: "rgba"}[pixels.shape[2]])
    scale = f"scale=out_color_matrix={MATRIX_NAMES[matrix]}:out_range={color_range}"
    return apply_filters(frame, scale, f"format={pixel_format}")


def write_frames(path, frames, codec="ffv1", options=None, rotation=0, **tags):
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 25, options or {})
        context = stream.codec_context
        context.width, context.height = frames[0].width, frames[0].height
        context.pix_fmt, context.thread_count = frames[0].format.name, 1
        tags = {"colorspace": frames[0].colorspace, "color_range": frames[0].color_range} | tags
        for target, (name, value) in product([context, *frames], tags.items()):
            setattr(target, name, value)
        if rotation:
            stream.set_display_rotation(rotation)
        for index, frame in enumerate(frames):
            frame.pts, frame.time_base = index, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def read_pixels(path, size=None, **time_range):
    return np.stack(
        [frame.pixels for frame in open_frame_source(path, **time_range).iter_frames(size)]
    )


def compute_mean_error(actual, expected):
    assert actual.shape == expected.shape
    return np.abs(actual.astype(float) - expected).mean()


@pytest.fixture(scope="module")
def smooth_image(small_frames):
    """Return a blurred frame, which is insensitive to the choice of chroma filter."""
    return np.asarray(Image.fromarray(small_frames[0]).filter(ImageFilter.GaussianBlur(2)))


@pytest.mark.parametrize("transfer", [BT709, HLG, PQ])
@pytest.mark.parametrize(
    "pixel_format", ["yuv420p", "yuv422p", "yuv420p10le", "yuv422p10le", "yuv444p12le"]
)
def test_decoding_matches_ffmpeg(tmp_path, smooth_image, pixel_format, transfer):
    for color_range, matrix, rotation in product((1, 2), MATRIX_NAMES, (0, 90)):
        frames = [make_frame(smooth_image, pixel_format, matrix, color_range) for _ in range(2)]
        path = write_frames(tmp_path / "a.mkv", frames, rotation=rotation, color_trc=transfer)
        frame_source = open_frame_source(path)
        width, height = frame_source.size
        for size in (width, height), (width // 2, height), (width // 2, height // 2):
            stored_width, stored_height = size[::-1] if rotation else size
            signal = apply_filters(
                frames[0],
                f"scale={stored_width}:{stored_height}:flags=area+accurate_rnd+full_chroma_int"
                f":in_color_matrix={MATRIX_NAMES[matrix]}:in_range={color_range}",
                "format=gbrp16le",
                "transpose=cclock" if rotation else "null",
            ).to_ndarray()
            expected = signal / 257 if transfer == BT709 else apply_tone_mapping(signal, transfer)
            error = compute_mean_error(next(frame_source.iter_frames(size)).pixels, expected)
            assert error < 1, (color_range, matrix, rotation, size)


def test_iphone_hlg_at_full_size(shared_data):
    frame = next(open_frame_source(shared_data / "clips" / "hlg-rotated.MOV").iter_frames())
    assert frame.pixels.mean((0, 1)) == pytest.approx((156, 170, 170), abs=1)


@pytest.mark.parametrize(
    ("size", "matrix"),
    [((1280, 536), BT709), ((720, 1280), BT709), ((720, 576), BT601), ((480, 854), BT601)],
)
def test_untagged_matrix_follows_frame_size(tmp_path, size, matrix):
    pixels = np.full((size[1], size[0], 3), (40, 200, 60), np.uint8)
    frames = [make_frame(pixels, matrix=matrix) for _ in range(2)]
    path = write_frames(tmp_path / "a.mkv", frames, colorspace=UNSPECIFIED)
    assert compute_mean_error(read_pixels(path, (32, 32)), np.stack([pixels[:32, :32]] * 2)) < 1.5


@pytest.mark.parametrize(
    ("primaries", "transfer", "from_bt709"),
    [
        (DISPLAY_P3, BT709, [[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]]),
        (BT2020, BT709, [[0.627, 0.329, 0.044], [0.069, 0.92, 0.011], [0.016, 0.088, 0.896]]),
        (BT709, LINEAR, np.eye(3)),
    ],
)
@pytest.mark.parametrize("pixel_format", ["yuv444p10le", "gbrp10le"])
def test_primaries_are_converted_to_srgb(
    tmp_path, small_frames, primaries, transfer, from_bt709, pixel_format
):
    expected = small_frames[:2, :63, :95] // 4 * 3 + 60  # odd sides, and above sRGB's linear toe
    linear = ((expected / 255 + 0.055) / 1.055) ** 2.4 @ np.transpose(from_bt709)
    signal = linear if transfer == LINEAR else 1.055 * linear ** (1 / 2.4) - 0.055
    frames = [
        make_frame(np.uint8(np.rint(255 * frame_signal)), pixel_format, BT709, 2)
        for frame_signal in signal
    ]
    path = write_frames(tmp_path / "a.mkv", frames, color_primaries=primaries, color_trc=transfer)
    assert compute_mean_error(read_pixels(path), expected) < 1


@pytest.mark.parametrize("color_range", [LIMITED_RANGE, FULL_RANGE])
def test_ycgco_matrix(tmp_path, small_frames, color_range):
    matrix = np.array([[1, 2, 1], [-1, 2, -1], [2, 0, -2]]) / 4
    black, gain = (16, 219 / 255) if color_range == LIMITED_RANGE else (0, 1)
    planes = np.rint(small_frames @ matrix.T * gain + (black, 128, 128)).clip(0, 255)
    frames = [
        av.VideoFrame.from_ndarray(np.uint8(frame_planes).transpose(2, 0, 1), "yuv444p")
        for frame_planes in planes
    ]
    path = write_frames(tmp_path / "a.mkv", frames, colorspace=YCGCO, color_range=color_range)
    assert compute_mean_error(read_pixels(path), small_frames) < 1


def test_unsupported_matrix_is_reported(tmp_path, small_frames):
    path = write_frames(tmp_path / "a.mkv", list(map(make_frame, small_frames)), colorspace=14)
    with raises_code("unsupported_format", match="colour matrix 14"):
        read_pixels(path)


@pytest.mark.parametrize("field_order", ["tff", "bff"])
def test_interlaced_video_shows_first_field(tmp_path, smooth_image, field_order):
    fields = np.stack([np.roll(smooth_image, 5 * step, 1) for step in range(16)])
    interlaced, second_field_rows = fields[::2].copy(), slice(field_order == "tff", None, 2)
    interlaced[:, second_field_rows] = fields[1::2, second_field_rows]
    frames = [
        apply_filters(make_frame(pixels, "yuv422p"), f"setfield={field_order}")
        for pixels in interlaced
    ]
    path = write_frames(tmp_path / "a.mts", frames, "libx264", {"crf": "4", "flags": "+ildct+ilme"})
    decoded_frames = list(open_frame_source(path).iter_frames())
    assert [frame.timestamp for frame in decoded_frames] == pytest.approx(np.arange(8) / 25)
    error = compute_mean_error(np.stack([frame.pixels for frame in decoded_frames]), fields[::2])
    assert error < 0.3 * compute_mean_error(interlaced, fields[::2])
    assert [frame.index for frame in open_frame_source(path, start=0.2).iter_frames()] == [5, 6, 7]


def test_progressive_frames_flagged_interlaced_are_unchanged(tmp_path, small_frames):
    expected = np.stack([np.roll(small_frames[0], 2 * step, 1) for step in range(6)])
    frames = [apply_filters(make_frame(pixels, "yuv444p"), "setfield=tff") for pixels in expected]
    path = write_frames(tmp_path / "a.mkv", frames, options={"field_order": "tt"})
    with av.open(path) as container:
        assert next(container.decode()).interlaced_frame
    assert (
        compute_mean_error(read_pixels(path)[1:], expected[1:]) < 1
    )  # `idet` needs a preceding frame


@pytest.mark.parametrize("rotation", [0, 90])
def test_clean_aperture_is_cropped(tmp_path, small_frames, rotation):
    frames = [make_frame(pixels, "yuv444p") for pixels in small_frames]
    path = write_frames(tmp_path / "a.mov", frames, "libx264", {"qp": "0"}, rotation)
    # The `clap` box is inserted into the sample description, so each enclosing box grows.
    data = bytearray(path.read_bytes())
    clap = struct.pack(">I4s8i", 40, b"clap", 80, 1, 50, 1, 2, 1, -3, 1)
    offset = data.rindex(b"moov") - 4
    for name in b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1":
        offset = data.index(name, offset) - 4
        (box_size,) = struct.unpack_from(">I", data, offset)
        struct.pack_into(">I", data, offset, box_size + len(clap))
    offset = data.index(b"avcC", offset) - 4
    path.write_bytes(data[:offset] + clap + data[offset:])
    expected = np.rot90(small_frames[:, 4:54, 10:90], rotation // 90, (1, 2))
    assert compute_mean_error(read_pixels(path), expected) < 1


def concatenate_recordings(directory, *recordings):
    paths = [
        write_frames(directory / f"{index}.h264", list(map(make_frame, frames)), "libx264")
        for index, frames in enumerate(recordings)
    ]
    (directory / "joined.h264").write_bytes(b"".join(path.read_bytes() for path in paths))
    return directory / "joined.h264"


def test_resolution_change_is_rescaled(tmp_path, small_frames):
    path = concatenate_recordings(tmp_path, small_frames, small_frames.repeat(2, 1).repeat(2, 2))
    assert compute_mean_error(read_pixels(path)[6:], small_frames) < 9


def test_aspect_ratio_change_is_rejected_but_ranges_decode(tmp_path, small_frames):
    path = concatenate_recordings(tmp_path, small_frames, np.rot90(small_frames, 1, (1, 2)))
    with raises_code("size_mismatch", match=r"96x64 to 64x96.* --end 0\.240 or --start 0\.240"):
        read_pixels(path)
    assert read_pixels(path, end=0.24).shape == (6, 64, 96, 3)
    assert read_pixels(path, start=0.24).shape == (6, 96, 64, 3)


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format"),
    [
        ("a.mov", "prores_ks", "yuva444p10le"),
        ("a.mov", "qtrle", "argb"),
        ("a.webm", "libvpx-vp9", "yuva420p"),
    ],
)
def test_video_alpha(tmp_path, small_frames, name, codec, pixel_format):
    rgba = np.concatenate([small_frames, np.full_like(small_frames[..., :1], 255)], -1)
    rgba[:, :, :32, 3] = 0
    path = write_frames(
        tmp_path / name, [make_frame(pixels, pixel_format) for pixels in rgba], codec
    )
    frames = list(open_frame_source(path).iter_frames((48, 32)))
    assert [frame.timestamp for frame in frames] == pytest.approx(np.arange(6) / 25)
    for frame in frames:
        assert frame.alpha[:, :14].max() <= 2 and frame.alpha[:, 18:].min() >= 253
        assert frame.pixels[:, :14].max() <= 2 and frame.pixels[:, 18:].mean() > 50


@pytest.mark.parametrize("name", ["a.mkv", "a.ts", "a.h264"])
def test_frame_limit_is_checked_before_decoding(tmp_path, small_frames, monkeypatch, name):
    path = write_frames(tmp_path / name, list(map(make_frame, small_frames)), "libx264")
    monkeypatch.setattr(limits, "MAX_FRAMES", 5)
    assert open_frame_source(path, end=0.2).count == 5
    monkeypatch.delattr(decoder, "_decode_packets")
    with raises_code("limit_exceeded", match="limit of 5 frames"):
        open_frame_source(path)


@pytest.mark.parametrize("name", ["a.mkv", "a.avi"])
def test_truncation_is_detected_without_decoding(tmp_path, small_frames, name):
    path = write_frames(tmp_path / name, [make_frame(small_frames[0]) for _ in range(50)])
    check_not_truncated(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    check_not_truncated(path, end=0.5)
    with pytest.raises(TruncatedVideoError, match=r"truncated.* of 2\.0 s"):
        check_not_truncated(path)


@pytest.mark.parametrize("name", ["a.ts", "a.m2ts"])
def test_truncated_transport_stream_is_detected(tmp_path, small_frames, name):
    path = write_frames(tmp_path / name, list(map(make_frame, small_frames)), "libx264")
    check_not_truncated(path)
    path.write_bytes(path.read_bytes()[:-1001])
    with pytest.raises(TruncatedVideoError, match="truncated"):
        check_not_truncated(path)


def test_longer_audio_is_not_truncation(tmp_path, small_frames):
    silent_path, notes = write_frames(tmp_path / "a.mkv", list(map(make_frame, small_frames))), []
    with av.open(silent_path) as source, av.open(tmp_path / "b.mkv", "w") as container:
        stream = container.add_stream_from_template(source.streams.video[0])
        audio_stream = container.add_stream("pcm_s16le", 8000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 24000), np.int16), layout="mono")
        silence.sample_rate, silence.pts = 8000, 0
        container.mux(audio_stream.encode(silence))
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                container.mux(packet)
    assert len(list(open_frame_source(tmp_path / "b.mkv", notes.append).iter_frames())) == 6
    assert not notes


def test_deleted_video_is_reported(tmp_path, small_frames):
    path = write_frames(tmp_path / "a.mkv", list(map(make_frame, small_frames)))
    frame_source = open_frame_source(path)
    path.unlink()
    with raises_code("input_not_found", match=r"a\.mkv no longer exists"):
        next(frame_source.iter_frames())
