"""Reads a directory of depth maps, one file per frame, as sensors and models save them."""

from __future__ import annotations

import zipfile
from pathlib import Path

import cv2
import numpy as np

from videolifter.capture.core.frame_listing import FrameListing
from videolifter.capture.core.frame_source import has_same_aspect_ratio
from videolifter.capture.images.reader import report_assumed_orientation
from videolifter.capture.pairing.files import pair_files
from videolifter.errors import VideoLifterError
from videolifter.progress import NoteCallback

# Models often save a preview image beside the values, so the earlier suffix is preferred.
_SUFFIXES = (".npy", ".npz", ".pfm", ".tif", ".tiff", ".png", ".pgm")
_FORMAT_ADVICE = "Save one value per pixel, as .npy, .npz, .pfm, or a greyscale PNG or TIFF."
_ASPECT_TOLERANCE = 0.06  # networks round each side to a multiple of the patch size


def pair_depth_maps(
    directory: Path,
    listing: FrameListing,
    numbered_from: int | None,
    record_note: NoteCallback | None = None,
) -> dict[str, Path]:
    """Return the depth map in `directory` for each frame of `listing` that has one, by name."""
    paths = pair_files(directory, listing, "depth", _SUFFIXES, numbered_from, record_note)
    if record_note:
        report_assumed_orientation(listing, paths, "depth maps", record_note)
    return paths


def read_depth_map(path: Path, frame_size: tuple[int, int]) -> np.ndarray:
    """Return the unscaled (h, w) values at `path`. Raise unless they fit `frame_size`."""
    values = _read_depth_values(path)
    height, width = values.shape
    if not has_same_aspect_ratio((width, height), frame_size, _ASPECT_TOLERANCE):
        raise VideoLifterError(
            f"{path} is {width}x{height}, which is not the shape of the "
            f"{frame_size[0]}x{frame_size[1]} frames. A depth map "
            "must cover its entire frame, in the same orientation, at any resolution.",
            "size_mismatch",
        )
    return values


def _read_depth_values(path: Path) -> np.ndarray:
    try:
        if path.suffix.lower() in (".npy", ".npz"):
            values = np.load(path)
            if not isinstance(values, np.ndarray):
                with values as archive:
                    values = archive["depth" if "depth" in archive else archive.files[0]]
        else:
            values = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    except (ValueError, EOFError, IndexError, zipfile.BadZipFile, cv2.error):
        values = None
    if values is None or values.dtype.kind not in "uif":
        raise VideoLifterError(
            f"{path} cannot be read as a depth map. {_FORMAT_ADVICE}", "invalid_depth"
        )
    values = values.squeeze()
    if values.ndim == 3 and values.shape[2] <= 4 and (values[..., 1:3] == values[..., :1]).all():
        values = values[..., 0]
    if values.ndim != 2:
        raise VideoLifterError(
            f"{path} has shape {values.shape}: it is a colour image or a stack of maps. "
            f"{_FORMAT_ADVICE}",
            "invalid_depth",
        )
    if path.name.endswith(".geometric.png") and values.dtype == np.uint16:
        values = values.view(np.float16)  # CO3D stores float16 bit patterns
    return values


def convert_depth_to_float(values: np.ndarray) -> np.ndarray:
    """Return `values` as float32, with NaN where they are saturated or not finite."""
    is_saturated = values.dtype == np.uint16 and values == np.iinfo(np.uint16).max
    return np.where(is_saturated | ~np.isfinite(values), np.nan, values).astype(np.float32)
