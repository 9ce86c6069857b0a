"""Cameras. The centre of the first pixel is (0.5, 0.5), as in COLMAP."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from videolifter.geometry.distortion import (
    compute_distorted_radius_derivative,
    compute_radial_distortion,
)
from videolifter.geometry.transforms import Rigid

_NEWTON_STEP_COUNT = 12


@dataclass(frozen=True)
class Intrinsics:
    """A pinhole with radial distortion: a ray (x, y, 1) is scaled by 1 + k1 r² + k2 r⁴."""

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    k1: float = 0.0
    k2: float = 0.0

    @classmethod
    def centred(
        cls, width: int, height: int, focal: float, k1: float = 0.0, k2: float = 0.0
    ) -> Intrinsics:
        return cls(width, height, focal, focal, width / 2, height / 2, k1, k2)

    def resized(self, width: int, height: int) -> Intrinsics:
        """Return the intrinsics of the same image, resampled to `width` × `height`."""
        scale_x, scale_y = width / self.width, height / self.height
        return replace(
            self, width=width, height=height,
            fx=self.fx * scale_x, fy=self.fy * scale_y, cx=self.cx * scale_x, cy=self.cy * scale_y,
        )  # fmt: skip

    def resize_to_fill(self, width: int, height: int) -> Intrinsics:
        """Return intrinsics scaled uniformly to fill `width` × `height`, cropping the excess."""
        scale = max(width / self.width, height / self.height)
        return replace(self.resized(width, height), fx=self.fx * scale, fy=self.fy * scale)

    def subsample_pixels(self, stride: int, phase: tuple[int, int] = (0, 0)) -> Intrinsics:
        """Return the intrinsics of every `stride`-th pixel, starting at the pixel `phase`."""
        return replace(
            self, width=self.width // stride, height=self.height // stride,
            fx=self.fx / stride, cx=(self.cx - phase[0] - 0.5) / stride + 0.5,
            fy=self.fy / stride, cy=(self.cy - phase[1] - 0.5) / stride + 0.5,
        )  # fmt: skip

    def compute_pinhole_cover(self) -> Intrinsics:
        """Return the smallest undistorted image containing this one, at the same scale."""
        xs, ys = np.linspace(0.5, self.width - 0.5, 33), np.linspace(0.5, self.height - 0.5, 33)
        pinhole = replace(self, k1=0.0, k2=0.0)
        undistorted_pixels = (
            pinhole.project(self.compute_rays(np.stack(np.meshgrid(xs, ys), -1))) - 0.5
        )
        # A very wide field of view needs an unbounded image plane, so its corners are cropped.
        size = np.array([self.width, self.height])
        min_pixel = np.maximum(undistorted_pixels.min((0, 1)), -0.25 * size).round()
        max_pixel = np.minimum(undistorted_pixels.max((0, 1)), 1.25 * size).round()
        width, height = (int(length) for length in max_pixel - min_pixel + 1)
        cx, cy = (float(coordinate) for coordinate in (self.cx, self.cy) - min_pixel)
        return replace(pinhole, width=width, height=height, cx=cx, cy=cy)

    def compute_pixel_centres(self) -> np.ndarray:
        """Return the (H, W, 2) x and y of every pixel centre."""
        return np.stack(np.meshgrid(np.arange(self.width), np.arange(self.height)), -1) + 0.5

    def project(self, points: np.ndarray) -> np.ndarray:
        """Project (..., 3) points in the camera's frame to (..., 2) pixels."""
        rays = points[..., :2] / points[..., 2:]
        r2 = np.square(rays).sum(-1, keepdims=True)
        distortion_scale = 1 + compute_radial_distortion(r2, self.k1, self.k2)
        return rays * distortion_scale * (self.fx, self.fy) + (self.cx, self.cy)

    def compute_rays(self, pixels: np.ndarray) -> np.ndarray:
        """Unproject (..., 2) pixels to (..., 3) points at depth 1."""
        rays = (pixels - (self.cx, self.cy)) / (self.fx, self.fy)
        if self.k1 or self.k2:
            distorted_r2 = np.square(rays).sum(-1, keepdims=True)
            undistortion_scale = np.ones_like(distorted_r2)
            for _ in range(_NEWTON_STEP_COUNT):
                r2 = distorted_r2 * undistortion_scale * undistortion_scale
                residual = (
                    undistortion_scale * (1 + compute_radial_distortion(r2, self.k1, self.k2)) - 1
                )
                undistortion_scale -= residual / compute_distorted_radius_derivative(
                    r2, self.k1, self.k2
                )
            rays = rays * undistortion_scale
        return np.concatenate([rays, np.ones_like(rays[..., :1])], -1)


@dataclass(frozen=True, eq=False)
class Camera:
    """The intrinsics and pose of one frame."""

    intrinsics: Intrinsics
    cam_from_world: Rigid
    index: int = 0
    """The frame's position in the input."""
    name: str = ""
    timestamp: float = 0.0
    """Seconds for a video; the index for anything else."""

    @property
    def centre(self) -> np.ndarray:
        return self.cam_from_world.compute_inverse().translation

    def project(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Project (..., 3) world points to (..., 2) pixels and (...) depths."""
        camera_points = self.cam_from_world.transform_points(points)
        return self.intrinsics.project(camera_points), camera_points[..., 2]

    def unproject(self, pixels: np.ndarray, depths: np.ndarray) -> np.ndarray:
        """Return the world points at `pixels` and `depths`: the inverse of `project`."""
        return self.cam_from_world.compute_inverse().transform_points(
            self.intrinsics.compute_rays(pixels) * depths[..., None]
        )


def format_frame_name(index: int) -> str:
    """Return the `Camera.name` of a frame that has no file of its own."""
    return f"frame_{index:06d}.jpg"
