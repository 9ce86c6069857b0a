"""Camera paths through the room."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from videolifter.geometry import Camera, Intrinsics, Rigid, Similarity, format_frame_name, look_at

_LOOK_AT_TARGET = np.array([0.0, -0.6, 0.0])


def create_cameras(intrinsics: Intrinsics, poses: Iterable[Rigid]) -> list[Camera]:
    """Return one camera for each `cam_from_world`, labelled like frames passed as arrays."""
    return [
        Camera(intrinsics, pose, index, format_frame_name(index), float(index))
        for index, pose in enumerate(poses)
    ]


def arc(intrinsics: Intrinsics, count: int, degrees: float = 60.0) -> list[Camera]:
    """Return `count` cameras on an arc of `degrees` around the objects, with hand-held jitter."""
    angles = np.radians(np.linspace(-degrees / 2, degrees / 2, count))
    return create_cameras(intrinsics, map(_compute_pose, angles))


def orbit(intrinsics: Intrinsics, count: int) -> list[Camera]:
    """Return `count` cameras on a full circle. The last is one step before the first."""
    return arc(intrinsics, count, 360 * (count - 1) / count)


def position_error(cameras: list[Camera], true_cameras: list[Camera]) -> float:
    """Return the RMS distance in metres from the same frames' true cameras, after alignment."""
    estimated_centres = np.array([camera.centre for camera in cameras])
    true_centres = np.array([true_cameras[camera.index].centre for camera in cameras])
    residuals = (
        Similarity.fit_to_points(estimated_centres, true_centres).transform_points(
            estimated_centres
        )
        - true_centres
    )
    return float(np.sqrt(np.square(residuals).sum(1).mean()))


def _compute_pose(angle: float) -> Rigid:
    radius = 3.1 + 0.2 * np.sin(3 * angle)
    eye = radius * np.sin(angle), -1.55 - 0.2 * np.sin(4 * angle + 1), -radius * np.cos(angle)
    return look_at(eye, _LOOK_AT_TARGET + 0.08 * np.sin(np.array([5, 7, 6]) * angle + (0, 1, 2)))
