"""Locates and reads the COLMAP model or transforms.json that a path refers to."""

from __future__ import annotations

from pathlib import Path

from videolifter.errors import VideoLifterError
from videolifter.formats.cameras.colmap import read_model
from videolifter.formats.cameras.transforms_json import (
    TRANSFORMS_FILE,
    read_transforms,
)
from videolifter.formats.report import read_report
from videolifter.formats.result_directory import MODEL_DIRECTORY
from videolifter.geometry import Camera


def locate_cameras(path: Path) -> Path:
    """Return the transforms.json file or the COLMAP model directory that `path` refers to."""
    if path.is_file():
        return path
    for pattern in ("", "[0-9]*/", "sparse/[0-9]*/", "sparse/"):
        files = [
            file for suffix in ("bin", "txt") for file in path.glob(f"{pattern}images.{suffix}")
        ]
        if files:  # COLMAP numbers its models as it finds them, so the largest need not be 0
            return max(sorted(files), key=lambda file: file.stat().st_size).parent
    if (path / TRANSFORMS_FILE).is_file():
        return path / TRANSFORMS_FILE
    raise VideoLifterError(
        f"There are no poses at {path}. Specify a COLMAP model directory or a transforms.json.",
        "input_not_found",
    )


def read_cameras(path: Path, size: tuple[int, int]) -> tuple[list[Camera], set[str]]:
    """Return the cameras and dropped distortion terms at `path`. `size` is the default size."""
    if (path := locate_cameras(path)).is_file():
        return read_transforms(path, size)
    model = read_model(path)
    return model.cameras, model.dropped_terms


def find_result_directory(model_path: Path) -> Path | None:
    """Return the result directory whose COLMAP model `model_path` refers to, or None."""
    model_path = model_path.resolve()
    for directory in (model_path, *model_path.parents[:2]):
        if (directory / MODEL_DIRECTORY).is_relative_to(model_path) and "frames_posed" in (
            read_report(directory) or {}
        ):
            return directory
    return None
