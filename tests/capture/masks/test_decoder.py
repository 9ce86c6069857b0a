"""Masks in the encodings that editors and segmentation tools write."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw, ImageFilter

from tests.assertions import raises_code
from videolifter.capture.masks.masked_source import MaskSet

SIZE = 160, 120


def draw_object_ids():
    image = Image.new("L", SIZE)
    draw = ImageDraw.Draw(image)
    draw.ellipse((8, 10, 70, 80), 1)
    draw.rectangle((80, 10, 150, 50), 2)
    draw.polygon([(70, 110), (110, 60), (150, 110)], 3)
    return np.asarray(image)


IDS = draw_object_ids()
VISIBLE = IDS > 0
WHITE_ON_BLACK = 255 * VISIBLE.astype(np.uint8)
NOISE_IMAGE = np.random.default_rng(0).integers(0, 256, (120, 160, 3), np.uint8) // np.uint8(
    [1, 2, 3]
)


def map_ids_to_levels(*levels, dtype=np.uint8):
    return Image.fromarray(np.array(levels, dtype)[IDS])


def make_rgba_image(colours, alpha=WHITE_ON_BLACK):
    return Image.fromarray(
        np.dstack([np.broadcast_to(colours, NOISE_IMAGE.shape), alpha]).astype("u1")
    )


def make_palette_image(*colours, **info):
    image = Image.fromarray(IDS).convert("P")
    image.putpalette(np.ravel(colours).tolist())
    image.info.update(info)
    return image


def compress_jpeg(image, quality):
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(buffer)


def round_trip_masks(directory, *images, suffix=".png", **options):
    paths = {str(index): directory / f"{index}{suffix}" for index in range(len(images))}
    for image, path in zip(images, paths.values(), strict=True):
        image.save(path, **options)
    masks = MaskSet(directory, paths, SIZE)
    return [masks.read_keep_mask(name) == 255 for name in paths]


EXACT_ENCODINGS = {
    "1-bit": Image.fromarray(VISIBLE),
    "0 and 1": map_ids_to_levels(0, 1, 1, 1),
    "rgb": Image.fromarray(WHITE_ON_BLACK).convert("RGB"),
    "opaque rgba": make_rgba_image(WHITE_ON_BLACK[..., None], np.full(IDS.shape, 255)),
    "object ids": map_ids_to_levels(0, 1, 2, 3),
    "object ids with a void label": map_ids_to_levels(0, 1, 15, 255),
    "16-bit 0 and 1": map_ids_to_levels(0, 1, 1, 1, dtype=np.uint16),
    "16-bit full range": map_ids_to_levels(0, 65535, 65535, 65535, dtype=np.uint16),
    "16-bit instance ids": map_ids_to_levels(0, 7, 1001, 26002, dtype=np.uint16),
    "limited range": map_ids_to_levels(16, 235, 235, 235),
    "black of 16 and two whites": map_ids_to_levels(16, 235, 255, 255),
    "cut-out": make_rgba_image(NOISE_IMAGE),
    "black with alpha": make_rgba_image(0),
    "grey with alpha": make_rgba_image(0).convert("LA"),
    "half-transparent overlay": make_rgba_image((30, 144, 255), 153 * VISIBLE),
    "black pixels on a partly transparent white layer": make_rgba_image(
        WHITE_ON_BLACK[..., None], 255 * (np.indices(IDS.shape)[1] < 155)
    ),
    "davis palette": make_palette_image((0, 0, 0), (128, 0, 0), (0, 128, 0), (0, 0, 64)),
    "palette with transparency": make_palette_image(
        *[(255, 255, 255), *[(0, 0, 0)] * 3], transparency=0
    ),
    "viridis": make_palette_image((68, 1, 84), *[(253, 231, 37)] * 3).convert("RGBA"),
}


@pytest.mark.parametrize("encoding", EXACT_ENCODINGS)
def test_lossless_encodings_decode_exactly(tmp_path, encoding):
    assert np.array_equal(round_trip_masks(tmp_path, EXACT_ENCODINGS[encoding])[0], VISIBLE)


@pytest.mark.parametrize(
    ("image", "suffix"),
    [
        (Image.fromarray(WHITE_ON_BLACK), ".jpg"),
        (map_ids_to_levels(16, 235, 235, 235), ".jpg"),
        (compress_jpeg(map_ids_to_levels(16, 235, 235, 235), 50), ".png"),
        (compress_jpeg(Image.fromarray(WHITE_ON_BLACK), 20), ".png"),
        (Image.fromarray(WHITE_ON_BLACK).filter(ImageFilter.GaussianBlur(2)), ".png"),
        (Image.fromarray(WHITE_ON_BLACK).resize((640, 480)), ".webp"),
        (Image.fromarray(WHITE_ON_BLACK).resize((80, 60)), ".png"),
        (Image.fromarray(VISIBLE.astype(np.float32)), ".tif"),
    ],
)
def test_lossy_and_soft_encodings_differ_only_along_edges(tmp_path, image, suffix):
    [actual] = round_trip_masks(tmp_path, image, suffix=suffix)
    assert (actual & ~VISIBLE).mean() < 0.003 and (actual != VISIBLE).mean() < 0.04


@pytest.mark.parametrize(
    ("level", "is_visible"), [(0, False), (16, False), (1, True), (235, True), (255, True)]
)
def test_uniform_masks(tmp_path, level, is_visible):
    assert (round_trip_masks(tmp_path, Image.new("L", SIZE, level))[0] == is_visible).all()


def test_labels_without_background_are_visible(tmp_path):
    assert round_trip_masks(tmp_path, map_ids_to_levels(1, 2, 3, 3))[0].all()


@pytest.mark.parametrize("colours", [NOISE_IMAGE, 0])
def test_opaque_image_among_alpha_masks_hides_nothing(tmp_path, colours):
    images = make_rgba_image(colours, np.full(IDS.shape, 255)), make_rgba_image(colours)
    assert round_trip_masks(tmp_path, *images)[0].all()


def test_exif_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    [actual] = round_trip_masks(tmp_path, Image.fromarray(np.rot90(WHITE_ON_BLACK)), exif=exif)
    assert np.array_equal(actual, VISIBLE)


def test_continuous_tone_image_is_rejected(tmp_path, small_frames):
    with raises_code("invalid_mask", match="not a mask"):
        round_trip_masks(tmp_path, Image.fromarray(small_frames[0]), suffix=".jpg")


def test_aspect_ratio_mismatch_is_rejected(tmp_path):
    with raises_code("size_mismatch", match="not the shape"):
        round_trip_masks(tmp_path, Image.fromarray(VISIBLE.T))
