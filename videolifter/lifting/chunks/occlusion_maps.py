"""Coarse depth maps of trained views, for visibility tests that render no Gaussians."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from videolifter.geometry import Intrinsics, Rigid
from videolifter.splatting import GaussianModel, Gaussians, Rendering, render_record, view_records

GRID_SIZE = 32
"""The number of cells in x and in y, for any aspect ratio."""
_GRID_INTRINSICS = Intrinsics.centred(GRID_SIZE, GRID_SIZE, 1)
_DEPTH_MARGIN_FACTOR = 1.4
"""A rendered depth is a weighted mean, so Gaussians up to this factor deeper are still visible."""
_SPHERE_RADIUS = 3.5
"""In standard deviations along a Gaussian's longest axis."""
_LARGE_PROJECTED_RADIUS = 0.3
"""A sphere with a larger projected radius, as a fraction of the image, may be a floater."""
_MIN_OCCLUDED_FRACTION = 0.02
"""The fraction of an image that floaters must occlude."""


class OcclusionMaps(NamedTuple):
    records: np.ndarray
    """(V,) replay view records, with fixed poses and with intrinsics for a 1×1 image."""
    depths: np.ndarray
    """(V, GRID_SIZE, GRID_SIZE) infinite where nothing is rendered."""

    @classmethod
    def from_model(
        cls, model: GaussianModel, records: np.ndarray, sizes: np.ndarray | tuple[int, int]
    ) -> OcclusionMaps:
        """Render `model` from view `records` whose images have the widths and heights `sizes`."""
        depths = np.empty((len(records), GRID_SIZE, GRID_SIZE), np.float32)
        maps = cls(view_records.create_replay_records(records, sizes), depths)
        for view_index in range(len(records)):
            rendering = maps._render_view(model, view_index)
            depth = torch.where(rendering.alpha > 0.5, rendering.surface_depth, torch.inf)
            depths[view_index] = depth.cpu().numpy()
        return maps

    @classmethod
    def create_empty(cls) -> OcclusionMaps:
        record = view_records.create_record(_GRID_INTRINSICS, Rigid(), 1)
        return cls(record[None][:0], np.empty((0, GRID_SIZE, GRID_SIZE), np.float32))

    @classmethod
    def concatenate(cls, maps: Sequence[OcclusionMaps]) -> OcclusionMaps:
        return cls(*map(np.concatenate, zip(*maps, strict=True)))

    def select_views(self, view_indices: np.ndarray | slice) -> OcclusionMaps:
        return OcclusionMaps(self.records[view_indices], self.depths[view_indices])

    def find_visible_spheres(self, spheres: Tensor) -> Tensor:
        """Return a mask of the (N, 4) bounding `spheres` that may be visible in any view."""
        is_visible = torch.zeros(len(spheres), dtype=torch.bool)
        for visibility, _, _ in self._project_spheres(spheres):
            is_visible |= visibility.any(0)
        return is_visible

    def estimate_coverage(self, spheres: Tensor) -> np.ndarray:
        """Return, for each view, the fraction of its cells that contain one of `spheres`."""
        is_covered = []
        for visibility, cells, _ in self._project_spheres(spheres):
            sphere_counts = torch.zeros(len(cells), GRID_SIZE**2)
            is_covered.append(sphere_counts.scatter_add_(1, cells, visibility.float()).clamp(max=1))
        return torch.cat(is_covered).mean(1).numpy()

    def find_floaters(self, gaussians: Gaussians) -> Tensor:
        """Return a mask of the CPU `gaussians` that would occlude a large fraction of a view."""
        spheres = compute_bounding_spheres(gaussians)
        is_floater, view_index = torch.zeros(len(spheres), dtype=torch.bool), 0
        for visibility, _, radii in self._project_spheres(spheres):
            for is_candidate in visibility & (radii > _LARGE_PROJECTED_RADIUS):
                rows = (is_candidate & ~is_floater).nonzero()
                if len(rows) and (
                    self._compute_occlusion(gaussians[rows[:, 0]], view_index)
                    > _MIN_OCCLUDED_FRACTION
                ):
                    for row in rows:
                        occlusion = self._compute_occlusion(gaussians[row], view_index)
                        is_floater[row] = occlusion > _MIN_OCCLUDED_FRACTION / 2
                view_index += 1
        return is_floater

    def compute_visible_fraction(self, gaussians: Gaussians) -> float:
        """Return the unoccluded fraction of the alpha that CPU `gaussians` render in all views."""
        model, visible_alpha, total_alpha = GaussianModel(gaussians), 1e-6, 1e-6
        for view_index, depths in enumerate(torch.from_numpy(self.depths)):
            rendering = self._render_view(model, view_index)
            is_unoccluded = rendering.surface_depth < _DEPTH_MARGIN_FACTOR * depths
            visible_alpha += float(rendering.alpha[is_unoccluded].sum())
            total_alpha += float(rendering.alpha.sum())
        return visible_alpha / total_alpha

    def _compute_occlusion(self, gaussians: Gaussians, view_index: int) -> float:
        """Return the fraction of `view_index` in which `gaussians` occlude its surface."""
        rendering = self._render_view(GaussianModel(gaussians), view_index)
        depths = torch.from_numpy(self.depths[view_index])
        is_in_front = (_DEPTH_MARGIN_FACTOR * rendering.surface_depth < depths) & depths.isfinite()
        return float((rendering.alpha * is_in_front).mean())

    def _render_view(self, model: GaussianModel, view_index: int) -> Rendering:
        record = view_records.resize_records(self.records[[view_index]], _GRID_INTRINSICS).reshape(
            ()
        )
        # Reduces the dilation to about that of the full-resolution image.
        view_records.divide_dilation(record, 50)
        return render_record(model, record, _GRID_INTRINSICS)

    def _project_spheres(self, spheres: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield, for batches of views, each sphere's (V, N) visibility, cell and image radius."""
        batch_size = 1 + 200_000 // max(1, len(spheres))
        centres, radii = spheres[:, :3].T, spheres[:, 3]
        for start_index in range(0, len(self.records), batch_size):
            records, depths = self.select_views(slice(start_index, start_index + batch_size))
            rotations = torch.tensor(view_records.get_rotations(records))
            translations = torch.tensor(view_records.get_translations(records))
            pinhole_parameters = torch.tensor(view_records.get_pinhole_parameters(records))
            camera_points = rotations @ centres + translations[..., None]
            z = camera_points[:, 2]
            scale = pinhole_parameters[:, :2, None] / z[:, None].clamp(min=1e-12)
            xy, image_radii = (
                scale * camera_points[:, :2] + pinhole_parameters[:, 2:, None],
                scale * radii,
            )
            in_frustum = (z > 0) & ((xy - 0.5).abs() < 0.55 + image_radii).all(1)
            column, row = (xy * GRID_SIZE).clamp(0, GRID_SIZE - 1).long().unbind(1)
            cells = row * GRID_SIZE + column
            max_depths = _DEPTH_MARGIN_FACTOR * F.max_pool2d(
                torch.from_numpy(depths), 3, 1, 1
            ).flatten(1)
            # A large sphere also covers cells that are deeper than the cell of its centre.
            is_large = image_radii[:, 0] > _LARGE_PROJECTED_RADIUS
            depth_limits = torch.where(
                is_large, max_depths.amax(1, True), max_depths.gather(1, cells)
            )
            yield in_frustum & (z < depth_limits), cells, image_radii[:, 0]


def compute_bounding_spheres(gaussians: Gaussians) -> Tensor:
    """Return the (N, 4) centres and radii of the bounding spheres, on the CPU."""
    radii = _SPHERE_RADIUS * gaussians.log_scales.amax(1, True).exp()
    return torch.cat([gaussians.means, radii], 1).cpu()
