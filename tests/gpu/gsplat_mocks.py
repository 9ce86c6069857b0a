"""Lets gsplat's own `rasterization` run on a CPU, by replacing the CUDA operations it calls."""

import pytest
import torch
import torch.nn.functional as F


def install_mocks(monkeypatch):
    gsplat = pytest.importorskip("gsplat", reason="gsplat is not installed")
    from gsplat.cuda import _torch_impl as torch_impl

    def project_gaussians(
        means, _, quats, scales, *camera, eps2d, near_plane, far_plane, **options
    ):
        covariances, _ = torch_impl._quat_scale_to_covar_preci(quats.double(), scales.double())
        poses, intrinsics_matrices, *size = camera
        radii, *projected, _ = torch_impl._fully_fused_projection(
            means.double(),
            covariances,
            poses.double(),
            intrinsics_matrices.double(),
            *size,
            eps2d,
            near_plane,
        )
        return radii, *(tensor.float() for tensor in projected), None

    def evaluate_sh(degree, directions, harmonics, masks=None):
        return torch_impl._spherical_harmonics(degree, F.normalize(directions, dim=-1), harmonics)

    def sort_by_depth(
        centres, radii, depths, tile_size, tile_column_count, tile_row_count, **options
    ):
        order = depths[0].argsort(stable=True)
        return (
            None,
            torch.zeros(tile_row_count, tile_column_count),
            order[(radii[0, order] > 0).all(-1)],
        )

    def blend_gaussians(
        centres, conics, colours, opacities, width, height, _, __, order, **options
    ):
        pixels = torch.stack(torch.meshgrid(*map(torch.arange, (width, height)), indexing="xy"), -1)
        offsets = centres[0, order] - (pixels[:, :, None] + 0.5)

        def store_absgrad(d_offsets):
            sums = d_offsets.abs().sum((0, 1))[None]
            centres.absgrad = torch.zeros_like(centres).index_add(1, order, sums)

        if options["absgrad"]:
            offsets.register_hook(store_absgrad)
        dx, dy = offsets.unbind(-1)
        xx, xy, yy = conics[0, order].T
        power = 0.5 * (xx * dx * dx + yy * dy * dy) + xy * dx * dy
        alphas = (opacities[0, order] * (-power).exp()).clamp(max=0.999)
        alphas = alphas * (alphas >= 1 / 255)
        transmittance = (1 - alphas).cumprod(-1)
        weights = alphas * transmittance / (1 - alphas) * (transmittance > 1e-4)
        return (weights @ colours[0, order])[None], weights.sum(-1)[None, ..., None]

    monkeypatch.setattr(gsplat, "spherical_harmonics", evaluate_sh)
    for name, mock in {
        "fully_fused_projection": project_gaussians,
        "spherical_harmonics": evaluate_sh,
        "isect_tiles": sort_by_depth,
        "isect_offset_encode": lambda offsets, *_: offsets,
        "rasterize_to_pixels": blend_gaussians,
    }.items():
        monkeypatch.setattr(gsplat.rendering, name, mock)
