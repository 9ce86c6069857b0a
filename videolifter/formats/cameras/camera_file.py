"""Reads the cameras to render from, in any supported format."""

from __future__ import annotations

from dataclasses import astuple
from pathlib import Path

import numpy as np
from natsort import natsorted

from videolifter.errors import VideoLifterError
from videolifter.formats.cameras.discovery import find_result_directory, read_cameras
from videolifter.formats.cameras.pose_table import POSE_FORMATS, read_pose_table
from videolifter.formats.cameras.realestate import is_realestate, read_realestate
from videolifter.geometry import Camera, Intrinsics


def read_camera_file(path: Path, intrinsics: Intrinsics) -> list[Camera]:
    """Return the cameras in `path`. `intrinsics` is used if the format stores only poses."""
    if not path.exists():
        raise VideoLifterError(f"There is no camera file {path}. {POSE_FORMATS}", "input_not_found")
    if is_realestate(path):
        cameras = read_realestate(path)
    elif path.is_file() and path.suffix.lower() != ".json":
        cameras = [Camera(intrinsics, pose) for pose in read_pose_table(path)[0]]
    else:
        cameras = read_cameras(path, (intrinsics.width, intrinsics.height))[0]
    if not cameras:
        raise VideoLifterError(
            f"{path} contains no cameras. Specify a file with at least one.", "invalid_poses"
        )
    for camera in cameras:
        parameters = astuple(camera.intrinsics)
        if not (np.isfinite(parameters).all() and min(parameters[:4]) > 0):
            raise VideoLifterError(
                f"{path} has invalid intrinsics, {camera.intrinsics}.", "invalid_poses"
            )
    # COLMAP assigns image ids in an arbitrary read order.
    is_sorted_by_name = path.is_dir() and not find_result_directory(path)
    return natsorted(cameras, key=lambda camera: camera.name) if is_sorted_by_name else cameras
