"""CO3D's layout: `CATEGORY/SEQUENCE/images/`, described by `CATEGORY/frame_annotations.jgz`."""

from __future__ import annotations

import gzip
import json
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

from videolifter.capture import Frame
from videolifter.capture.clip_discovery import IMAGE_DIRECTORY
from videolifter.capture.core.frame_ops import resample_image
from videolifter.capture.core.frame_source import select_frame_indices
from videolifter.capture.images.reader import read_image
from videolifter.errors import VideoLifterError
from videolifter.evaluation.datasets.clips import Clip
from videolifter.geometry import Rigid

ANNOTATIONS_FILE = "frame_annotations.jgz"

_OPENCV_FROM_PYTORCH3D = np.diag([-1.0, -1.0, 1.0])
_MIN_SIZE_RATIO = 0.8


class CentreCroppedFrameSource:
    """Image files, centre-cropped to their common size.

    CO3D undistorts each frame separately, so their sizes differ by a few pixels.
    """

    def __init__(self, paths: list[Path]) -> None:
        sizes = []
        for path in paths:
            try:
                with Image.open(path) as image:
                    sizes.append(image.size)
            except OSError as error:
                raise VideoLifterError(
                    f"{path} is missing or corrupt. Extract all of the category's archives.",
                    "input_damaged",
                ) from error
        widths, heights = zip(*sizes, strict=True)
        self.paths, self.size = paths, (min(widths), min(heights))
        self.count: int | None = len(paths)
        if min(min(widths) / max(widths), min(heights) / max(heights)) < _MIN_SIZE_RATIO:
            raise VideoLifterError(
                f"The frames in {paths[0].parent} range from {min(widths)}x{min(heights)} to "
                f"{max(widths)}x{max(heights)}. One camera model requires a size ratio of at "
                f"least {_MIN_SIZE_RATIO}.",
                "size_mismatch",
            )

    def iter_frames(
        self, size: tuple[int, int] | None = None, indices: Collection[int] | None = None
    ) -> Iterator[Frame]:
        width, height = self.size
        for index in select_frame_indices(range(len(self.paths)), indices):
            pixels = read_image(self.paths[index])
            top, left = (pixels.shape[0] - height) // 2, (pixels.shape[1] - width) // 2
            pixels = np.ascontiguousarray(pixels[top : top + height, left : left + width])
            yield Frame(index, self.paths[index].name, float(index), resample_image(pixels, size))


def read_annotated_clip(name: str, directory: Path) -> Clip:
    """Return the sequence in `directory`, with the frame order and poses of its annotations."""
    annotations_path = directory.parent / ANNOTATIONS_FILE

    def filter_entry(entry: dict[str, Any]) -> dict[str, Any] | None:
        # A category lists up to a few hundred thousand frames.
        return entry if entry.get("sequence_name", directory.name) == directory.name else None

    try:
        with gzip.open(annotations_path) as file:
            entries = list(filter(None, json.load(file, object_hook=filter_entry)))
        entries.sort(key=lambda entry: entry["frame_number"])
        image_paths = [
            directory / IMAGE_DIRECTORY / PurePosixPath(entry["image"]["path"]).name
            for entry in entries
        ]
        poses = {
            index: _convert_viewpoint(entry["viewpoint"])
            for index, entry in enumerate(entries)
            if entry.get("viewpoint")
        }
    except (OSError, EOFError, zlib.error, ValueError, KeyError, TypeError) as error:
        raise VideoLifterError(
            f"{annotations_path} is corrupt ({error}). Download it again.", "input_damaged"
        ) from error
    if not entries:
        raise VideoLifterError(
            f"{annotations_path} does not list {directory.name}. "
            "Use the file from the full CO3D-v2 category.",
            "input_damaged",
        )
    return Clip(name, CentreCroppedFrameSource(image_paths), poses or None)


def _convert_viewpoint(viewpoint: dict[str, Any]) -> Rigid:
    """Return `cam_from_world`. PyTorch3D uses row vectors, with x left and y up."""
    rotation = Rotation.from_matrix(_OPENCV_FROM_PYTORCH3D @ np.transpose(viewpoint["R"]))
    return Rigid(rotation.as_matrix(), _OPENCV_FROM_PYTORCH3D @ viewpoint["T"])
