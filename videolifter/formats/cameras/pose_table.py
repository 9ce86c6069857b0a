"""Poses as a table of numbers: TUM, KITTI, RealEstate10K, or LLFF's `poses_bounds.npy`."""

from __future__ import annotations

import re
from itertools import takewhile
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from videolifter.errors import VideoLifterError
from videolifter.formats.cameras.realestate import is_realestate, read_realestate
from videolifter.formats.cameras.text_table import TableRow, is_number, read_rows
from videolifter.geometry import Rigid

POSE_FORMATS = (
    "Specify a TUM, KITTI or RealEstate10K file, a COLMAP model directory, a transforms.json or a "
    "poses_bounds.npy."
)

_TUM_COLUMNS, _KITTI_COLUMNS, _LLFF_COLUMNS = 8, 12, 17
_MAX_TITLE_NUMBER_COUNT = 4
_ROTATION_TOLERANCE = 0.05
_UNIT = re.compile(r"[(\[].*|[\W_]")
_TUM_COLUMN_PATTERNS = (
    r"t|ts|(time|stamp|frame|index|sec).*",
    *(rf"(t|p|pos|position|trans|translation)?{axis}" for axis in "xyz"),
    *(rf"(q|quat|quaternion|r|rot|rotation|orientation){axis}" for axis in "xyz"),
    r"(q|quat|quaternion|r|rot|rotation|orientation)?w",
)


def read_pose_table(path: Path) -> tuple[list[Rigid], np.ndarray | None]:
    """Return `cam_from_world` for each row of `path`, and timestamps in seconds if it has any."""
    if is_realestate(path):
        cameras = read_realestate(path)
        timestamps = np.array([camera.timestamp for camera in cameras])
        return [camera.cam_from_world for camera in cameras], timestamps
    rows = _read_llff_rows(path) if path.suffix.lower() == ".npy" else _read_text_rows(path)
    try:
        return _convert_to_poses(rows), rows[:, 0] if rows.shape[1] == _TUM_COLUMNS else None
    except ValueError as error:
        raise VideoLifterError(
            f"{path} has an invalid rotation. {POSE_FORMATS}", "invalid_poses"
        ) from error


def _read_llff_rows(path: Path) -> np.ndarray:
    try:
        rows = np.load(path).astype(np.float64)
    except (ValueError, EOFError) as error:
        raise VideoLifterError(
            f"{path} is not a table of numbers. {POSE_FORMATS}", "invalid_poses"
        ) from error
    if rows.ndim != 2 or rows.shape[1] != _LLFF_COLUMNS or not np.isfinite(rows).all():
        raise VideoLifterError(
            f"{path} does not have {_LLFF_COLUMNS} finite numbers per pose. {POSE_FORMATS}",
            "invalid_poses",
        )
    return rows


def _read_text_rows(path: Path) -> np.ndarray:
    """Return the TUM or KITTI rows of `path`. A header may reorder or extend TUM's columns."""
    lines = read_rows(path)
    preamble = list(takewhile(lambda line: line.is_comment or _is_title(line), lines))
    lines = [line for line in lines[len(preamble) :] if not line.is_comment]
    if not lines:
        raise VideoLifterError(
            f"{path} contains no poses: no line is a row of numbers. {POSE_FORMATS}",
            "invalid_poses",
        )
    column_count = len(lines[0].cells)
    columns = next(filter(None, (_find_tum_columns(line, column_count) for line in preamble)), None)
    if columns is None and column_count not in (_TUM_COLUMNS, _KITTI_COLUMNS):
        raise VideoLifterError(
            f"{path}, line {lines[0].line_number}, has {column_count} columns, but a pose has "
            f"{_TUM_COLUMNS} or {_KITTI_COLUMNS} numbers. {POSE_FORMATS}",
            "invalid_poses",
        )
    return np.array([_parse_line(path, line, column_count, columns) for line in lines])


def _is_title(line: TableRow) -> bool:
    number_count = sum(map(is_number, line.cells))
    return number_count < len(line.cells) and number_count <= _MAX_TITLE_NUMBER_COUNT


def _find_tum_columns(header: TableRow, column_count: int) -> list[int] | None:
    names = [_UNIT.sub("", cell.lower()) for cell in header.cells if cell[:1] not in ("(", "[")]
    matches = [
        [column for column, name in enumerate(names) if re.fullmatch(pattern, name)]
        for pattern in _TUM_COLUMN_PATTERNS
    ]
    if len(names) != column_count or not all(matches):
        return None
    time_columns = [column for column in matches[0] if "time" in names[column]] or matches[0]
    return [time_columns[0], *(columns[0] for columns in matches[1:])]


def _parse_line(
    path: Path, line: TableRow, column_count: int, columns: list[int] | None
) -> np.ndarray:
    def build_error(problem: str) -> VideoLifterError:
        return VideoLifterError(f"{path}, line {line.line_number}, {problem}.", "invalid_poses")

    if len(line.cells) != column_count and not (columns and len(line.cells) > max(columns)):
        raise build_error(
            f"has {len(line.cells)} columns, and the first pose has {column_count}. Correct or "
            "remove that line"
        )
    cells = [line.cells[column] for column in columns] if columns else line.cells
    for cell in cells:
        if not is_number(cell) or not np.isfinite(float(cell)):
            raise build_error(
                f"has {cell[:40]!r} instead of finite numbers. Correct or remove that line"
            )
    row = np.array(cells, np.float64)
    if len(row) == _TUM_COLUMNS:
        layout, rotation_error = "timestamp tx ty tz qx qy qz qw", abs(np.linalg.norm(row[4:]) - 1)
    else:  # similarity transforms scale the rotation
        rotation = row.reshape(3, 4)[:, :3]
        max_singular_value, _, min_singular_value = np.linalg.svdvals(rotation)
        layout = "a 3x4 camera-to-world matrix, row by row"
        rotation_error = (
            1 - min_singular_value / max_singular_value
            if np.linalg.det(rotation) > 0
            else np.float64(1)
        )
    if rotation_error > _ROTATION_TOLERANCE:
        raise build_error(f"has an invalid rotation. The columns must be {layout}")
    return row


def _convert_to_poses(rows: np.ndarray) -> list[Rigid]:
    if rows.shape[1] == _TUM_COLUMNS:
        rotations, centres = Rotation.from_quat(rows[:, 4:]), rows[:, 1:4]
    elif rows.shape[1] == _KITTI_COLUMNS:
        matrices = rows.reshape(-1, 3, 4)
        rotations, centres = Rotation.from_matrix(matrices[..., :3]), matrices[..., 3]
    else:  # LLFF's axes are down, right and back; a fifth column and two bounds follow
        matrices = rows[:, :15].reshape(-1, 3, 5)
        rotations, centres = (
            Rotation.from_matrix(matrices[..., [1, 0, 2]] * (1, 1, -1)),
            matrices[..., 3],
        )
    return [
        Rigid(*pose).compute_inverse() for pose in zip(rotations.as_matrix(), centres, strict=True)
    ]
