"""Rigid and similarity transforms, named target-from-source: `c_from_b @ b_from_a`."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

_DOWN = np.array([0.0, 1.0, 0.0])


@dataclass(frozen=True, eq=False)
class Rigid:
    """x -> rotation @ x + translation."""

    rotation: np.ndarray = field(default_factory=lambda: np.eye(3))
    translation: np.ndarray = field(default_factory=lambda: np.zeros(3))

    @classmethod
    def from_matrix(cls, matrix: np.ndarray) -> Rigid:
        """Create the transform from a 3×4 or 4×4 matrix."""
        matrix = np.array(matrix, np.float64)
        return cls(matrix[:3, :3], matrix[:3, 3])

    def as_matrix(self) -> np.ndarray:
        """Return the 4×4 matrix."""
        matrix = np.eye(4)
        matrix[:3, :3], matrix[:3, 3] = self.rotation, self.translation
        return matrix

    def compute_inverse(self) -> Rigid:
        return Rigid(self.rotation.T, -self.rotation.T @ self.translation)

    def __matmul__(self, other: Rigid) -> Rigid:
        return Rigid(self.rotation @ other.rotation, self.transform_points(other.translation))

    def transform_points(self, points: np.ndarray) -> np.ndarray:
        """Transform (..., 3) points."""
        return points @ self.rotation.T + self.translation


@dataclass(frozen=True, eq=False)
class Similarity:
    """x -> scale * rotation @ x + translation."""

    scale: float = 1.0
    rotation: np.ndarray = field(default_factory=lambda: np.eye(3))
    translation: np.ndarray = field(default_factory=lambda: np.zeros(3))

    @classmethod
    def fit_to_points(cls, source: np.ndarray, target: np.ndarray) -> Similarity:
        """Return the least-squares `target_from_source` of (N, 3) point sets (Umeyama, 1991)."""
        source_mean, target_mean = source.mean(0), target.mean(0)
        source, target = source - source_mean, target - target_mean
        left_vectors, singular_values, right_vectors = np.linalg.svd(target.T @ source)
        signs = np.array([1, 1, np.sign(np.linalg.det(left_vectors @ right_vectors))])
        rotation = (left_vectors * signs) @ right_vectors
        scale = float(singular_values @ signs / np.square(source).sum())
        return cls(scale, rotation, target_mean - scale * rotation @ source_mean)

    def compute_inverse(self) -> Similarity:
        inverse_rotation = self.rotation.T
        return Similarity(
            1 / self.scale, inverse_rotation, -inverse_rotation @ self.translation / self.scale
        )

    def __matmul__(self, other: Similarity) -> Similarity:
        return Similarity(
            self.scale * other.scale,
            self.rotation @ other.rotation,
            self.transform_points(other.translation),
        )

    def transform_points(self, points: np.ndarray) -> np.ndarray:
        """Transform (..., 3) points."""
        return self.scale * points @ self.rotation.T + self.translation

    def transform_pose(self, cam_from_source: Rigid) -> Rigid:
        """Return the pose that gives the same view of the transformed world."""
        rotation = cam_from_source.rotation @ self.rotation.T
        return Rigid(
            rotation, self.scale * cam_from_source.translation - rotation @ self.translation
        )


def look_at(eye: ArrayLike, target: ArrayLike) -> Rigid:
    """Return the `cam_from_world` of a camera at `eye` that faces `target`, with no roll."""
    eye = np.asarray(eye, np.float64)
    forward = np.asarray(target) - eye
    right = np.cross(_DOWN, forward)
    axes = np.stack([right, np.cross(forward, right), forward])
    rotation = axes / np.linalg.norm(axes, axis=1, keepdims=True)
    return Rigid(rotation, -rotation @ eye)
