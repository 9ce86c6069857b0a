"""Black bars and blurred fill are cropped, and dark scene content is not."""

import numpy as np
import pytest
from PIL import Image, ImageFilter, ImageOps

from videolifter.capture import open_frame_source
from videolifter.capture.bars import CropBox, CroppedFrameSource, detect_crop_box
from videolifter.formats.video import write_video


def add_black_bars(frames, rows=(0, 0), columns=(0, 0)):
    return np.pad(frames, ((0, 0), rows, columns, (0, 0)))


@pytest.mark.parametrize(("top", "left"), [(12, 0), (0, 70), (6, 10), (2, 0)])
def test_black_bars_are_cropped(tmp_path, small_frames, top, left):
    frames = add_black_bars(small_frames, (top, top), (left, left))
    write_video(tmp_path / "a.mp4", frames, frames.shape[2:0:-1], 24)
    frame_source = open_frame_source(tmp_path / "a.mp4")
    crop_box = detect_crop_box(frame_source)
    assert crop_box == (left, top, 96, 64)
    actual = [frame.pixels for frame in CroppedFrameSource(frame_source, crop_box).iter_frames()]
    luma_error = (actual - small_frames.astype(float)) @ (0.21, 0.72, 0.07)  # chroma is subsampled
    assert np.abs(luma_error).mean() < 5


def test_bar_detection_ignores_logo_and_fade_in(small_frames):
    frames = add_black_bars(small_frames, (20, 20))
    frames[:, 4:12, 4:20] = 255
    frames[0] = 0
    assert detect_crop_box(open_frame_source(frames)) == (0, 20, 96, 64)


def test_dark_scene_content_is_not_cropped(small_frames):
    y, x = np.mgrid[-32:32, -48:48] + 0.5
    black_background_frames = small_frames * (np.hypot(x, y) < 25)[..., None]
    dark_sky_frames = small_frames * (y > -15)[..., None]
    fade_in_frames = np.concatenate([0 * small_frames[:1], small_frames])
    for frames in (
        small_frames,
        black_background_frames,
        dark_sky_frames,
        fade_in_frames,
        0 * small_frames,
    ):
        assert detect_crop_box(open_frame_source(frames)) is None


def add_blurred_fill(frames, width):
    """Yield `frames` padded to `width` with blurred copies, as editors pad portrait video."""
    for pixels in frames:
        image = Image.fromarray(pixels)
        padded_image = ImageOps.fit(image, (width, image.height)).filter(
            ImageFilter.GaussianBlur(8)
        )
        padded_image.paste(image, ((width - image.width) // 2, 0))
        yield np.asarray(padded_image)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_blurred_fill_is_cropped(tmp_path, small_frames, is_transposed):
    frames = np.stack(list(add_blurred_fill(small_frames.swapaxes(1, 2), 172)))
    frames[0] = 0  # a fade from black
    frames[1:, 4:10, 6:20] = 255  # a logo
    frames = np.ascontiguousarray(frames.swapaxes(1, 2)) if is_transposed else frames
    write_video(tmp_path / "a.mp4", frames, frames.shape[2:0:-1], 24)
    expected = (0, 54, 96, 64) if is_transposed else (54, 0, 64, 96)
    assert detect_crop_box(open_frame_source(tmp_path / "a.mp4")) == expected


def test_blurred_fill_inside_black_bars_is_cropped(small_frames):
    frames = add_black_bars(np.stack(list(add_blurred_fill(small_frames, 200))), (10, 10))
    assert detect_crop_box(open_frame_source(frames)) == (52, 10, 96, 64)


def test_out_of_focus_background_is_not_fill(small_frames):
    blurred_frames = np.stack(
        [Image.fromarray(frame).filter(ImageFilter.GaussianBlur(4)) for frame in small_frames]
    )
    y, x = np.mgrid[-32:32, -48:48] + 0.5
    frames = np.where((np.hypot(x, y) < 25)[..., None], small_frames, blurred_frames)
    assert detect_crop_box(open_frame_source(frames)) is None


def test_static_content_is_not_cropped(small_frames):
    assert (
        detect_crop_box(open_frame_source(list(add_blurred_fill(small_frames[[0] * 6], 200))))
        is None
    )


def test_crop_and_resample_preserve_alpha(small_frames):
    rgba = np.concatenate([small_frames, np.full_like(small_frames[..., :1], 255)], -1)
    rgba[:, :, :40, 3] = 0
    frame = next(
        CroppedFrameSource(open_frame_source(rgba), CropBox(8, 0, 64, 64)).iter_frames((32, 32))
    )
    assert frame.alpha.shape == (32, 32)
    assert frame.alpha[:, :15].max() == 0 and frame.alpha[:, 17:].min() == 255
