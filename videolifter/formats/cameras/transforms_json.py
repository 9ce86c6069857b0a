"""The `transforms.json` of NeRF, Instant-NGP and Nerfstudio."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from videolifter.errors import VideoLifterError
from videolifter.geometry import Camera, Intrinsics, Rigid
from videolifter.geometry.field_of_view import convert_fov_to_focal

TRANSFORMS_FILE = "transforms.json"

_OPENGL_FROM_OPENCV = np.diag([1.0, -1.0, -1.0])
_DISTORTION_TERMS = ("k1", "k2", "k3", "k4", "p1", "p2")
_RADIAL_MODELS = ("OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "SIMPLE_RADIAL", "RADIAL")


def read_transforms(path: Path, size: tuple[int, int]) -> tuple[list[Camera], set[str]]:
    """Return the cameras, and the distortion coefficients that `Intrinsics` has no field for.

    `size` is the default where the file gives no image size.
    """
    with _convert_parse_errors(path):
        entries = _read_entries(path)
        cameras = [
            Camera(_parse_intrinsics(entry, size), _parse_pose(entry), name=str(entry["file_path"]))
            for entry in entries
        ]
    return cameras, {
        name for name in _DISTORTION_TERMS[2:] if any(entry.get(name) for entry in entries)
    }


def read_transforms_masks(path: Path) -> list[Path | None]:
    """Return the absolute `mask_path` of each camera that `read_transforms` returns."""
    with _convert_parse_errors(path):
        names = [entry.get("mask_path") for entry in _read_entries(path)]
        return [resolve_entry_path(path, name) if name else None for name in names]


def resolve_entry_path(path: Path, name: str) -> Path:
    """Resolve `name`, a `file_path` or `mask_path` of the file at `path`."""
    return Path(os.path.abspath(path.parent / str(name).replace("\\", "/")))


def write_transforms(
    path: Path,
    cameras: list[Camera],
    image_directory: str,
    point_cloud_path: str,
    mask_paths: Sequence[str] = (),
) -> None:
    """Write Nerfstudio's format. The directory, the PLY and the masks are relative to `path`."""
    axis_flip, has_shared_intrinsics = (
        Rigid(_OPENGL_FROM_OPENCV),
        len({camera.intrinsics for camera in cameras}) == 1,
    )
    # Nerfstudio reads per-frame intrinsics only if the file has no global ones.
    frames = [
        {
            "file_path": f"{image_directory}/{camera.name}",
            "transform_matrix": (camera.cam_from_world.compute_inverse() @ axis_flip)
            .as_matrix()
            .tolist(),
            **({} if has_shared_intrinsics else _encode_intrinsics(camera.intrinsics)),
            **({"mask_path": mask_paths[row]} if mask_paths else {}),
        }
        for row, camera in enumerate(cameras)
    ]
    document = {
        "camera_model": "OPENCV",
        **(_encode_intrinsics(cameras[0].intrinsics) if has_shared_intrinsics else {}),
        "ply_file_path": point_cloud_path,
        "frames": frames,
    }
    path.write_text(json.dumps(document, indent=1) + "\n")


@contextmanager
def _convert_parse_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, ValueError, TypeError, IndexError, ArithmeticError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise VideoLifterError(
            f"{path} cannot be used as a transforms.json ({cause}). It needs a perspective camera, "
            "and `frames` that each have a `file_path` and a `transform_matrix`.",
            "invalid_poses",
        ) from error


def _read_entries(path: Path) -> list[dict[str, Any]]:
    """Return the frame entries of `path`, with the file's top-level keys as defaults."""
    document = json.loads(path.read_bytes())
    defaults = _expand_distortion(document)
    return [defaults | _expand_distortion(frame) for frame in document["frames"]]


def _expand_distortion(entry: dict[str, Any]) -> dict[str, Any]:
    """Return `entry` with `distortion_params` overriding k1 to p2, as in Nerfstudio."""
    if "distortion_params" not in entry or (values := entry["distortion_params"]) is None:
        return entry
    if len(values) != len(_DISTORTION_TERMS):
        raise ValueError(f"`distortion_params` must be [{', '.join(_DISTORTION_TERMS)}]")
    return entry | dict(zip(_DISTORTION_TERMS, map(float, values), strict=True))


def _encode_intrinsics(intrinsics: Intrinsics) -> dict[str, float]:
    return {
        "w": intrinsics.width, "h": intrinsics.height,
        "fl_x": intrinsics.fx, "fl_y": intrinsics.fy, "cx": intrinsics.cx, "cy": intrinsics.cy,
        "k1": intrinsics.k1, "k2": intrinsics.k2, "p1": 0.0, "p2": 0.0,
    }  # fmt: skip


def _parse_intrinsics(entry: dict[str, Any], size: tuple[int, int]) -> Intrinsics:
    model = "OPENCV_FISHEYE" if entry.get("is_fisheye") else entry.get("camera_model", "OPENCV")
    if str(model).strip().upper() not in _RADIAL_MODELS:
        raise ValueError(f"the camera_model {model!r} is not supported")
    width, height = round(float(entry.get("w", size[0]))), round(float(entry.get("h", size[1])))
    fx = entry.get("fl_x")
    if fx is None:
        fx = convert_fov_to_focal(float(entry["camera_angle_x"]), width)
    defaults = {"fl_y": fx, "cx": width / 2, "cy": height / 2, "k1": 0, "k2": 0}
    parameters = (float(entry.get(name, default)) for name, default in defaults.items())
    return Intrinsics(width, height, float(fx), *parameters)


def _parse_pose(entry: dict[str, Any]) -> Rigid:
    matrix = np.array(entry["transform_matrix"], np.float64)
    if not np.isfinite(matrix).all():
        raise ValueError("a pose is not finite")
    # Some writers scale the entire matrix, and all of them round it.
    rotation = Rotation.from_matrix(matrix[:3, :3] @ _OPENGL_FROM_OPENCV).as_matrix()
    return Rigid(rotation, matrix[:3, 3]).compute_inverse()
