"""Cross-fragment alignment: estimates the similarity transform between two nodes.

Both nodes are rendered from a few of the incoming node's views. Gauss-Newton then transforms the
incoming surface until its colours and depths match the reference's in all of those views.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from videolifter.geometry import Similarity
from videolifter.lifting.hierarchy.visibility import OPAQUE_ALPHA
from videolifter.lifting.photometric_alignment import (
    compute_cauchy_weights,
    compute_point_gradients,
    compute_pose_jacobian,
    solve_normal_equations,
)
from videolifter.splatting import GaussianModel, Rendering, Views, render_view
from videolifter.splatting.gaussians import convert_quats_to_matrices
from videolifter.support.image_ops import apply_box_blur, compute_pixel_rays

RenderingPairs = dict[int, tuple[Rendering, Rendering]]
"""The reference's and the incoming node's rendering, by view index."""

SAMPLES_PER_VIEW = 1500
MIN_OVERLAP = 0.15
DEPTH_TOLERANCE = 0.08
"""The maximum relative difference between two depths of one surface."""
BLUR_RADII = (4, 4, 4, 2, 2, 2, 1, 1, 1)
"""One Gauss-Newton step at each radius."""
BRIGHTNESS_NOISE, LOG_DEPTH_NOISE = 0.02, 0.03
MIN_EARLY_ERROR_REDUCTION, MIN_ERROR_REDUCTION = 0.12, 0.25
"""The fraction of the error that a transform must remove to override bundle adjustment."""


def estimate_alignment(
    reference: GaussianModel,
    incoming: GaussianModel,
    views: Views,
    probe_views: Sequence[int],
    stride: int,
) -> Similarity | None:
    """Return `reference_from_incoming`, or None if the overlap or the error reduction is small.

    `probe_views` are views of the incoming node. Those without overlap are skipped.
    """
    if not (pairs := render_overlapping_views(reference, incoming, views, probe_views, stride)):
        return None
    problem = _AlignmentProblem(views, stride, pairs, estimate_relative_gain(pairs))
    transform = Similarity()
    for iteration, blur_radius in enumerate(BLUR_RADII):
        transform = problem.solve_step(transform, blur_radius) @ transform
        if (
            iteration == 1
            and problem.compute_error_reduction(transform, blur_radius) < MIN_EARLY_ERROR_REDUCTION
        ):
            return None
    error_reduction = problem.compute_error_reduction(transform, BLUR_RADII[-1])
    return transform if error_reduction > MIN_ERROR_REDUCTION else None


def render_overlapping_views(
    reference: GaussianModel,
    incoming: GaussianModel,
    views: Views,
    probe_views: Sequence[int],
    stride: int,
) -> RenderingPairs:
    """Render both models in each probe view where they share a surface in `MIN_OVERLAP` of it."""
    rendering_pairs = {}
    for view_index in probe_views:
        target, source = (
            render_view(model, views, view_index, stride) for model in (reference, incoming)
        )
        if _find_common_surface(target, source).float().mean() > MIN_OVERLAP:
            rendering_pairs[view_index] = target, source
    return rendering_pairs


def estimate_relative_gain(pairs: RenderingPairs) -> Tensor:
    """Return the (3,) gain that maps the incoming colours to the reference's."""
    samples = []
    for target, source in pairs.values():
        ratios = (target.colour + 0.02) / (source.colour + 0.02)
        ratios = ratios[_find_common_surface(target, source)]
        samples.append(ratios[:: len(ratios) // SAMPLES_PER_VIEW + 1])
    return torch.cat(samples).median(0).values


def _find_common_surface(target: Rendering, source: Rendering) -> Tensor:
    depth_difference = (target.surface_depth - source.surface_depth).abs()
    is_separate = depth_difference > DEPTH_TOLERANCE * target.surface_depth
    return (target.alpha > OPAQUE_ALPHA) & (source.alpha > OPAQUE_ALPHA) & ~is_separate


class _AlignmentProblem:
    """Samples of the incoming surface (the source), and maps of the reference (the target)."""

    def __init__(self, views: Views, stride: int, pairs: RenderingPairs, gain: Tensor) -> None:
        intrinsics, to_tensor = views.intrinsics.subsample_pixels(stride), gain.new_tensor
        self._focal_lengths = to_tensor([intrinsics.fx, intrinsics.fy])
        self._principal_point = to_tensor([intrinsics.cx, intrinsics.cy])
        self._image_size = to_tensor([intrinsics.width, intrinsics.height])
        poses = to_tensor(
            np.array([views.get_pose(view_index).as_matrix()[:3] for view_index in pairs])
        )
        self._rotations, self._translations = poses[..., :3], poses[:, None, :, 3]
        unit_gain = torch.ones_like(gain)
        targets = torch.stack([_stack_planes(target, unit_gain) for target, _ in pairs.values()])
        sources = torch.stack([_stack_planes(source, gain) for _, source in pairs.values()])

        spacing = max(1, round((intrinsics.width * intrinsics.height / SAMPLES_PER_VIEW) ** 0.5))

        def sample_grid(maps: Tensor) -> Tensor:
            return maps[..., ::spacing, ::spacing].flatten(-2).transpose(-1, -2)

        camera_points = sample_grid(
            compute_pixel_rays(intrinsics, gain.device) * sources[:, 1:2].exp()
        )
        self._points = (camera_points - self._translations) @ self._rotations
        self._is_opaque = sample_grid(sources)[..., 2] > OPAQUE_ALPHA
        self._pivot = self._points[self._is_opaque].median(0).values
        self._source_brightness, self._target_maps = {}, {}
        for blur_radius in set(BLUR_RADII):
            self._source_brightness[blur_radius] = sample_grid(
                apply_box_blur(sources[:, :1], blur_radius)
            )[..., 0]
            blurred_targets = apply_box_blur(targets, blur_radius)
            gradient_y, gradient_x = torch.gradient(blurred_targets[:, :2], dim=(2, 3))
            self._target_maps[blur_radius] = torch.cat([blurred_targets, gradient_x, gradient_y], 1)

    def compute_error_reduction(self, transform: Similarity, blur_radius: int) -> float:
        """Return the fraction of the error that `transform` removes."""
        initial_error = self._compute_error(Similarity(), blur_radius)
        return 1 - self._compute_error(transform, blur_radius) / (initial_error + 1e-9)

    def solve_step(self, transform: Similarity, blur_radius: int) -> Similarity:
        """Return the Gauss-Newton update to apply after `transform`."""
        camera_points, samples, residuals, is_valid = self._compute_residuals(
            transform, blur_radius
        )
        # Axes from here on: view, sample, residual (brightness, log depth), coordinate.
        inverse_depths = 1 / camera_points[..., None, 2:]
        rays = camera_points[..., None, :] * inverse_depths
        image_gradients = samples[..., 3:].unflatten(-1, (2, 2)).mT
        camera_gradients = compute_point_gradients(image_gradients, self._focal_lengths, rays)
        camera_gradients[..., 1, 2] -= 1  # the residual also subtracts the point's own log depth
        noise_levels = camera_points.new_tensor([[BRIGHTNESS_NOISE], [LOG_DEPTH_NOISE]])
        camera_gradients = camera_gradients * inverse_depths / noise_levels
        world_gradients = camera_gradients @ self._rotations[:, None]
        world_points = (camera_points - self._translations) @ self._rotations
        offsets = (world_points - self._pivot)[..., None, :]
        scale_jacobian = (offsets * world_gradients).sum(-1, True)
        jacobian = torch.cat([compute_pose_jacobian(world_gradients, offsets), scale_jacobian], -1)

        jacobian = jacobian[is_valid].flatten(0, 1).double()
        residuals = residuals[is_valid].flatten().double()
        weights = compute_cauchy_weights(residuals)
        # Over-relaxed, because iteratively reweighted steps are too short.
        update = -1.5 * solve_normal_equations(jacobian, residuals, weights)
        translation, rotation_vector, log_scale = np.split(update, [3, 6])
        rotation = convert_quats_to_matrices(torch.tensor([2, *rotation_vector])).numpy()
        scale = float(np.exp(log_scale[0].clip(-0.5, 0.5)))
        pivot = self._pivot.double().cpu().numpy()
        return Similarity(scale, rotation, pivot + translation - scale * rotation @ pivot)

    def _compute_error(self, transform: Similarity, blur_radius: int) -> float:
        """Return the brightness error only: rendered depths are too noisy to verify `transform`."""
        _, _, residuals, is_valid = self._compute_residuals(transform, blur_radius)
        return float(residuals[..., 0][is_valid].square().log1p().mean())

    def _compute_residuals(
        self, transform: Similarity, blur_radius: int
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the points in camera coordinates, their target samples, residuals and validity."""
        to_tensor = self._points.new_tensor
        points = self._points @ to_tensor(transform.scale * transform.rotation).T
        points = points + to_tensor(transform.translation)
        camera_points = points @ self._rotations.mT + self._translations
        depths = camera_points[..., 2].clamp(min=1e-9)
        pixels = (
            camera_points[..., :2] / depths[..., None] * self._focal_lengths + self._principal_point
        )
        grid = 2 * pixels / self._image_size - 1
        samples = F.grid_sample(self._target_maps[blur_radius], grid[:, None], align_corners=False)
        samples = samples[:, :, 0].mT
        brightness_residuals = (
            samples[..., 0] - self._source_brightness[blur_radius]
        ) / BRIGHTNESS_NOISE
        depth_residuals = (samples[..., 1] - depths.log()) / LOG_DEPTH_NOISE
        is_valid = self._is_opaque & (samples[..., 2] > OPAQUE_ALPHA)
        return (
            camera_points,
            samples,
            torch.stack([brightness_residuals, depth_residuals], -1),
            is_valid,
        )


def _stack_planes(rendering: Rendering, gain: Tensor) -> Tensor:
    """Return (3, H, W) brightness, log depth and alpha."""
    log_depth = rendering.surface_depth.clamp(min=1e-6).log()
    return torch.stack([(rendering.colour * gain).mean(-1), log_depth, rendering.alpha])
