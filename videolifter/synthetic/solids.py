"""Boxes and ellipsoids. Vectors are (3, N), because NumPy is fastest along a long last axis.

Each solid is the cube or sphere of radius 1 in its own frame, and has a texture for each of the six
faces of that cube. Face `2 * axis + 1` lies on the positive side of its axis.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

FACE_AXES = np.array([[2, 1], [0, 2], [0, 1]])
"""For each axis, the axes along the columns and the rows of its two faces."""


@dataclass(frozen=True)
class Box:
    centre: tuple[float, float, float]
    half_size: tuple[float, float, float]
    yaw_degrees: float = 0.0

    @cached_property
    def _local_from_world(self) -> np.ndarray:
        cos, sin = np.cos(np.radians(self.yaw_degrees)), np.sin(np.radians(self.yaw_degrees))
        rotation = np.array([[cos, 0, -sin], [0, 1, 0], [sin, 0, cos]])
        return (rotation / np.array(self.half_size)[:, None]).astype(np.float32)

    def transform_to_local(self, points: np.ndarray) -> np.ndarray:
        return self._local_from_world @ (points - np.array(self.centre, np.float32)[:, None])

    def intersect_rays(self, origins: np.ndarray, rays: np.ndarray) -> np.ndarray:
        """Return the multiple of each ray at which it intersects the surface, or infinity."""
        with np.errstate(divide="ignore", invalid="ignore"):
            entry_distance, exit_distance = self._intersect_local_rays(
                self.transform_to_local(origins), self._local_from_world @ rays
            )
        hit_distance = np.where(entry_distance > 0, entry_distance, exit_distance)
        return np.where(
            (entry_distance <= exit_distance) & (hit_distance > 0), hit_distance, np.float32(np.inf)
        )

    def map_to_surface(self, cube_points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return world points and outward unit normals for points on the cube's faces."""
        points = np.linalg.inv(self._local_from_world) @ self._map_from_cube(cube_points)
        return points + np.array(self.centre, np.float32)[:, None], self.compute_normals(
            cube_points
        )

    def compute_normals(self, local_points: np.ndarray) -> np.ndarray:
        normals = self._local_from_world.T @ self._compute_local_normals(local_points)
        return normals / np.sqrt(np.square(normals).sum(0))

    def _intersect_local_rays(
        self, origins: np.ndarray, rays: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        mid_distance, half_interval = -origins / rays, 1 / np.abs(rays)
        return np.fmax.reduce(mid_distance - half_interval), np.fmin.reduce(
            mid_distance + half_interval
        )

    def _map_from_cube(self, cube_points: np.ndarray) -> np.ndarray:
        return cube_points

    def _compute_local_normals(self, local_points: np.ndarray) -> np.ndarray:
        return local_points * (np.abs(local_points) == np.abs(local_points).max(0))


class Ellipsoid(Box):
    """The ellipsoid that fits inside the box."""

    def _intersect_local_rays(
        self, origins: np.ndarray, rays: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        squared_length = np.square(rays).sum(0)
        mid_distance = -(origins * rays).sum(0) / squared_length
        half_interval = np.sqrt(
            (1 - np.square(origins + mid_distance * rays).sum(0)) / squared_length
        )
        return mid_distance - half_interval, mid_distance + half_interval

    def _map_from_cube(self, cube_points: np.ndarray) -> np.ndarray:
        return cube_points / np.sqrt(np.square(cube_points).sum(0))

    def _compute_local_normals(self, local_points: np.ndarray) -> np.ndarray:
        return local_points


def compute_face_coordinates(local_points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the face that each local point maps to, and its column and row there, from 0 to 1."""
    x, y, z = local_points
    magnitudes = np.abs(local_points)
    max_magnitude = magnitudes.max(0)
    is_x_face = magnitudes[0] == max_magnitude
    is_y_face = (magnitudes[1] == max_magnitude) & ~is_x_face
    face = np.where(is_x_face, x > 0, np.where(is_y_face, 2 + (y > 0), 4 + (z > 0)))
    column, row = (
        0.5 + 0.5 * np.stack([np.where(is_x_face, z, x), np.where(is_y_face, z, y)]) / max_magnitude
    )
    return face, column, row


def create_face_grid(face: int, row_count: int, column_count: int) -> np.ndarray:
    """Return (3, rows * columns) points on the cube, at the centres of a grid over one face."""
    points = np.full((3, row_count, column_count), 2 * (face % 2) - 1, np.float32)
    column_axis, row_axis = FACE_AXES[face // 2]
    points[column_axis] = (2 * np.arange(column_count) + 1) / column_count - 1
    points[row_axis] = ((2 * np.arange(row_count) + 1) / row_count - 1)[:, None]
    return points.reshape(3, -1)
