"""Plücker ray maps, which condition a video model on the camera."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from videolifter.errors import VideoLifterError
from videolifter.geometry.camera import Camera
from videolifter.geometry.transforms import Rigid

if TYPE_CHECKING:
    from torch import Tensor


def plucker_rays(
    cameras: Sequence[Camera], size: tuple[int, int] | None = None, relative: bool = True
) -> Tensor:
    """Return F×6×H×W float32 in CameraCtrl's and AC3D's layout: origin × direction, direction.

    Directions are of unit length and pass through the pixels' centres, without distortion. `size`
    is a width and a height, by default the first camera's; another aspect ratio crops the view.
    Rays are in the first camera's frame, or in the world's if `relative` is false.
    """
    import torch  # the rest of `geometry` works without it

    if not cameras:
        raise VideoLifterError(
            "`cameras` is empty, but ray maps need at least one camera.", "invalid_argument"
        )
    width, height = size or (cameras[0].intrinsics.width, cameras[0].intrinsics.height)
    frame_from_world = cameras[0].cam_from_world if relative else Rigid()
    ray_maps = torch.empty(len(cameras), 6, height, width, dtype=torch.float32)
    intrinsics, directions = None, np.empty((3, 0))
    for camera, planes in zip(cameras, ray_maps.numpy(), strict=True):
        if camera.intrinsics != intrinsics:
            intrinsics = camera.intrinsics
            pinhole = replace(intrinsics.resize_to_fill(width, height), k1=0.0, k2=0.0)
            directions = pinhole.compute_rays(pinhole.compute_pixel_centres()).reshape(-1, 3).T
            directions = (directions / np.linalg.norm(directions, axis=0)).astype(np.float32)
        pose = frame_from_world @ camera.cam_from_world.compute_inverse()
        # Moment and direction are linear in the ray, so one product gives both.
        plucker_from_direction = np.vstack(
            [np.cross(pose.translation, pose.rotation, axisb=0, axisc=0), pose.rotation]
        )
        np.matmul(plucker_from_direction.astype(np.float32), directions, out=planes.reshape(6, -1))
    return ray_maps
