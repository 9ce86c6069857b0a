"""Measures the frustum overlap and parallax between cameras, on a set of points."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from videolifter.geometry import Intrinsics

MAX_POINTS = 100


class ViewOverlap(NamedTuple):
    """Each array has one element for each of the other cameras."""

    visible_fraction: np.ndarray
    """The fraction of the points that project into its image."""
    parallax_degrees: np.ndarray

    @property
    def view_distance(self) -> np.ndarray:
        """A dissimilarity score. Up to 1, a depth map of one camera is valid for the other too."""
        return (1 - self.visible_fraction) / 0.25 + self.parallax_degrees / 15


def compute_view_overlap(
    points: np.ndarray, centre: np.ndarray, intrinsics: Intrinsics, cams_from_world: np.ndarray
) -> ViewOverlap:
    """Compare the view of (M, 3) `points` from `centre` with those of (N, 3, 4) pinhole poses."""
    points = points[:: len(points) // MAX_POINTS + 1]
    camera_points, is_visible = transform_to_cameras(points, intrinsics, cams_from_world)
    other_rays, rays = camera_points @ cams_from_world[..., :3], points - centre
    sines = np.linalg.norm(np.cross(other_rays, rays), axis=-1)
    angles = np.arctan2(sines, (other_rays * rays).sum(-1))
    return ViewOverlap(is_visible.mean(1), np.degrees(np.median(angles, 1)))


def transform_to_cameras(
    points: np.ndarray, intrinsics: Intrinsics, cams_from_world: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N, M, 3) points in each camera's frame, and an (N, M) in-frustum mask."""
    camera_points = points @ cams_from_world[..., :3].mT + cams_from_world[:, None, :, 3]
    with np.errstate(divide="ignore", invalid="ignore"):
        pixels = intrinsics.project(camera_points)
    in_bounds = (pixels > 0) & (pixels < (intrinsics.width, intrinsics.height))
    return camera_points, in_bounds.all(-1) & (camera_points[..., 2] > 0)
