"""The TUM RGB-D trajectory format, which evo and most SLAM tools read."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from videolifter.geometry import Camera


def write_tum(path: Path, cameras: list[Camera]) -> None:
    """Write `timestamp tx ty tz qx qy qz qw` for each camera: camera to world, OpenCV axes."""
    rotations = Rotation.from_matrix([camera.cam_from_world.rotation.T for camera in cameras])
    rows = np.column_stack(
        [
            [camera.timestamp for camera in cameras],
            [camera.centre for camera in cameras],
            rotations.as_quat(canonical=True),
        ]
    )
    np.savetxt(path, rows, fmt=["%.6f"] + ["%.9g"] * 7)
