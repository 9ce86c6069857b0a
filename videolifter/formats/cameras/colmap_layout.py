"""Checks that the record counts in a binary COLMAP model agree with the sizes of its files.

pycolmap ignores failed writes and reads past the end of a file, where it allocates memory for
arbitrary counts.
"""

from __future__ import annotations

import mmap
import struct
from collections.abc import Callable
from functools import cache
from pathlib import Path

from videolifter.support.pycolmap_import import pycolmap

_UINT32, _UINT64 = struct.Struct("<I"), struct.Struct("<Q")
_POSE_BYTES = 7 * 8


def find_corrupt_file(directory: Path) -> Path | None:
    """Return the first binary model file in `directory` that is truncated or malformed."""
    for name, skip_record in _RECORD_SKIPPERS.items():
        if (path := directory / name).is_file() and not _is_well_formed(path, skip_record):
            return path
    return None


def _is_well_formed(path: Path, skip_record: Callable[[mmap.mmap, int], int]) -> bool:
    if path.stat().st_size < _UINT64.size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        offset = _UINT64.size
        try:
            for _ in range(_UINT64.unpack_from(data)[0]):
                offset = skip_record(data, offset)
        except (struct.error, LookupError, OverflowError, ValueError):
            return False
        return offset == len(data)


def _skip_array(data: mmap.mmap, offset: int, count_type: struct.Struct, item_bytes: int) -> int:
    return offset + count_type.size + count_type.unpack_from(data, offset)[0] * item_bytes


def _skip_camera(data: mmap.mmap, offset: int) -> int:
    """Skip the id, model, width, height and parameters."""
    return offset + 24 + 8 * _get_parameter_counts()[_UINT32.unpack_from(data, offset + 4)[0]]


def _skip_image(data: mmap.mmap, offset: int) -> int:
    """Skip the id, pose, camera id, zero-terminated name and 2D points."""
    name_end = data.find(b"\0", offset + 4 + _POSE_BYTES + 4)
    if name_end < 0:
        raise ValueError("the image name is not terminated")
    return _skip_array(data, name_end + 1, _UINT64, 24)


def _skip_point(data: mmap.mmap, offset: int) -> int:
    """Skip the id, position, colour, error and track."""
    return _skip_array(data, offset + 8 + 24 + 3 + 8, _UINT64, 8)


def _skip_frame(data: mmap.mmap, offset: int) -> int:
    """Skip the id, rig id, pose and data ids."""
    return _skip_array(data, offset + 8 + _POSE_BYTES, _UINT32, 16)


def _skip_rig(data: mmap.mmap, offset: int) -> int:
    """Skip the id, sensor count, reference sensor, and other sensors with their optional poses."""
    [sensor_count] = _UINT32.unpack_from(data, offset + 4)
    offset += 16 if sensor_count else 8
    for _ in range(sensor_count - 1):
        offset += 9 + (_POSE_BYTES if data[offset + 8] else 0)
    return offset


@cache
def _get_parameter_counts() -> dict[int, int]:
    models = (model for model in pycolmap.CameraModelId.__members__.values() if int(model) >= 0)
    return {
        int(model): len(pycolmap.Camera.create_from_model_id(1, model, 1.0, 1, 1).params)
        for model in models
    }


_RECORD_SKIPPERS = {
    "cameras.bin": _skip_camera,
    "frames.bin": _skip_frame,
    "images.bin": _skip_image,
    "points3D.bin": _skip_point,
    "rigs.bin": _skip_rig,
}
