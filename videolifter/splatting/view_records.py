"""Accessors for arrays of view records: each a camera with its exposure and its training state.

Other packages may index, concatenate, copy and store these arrays, but do not name their fields.
"""

from __future__ import annotations

import numpy as np

from videolifter.geometry import Intrinsics, Rigid
from videolifter.splatting import layout


def create_record(intrinsics: Intrinsics, cam_from_world: Rigid, near_plane: float) -> np.ndarray:
    """Return one record with unit gains. Its pose is fixed until `set_pose_bases` is called."""
    if intrinsics.k1 or intrinsics.k2:
        raise ValueError(
            f"the kernels need k1 = k2 = 0, got k1={intrinsics.k1} and k2={intrinsics.k2}; "
            "use `intrinsics.compute_pinhole_cover()`"
        )
    record = np.zeros((), layout.VIEW)
    record["rotation"], record["translation"] = cam_from_world.rotation, cam_from_world.translation
    record["pinhole"] = intrinsics.fx, intrinsics.fy, intrinsics.cx, intrinsics.cy
    record["near_plane"], record["dilation"] = near_plane, layout.DILATION
    record["gain"] = record["gain_prior"] = 1
    return record


def create_replay_records(records: np.ndarray, sizes: np.ndarray | tuple[int, int]) -> np.ndarray:
    """Return the same cameras as replay views, whose poses and unit gains training leaves fixed.

    `sizes` are the images' widths and heights. The result's intrinsics are for a 1×1 image.
    """
    replay_records = np.zeros(len(records), layout.VIEW)
    for field_name in ("rotation", "translation", "near_plane", "dilation"):
        replay_records[field_name] = records[field_name]
    replay_records["pinhole"] = records["pinhole"] / np.tile(sizes, 2)
    replay_records["gain"], replay_records["is_replay"] = 1, True
    return replay_records


def resize_records(unit_records: np.ndarray, intrinsics: Intrinsics) -> np.ndarray:
    """Return a copy of records for a 1×1 image, scaled to the size of `intrinsics`."""
    records = unit_records.copy()
    records["pinhole"] *= np.tile([intrinsics.width, intrinsics.height], 2)
    return records


def divide_dilation(records: np.ndarray, divisor: float) -> None:
    """Divide, in place, the variance that rendering adds to each footprint."""
    records["dilation"] /= divisor


def set_pose_bases(records: np.ndarray, bases: np.ndarray | list[np.ndarray]) -> None:
    """Set each view's 6×6 matrix from an Adam update to a twist (translation, rotation)."""
    records["pose_basis"] = bases


def get_rotations(records: np.ndarray) -> np.ndarray:
    """Return the (..., 3, 3) float32 rotations of `cam_from_world`."""
    return records["rotation"].copy()


def get_translations(records: np.ndarray) -> np.ndarray:
    """Return the (..., 3) float32 translations of `cam_from_world`."""
    return records["translation"].copy()


def get_pinhole_parameters(records: np.ndarray) -> np.ndarray:
    """Return (..., 4) float32 fx, fy, cx and cy."""
    return records["pinhole"].copy()


def get_near_planes(records: np.ndarray) -> np.ndarray:
    return records["near_plane"].copy()
