"""A Gaussian prior on the five intrinsic parameters: log focal length, cx, cy, k1 and k2."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from videolifter.geometry import Intrinsics
from videolifter.geometry.distortion import (
    compute_distorted_radius_derivative,
    compute_radial_distortion,
)

INTRINSIC_PARAMETER_COUNT = 5
_TYPICAL_ERROR_PIXELS = 0.25
_MAX_LOG_FOCAL_STEP = 0.2


@dataclass(frozen=True, eq=False)
class IntrinsicsPrior:
    """Regularises weakly observable parameters, such as the focal length under forward motion."""

    mean: Intrinsics
    sigmas: np.ndarray
    """The change in each parameter that costs as much as one pixel of error; 0 holds it fixed."""

    @classmethod
    def from_intrinsics(cls, mean: Intrinsics, is_focal_known: bool) -> IntrinsicsPrior:
        return cls(mean, np.array([0 if is_focal_known else 0.1, 0, 0, 0.05, 0.02]))

    def unfix_principal_point(self) -> IntrinsicsPrior:
        """Return a copy in which cx and cy are variable."""
        sigmas = self.sigmas.copy()
        sigmas[1:3] = 0.003 * max(self.mean.width, self.mean.height)
        return replace(self, sigmas=sigmas)

    @property
    def is_focal_known(self) -> bool:
        return bool(self.sigmas[0] == 0)

    @property
    def precision(self) -> np.ndarray:
        zeros = np.zeros(INTRINSIC_PARAMETER_COUNT)
        return np.divide(1, np.square(self.sigmas), zeros, where=self.sigmas > 0)

    def scale_to_noise(self, median_error: float) -> IntrinsicsPrior:
        """Return a copy that is weaker for a lower `median_error`, in pixels."""
        noise_ratio = np.clip(median_error / _TYPICAL_ERROR_PIXELS, 0.1, 1)
        return replace(self, sigmas=self.sigmas / noise_ratio)

    def compute_residual(self, intrinsics: Intrinsics) -> np.ndarray:
        return _get_parameters(intrinsics) - _get_parameters(self.mean)

    def solve_step(
        self, intrinsics: Intrinsics, hessian: np.ndarray, gradient: np.ndarray
    ) -> np.ndarray:
        """Return a bounded Gauss-Newton step from `intrinsics` that keeps distortion invertible."""
        is_variable = self.sigmas > 0
        covariance = np.zeros_like(hessian)
        block = np.ix_(is_variable, is_variable)
        covariance[block] = np.linalg.inv((hessian + np.diag(self.precision))[block])
        step = -covariance @ (gradient + self.precision * self.compute_residual(intrinsics))
        step /= max(1, abs(step[0]) / _MAX_LOG_FOCAL_STEP)
        # Barrel distortion stops being monotonic beyond the outermost tracks unless k2 is large
        # enough. The other parameters change with k2 according to their covariance.
        for k2_increment in (0, *np.geomspace(1e-3, 1, 40)):
            candidate_step = step + k2_increment * covariance[-1] / covariance[-1, -1]
            if abs(candidate_step[0]) < 1 and is_invertible(
                apply_intrinsics_step(intrinsics, candidate_step)
            ):
                return candidate_step
        return np.zeros(INTRINSIC_PARAMETER_COUNT)


def apply_intrinsics_step(intrinsics: Intrinsics, step: np.ndarray) -> Intrinsics:
    focal_scale = float(np.exp(step[0]))
    cx, cy, k1, k2 = (_get_parameters(intrinsics) + step)[1:].tolist()
    fx, fy = intrinsics.fx * focal_scale, intrinsics.fy * focal_scale
    return replace(intrinsics, fx=fx, fy=fy, cx=cx, cy=cy, k1=k1, k2=k2)


def measure_intrinsics_change(previous_intrinsics: Intrinsics, intrinsics: Intrinsics) -> float:
    """Return the larger change: of log focal length, or of distortion halfway to the corner."""
    r2 = (previous_intrinsics.width**2 + previous_intrinsics.height**2) / (
        4 * previous_intrinsics.fx
    ) ** 2
    log_focal, _, _, k1, k2 = _get_parameters(previous_intrinsics) - _get_parameters(intrinsics)
    return float(max(abs(log_focal), abs(compute_radial_distortion(r2, k1, k2))))


def is_invertible(intrinsics: Intrinsics) -> bool:
    """Return whether the distortion derivative of `intrinsics` exceeds 0.1 up to every corner."""
    corner_radius = np.hypot(
        max(intrinsics.cx, intrinsics.width - intrinsics.cx) / intrinsics.fx,
        max(intrinsics.cy, intrinsics.height - intrinsics.cy) / intrinsics.fy,
    )
    radius = np.linspace(0, 3 * corner_radius, 200)
    r2 = np.square(radius)
    distortion = 1 + compute_radial_distortion(r2, intrinsics.k1, intrinsics.k2)
    is_outside = radius * distortion > 1.01 * corner_radius
    derivative = compute_distorted_radius_derivative(r2, intrinsics.k1, intrinsics.k2)
    return bool(is_outside.any() and derivative[: is_outside.argmax() + 1].min() > 0.1)


def _get_parameters(intrinsics: Intrinsics) -> np.ndarray:
    log_focal = np.log(intrinsics.fx)
    return np.array([log_focal, intrinsics.cx, intrinsics.cy, intrinsics.k1, intrinsics.k2])
