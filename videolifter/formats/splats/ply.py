"""The PLY layout of the original 3D Gaussian Splatting code, which every viewer reads."""

from __future__ import annotations

import os
from itertools import islice, takewhile
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch

from videolifter.errors import VideoLifterError
from videolifter.formats.splats.packing import iter_row_batches
from videolifter.splatting import Gaussians

_PREAMBLE = ["ply", "format binary_little_endian 1.0"]
_MAX_HEADER_LINES = 1000
_HARMONIC_COUNTS = (1, 4, 9, 16)


def _list_property_names(harmonic_count: int) -> dict[str, list[str]]:
    """Return the property names in file order. `f_rest` is ordered red, then green, then blue."""

    def list_indexed_names(prefix: str, count: int) -> list[str]:
        return [f"{prefix}_{i}" for i in range(count)]

    return {
        "means": ["x", "y", "z"],
        "normals": ["nx", "ny", "nz"],
        "base": list_indexed_names("f_dc", 3),
        "rest": list_indexed_names("f_rest", 3 * (harmonic_count - 1)),
        "opacity": ["opacity"],
        "scales": list_indexed_names("scale", 3),
        "rotation": list_indexed_names("rot", 4),
    }


def write_ply(file: BinaryIO, gaussians: Gaussians) -> None:
    columns = _list_property_names(gaussians.harmonics.shape[1])
    _write_header(
        file, len(gaussians), [f"float {name}" for names in columns.values() for name in names]
    )
    for rows in iter_row_batches(len(gaussians)):
        batch = gaussians[rows]
        blocks = [
            batch.means,
            torch.zeros_like(batch.means),
            batch.harmonics[:, 0],
            *batch.harmonics[:, 1:].unbind(2),
            batch.opacity_logits[:, None],
            batch.log_scales,
            batch.quats_wxyz,
        ]
        file.write(torch.cat(blocks, 1).numpy(force=True).astype("<f4", copy=False).data)


def write_points(path: Path, points: np.ndarray, colours: np.ndarray) -> None:
    """Write (N, 3) `points` with uint8 `colours` to `path` as a PLY point cloud."""
    properties = ["float x", "float y", "float z", "uchar red", "uchar green", "uchar blue"]
    with path.open("wb") as file:
        _write_header(file, len(points), properties)
        file.write(
            np.hstack([np.ascontiguousarray(points, "<f4").view(np.uint8), colours]).tobytes()
        )


def _write_header(file: BinaryIO, vertex_count: int, properties: list[str]) -> None:
    lines = [
        *_PREAMBLE,
        f"element vertex {vertex_count}",
        *(f"property {declaration}" for declaration in properties),
    ]
    file.write("\n".join([*lines, "end_header\n"]).encode())


def read_ply(path: Path) -> Gaussians:
    """Read the Gaussians in `path`. Other editors may store the properties in any order."""
    try:
        with path.open("rb") as file:
            return _read_rows(file, *_read_header(file))
    except ValueError as error:
        raise VideoLifterError(
            f"{path} is not a complete Gaussian splat file ({error}). "
            "Copy it again, or export it as an uncompressed PLY.",
            "result_damaged",
        ) from error


def _read_header(file: BinaryIO) -> tuple[int, list[str]]:
    lines = (line.decode().strip() for line in islice(file, _MAX_HEADER_LINES))
    header = takewhile(lambda line: line != "end_header", lines)
    magic, encoding, element, *properties = (
        line for line in header if not line.startswith("comment")
    )
    if [magic, encoding] != _PREAMBLE or not all(
        line.startswith("property float ") for line in properties
    ):
        raise ValueError("the header must declare one binary element of float properties")
    vertex_count = int(element.removeprefix("element vertex "))
    if (os.fstat(file.fileno()).st_size - file.tell()) // 4 != vertex_count * len(properties):
        raise ValueError(f"the file size does not match the header's {vertex_count} vertices")
    return vertex_count, [line.split()[-1] for line in properties]


def _read_rows(file: BinaryIO, vertex_count: int, names: list[str]) -> Gaussians:
    """Read `vertex_count` rows in batches, so that the scene is never in memory twice."""
    harmonic_count = 1 + sum(name.startswith("f_rest_") for name in names) // 3
    if harmonic_count not in _HARMONIC_COUNTS:
        raise ValueError("the SH degree is not from 0 to 3")
    names_by_field = _list_property_names(harmonic_count)
    harmonic_names = (
        np.vstack([names_by_field["base"], np.reshape(names_by_field["rest"], (3, -1)).T])
        .ravel()
        .tolist()
    )
    fields = (
        names_by_field["means"],
        names_by_field["scales"],
        names_by_field["rotation"],
        names_by_field["opacity"],
        harmonic_names,
    )
    columns = [[names.index(name) for name in field] for field in fields]
    blocks = [
        np.empty((vertex_count, len(column_indices)), np.float32) for column_indices in columns
    ]
    for rows in iter_row_batches(vertex_count):
        values = np.fromfile(file, "<f4", len(blocks[0][rows]) * len(names)).reshape(-1, len(names))
        for block, column_indices in zip(blocks, columns, strict=True):
            block[rows] = values.take(column_indices, 1)
    means, scales, quats, opacities, harmonics = map(torch.from_numpy, blocks)
    return Gaussians(
        means, scales, quats, opacities[:, 0], harmonics.view(vertex_count, harmonic_count, 3)
    )
