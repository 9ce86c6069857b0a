import json
import subprocess
import sys
from functools import cache

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.assertions import raises_code
from videolifter import analyse_motion
from videolifter.cli import main
from videolifter.formats.video import write_video
from videolifter.motion import sampling
from videolifter.synthetic.motion_clips import generate_cameras, render_clip


@cache
def generate_clip(camera_motion, ball_size="none", seed=0):
    return render_clip(generate_cameras(camera_motion, seed)[6:19], ball_size, seed)


def shift_image(image, x_offset):
    warp_matrix = np.float32([[1, 0, x_offset], [0, 1, 0]])
    return cv2.warpAffine(image, warp_matrix, image.shape[1::-1], borderMode=cv2.BORDER_REFLECT)


@pytest.mark.parametrize(
    ("camera_motion", "ball_size", "seed", "expected_kind"),
    [
        ("fixed", "none", 0, "neither"),
        ("fixed", "none", 2, "neither"),
        ("fixed", "small", 2, "scene"),
        ("fixed", "large", 0, "scene"),
        ("pan", "none", 0, "camera"),
        ("zoom", "none", 2, "camera"),
        ("orbit", "none", 0, "camera"),
        ("forward", "none", 2, "camera"),
        ("pan", "small", 0, "both"),
        ("orbit", "small", 2, "both"),
    ],
)
def test_classifies_generated_clips(camera_motion, ball_size, seed, expected_kind):
    assert analyse_motion(generate_clip(camera_motion, ball_size, seed)).kind == expected_kind


@pytest.mark.parametrize(
    ("name", "expected_kind"), [("teddybear", "camera"), ("moving-people", "both")]
)
def test_classifies_real_clips(shared_data, name, expected_kind):
    assert analyse_motion(shared_data / "clips" / f"{name}.mp4").kind == expected_kind


def test_ignores_exposure_flicker():
    gains = np.random.default_rng(0).uniform(0.5, 1.6, (13, 1, 1, 3))
    assert (
        analyse_motion((generate_clip("fixed") * gains).clip(0, 255).astype(np.uint8)).kind
        == "neither"
    )


def test_ignores_black_bars_and_subtitles():
    frames = [np.pad(frame, ((40, 40), (0, 0), (0, 0))) for frame in generate_clip("pan")]
    for frame in frames:
        cv2.putText(frame, "Some words to read", (50, 225), 0, 0.65, (255, 255, 255), 2)
    assert analyse_motion(frames).kind == "camera"


def test_detects_slow_camera_drift():
    image = generate_clip("fixed")[0]
    assert analyse_motion([shift_image(image, 0.05 * i) for i in range(73)]).kind == "camera"


def test_detects_untextured_object_on_blank_background():
    frames = np.full((6, 100, 160, 3), 128, np.uint8)
    assert analyse_motion(frames).kind == "neither"
    for i, frame in enumerate(frames):
        frame[40:60, 20 + 8 * i : 40 + 8 * i] = 220
    assert analyse_motion(frames).kind == "scene"


@pytest.mark.parametrize(
    ("side_length", "message", "code"),
    [(128, "Too little", "too_little_overlap"), (32, "too small", "limit_exceeded")],
)
def test_rejects_untrackable_frames(side_length, message, code):
    frames = np.random.default_rng(0).integers(0, 256, (4, side_length, side_length, 3), np.uint8)
    with raises_code(code, match=message):
        analyse_motion(frames)


def test_spectrum_recovers_oscillation(tmp_path):
    frames = [
        shift_image(generate_clip("fixed")[0], 6.4 * np.sin(2 * np.pi * 3 * i / 24))
        for i in range(25)
    ]
    write_video(tmp_path / "sway.mp4", frames, (320, 200), 24)
    spectrum = analyse_motion(tmp_path / "sway.mp4").spectrum
    assert spectrum.unit == "Hz"
    assert spectrum.frequencies == pytest.approx(range(13))
    # 2% of the longer side, halved by the transform and again by averaging with the static axis.
    assert spectrum.amplitudes[3] == pytest.approx(0.5, rel=0.15)
    assert np.delete(spectrum.amplitudes, 3).max() < 0.1


@pytest.mark.parametrize("decoded_pixels", [0, 1e9])
def test_runs_span_long_video(tmp_path, monkeypatch, decoded_pixels):
    monkeypatch.setattr(sampling, "_MAX_DECODED_PIXELS", decoded_pixels)
    write_video(tmp_path / "long.mp4", np.full((1200, 32, 64, 3), 99, np.uint8), (64, 32), 60)
    runs = sampling.sample_runs(tmp_path / "long.mp4", print, 2, None)
    indices = np.array([[frame.index for frame in run] for run in runs])
    assert indices.shape == (6, 25)
    assert (np.diff(indices) == 2).all()
    assert (indices[0, 0], indices[-1, -1]) == (120, 1198)


def test_command_skips_torch_import_and_preserves_existing_plot(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "a.mp4", generate_clip("fixed", "small", 2), (320, 200), 24)
    program = (
        "import sys; from videolifter.cli import main; "
        "sys.exit(main(['motion', 'a.mp4', '--json']) or 'torch' in sys.modules)"
    )
    json_output = json.loads(subprocess.check_output([sys.executable, "-c", program]))
    plot_path = tmp_path / "a-motion.png"
    assert (json_output["kind"], json_output["plot"]) == ("scene", plot_path.name)
    assert np.array(Image.open(plot_path)).std() > 0

    plot_path.write_text("existing content")
    assert main(["motion", "a.mp4"]) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert main(["motion", "a.mp4", "-o", "a.mp4", "--overwrite"]) == 1
    assert main(["motion", "a.mp4", "--no-plot"]) == 0
    assert plot_path.read_text() == "existing content"
    assert main(["motion", "a.mp4", "--overwrite"]) == 0
    assert Image.open(plot_path).format == "PNG"
    assert sorted(path.name for path in tmp_path.iterdir()) == [plot_path.name, "a.mp4"]
