"""Bundle adjustment: robust Levenberg-Marquardt on the reduced camera system.

It operates on arrays because the mapper solves hundreds of small problems, and building an external
solver's problem from Python would take longer than solving it. Per-observation arrays have the
observation axis last, so that every operation runs over contiguous memory.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial.transform import Rotation

from videolifter.geometry import Intrinsics
from videolifter.geometry.distortion import compute_radial_distortion
from videolifter.tracking.estimators.grouped_statistics import compute_upper_median, find_runs
from videolifter.tracking.estimators.intrinsics_prior import (
    INTRINSIC_PARAMETER_COUNT,
    IntrinsicsPrior,
    apply_intrinsics_step,
)
from videolifter.tracking.estimators.schur import ReducedCameraSystem

# The cost of doubling a depth, in squared pixels. It regularises points that have no parallax.
_DEPTH_DAMPING = 0.01
_MAX_RELATIVE_DISTANCE = 1000
_BEHIND_CAMERA_ERROR_PIXELS = 1e3


@dataclass(frozen=True, eq=False)
class Bundle:
    """C cameras, P points and N observations, which are sorted by point."""

    intrinsics: Intrinsics
    rotations: np.ndarray
    """(C, 3, 3) camera from world."""
    centres: np.ndarray
    points: np.ndarray
    camera_indices: np.ndarray
    """(N,)"""
    point_indices: np.ndarray
    """(N,) in which every point occurs."""
    pixels: np.ndarray
    """(N, 2)"""
    weights: np.ndarray
    """(N,) factors on the reprojection errors."""
    focal_scales: np.ndarray | None = None
    """(C,) factors on the focal length. If set, they are optimised with the poses."""
    is_fixed_view: np.ndarray | None = None
    """(N,) marks observations by fixed cameras with other intrinsics. Their `pixels` are rays."""

    def compute_errors(self) -> np.ndarray:
        """Return the (N,) weighted reprojection errors in pixels."""
        return np.sqrt(_Projection(self).squared_errors)


def adjust_bundle(
    bundle: Bundle,
    variable_camera_count: int,
    max_iterations: int,
    *,
    prior: IntrinsicsPrior | None = None,
    refine_points: bool = True,
    cauchy_scale: float | np.ndarray = 1.0,
    tolerance: float = 1e-3,
) -> Bundle:
    """Refine the first `variable_camera_count` cameras, and the intrinsics if `prior` is set.

    `cauchy_scale` is the error in pixels at which an observation's weight is halved, as a scalar or
    per observation. Iteration stops when the relative change in cost is below `tolerance`.
    """
    if not len(bundle.point_indices):
        return bundle
    projection = _Projection(bundle)
    if prior is not None:
        prior = prior.scale_to_noise(float(np.sqrt(np.median(projection.squared_errors))))

    def compute_cost(projection: _Projection) -> float:
        total_cost = np.sum(cauchy_scale**2 * np.log1p(projection.squared_errors / cauchy_scale**2))
        if prior is not None:
            total_cost += prior.precision @ np.square(
                prior.compute_residual(projection.bundle.intrinsics)
            )
        return float(total_cost)

    solver = _StepSolver(bundle, variable_camera_count, prior, refine_points)
    refine_intrinsics = prior is not None or bundle.focal_scales is not None
    cost, damping = compute_cost(projection), 1e-7
    for _ in range(max_iterations):
        candidate_projection = _Projection(
            solver.apply_step(projection, cauchy_scale, damping, refine_intrinsics)
        )
        cost_decrease = cost - compute_cost(candidate_projection)
        # Focal length and depth are coupled nonlinearly, so a large step can increase the cost.
        # Inner iterations with the new intrinsics fixed recover far more than a damped step gains.
        for scale_factor in (5, 1) if refine_intrinsics else ():
            if cost_decrease < -tolerance * cost:
                inner_scale = scale_factor * cauchy_scale
                candidate_projection = _Projection(
                    solver.apply_step(candidate_projection, inner_scale, 1e-6, False)
                )
                cost_decrease = cost - compute_cost(candidate_projection)
        if cost_decrease > 0:
            projection, cost, damping = (
                candidate_projection,
                cost - cost_decrease,
                max(damping / 10, 1e-9),
            )
        else:
            damping = max(damping * 30, 1e-4)
        if abs(cost_decrease) < tolerance * cost:
            break
    return projection.bundle


class _Projection:
    """The residuals of a bundle. Their Jacobians are computed on demand."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle, intrinsics = bundle, bundle.intrinsics
        self.rotations = bundle.rotations.transpose(1, 2, 0).take(bundle.camera_indices, 2)
        points = bundle.points.T.take(bundle.point_indices, 1)
        self.offsets = points - bundle.centres.T.take(bundle.camera_indices, 1)
        camera_points = np.einsum("ijn,jn->in", self.rotations, self.offsets)
        self.is_in_front = camera_points[2] > 0.1 * np.abs(camera_points[:2]).max(0)
        self.inverse_depths = np.divide(
            1, camera_points[2], np.zeros(camera_points.shape[1]), where=self.is_in_front
        )
        self.rays = camera_points[:2] * self.inverse_depths
        self.r2 = np.square(self.rays).sum(0)
        self.focal = np.array([[intrinsics.fx], [intrinsics.fy]])
        principal_point = np.array([[intrinsics.cx], [intrinsics.cy]])
        self.uses_intrinsics: np.ndarray | float = 1.0
        if bundle.is_fixed_view is not None:
            self.uses_intrinsics = 1.0 - bundle.is_fixed_view
            self.r2 = self.r2 * self.uses_intrinsics
            principal_point = principal_point * self.uses_intrinsics
            self.focal = np.where(bundle.is_fixed_view, 1, self.focal)
        self.distortion = 1 + compute_radial_distortion(self.r2, intrinsics.k1, intrinsics.k2)
        if bundle.focal_scales is not None:
            self.focal = self.focal * bundle.focal_scales[bundle.camera_indices]
        self.residuals = self.focal * self.rays * self.distortion + principal_point
        self.residuals -= bundle.pixels.T
        self.squared_errors = np.square(self.residuals).sum(0) * np.square(bundle.weights)
        self.squared_errors[~self.is_in_front] = _BEHIND_CAMERA_ERROR_PIXELS**2

    def compute_ray_jacobian(self, weights: np.ndarray) -> np.ndarray:
        """Return the (2, 2, N) derivative with respect to the ray's x and y."""
        intrinsics = self.bundle.intrinsics
        distortion_slope = 2 * intrinsics.k1 * self.uses_intrinsics + 4 * intrinsics.k2 * self.r2
        jacobian = self.rays[:, None] * (self.rays * distortion_slope)
        jacobian[0, 0] += self.distortion
        jacobian[1, 1] += self.distortion
        jacobian *= (self.focal * weights)[:, None]
        return jacobian

    def compute_point_jacobian(self, ray_jacobian: np.ndarray) -> np.ndarray:
        """Return the (2, 3, N) derivative with respect to the point's world position."""
        d_ray_d_point = self.rotations[:2] - self.rays[:, None] * self.rotations[2]
        return np.einsum("ijn,jkn->ikn", ray_jacobian * self.inverse_depths, d_ray_d_point)

    def compute_rotation_jacobian(self, ray_jacobian: np.ndarray) -> np.ndarray:
        """Return the (2, 3, N) derivative with respect to a left-multiplied camera rotation."""
        x, y = self.rays
        xy = x * y
        return np.einsum("ijn,jkn->ikn", ray_jacobian, [[-xy, 1 + x * x, -y], [-1 - y * y, xy, x]])

    def compute_intrinsics_jacobian(self, weights: np.ndarray) -> np.ndarray:
        """Return the (2, 5, N) derivative with respect to the intrinsic parameters."""
        jacobian = np.zeros((2, INTRINSIC_PARAMETER_COUNT, len(weights)))
        weights = weights * self.uses_intrinsics
        undistorted_offsets = self.focal * self.rays * weights
        jacobian[:, 0] = undistorted_offsets * self.distortion
        jacobian[0, 1] = jacobian[1, 2] = weights
        jacobian[:, 3] = undistorted_offsets * self.r2
        jacobian[:, 4] = jacobian[:, 3] * self.r2
        return jacobian


class _StepSolver:
    """Computes and applies damped Gauss-Newton steps for one sparsity pattern."""

    def __init__(
        self,
        bundle: Bundle,
        variable_camera_count: int,
        prior: IntrinsicsPrior | None,
        refine_points: bool,
    ) -> None:
        self._variable_camera_count = variable_camera_count
        self._prior, self._refine_points = prior, refine_points
        self._point_starts, _ = find_runs(bundle.point_indices)
        if variable_camera_count:
            self._system = ReducedCameraSystem(
                bundle.camera_indices, bundle.point_indices, variable_camera_count, refine_points
            )
        # Each point is updated in inverse depth relative to one anchor camera that observes it.
        self._anchor_cameras = bundle.camera_indices[self._point_starts]
        distances = np.linalg.norm(bundle.points - bundle.centres[self._anchor_cameras], axis=1)
        self._max_distance = _MAX_RELATIVE_DISTANCE * compute_upper_median(distances)

    def apply_step(
        self,
        projection: _Projection,
        cauchy_scale: float | np.ndarray,
        damping: float,
        refine_intrinsics: bool,
    ) -> Bundle:
        bundle = projection.bundle
        robust_divisors = np.sqrt(1 + projection.squared_errors / cauchy_scale**2)
        weights = bundle.weights * projection.is_in_front / robust_divisors
        residuals = projection.residuals * weights
        ray_jacobian = projection.compute_ray_jacobian(weights)
        point_jacobian = projection.compute_point_jacobian(ray_jacobian)
        whitened_jacobian = None
        if self._refine_points:
            whitening = self._compute_whitening(projection, point_jacobian, damping)
            whitened_jacobian = np.einsum(
                "ijn,kjn->ikn", point_jacobian, whitening.take(bundle.point_indices, 2)
            )

        updated_bundle = bundle
        if self._variable_camera_count:
            prior = self._prior if refine_intrinsics else None
            blocks = [projection.compute_rotation_jacobian(ray_jacobian), -point_jacobian]
            if refine_intrinsics and bundle.focal_scales is not None:
                blocks.append(projection.compute_intrinsics_jacobian(weights)[:, :1])
            block_size = sum(block.shape[1] for block in blocks)
            if prior is not None:
                blocks.append(projection.compute_intrinsics_jacobian(weights))
            jacobian = np.concatenate([*blocks, residuals[:, None]], 1)
            step_coefficients, hessian = self._system.eliminate_variables(
                jacobian, whitened_jacobian, block_size, damping
            )
            intrinsics_step = np.zeros(0)
            if prior is not None:
                intrinsics_step = prior.solve_step(
                    bundle.intrinsics, hessian[:-1, :-1], hessian[:-1, -1]
                )
                intrinsics = apply_intrinsics_step(bundle.intrinsics, intrinsics_step)
                updated_bundle = replace(bundle, intrinsics=intrinsics)
            steps = np.zeros((len(bundle.centres), block_size))
            steps[: self._variable_camera_count] = step_coefficients @ np.append(intrinsics_step, 1)
            updated_bundle = _update_cameras(updated_bundle, steps)
            observation_steps = steps.T.take(bundle.camera_indices, 1)
            residuals += np.einsum("ijn,jn->in", jacobian[:, :block_size], observation_steps)
            residuals += intrinsics_step @ jacobian[:, block_size:-1]
        if whitened_jacobian is None:
            return updated_bundle
        gradient_terms = np.einsum("ikn,in->kn", whitened_jacobian, residuals)
        gradients = np.add.reduceat(gradient_terms, self._point_starts, 1)
        return self._update_points(
            bundle, updated_bundle, -np.einsum("kjp,kp->pj", whitening, gradients)
        )

    def _compute_whitening(
        self, projection: _Projection, point_jacobian: np.ndarray, damping: float
    ) -> np.ndarray:
        """Return the (3, 3, P) inverse Cholesky factors of the points' damped Hessians."""
        outer_products = np.einsum("ijn,ikn->jkn", point_jacobian, point_jacobian)
        hessians = np.add.reduceat(outer_products, self._point_starts, 2)
        offsets = projection.offsets[..., self._point_starts]
        ridge = (_DEPTH_DAMPING + 1e3 * damping) / (np.square(offsets).sum(0) + 1e-18)
        ridge += 1e-12 * np.trace(hessians)
        l00 = np.sqrt(hessians[0, 0] + ridge)
        l10, l20 = hessians[0, 1] / l00, hessians[0, 2] / l00
        l11 = np.sqrt(hessians[1, 1] + ridge - l10 * l10)
        l21 = (hessians[1, 2] - l10 * l20) / l11
        l22 = np.sqrt(hessians[2, 2] + ridge - l20 * l20 - l21 * l21)
        zero = np.zeros_like(l00)
        return np.array([
            [1 / l00, zero, zero],
            [-l10 / (l00 * l11), 1 / l11, zero],
            [(l10 * l21 - l11 * l20) / (l00 * l11 * l22), -l21 / (l11 * l22), 1 / l22],
        ])  # fmt: skip

    def _update_points(
        self, previous_bundle: Bundle, updated_bundle: Bundle, steps: np.ndarray
    ) -> Bundle:
        """Apply (P, 3) `steps`, with the component along the viewing ray in inverse depth."""
        anchor_centres = updated_bundle.centres[self._anchor_cameras]
        offsets = previous_bundle.points - previous_bundle.centres[self._anchor_cameras]
        steps = steps - (anchor_centres - previous_bundle.centres[self._anchor_cameras])
        distances = np.linalg.norm(offsets, axis=1, keepdims=True) + 1e-12
        radial_steps = np.einsum("pi,pi->p", steps, offsets)[:, None] / np.square(distances)
        scales = np.minimum(1 / np.clip(1 - radial_steps, 0.2, 3), self._max_distance / distances)
        return replace(
            updated_bundle, points=anchor_centres + (offsets * (1 - radial_steps) + steps) * scales
        )


def _update_cameras(bundle: Bundle, steps: np.ndarray) -> Bundle:
    """Apply (C, 6) rotation vectors and translations. A seventh column holds log focal scales."""
    focal_scales = bundle.focal_scales
    if steps.shape[1] > 6:
        focal_scales = focal_scales * np.exp(steps[:, 6].clip(-1, 1))
    rotations = Rotation.from_rotvec(steps[:, :3]).as_matrix() @ bundle.rotations
    centres = bundle.centres + steps[:, 3:6]
    return replace(bundle, rotations=rotations, centres=centres, focal_scales=focal_scales)
