"""The linear solver of bundle adjustment: the Schur complement, which eliminates the points."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import scipy.linalg
import scipy.sparse.linalg

from videolifter.tracking.estimators.grouped_statistics import find_runs

_POINTS_PER_CHUNK = 256
_MAX_DENSE_CAMERAS = 400
# Above these block counts per camera, forming or factorising the system costs more than iterating.
_MAX_PRODUCTS_PER_CAMERA, _MAX_BLOCKS_PER_CAMERA = 2500, 80
_CG_ITERATIONS = 40


@dataclass(frozen=True, eq=False)
class _PointChunk:
    """Points observed by mostly the same cameras, so that one dense product eliminates them."""

    rows: np.ndarray
    local_point_indices: np.ndarray
    local_camera_indices: np.ndarray
    cameras: np.ndarray


class ReducedCameraSystem:
    """The sparsity pattern of one problem, whose observations are sorted by point.

    The system is formed and factorised unless it is both large and dense, as for minutes of video
    of one room. Conjugate gradients then keep the cost linear in the number of observations.
    """

    def __init__(
        self,
        camera_indices: np.ndarray,
        point_indices: np.ndarray,
        camera_count: int,
        refine_points: bool,
    ) -> None:
        """Analyse the sparsity pattern. The first `camera_count` cameras are variable."""
        self._camera_count = camera_count
        self._camera_indices, self._point_indices = camera_indices, point_indices
        self._point_starts, _ = find_runs(point_indices)
        index_type = np.min_scalar_type(camera_indices.max())
        order = np.argsort(camera_indices.astype(index_type), kind="stable")
        bounds = np.searchsorted(camera_indices[order], np.arange(camera_count + 1))
        self._camera_bounds = bounds.tolist()
        self._camera_order = order[: self._camera_bounds[-1]]
        self._chunks = (
            _partition_points(camera_indices, point_indices, camera_count) if refine_points else []
        )
        product_count = sum(len(chunk.cameras) ** 2 for chunk in self._chunks)
        self._is_iterative = product_count > _MAX_PRODUCTS_PER_CAMERA * max(camera_count, 200)
        if self._chunks and not self._is_iterative:
            keys = [
                (chunk.cameras[:, None] * camera_count + chunk.cameras).ravel()
                for chunk in self._chunks
            ]
            keys.append(np.arange(camera_count) * (camera_count + 1))
            block_keys = np.unique(np.concatenate(keys))
            self._block_indices = [np.searchsorted(block_keys, key) for key in keys]
            self._camera_pairs = np.divmod(block_keys, camera_count)
            is_dense = len(block_keys) > _MAX_BLOCKS_PER_CAMERA * camera_count
            self._is_iterative = camera_count > _MAX_DENSE_CAMERAS and is_dense

    def eliminate_variables(
        self,
        jacobian: np.ndarray,
        point_jacobian: np.ndarray | None,
        block_size: int,
        damping: float,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Eliminate the points and then the cameras, which leaves the L shared parameters.

        `jacobian` is (2, block_size + L + 1, N): the columns of the camera's parameters, those of
        the shared parameters, and the residual. `point_jacobian` is (2, 3, N), whitened so that
        each point's Hessian is the identity.

        Return the variable cameras' steps as a (C, block_size, L + 1) affine function of the shared
        step, and the (L + 1, L + 1) shared Hessian, bordered by its gradient.
        """
        gram_matrices = self._compute_gram_matrices(jacobian)
        diagonal = gram_matrices[:, :block_size, :block_size]
        diagonal = diagonal + np.eye(block_size) * (damping * diagonal + 1e-9)
        # The right-hand side is each camera's coupling to the shared parameters, then its gradient.
        rhs = gram_matrices[:, :block_size, block_size:].copy()
        shared_hessian = sum(rows @ rows.T for rows in jacobian[:, block_size:])
        if point_jacobian is None or not self._chunks:
            solution = np.linalg.solve(diagonal, rhs)
        else:
            coupling = np.einsum("ikn,ijn->kjn", point_jacobian, jacobian)
            point_camera = coupling[:, :block_size]
            point_shared = np.add.reduceat(coupling[:, block_size:], self._point_starts, 2)
            point_shared = point_shared.transpose(2, 0, 1).copy()
            flat_point_shared = point_shared.reshape(-1, point_shared.shape[2])
            shared_hessian = shared_hessian - flat_point_shared.T @ flat_point_shared
            solve_cameras = self._solve_iteratively if self._is_iterative else self._solve_directly
            solution = solve_cameras(diagonal, point_camera, point_shared, rhs)
        return -solution, shared_hessian - np.einsum("cwi,cwj->ij", rhs, solution)

    def _compute_gram_matrices(self, columns: np.ndarray) -> np.ndarray:
        """Return (C, W, W): the sum of outer products of (R, W, N) `columns` for each camera."""
        sorted_columns = columns.take(self._camera_order, 2)
        spans = (sorted_columns[..., start:end] for start, end in pairwise(self._camera_bounds))
        return np.array([sum(rows @ rows.T for rows in span) for span in spans])

    def _solve_directly(
        self,
        diagonal: np.ndarray,
        point_camera: np.ndarray,
        point_shared: np.ndarray,
        rhs: np.ndarray,
    ) -> np.ndarray:
        """Subtract the points' contribution from `rhs` in place, and solve by factorisation."""
        block_size, point_camera = diagonal.shape[1], point_camera.transpose(2, 0, 1)
        blocks = np.zeros((len(self._camera_pairs[0]), block_size, block_size))
        blocks[self._block_indices[-1]] = diagonal
        for chunk, block_indices in zip(self._chunks, self._block_indices, strict=False):
            camera_count, point_indices = len(chunk.cameras), chunk.local_point_indices
            dense_blocks = np.zeros((point_indices[-1] + 1, 3, camera_count, block_size))
            dense_blocks[point_indices, :, chunk.local_camera_indices] = point_camera[chunk.rows]
            matrix = dense_blocks.reshape(-1, camera_count * block_size)
            product = (matrix.T @ matrix).reshape(
                camera_count, block_size, camera_count, block_size
            )
            blocks[block_indices] -= product.transpose(0, 2, 1, 3).reshape(
                -1, block_size, block_size
            )
            points = self._point_indices[chunk.rows[find_runs(point_indices)[0]]]
            chunk_shared = point_shared[points].reshape(len(matrix), -1)
            rhs[chunk.cameras] -= (matrix.T @ chunk_shared).reshape(camera_count, block_size, -1)

        return _solve_block_system(blocks, self._camera_pairs[0], self._camera_pairs[1], rhs)

    def _solve_iteratively(
        self,
        diagonal: np.ndarray,
        point_camera: np.ndarray,
        point_shared: np.ndarray,
        rhs: np.ndarray,
    ) -> np.ndarray:
        """Approximate `_solve_directly` by preconditioned conjugate gradients on every column."""
        rows = np.flatnonzero(self._camera_indices < self._camera_count)
        starts = np.searchsorted(self._point_indices[rows], np.arange(len(point_shared) + 1))
        coupling = scipy.sparse.bsr_array(
            (point_camera.transpose(2, 0, 1)[rows], self._camera_indices[rows], starts),
            (3 * len(point_shared), diagonal.shape[0] * diagonal.shape[1]),
        ).tocsr()
        shape, column_count = rhs.shape, rhs.shape[2]
        rhs -= (coupling.T @ point_shared.reshape(-1, column_count)).reshape(shape)
        preconditioner = np.linalg.inv(diagonal - self._compute_gram_matrices(point_camera))

        solution, direction, residual = np.zeros(shape), np.zeros(shape), rhs.copy()
        previous_rho = np.ones(column_count)
        for _ in range(_CG_ITERATIONS):
            preconditioned_residual = preconditioner @ residual
            rho = (preconditioned_residual * residual).sum((0, 1)) + 1e-100
            direction, previous_rho = preconditioned_residual + rho / previous_rho * direction, rho
            point_term = coupling.T @ (coupling @ direction.reshape(-1, column_count))
            product = diagonal @ direction - point_term.reshape(shape)
            step_length = rho / ((direction * product).sum((0, 1)) + 1e-100)
            solution += step_length * direction
            residual -= step_length * product
        return solution


def _solve_block_system(
    blocks: np.ndarray, rows: np.ndarray, columns: np.ndarray, rhs: np.ndarray
) -> np.ndarray:
    """Solve a positive definite system of square `blocks`, sorted by row, for (C, W, K) `rhs`."""
    camera_count, block_size, _ = rhs.shape
    matrix_size, flat_rhs = camera_count * block_size, rhs.reshape(camera_count * block_size, -1)
    try:
        if camera_count > _MAX_DENSE_CAMERAS:
            starts = np.searchsorted(rows, np.arange(camera_count + 1))
            matrix = scipy.sparse.bsr_array(
                (blocks, columns, starts), (matrix_size, matrix_size)
            ).tocsc()
            options = {"SymmetricMode": True}
            lu = scipy.sparse.linalg.splu(matrix, "MMD_AT_PLUS_A", 0, options=options)
            return lu.solve(flat_rhs).reshape(rhs.shape)
        dense_blocks = np.zeros((camera_count, block_size, camera_count, block_size))
        dense_blocks[rows, :, columns] = blocks
        cholesky_factor = scipy.linalg.cho_factor(
            dense_blocks.reshape(matrix_size, matrix_size).T, True, True, False
        )
    except (np.linalg.LinAlgError, RuntimeError):
        # The system is singular, so the camera step is zero.
        return np.zeros_like(rhs)
    return scipy.linalg.cho_solve(cholesky_factor, flat_rhs, check_finite=False).reshape(rhs.shape)


def _partition_points(
    camera_indices: np.ndarray, point_indices: np.ndarray, camera_count: int
) -> list[_PointChunk]:
    """Group the points that the first `camera_count` cameras observe into chunks."""
    rows = np.flatnonzero(camera_indices < camera_count)
    if not len(rows):
        return []
    starts, run_indices = find_runs(point_indices[rows])
    min_camera_indices, max_camera_indices = (
        ufunc.reduceat(camera_indices[rows], starts) for ufunc in (np.minimum, np.maximum)
    )
    # Tracks are grouped by length first, since long ones would add cameras to every chunk.
    length_class = np.log2(np.maximum(max_camera_indices - min_camera_indices, 8)).astype(int) // 2
    rank = np.argsort(np.lexsort((max_camera_indices, min_camera_indices, length_class)))[
        run_indices
    ]
    order = np.argsort(rank, kind="stable")
    rows, rank = rows[order], rank[order]
    bounds = np.searchsorted(rank, np.arange(0, len(starts) + _POINTS_PER_CHUNK, _POINTS_PER_CHUNK))
    chunks = []
    for start, end in pairwise(bounds):
        cameras, inverse_indices = np.unique(camera_indices[rows[start:end]], return_inverse=True)
        chunks.append(
            _PointChunk(rows[start:end], rank[start:end] - rank[start], inverse_indices, cameras)
        )
    return chunks
