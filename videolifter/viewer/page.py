"""The viewer as one page, which either embeds its scene or requests it from the server."""

from __future__ import annotations

import gzip
from base64 import b64encode
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from videolifter.geometry import Rigid
from videolifter.rendering.trajectories import create_capture_trajectory
from videolifter.scene.orientation import estimate_near_plane, estimate_up_vector, find_subject
from videolifter.scene.reconstruction import SparseReconstruction
from videolifter.support.templates import render_template
from videolifter.viewer.libraries import BrowserLibraries

_WEB_DIRECTORY = Path(__file__).with_name("web")
_TRAJECTORY_FPS = 10
_MAX_CAMERAS = 2000
_OPENGL_FROM_OPENCV = np.diag([1.0, -1.0, -1.0])


def render_viewer_page(
    libraries: BrowserLibraries,
    description: dict[str, Any] | None = None,
    spz_bytes: bytes | None = None,
) -> bytes:
    modules = libraries.modules | {
        script.stem: script.read_bytes() for script in sorted(_WEB_DIRECTORY.glob("*.js"))
    }
    # Uncompressed, the libraries would be several times larger than a typical scene.
    gzipped_modules = {
        name: b64encode(gzip.compress(source_code, compresslevel=6, mtime=0)).decode()
        for name, source_code in modules.items()
    }
    return render_template(
        "viewer/web/viewer.html",
        gzipped_modules=gzipped_modules,
        licences=libraries.licences,
        description=description,
        spz=spz_bytes,
    )


def describe_cameras(
    reconstruction: SparseReconstruction, input_boundaries: Sequence[int] = ()
) -> dict[str, Any]:
    """Return the JSON description of `reconstruction`'s cameras, without file names."""
    first_rows = [0, *input_boundaries]
    stride = -(-len(reconstruction.cameras) // _MAX_CAMERAS)
    sampled_rows = sorted({*first_rows, *range(0, len(reconstruction.cameras), stride)})
    cameras = [reconstruction.cameras[row] for row in sampled_rows]
    input_intrinsics = [reconstruction.cameras[row].intrinsics for row in first_rows]
    subject, viewing_distance = find_subject(reconstruction)
    return {
        "inputs": [
            {
                "firstRow": sampled_rows.index(first_row),
                "tanHalfFov": [
                    intrinsics.width / 2 / intrinsics.fx,
                    intrinsics.height / 2 / intrinsics.fy,
                ],
            }
            for first_row, intrinsics in zip(first_rows, input_intrinsics, strict=True)
        ],
        "up": estimate_up_vector(reconstruction).tolist(),
        "subject": subject.tolist(),
        "viewingDistance": viewing_distance,
        "nearPlane": estimate_near_plane(reconstruction),
        "frameIndices": [camera.index for camera in cameras],
        "cameras": _serialise_poses(camera.cam_from_world for camera in cameras),
        "trajectory": _serialise_poses(
            create_capture_trajectory(
                reconstruction, _TRAJECTORY_FPS, input_boundaries=input_boundaries
            )
        ),
        "trajectoryFps": _TRAJECTORY_FPS,
    }


def _serialise_poses(poses: Iterable[Rigid]) -> list[list[float]]:
    """Return each camera's position and xyzw quaternion, in three.js's convention."""
    world_from_cams = [pose.compute_inverse() for pose in poses]
    rotations = Rotation.from_matrix(
        [pose.rotation @ _OPENGL_FROM_OPENCV for pose in world_from_cams]
    )
    pose_rows = np.column_stack(
        [[pose.translation for pose in world_from_cams], rotations.as_quat()]
    )
    return [[float(f"{value:.7g}") for value in row] for row in pose_rows.tolist()]
