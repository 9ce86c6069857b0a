from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch

from tests.assertions import raises_code
from videolifter.capture import open_frame_source
from videolifter.capture.bars import CropBox, CroppedFrameSource
from videolifter.capture.core.frame_listing import FrameLabel, FrameListing
from videolifter.config import Config
from videolifter.geometry import Intrinsics
from videolifter.priors import DepthMap, Window
from videolifter.priors.depth_files import DepthFiles
from videolifter.priors.factory import check_prior
from videolifter.support.image_ops import resize_images
from videolifter.synthetic import Room, arc

INTRINSICS = Intrinsics.centred(160, 120, focal=130, k1=0.15)
CAMERA, KEYFRAME = (
    arc(intrinsics, 2)[0] for intrinsics in (INTRINSICS, INTRINSICS.compute_pinhole_cover())
)
DEPTH, UNDISTORTED_DEPTH = (Room().render(camera).depth for camera in (CAMERA, KEYFRAME))


def estimate_depth(directory, name="7.jpg", frame_source=None):
    rng = np.random.default_rng(0)
    rows, columns = rng.integers(UNDISTORTED_DEPTH.shape, size=(200, 2)).T
    depths = UNDISTORTED_DEPTH[rows, columns] * rng.normal(1, 0.005, 200)
    depths[:20] *= rng.uniform(0.3, 3, 20)
    anchors = torch.tensor(np.column_stack([columns + 0.5, rows + 0.5, depths])).float()
    images = torch.zeros(1, 3, *UNDISTORTED_DEPTH.shape)
    listing = FrameListing([FrameLabel(0, name, 0.0)], range(1))
    prior = DepthFiles(directory)
    prior.pair_frames(frame_source or SimpleNamespace(list_frames=lambda: listing))
    return prior.estimate(Window(images, [replace(KEYFRAME, name=name)], anchors, INTRINSICS))


def compute_errors(depth_map):
    return np.abs(
        resize_images(depth_map.depth, *UNDISTORTED_DEPTH.shape).numpy() / UNDISTORTED_DEPTH - 1
    )


def normalise_range(values, maximum):
    return (values - values.min()) / np.ptp(values) * maximum


@pytest.mark.parametrize(
    ("frame_name", "file_name", "values"),
    [
        ("7.jpg", "7.npy", DEPTH),
        ("7.jpg", "7.png", (DEPTH * 1000).astype(np.uint16)),
        ("7.jpg", "7.pfm", DEPTH),
        ("7.jpg", "7.TIFF", 2 * DEPTH + 7),
        ("7.jpg", "7.npy", (1 / DEPTH)[None]),
        ("7.jpg", "depth_7.npz", 40 / DEPTH + 3),
        (
            "7.jpg",
            "7.png",
            np.dstack([normalise_range(1 / DEPTH, 255).round().astype(np.uint8)] * 3),
        ),
        ("7.jpg", "7.jpg.geometric.png", DEPTH.astype(np.float16).view(np.uint16)),
        ("frame-7.color.png", "frame-7.depth.png", (DEPTH * 1000).astype(np.uint16)),
        ("1305.17.png", "1305.17.npy", cv2.resize(DEPTH, (480, 360))),
    ],
)
def test_each_encoding_recovers_depth(tmp_path, frame_name, file_name, values):
    path = tmp_path / file_name
    {".npy": np.save, ".npz": np.savez}.get(path.suffix, cv2.imwrite)(str(path), values)
    depth_map = estimate_depth(tmp_path, frame_name)
    assert np.quantile(compute_errors(depth_map), 0.9) < 0.012
    assert depth_map.confidence.median() > 0.9


def test_one_based_maps_pair_with_cropped_trimmed_input(tmp_path):
    for file_index in range(1, 7):
        values = DEPTH if file_index == 4 else DEPTH[::-1]
        np.save(tmp_path / f"frame_{file_index:06d}.npy", np.pad(values, [(20, 20), (0, 0)]))
    frames = open_frame_source(np.zeros((6, 160, 160, 3), np.uint8), start=2)
    depth_map = estimate_depth(
        tmp_path, "frame_000003.jpg", CroppedFrameSource(frames, CropBox(0, 20, 160, 120))
    )
    assert np.quantile(compute_errors(depth_map), 0.9) < 0.012


def test_sensor_holes_are_interpolated(tmp_path):
    millimetres = (DEPTH * 1000).astype(np.uint16)
    millimetres[100:110, 20:50], millimetres[100:110, 110:140] = 0, 65535
    cv2.imwrite(str(tmp_path / "7.png"), millimetres)
    depth_map = estimate_depth(tmp_path)
    is_hole = depth_map.confidence.numpy() == 0
    assert 450 < is_hole.sum() < 650
    assert compute_errors(depth_map)[is_hole].mean() < 0.05


@pytest.mark.parametrize("values", [np.zeros_like(DEPTH), DEPTH[::-1], np.full_like(DEPTH, np.nan)])
def test_inconsistent_map_has_low_confidence(tmp_path, values):
    np.save(tmp_path / "7.npy", values)
    depth, confidence = estimate_depth(tmp_path)
    assert confidence.max() < 0.5 or np.median(compute_errors(DepthMap(depth, confidence))) < 0.1
    assert depth.isfinite().all() and depth.min() > 0


@pytest.mark.parametrize(
    ("file_name", "values", "message", "code"),
    [
        ("notes.txt", None, "contains no depth maps", "input_not_found"),
        (
            "other.png",
            np.zeros((64, 96), np.uint8),
            "other.png.*frame_000000.jpg",
            "pairing_failed",
        ),
        ("frame_000000.png", np.zeros((96, 64), np.uint8), "is 64x96", "size_mismatch"),
        (
            "frame_000000.png",
            np.full((64, 96, 3), (1, 2, 3), np.uint8),
            "colour image",
            "invalid_depth",
        ),
        ("frame_000000.png", None, "cannot be read", "invalid_depth"),
        ("frame_000000.npy", None, "cannot be read", "invalid_depth"),
    ],
)
def test_invalid_maps_are_rejected_before_tracking(
    tmp_path, small_frames, file_name, values, message, code
):
    if values is None:
        (tmp_path / file_name).write_text("text")
    else:
        cv2.imwrite(str(tmp_path / file_name), values)
    config = Config(prior="depth", depth=tmp_path)
    with raises_code(code, match=message):
        check_prior(config, open_frame_source(small_frames))


def test_missing_directory_is_rejected(tmp_path, small_frames):
    with raises_code("input_not_found", match="is not a directory"):
        check_prior(
            Config(prior="depth", depth=tmp_path / "absent"), open_frame_source(small_frames)
        )
