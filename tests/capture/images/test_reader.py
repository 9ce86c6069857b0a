import os
import shutil
import struct
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from tests.assertions import raises_code
from videolifter.capture import open_frame_source


def write_images(directory, images, suffix=".png", **options):
    for index, source_image in enumerate(images):
        image = (
            source_image if isinstance(source_image, Image.Image) else Image.fromarray(source_image)
        )
        image.save(directory / f"{index}{suffix}", **options)
    return directory


def read_pixels(source, **options):
    return np.stack([frame.pixels for frame in open_frame_source(source).iter_frames(**options)])


def test_natural_order_ignores_unrelated_files(tmp_path, small_frames):
    directory = tmp_path / "50% of 写真"
    (directory / "thumbs.png").mkdir(parents=True)
    names = ["img1.png", "IMG2.PNG", "img9.bmp", "img10.tif", "img11.ppm", "img100.png"]
    for name, frame in zip(names, small_frames, strict=True):
        Image.fromarray(frame).save(directory / name)
    for unrelated_name in (".DS_Store", "._img1.png", "Thumbs.db", "notes.txt"):
        (directory / unrelated_name).write_text("unrelated")
    assert [frame.name for frame in open_frame_source(directory).iter_frames()] == names
    assert np.array_equal(read_pixels(directory), small_frames)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".webp"])
@pytest.mark.parametrize(("orientation", "quarter_turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_orientation(tmp_path, small_frames, suffix, orientation, quarter_turns):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    options = {".jpg": {"quality": 98, "subsampling": 0}, ".webp": {"lossless": True}}
    stored_frames = np.rot90(small_frames, quarter_turns, (1, 2))
    write_images(tmp_path, stored_frames, suffix, exif=exif, **options.get(suffix, {}))
    assert open_frame_source(tmp_path).size == (96, 64)
    assert np.abs(read_pixels(tmp_path) - small_frames.astype(int)).mean() < 2
    half_size_frames = small_frames.reshape(-1, 32, 2, 48, 2, 3).mean((2, 4))
    assert np.abs(read_pixels(tmp_path, size=(48, 32)) - half_size_frames).mean() < 4


def test_heic_rotation_is_applied_once(tmp_path):
    """The file stores these ramps rotated by 90°, with the rotation both in a box and in EXIF."""
    y, x = np.mgrid[:64, :96]
    ramps = np.stack([2 * x, 3 * y, 200 - x - y], -1)
    for name in ("IMG_1.HEIC", "IMG_2.heif"):
        shutil.copy(Path(__file__).with_name("sideways.heic"), tmp_path / name)
    assert open_frame_source(tmp_path).size == (96, 64)
    assert np.abs(read_pixels(tmp_path) - ramps).mean() < 2


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pgm"])
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)], ids=["8-bit", "16-bit"])
def test_greyscale_is_expanded_to_rgb(tmp_path, small_frames, scale, suffix):
    grey = small_frames[..., 1]
    assert np.array_equal(
        read_pixels(write_images(tmp_path, grey * scale, suffix)), np.stack([grey] * 3, -1)
    )


def test_transparency_is_premultiplied(tmp_path, small_frames):
    alpha = np.full_like(small_frames[..., :1], 255)
    alpha[:, :10] = 0
    actual = read_pixels(write_images(tmp_path, np.concatenate([small_frames, alpha], -1)))
    assert np.array_equal(actual, small_frames * (alpha // 255))
    assert np.array_equal(next(open_frame_source(tmp_path).iter_frames()).alpha, alpha[0, ..., 0])


def test_path_list_preserves_order_and_disambiguates_names(tmp_path, small_frames):
    for name, frames in (("a", small_frames[:1]), ("b", small_frames[1:2])):
        (tmp_path / name).mkdir()
        write_images(tmp_path / name, frames)
    paths = [tmp_path / "b" / "0.png", str(tmp_path / "a" / "0.png")]
    assert [frame.name for frame in open_frame_source(iter(paths)).iter_frames()] == [
        "directory1/0.png",
        "directory2/0.png",
    ]
    assert np.array_equal(read_pixels(paths), small_frames[1::-1])


def test_non_utf8_name_is_escaped(tmp_path, small_frames):
    write_images(tmp_path, small_frames[:2], os.fsdecode(b"\xe9.png"))
    assert next(open_frame_source(tmp_path).iter_frames()).name.encode() == b"0\\xe9.png"


def test_size_mismatch_reports_minority_size(tmp_path, small_frames):
    write_images(tmp_path, [small_frames[0, :50], *small_frames[1:]])
    with raises_code("size_mismatch", match=r"0\.png is 96x50, but other frames are 96x64"):
        open_frame_source(tmp_path)


@pytest.mark.parametrize("byte_count", [0, 20, 2000])
def test_corrupt_image_is_reported(tmp_path, small_frames, byte_count):
    path = write_images(tmp_path, small_frames) / "3.png"
    path.write_bytes(path.read_bytes()[:byte_count])
    with raises_code("input_damaged", match=r"3\.png cannot be read"):
        read_pixels(tmp_path)


def test_start_and_end_select_frames_by_index(tmp_path, small_frames):
    for index, frame in enumerate(small_frames):
        Image.fromarray(frame).save(tmp_path / f"{index}.png")
    Image.new("RGB", (20, 20)).save(tmp_path / "0.png")  # sizes outside the range are ignored
    for source in (tmp_path, small_frames, iter(small_frames)):
        frames = list(open_frame_source(source, start=2, end=5).iter_frames())
        assert [frame.index for frame in frames] == [2, 3, 4]
        assert np.array_equal([frame.pixels for frame in frames], small_frames[2:5])
    with raises_code("too_few_frames", match="from frame 5 to its end, has only a single"):
        open_frame_source(tmp_path, start=5)


@pytest.mark.parametrize(
    "stems",
    [
        ["0", "0.05", "0.1", "0.15", "0.2", "10.0"],
        ["t_9.95s", "t_10.0s", "t_10.033s", "t_10.1s"],
        ["1305031102.075304", "1305031102.175300", "1305031103.011214"],
        ["take1.8", "take1.9", "take1.10", "take1.11"],
    ],
)
def test_decimal_names_sort_by_value(tmp_path, small_frames, stems):
    for stem in stems:
        Image.fromarray(small_frames[0]).save(tmp_path / f"{stem}.png")
    assert [Path(frame.name).stem for frame in open_frame_source(tmp_path).iter_frames()] == stems


def make_display_p3_profile():
    """Return sRGB's profile, which has the same curves, with Display P3's colorants."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    colorants = {
        b"rXYZ": (0.51512, 0.24120, -0.00105),
        b"gXYZ": (0.29198, 0.69225, 0.04189),
        b"bXYZ": (0.15710, 0.06657, 0.78407),
    }
    for tag, xyz in colorants.items():
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 65536) for value in xyz))
    return bytes(profile)


# Display P3 values, and the same colours in sRGB.
P3_COLOURS = np.uint8([[234, 51, 35], [117, 251, 76], [128, 128, 128]])
SRGB_COLOURS = np.uint8([[255, 0, 0], [0, 255, 0], [128, 128, 128]])


@pytest.mark.parametrize(("suffix", "mode"), [(".jpg", "RGB"), (".png", "RGBA"), (".tif", "RGB")])
def test_icc_profile_is_converted_to_srgb(tmp_path, suffix, mode):
    images = [Image.new(mode, (16, 16), tuple(colour)) for colour in P3_COLOURS]
    write_images(tmp_path, images, suffix, icc_profile=make_display_p3_profile())
    assert np.abs(read_pixels(tmp_path)[:, 8, 8] - SRGB_COLOURS.astype(int)).max() <= 8


def test_heif_primaries_are_converted_to_srgb():
    images = [Image.new("RGB", (16, 16), tuple(colour)) for colour in P3_COLOURS]
    for image in images:
        image.info["nclx_profile"] = {"color_primaries": 12, "transfer_characteristics": 13}
    assert np.abs(read_pixels(images)[:, 8, 8] - SRGB_COLOURS.astype(int)).max() <= 8


def test_srgb_and_invalid_profiles_preserve_pixels(tmp_path, small_frames):
    for profile in ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), b"invalid":
        assert np.array_equal(
            read_pixels(write_images(tmp_path, small_frames, icc_profile=profile)), small_frames
        )


@pytest.mark.parametrize("suffix", [".tif", ".png"])
@pytest.mark.parametrize("channels", [[1], [0, 1, 2]], ids=["grey", "colour"])
@pytest.mark.parametrize("bit_depth", [12, 16])
def test_bit_depth_in_16_bit_files(tmp_path, small_frames, suffix, channels, bit_depth):
    expected, notes = small_frames[..., channels], []
    expected[0] //= 8  # alone, this frame would suggest fewer bits
    for index, pixels in enumerate(np.rint(expected / 255 * (2**bit_depth - 1)).astype(np.uint16)):
        cv2.imwrite(tmp_path / f"{index}{suffix}", pixels[..., ::-1])
    actual = np.stack(
        [frame.pixels for frame in open_frame_source(tmp_path, notes.append).iter_frames()]
    )
    assert (actual == expected).all()
    assert len(notes) == (bit_depth == 12)


@pytest.mark.parametrize(("suffix", "format_name"), [(".DNG", "raw"), (".exr", "OpenEXR")])
def test_unsupported_format_is_reported(tmp_path, small_frames, suffix, format_name):
    paths = [tmp_path / f"{index}{suffix}" for index in range(6)]
    for path in paths:
        path.write_bytes(b"II*\0")
    for source in tmp_path, paths, paths[0]:
        with raises_code("unsupported_format", match=f"{format_name}.* Export the frames"):
            open_frame_source(source)
    assert np.array_equal(
        read_pixels(write_images(tmp_path, small_frames)), small_frames
    )  # as with RAW+JPEG


def test_float_tiff_is_reported(tmp_path, small_frames):
    for index, pixels in enumerate(small_frames):
        options = cv2.IMWRITE_TIFF_COMPRESSION, cv2.IMWRITE_TIFF_COMPRESSION_NONE
        cv2.imwrite(tmp_path / f"{index}.tif", np.float32(pixels / 255), options)
    with raises_code("unsupported_format", match=r"0\.tif is a floating-point TIFF"):
        open_frame_source(tmp_path)


def test_deleted_image_is_reported(tmp_path, small_frames):
    frame_source = open_frame_source(write_images(tmp_path, small_frames))
    (tmp_path / "3.png").unlink()
    with raises_code("input_not_found", match=r"3\.png no longer exists"):
        list(frame_source.iter_frames())
