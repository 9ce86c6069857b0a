"""Rendering on the back end of the Gaussians' device."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from videolifter.geometry import Camera, Intrinsics
from videolifter.splatting import layout
from videolifter.splatting.autograd import NEAR_PLANE, Rendering, rasterise_gaussians
from videolifter.splatting.devices import get_backend
from videolifter.splatting.gaussians import SH_C0, Gaussians, evaluate_sh_basis
from videolifter.splatting.model import GaussianModel
from videolifter.splatting.protocol import Backend
from videolifter.splatting.view_records import create_record
from videolifter.splatting.views import Views

_MAX_SAMPLE_COUNT = 8192
_BATCH_ROW_COUNT = 1024 * layout.GROUP


def render_gaussians(
    gaussians: Gaussians,
    intrinsics: Intrinsics,
    cam_from_world: Tensor,
    near_plane: float = NEAR_PLANE,
    backend: Backend | None = None,
) -> Rendering:
    """Render a pinhole view, with gradients for the Gaussians and the 3×4 or 4×4 rigid pose."""
    backend = backend or get_backend(gaussians.means.device)
    return rasterise_gaussians(backend, gaussians, intrinsics, cam_from_world, near_plane)


class PackedScene:
    """Gaussians that are packed into the kernels' layout once, to render many views."""

    def __init__(self, gaussians: Gaussians, near_plane: float = NEAR_PLANE) -> None:
        self._near_plane = near_plane
        self._table, self._gaussian_count = _pack_in_batches(gaussians), len(gaussians)
        self._backend = get_backend(self._table.device)

    def render_camera(self, camera: Camera) -> Rendering:
        """Render the view of a pinhole `camera`, without gradients."""
        intrinsics = camera.intrinsics
        record = create_record(intrinsics, camera.cam_from_world, self._near_plane)
        image_size = intrinsics.width, intrinsics.height
        planes = self._backend.render_planes(self._table, self._gaussian_count, record, image_size)
        return Rendering.from_planes(planes, intrinsics)

    def render_image(self, camera: Camera) -> np.ndarray:
        """Return (H, W, 3) uint8 on the camera's own pixel grid, including lens distortion."""
        intrinsics, pinhole = camera.intrinsics, camera.intrinsics.compute_pinhole_cover()
        colour = self.render_camera(replace(camera, intrinsics=pinhole)).colour
        if pinhole != intrinsics:
            pixels = pinhole.project(intrinsics.compute_rays(intrinsics.compute_pixel_centres()))
            grid = torch.from_numpy(2 * pixels / (pinhole.width, pinhole.height) - 1).to(colour)
            planes = F.grid_sample(
                colour.permute(2, 0, 1)[None], grid[None], "bicubic", "border", False
            )
            colour = planes[0].permute(1, 2, 0)
        return (255 * colour).round().clamp(0, 255).byte().cpu().contiguous().numpy()


@torch.no_grad()
def _pack_in_batches(gaussians: Gaussians) -> Tensor:
    """Return the parameter table of `gaussians`, with no temporary of its size."""
    first_groups = layout.pack_gaussians(gaussians[:_BATCH_ROW_COUNT])
    if len(gaussians) <= _BATCH_ROW_COUNT:
        return first_groups
    table = first_groups.new_empty(-(-len(gaussians) // layout.GROUP), *first_groups.shape[1:])
    for index, groups in enumerate(table.split(len(first_groups))):
        start = index * _BATCH_ROW_COUNT
        groups.copy_(layout.pack_gaussians(gaussians[start : start + _BATCH_ROW_COUNT]))
    return table


def accumulate_sh_weights(
    gaussians: Gaussians, cameras: Iterable[Camera], degree: int, near_plane: float
) -> tuple[Tensor, Tensor]:
    """Sum each Gaussian's blending weights times the SH basis, over the pinhole `cameras`.

    Return the (N, K) sums, scaled so that column 0 is the blending weight in pixels, and the
    (V, M, K) float64 terms of each camera for a sample of M Gaussians.
    """
    means, gaussian_count = gaussians.means, len(gaussians)
    backend = get_backend(means.device)
    # The kernels see degree 0 only, whose table and gradients are a quarter of the size.
    zero_harmonics = means.new_zeros(()).expand(gaussian_count, 1, 3)
    table = _pack_in_batches(replace(gaussians, harmonics=zero_harmonics))
    weight_sums, samples = means.new_zeros(gaussian_count, (degree + 1) ** 2), []
    sample_rows = slice(None, None, 1 + gaussian_count // _MAX_SAMPLE_COUNT)

    def compute_terms(camera: Camera, weights: Tensor, rows: Tensor | slice) -> Tensor:
        directions = F.normalize(means[rows] - means.new_tensor(camera.centre))
        return evaluate_sh_basis(directions, degree) * (weights[rows, None] / SH_C0)

    for intrinsics, camera_group in groupby(cameras, lambda camera: camera.intrinsics):
        # The derivative of the red plane's sum by the DC term is SH_C0 × blending weight.
        d_image = table.new_zeros(layout.ALL_PLANES, intrinsics.height, intrinsics.width)
        d_image[0] = 1 / SH_C0
        d_image, image_size = layout.pad_image(d_image), (intrinsics.width, intrinsics.height)
        for camera in camera_group:
            record = create_record(intrinsics, camera.cam_from_world, near_plane)
            weights = backend.compute_gradients(table, gaussian_count, record, image_size, d_image)[
                0
            ][:, layout.SH_ROW].flatten()[:gaussian_count]
            for rows in weights.nonzero()[:, 0].split(_BATCH_ROW_COUNT):
                weight_sums[rows] += compute_terms(camera, weights, rows)
            samples.append(compute_terms(camera, weights, sample_rows).double())
    return weight_sums, torch.stack(samples)


def render_view(model: GaussianModel, views: Views, view_index: int, stride: int = 1) -> Rendering:
    """Render a training view without its gains, at every `stride`-th pixel."""
    return render_record(
        model,
        views.get_sampled_record(view_index, stride),
        views.intrinsics.subsample_pixels(stride),
    )


def render_record(model: GaussianModel, record: np.ndarray, intrinsics: Intrinsics) -> Rendering:
    """Render the view of one `record`, at the size of `intrinsics`."""
    image_size = intrinsics.width, intrinsics.height
    planes = get_backend(model.device).render_planes(
        model.parameters, model.count, record, image_size
    )
    return Rendering.from_planes(planes, intrinsics)


def render_image(
    gaussians: Gaussians, camera: Camera, near_plane: float = NEAR_PLANE
) -> np.ndarray:
    """Return `PackedScene.render_image` for a single view."""
    return PackedScene(gaussians, near_plane).render_image(camera)
