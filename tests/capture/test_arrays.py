import numpy as np
import pytest
import torch
from PIL import Image

import videolifter
from tests.assertions import get_note_text, raises_code
from videolifter.capture import open_frame_source
from videolifter.capture.core import limits


def yield_reused_buffer(frames):
    buffer = np.empty_like(frames[0])
    for frame in frames:
        buffer[:] = frame
        yield buffer


CONVERTERS = {
    "stack": lambda frames: frames,
    "list": list,
    "generator": yield_reused_buffer,
    "float": lambda frames: frames / 255,
    "uint16": lambda frames: frames * np.uint16(257),
    "pil": lambda frames: map(Image.fromarray, frames),
    "torch": torch.tensor,
    "torch-channels-first": lambda frames: torch.tensor(
        frames.transpose(0, 3, 1, 2) / 255, requires_grad=True
    ),
}


@pytest.mark.parametrize("converter_name", CONVERTERS)
def test_input_types_yield_identical_frames(small_frames, converter_name):
    frame_source = open_frame_source(CONVERTERS[converter_name](small_frames))
    assert (frame_source.size, frame_source.count) == ((96, 64), 6)
    for _ in range(2):
        frames = list(frame_source.iter_frames())
        assert np.array_equal([frame.pixels for frame in frames], small_frames)
        frames[0].pixels[:] = 0
    (selected_frame,) = frame_source.iter_frames((48, 32), {4})
    assert (selected_frame.name, selected_frame.timestamp) == ("frame_000004.jpg", 4)
    assert (
        np.abs(selected_frame.pixels - small_frames[4].reshape(32, 2, 48, 2, 3).mean((1, 3))).mean()
        < 2
    )


@pytest.mark.parametrize(
    ("corrupt_frames", "message", "code"),
    [
        (lambda frames: frames * 1.0, "floats from 0 to 2", "invalid_argument"),
        (lambda frames: frames / 127.5 - 1, "floats from -0", "invalid_argument"),
        (lambda frames: frames * np.nan, "floats from nan", "invalid_argument"),
        (lambda frames: frames.astype(np.int64), "int64", "invalid_argument"),
        (lambda frames: frames[..., :2], r"shape \(64, 96, 2\)", "invalid_argument"),
        (lambda frames: frames[0], "single frame", "too_few_frames"),
        (lambda frames: iter(frames[:1]), "single frame", "too_few_frames"),
        (lambda frames: [], "no frames", "too_few_frames"),
        (lambda frames: frames[:, :8], "at least 16", "limit_exceeded"),
        (lambda frames: [*frames, frames[0, :40]], "Frame 6 is 96x40", "size_mismatch"),
        (lambda frames: [frames[0], None], "Frame 1 is None", "invalid_argument"),
        (lambda frames: ["a.png", frames[0]], "mix paths", "invalid_argument"),
        (lambda frames: 7, "type int", "invalid_argument"),
    ],
)
def test_invalid_input_is_rejected(small_frames, corrupt_frames, message, code):
    with raises_code(code, match=message):
        open_frame_source(corrupt_frames(small_frames))


def test_infinite_generator_stops_at_frame_limit(small_frames, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FRAMES", 10)
    with raises_code("limit_exceeded", match="limit of 10 frames"):
        open_frame_source(small_frames[0] for _ in iter(int, 1))


@pytest.mark.parametrize("container", [list, iter])
@pytest.mark.parametrize("bit_depth", [8, 10, 12])
def test_uint16_range_is_measured_over_all_frames(small_frames, container, bit_depth):
    expected, notes = small_frames.copy(), []
    expected[0] //= 8  # alone, this frame would suggest fewer bits
    frames = np.rint(expected / 255 * (2**bit_depth - 1)).astype(np.uint16)
    frame_source = open_frame_source(container(frames), notes.append)
    assert np.array_equal([frame.pixels for frame in frame_source.iter_frames()], expected)
    assert len(notes) == 1 and f"as {bit_depth}-bit" in get_note_text(notes, "bit_depth_guessed")


@pytest.mark.parametrize("container", [list, iter])
def test_alpha_is_per_frame(small_frames, container):
    alpha = np.full((64, 96), 255, np.uint8)
    opaque_rgba = np.dstack([small_frames[1], alpha])
    alpha[:10] = 0
    source = container([small_frames[0], opaque_rgba, np.dstack([small_frames[2], alpha])])
    rgb_frame, opaque_frame, transparent_frame = open_frame_source(source).iter_frames()
    assert rgb_frame.alpha is None and opaque_frame.alpha is None
    assert np.array_equal(transparent_frame.alpha, alpha)


def test_opencv_read_result_is_rejected(small_frames):
    with raises_code("invalid_argument", match=r"Frame 0 is a pair.*\(ok, frame\)"):
        videolifter.lift((True, frame) for frame in small_frames)
    with videolifter.Lifter(device="cpu") as lifter:
        for read_result in (True, small_frames[0]), (False, None):
            with raises_code("invalid_argument", match=r"\(ok, frame\)"):
                lifter.add(read_result)
        assert len(lifter) == 0
