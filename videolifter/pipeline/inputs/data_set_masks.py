"""Locates the masks that a data set declares in `transforms.json` or names as COLMAP does."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

from videolifter.capture.images.reader import is_image
from videolifter.errors import VideoLifterError
from videolifter.formats.cameras.transforms_json import TRANSFORMS_FILE, read_transforms_masks

MASK_DIRECTORY = "masks"
_MEMBER_DIRECTORY = re.compile(r"images(_\d+)?|sparse")


def find_data_set_root(directory: Path) -> Path:
    """Return the data set whose `images`, `sparse` or `sparse/N` is `directory`, or `directory`."""
    directory = Path(os.path.abspath(directory))
    if directory.parent.name == "sparse" and directory.name.isdecimal():
        return directory.parent.parent
    return directory.parent if _MEMBER_DIRECTORY.fullmatch(directory.name) else directory


def locate_masks(path: Path) -> Path | None:
    """Return the `transforms.json` or mask directory that belongs to the frames or poses at `path`.

    Masks named like `a.jpg.png` exclude pixels by COLMAP's convention. A `masks` directory with
    other names may be a segmentation, as CO3D's is, and is not returned.
    """
    if path.is_file():
        return path if _list_declared_masks(path) else None
    root = find_data_set_root(path)
    for transforms_path in path / TRANSFORMS_FILE, root / TRANSFORMS_FILE:
        if _list_declared_masks(transforms_path):
            return transforms_path
    return root / MASK_DIRECTORY if _list_colmap_masks(root / MASK_DIRECTORY) else None


def list_mask_files(path: Path) -> list[Path]:
    """Return the existing files of the masks that `locate_masks(path)` finds."""
    if (source := locate_masks(path)) is None:
        return []
    paths = _list_colmap_masks(source) if source.is_dir() else _list_declared_masks(source)
    return list(filter(Path.is_file, paths))


def _list_declared_masks(transforms_path: Path) -> list[Path]:
    """Return the mask paths in `transforms_path`, or [] if invalid: reading poses reports that."""
    with suppress(VideoLifterError, OSError):
        return list(filter(None, read_transforms_masks(transforms_path)))
    return []


def _list_colmap_masks(directory: Path) -> list[Path]:
    paths = sorted(directory.rglob("[!.]*.png"))
    return [path for path in paths if is_image(Path(path.stem))]
