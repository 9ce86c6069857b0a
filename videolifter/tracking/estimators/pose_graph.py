"""Sim(3) pose graph optimisation, which distributes the error of a loop over its keyframes."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse.linalg
from scipy.spatial.transform import Rotation

from videolifter.geometry import Similarity

_REWEIGHTING_ITERATIONS = 4
# The rotation, translation and log scale residuals at which an edge's weight is halved.
_CAUCHY_SCALES = np.array([np.radians(2), 0.05, 0.08])


@dataclass(frozen=True, eq=False)
class Sim3Poses:
    """The poses of F frames. Each frame's unit of length is its median scene depth."""

    rotations: np.ndarray
    """(F, 3, 3) camera from world."""
    centres: np.ndarray
    depths: np.ndarray

    def transform_frames(self, mask: np.ndarray, transform: Similarity) -> Sim3Poses:
        """Return a copy with `transform` applied to the frames in the (F,) `mask`."""
        return Sim3Poses(
            np.where(mask[:, None, None], self.rotations @ transform.rotation.T, self.rotations),
            np.where(mask[:, None], transform.transform_points(self.centres), self.centres),
            np.where(mask, transform.scale * self.depths, self.depths),
        )

    def compute_edges(self, pairs: np.ndarray, weights: np.ndarray) -> Sim3Edges:
        """Return the relative poses of (E, 2) `pairs` of frames."""
        first_ids, second_ids = pairs.T
        offsets = np.einsum(
            "eij,ej->ei",
            self.rotations[first_ids],
            self.centres[second_ids] - self.centres[first_ids],
        )
        return Sim3Edges(
            pairs,
            self.rotations[second_ids] @ self.rotations[first_ids].transpose(0, 2, 1),
            offsets / self.depths[first_ids, None],
            np.log(self.depths[second_ids] / self.depths[first_ids]),
            weights,
        )


@dataclass(frozen=True, eq=False)
class Sim3Edges:
    """E poses of a second frame relative to a first, invariant to a global similarity."""

    pairs: np.ndarray
    rotations: np.ndarray
    """Second from first."""
    offsets: np.ndarray
    """The second frame's centre, in the first frame's axes and unit."""
    log_scales: np.ndarray
    """The logarithm of the second frame's unit divided by the first frame's."""
    weights: np.ndarray

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, rows: np.ndarray | list[int]) -> Sim3Edges:
        return Sim3Edges(*(column[rows] for column in vars(self).values()))

    def crosses_cut(self, frame_mask: np.ndarray) -> np.ndarray:
        """Return (E,): whether exactly one frame of each edge is in the (F,) `frame_mask`."""
        return frame_mask[self.pairs[:, 0]] != frame_mask[self.pairs[:, 1]]

    def compute_residuals(self, poses: Sim3Poses) -> np.ndarray:
        """Return (E, 3) residuals of `poses`: in radians, the first frame's unit, and log scale."""
        actual_edges = poses.compute_edges(self.pairs, self.weights)
        cosines = (np.einsum("eij,eij->e", actual_edges.rotations, self.rotations) - 1) / 2
        return np.stack([
            np.arccos(cosines.clip(-1, 1)),
            np.linalg.norm(actual_edges.offsets - self.offsets, axis=1),
            np.abs(actual_edges.log_scales - self.log_scales),
        ], 1)  # fmt: skip


def concatenate_edges(*edge_sets: Sim3Edges) -> Sim3Edges:
    columns = zip(*(vars(edges).values() for edges in edge_sets), strict=True)
    return Sim3Edges(*map(np.concatenate, columns))


def optimise_pose_graph(poses: Sim3Poses, edges: Sim3Edges) -> Sim3Poses:
    """Return `poses` fitted to `edges`. Reweighting confines the error to an outlier edge."""
    squared_errors = np.zeros(len(edges))
    for _ in range(_REWEIGHTING_ITERATIONS):
        weights = edges.weights / (1 + squared_errors)
        poses = _solve_least_squares(poses, replace(edges, weights=weights))
        squared_errors = np.square(edges.compute_residuals(poses) / _CAUCHY_SCALES).sum(1)
        if squared_errors.max() < 1:
            break
    return poses


def _solve_least_squares(poses: Sim3Poses, edges: Sim3Edges) -> Sim3Poses:
    """Fit `poses` to `edges` linearly: the rotations, then the scales, then the centres."""
    first_ids, second_ids = edges.pairs.T
    rows = np.arange(len(edges))
    incidence = scipy.sparse.csr_array(
        (
            np.repeat([-1.0, 1.0], len(rows)),
            (np.tile(rows, 2), np.concatenate([first_ids, second_ids])),
        ),
        (len(rows), len(poses.depths)),
    )

    def solve_updates(residuals: np.ndarray, weights: np.ndarray) -> np.ndarray:
        weighted_incidence = incidence.T * (weights / np.median(weights))
        laplacian = weighted_incidence @ incidence + 1e-9 * scipy.sparse.eye_array(
            len(poses.depths)
        )
        return scipy.sparse.linalg.splu(laplacian.tocsc()).solve(weighted_incidence @ residuals)

    rotations = poses.rotations
    for _ in range(3):
        residuals = (
            rotations[second_ids].transpose(0, 2, 1) @ edges.rotations @ rotations[first_ids]
        )
        updates = solve_updates(Rotation.from_matrix(residuals).as_rotvec(), edges.weights)
        rotations = rotations @ Rotation.from_rotvec(updates).as_matrix()
    residuals = edges.log_scales - incidence @ np.log(poses.depths)
    depths = poses.depths * np.exp(solve_updates(residuals, edges.weights))
    offsets = np.einsum("eji,ej->ei", rotations[first_ids], edges.offsets) * depths[first_ids, None]
    residuals = offsets - incidence @ poses.centres
    translations = solve_updates(residuals, edges.weights / np.square(depths[first_ids]))
    return Sim3Poses(rotations, poses.centres + translations, depths)
