"""RealEstate10K camera files, which CameraCtrl, AC3D and other video models take.

A title line is followed by `microseconds fx fy cx cy 0 0` and the 3×4 `cam_from_world` for each
frame. The intrinsics are in fractions of the frame's width and height.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from itertools import dropwhile
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from videolifter.errors import VideoLifterError, get_read_error_code
from videolifter.formats.cameras.text_table import TableRow, is_number, read_rows
from videolifter.geometry import Camera, Intrinsics, Rigid

_COLUMN_COUNT = 19
_MAX_TITLE_NUMBER_COUNT = 6
_TITLE = "videolifter:size={}x{}"  # the data set's own loader needs one "=" in it, as in a URL
_MIXED_SIZE_TITLE = "videolifter:size=mixed"
_LONGER_SIDE = 1280  # of the data set's videos
_ROTATION_TOLERANCE = 0.02
_LAYOUT_DESCRIPTION = (
    "A RealEstate10K file has a title line, then for each frame: microseconds, fx fy cx cy as "
    "fractions of the frame's sides, 0 0, and a 3x4 world-to-camera matrix."
)


def write_realestate(path: str | os.PathLike[str], cameras: Sequence[Camera]) -> None:
    """Write `cameras` without distortion, which the format's readers ignore or reject."""
    sizes = {(camera.intrinsics.width, camera.intrinsics.height) for camera in cameras}
    lines = [_TITLE.format(*sizes.pop()) if len(sizes) == 1 else _MIXED_SIZE_TITLE]
    for camera in cameras:
        intrinsics, pose = camera.intrinsics.resized(1, 1), camera.cam_from_world.as_matrix()[:3]
        values = intrinsics.fx, intrinsics.fy, intrinsics.cx, intrinsics.cy, 0, 0, *pose.flat
        numbers = (f"{value:.9f}" for value in values)
        lines.append(" ".join([str(round(1e6 * camera.timestamp)), *numbers]))
    Path(path).expanduser().write_text("\n".join(lines) + "\n", newline="\n")


def is_realestate(path: Path) -> bool:
    if not path.is_file() or path.suffix.lower() in (".json", ".npy"):
        return False
    return any(len(row.cells) == _COLUMN_COUNT for row in _select_frame_rows(read_rows(path)))


def read_realestate(
    path: str | os.PathLike[str], size: tuple[int, int] | None = None
) -> list[Camera]:
    """Return a camera for each line, with timestamps in seconds and intrinsics scaled to `size`.

    `size` defaults to the size in the title, or else to one that gives square pixels.
    """
    path = Path(path).expanduser()
    try:
        lines = [row for row in read_rows(path) if not row.is_comment]
    except OSError as error:
        raise VideoLifterError(
            f"Cannot read {path}: {error.strerror}. Check the path.", get_read_error_code(error)
        ) from error
    rows = [_parse_row(row, index, path) for index, row in enumerate(_select_frame_rows(lines))]
    if not rows:
        raise VideoLifterError(f"{path} has no cameras. {_LAYOUT_DESCRIPTION}", "invalid_poses")
    if (title := lines[0].cells[0]) != _MIXED_SIZE_TITLE:
        size = size or _parse_title_size(title) or _infer_image_size(*rows[0][1:3])
    matrices = np.array(rows)[:, 7:].reshape(-1, 3, 4)
    # The round trip orthonormalises matrices that were stored with few digits.
    rotations = Rotation.from_matrix(matrices[..., :3]).as_matrix()
    return [
        Camera(
            Intrinsics(1, 1, *row[1:5]).resized(*size or _infer_image_size(*row[1:3])),
            Rigid(rotations[index], matrices[index, :, 3]),
            index,
            timestamp=row[0] / 1e6,
        )
        for index, row in enumerate(rows)
    ]


def _select_frame_rows(rows: list[TableRow]) -> list[TableRow]:
    """Return `rows` without comments, the optional title and the optional column names."""
    data_rows = (row for row in rows if not row.is_comment)
    return list(
        dropwhile(lambda row: sum(map(is_number, row.cells)) <= _MAX_TITLE_NUMBER_COUNT, data_rows)
    )


def _parse_row(line: TableRow, index: int, path: Path) -> list[float]:
    def build_error(problem: str) -> VideoLifterError:
        return VideoLifterError(
            f"Frame {index} of {path} (line {line.line_number}) {problem}. {_LAYOUT_DESCRIPTION}",
            "invalid_poses",
        )

    try:
        row = [float(cell) for cell in line.cells]
    except ValueError as error:
        raise build_error("has a non-numeric value") from error
    if len(row) != _COLUMN_COUNT or not np.isfinite(row).all():
        raise build_error(f"does not have {_COLUMN_COUNT} finite numbers")
    if min(row[1:3]) <= 0 or not all(-1 <= centre <= 2 for centre in row[3:5]):
        raise build_error("has intrinsics that are invalid, or are in pixels")
    rotation = np.reshape(row[7:], (3, 4))[:, :3]
    if (
        np.abs(rotation @ rotation.T - np.eye(3)).max() > _ROTATION_TOLERANCE
        or np.linalg.det(rotation) < 0
    ):
        raise build_error("has an invalid rotation")
    return row


def _parse_title_size(title: str) -> tuple[int, int] | None:
    size_match = re.fullmatch(_TITLE.format(*[r"([1-9]\d{0,4})"] * 2), title)
    return (int(size_match[1]), int(size_match[2])) if size_match else None


def _infer_image_size(fx: float, fy: float) -> tuple[int, int]:
    focal = _LONGER_SIDE * min(fx, fy)
    return max(1, round(focal / fx)), max(1, round(focal / fy))
