"""Masks that cover bars, have unusual encodings or hide nothing."""

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from tests.assertions import get_note_text
from tests.capture.masks.test_decoder import (
    IDS,
    SIZE,
    VISIBLE,
    make_palette_image,
    round_trip_masks,
)
from tests.capture.test_bars import add_black_bars, add_blurred_fill
from tests.priors.test_depth_files import DEPTH, estimate_depth
from videolifter.capture import open_frame_source
from videolifter.capture.bars import detect_crop_box
from videolifter.capture.frame_subset import FrameSubset
from videolifter.capture.images.orientation import apply_orientation
from videolifter.capture.masks.masked_source import MaskSet
from videolifter.capture.thumbnails import ThumbnailFrameSource
from videolifter.config import Config
from videolifter.pipeline.inputs.masking import apply_masks

VIRIDIS = (68, 1, 84), (49, 104, 142), (53, 183, 121), (253, 231, 37)


def mask_frames(directory, frames, *hidden_regions, record_note=print):
    mask = np.full(frames.shape[1:3], 255, np.uint8)
    for region in hidden_regions:
        mask[region] = 0
    directory.mkdir(exist_ok=True)
    for index in range(len(frames)):
        Image.fromarray(mask).save(directory / f"{index}.png")
    return apply_masks(open_frame_source(frames), Config(masks=directory), record_note)


def compute_bonnet_region(height, width):
    y, x = np.mgrid[:height, :width]
    return y > 0.65 * height + 12 * (2 * x / width - 1) ** 2


@pytest.mark.parametrize(
    "region",
    [np.s_[70:84], np.s_[70:], np.s_[10:35], np.s_[:, 30:60], compute_bonnet_region(104, 96)],
)
def test_bars_are_cropped_with_masked_edge(tmp_path, small_frames, region):
    frame_source = mask_frames(tmp_path, add_black_bars(small_frames, (20, 20)), region)
    assert detect_crop_box(frame_source) == (0, 20, 96, 64)


@pytest.mark.parametrize(
    "regions", [[np.s_[:, 130:148]], [np.s_[:, :70]], [np.s_[:10], np.s_[50:]], [np.s_[:, 55:70]]]
)
def test_fill_is_cropped_with_masked_seam(tmp_path, small_frames, regions):
    frames = np.stack(list(add_blurred_fill(small_frames, 200)))
    assert detect_crop_box(mask_frames(tmp_path, frames, *regions)) == (52, 0, 96, 64)


def test_fill_is_cropped_with_both_seams_masked(tmp_path, small_frames):
    frames = np.stack(list(add_blurred_fill(small_frames, 200)))
    left, _, width, _ = detect_crop_box(
        mask_frames(tmp_path, frames, np.s_[:, 45:60], np.s_[:, 140:160])
    )
    assert 44 <= left <= 60 and width == 200 - 2 * left


@pytest.mark.parametrize(
    "regions", [[np.s_[50:]], [np.s_[:6], np.s_[44:]], [np.s_[:, :10], np.s_[:, 70:]]]
)
def test_masks_alone_cause_no_crop(tmp_path, small_frames, regions):
    assert detect_crop_box(mask_frames(tmp_path, small_frames, *regions)) is None


@pytest.mark.parametrize("colours", [VIRIDIS, [(255,) * 3, (128, 0, 0), (0, 128, 0), (0, 0, 128)]])
def test_palette_ids_are_read_by_index(tmp_path, colours):
    image = make_palette_image(*colours)
    single_object_image = image.copy()
    single_object_image.putdata((IDS == 1).ravel().astype(int).tolist())
    actual = round_trip_masks(tmp_path, image, single_object_image)
    assert np.array_equal(actual, [VISIBLE, IDS == 1])


def test_optimised_palette_is_read_by_colour(tmp_path):
    image = make_palette_image((255,) * 3, (0,) * 3, (250,) * 3, (0,) * 3)
    assert np.array_equal(round_trip_masks(tmp_path, image)[0], np.isin(IDS, (0, 2)))


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize(
    "channels",
    [[VISIBLE] * 3, [1001 * IDS.astype(int)] * 3, [*[VISIBLE] * 3, 65535 + 0 * IDS.astype(int)]],
)
def test_16_bit_colour_masks(tmp_path, suffix, channels):
    path = tmp_path / f"0{suffix}"
    cv2.imwrite(str(path), np.dstack(channels).astype(np.uint16))
    assert np.array_equal(MaskSet(tmp_path, {"0": path}, SIZE).read_keep_mask("0") == 255, VISIBLE)


def test_all_visible_masks_emit_warning(tmp_path, small_frames):
    notes = []
    mask_frames(tmp_path, small_frames, record_note=notes.append)
    assert "no pixel" in get_note_text(notes, "masks_unused")
    assert notes[0].severity == "warning"


def test_hidden_depth_does_not_affect_the_prior(tmp_path):
    region, depth_maps = np.s_[41:70, 51:90], []
    frame_source = mask_frames(tmp_path / "masks", np.zeros((3, 120, 160, 3), np.uint8), region)
    frame_source = ThumbnailFrameSource(FrameSubset(frame_source, range(3)))
    for hidden_depth in 0.5, 9:
        values = DEPTH.copy()
        values[region] = hidden_depth
        for index in range(3):
            np.save(tmp_path / f"{index}.npy", cv2.resize(values, (80, 60)))
        depth_maps.append(estimate_depth(tmp_path, "frame_000001.jpg", frame_source))
    assert all(
        near_field.equal(far_field) for near_field, far_field in zip(*depth_maps, strict=True)
    )
    assert depth_maps[0].confidence.median() > 0.9


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_matches_pillow(orientation):
    image = Image.fromarray(IDS)
    image.getexif()[ExifTags.Base.Orientation] = orientation
    assert np.array_equal(apply_orientation(IDS, orientation), ImageOps.exif_transpose(image))
