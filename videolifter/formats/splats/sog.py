"""PlayCanvas's SOG, version 2: a zip of lossless WebP images with one pixel for each Gaussian."""

from __future__ import annotations

import io
import json
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO
from zipfile import ZipFile, ZipInfo

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from videolifter.formats.splats import sh_quantisation
from videolifter.formats.splats.packing import (
    ViewStatistics,
    encode_smallest_three,
    normalise_quaternions,
    round_to_bytes,
)
from videolifter.formats.splats.palette import fit_codebook, fit_palette
from videolifter.splatting import Gaussians
from videolifter.splatting.ordering import compute_morton_order

_MAX_PALETTE_SIZE, _ENTRIES_PER_ROW = 2**16, 64
_GAUSSIANS_PER_ENTRY = 1.5  # many coarse entries are better than few fine ones
_NON_SH_BYTES = 17.5  # a Gaussian's compressed size in the other images
_QUATERNION_TAG_OFFSET = 252


def write_sog(file: BinaryIO, gaussians: Gaussians, view_statistics: ViewStatistics) -> None:
    weights, sh_dc = view_statistics.weights, gaussians.harmonics[:, 0]
    if gaussians.degree:
        codes, labels, sh_scale = _fit_sh_palette(gaussians.harmonics[:, 1:], view_statistics)
        entries = sh_scale * sh_quantisation.dequantise_sh(codes)
        sh_dc = view_statistics.compensate_dc(
            gaussians.harmonics, lambda rows: entries[labels[rows]]
        )
    order = compute_morton_order(gaussians.means)
    width = 4 * math.ceil(math.sqrt(len(gaussians)) / 4)

    log_means = gaussians.means.sign() * gaussians.means.abs().log1p()
    minimum, maximum = log_means.aminmax(dim=0)
    position_codes = (
        (65535 * (log_means - minimum) / (maximum - minimum).clamp(min=1e-12)).round().int()
    )
    largest_index, smallest_three = encode_smallest_three(normalise_quaternions(gaussians))
    scale_levels, scales = fit_codebook(gaussians.log_scales, weights)
    colour_levels, colours = fit_codebook(sh_dc, weights)
    opacities = round_to_bytes(255 * gaussians.opacity_logits.sigmoid())
    pixels = {
        "means_l": position_codes & 255,
        "means_u": position_codes >> 8,
        "quats": torch.column_stack(
            [round_to_bytes(127.5 * (smallest_three + 1)), _QUATERNION_TAG_OFFSET + largest_index]
        ),
        "scales": scales,
        "sh0": torch.column_stack([colours, opacities]),
    }
    images = {name: _create_image(values.byte()[order], width) for name, values in pixels.items()}
    metadata: dict[str, Any] = {
        "version": 2,
        "asset": {"generator": "VideoLifter"},
        "count": len(gaussians),
        "means": {
            "mins": minimum.tolist(),
            "maxs": maximum.tolist(),
            **_describe_files("means_l", "means_u"),
        },
        "scales": {"codebook": scale_levels.tolist(), **_describe_files("scales")},
        "quats": _describe_files("quats"),
        "sh0": {"codebook": colour_levels.tolist(), **_describe_files("sh0")},
    }
    if gaussians.degree:
        palette_width = _ENTRIES_PER_ROW * codes.shape[1]
        images["shN_centroids"] = _create_image(codes.reshape(-1, 3), palette_width)
        images["shN_labels"] = _create_image(
            torch.stack([labels & 255, labels >> 8, 0 * labels], 1).byte()[order], width
        )
        metadata["shN"] = {
            "count": len(codes),
            "bands": gaussians.degree,
            "codebook": (sh_scale * sh_quantisation.dequantise_sh(torch.arange(256))).tolist(),
            **_describe_files("shN_centroids", "shN_labels"),
        }
    with ZipFile(file, "w") as archive, ThreadPoolExecutor(torch.get_num_threads()) as pool:
        archive.writestr(ZipInfo("meta.json"), json.dumps(metadata))
        for name, data in zip(images, pool.map(_encode_webp, images.values()), strict=True):
            archive.writestr(ZipInfo(f"{name}.webp"), data)


def _fit_sh_palette(
    harmonics: Tensor, view_statistics: ViewStatistics
) -> tuple[Tensor, Tensor, float]:
    """Return the entries' byte codes, each Gaussian's entry index, and the codes' scale."""
    palette_size = min(_MAX_PALETTE_SIZE, math.ceil(len(harmonics) / _GAUSSIANS_PER_ENTRY))
    # The distance is that of the colours in the input views, not that of the coefficients.
    whitening = torch.kron(
        torch.linalg.cholesky(view_statistics.basis_covariance).contiguous(), torch.eye(3)
    )
    whitened_entries, labels = fit_palette(
        harmonics.flatten(1) @ whitening, view_statistics.weights, palette_size
    )
    entries = (whitened_entries @ whitening.inverse()).unflatten(1, (-1, 3))
    weights = labels.bincount(view_statistics.weights, len(entries)).clamp(
        min=view_statistics.weights.min()
    )
    sh_scale = entries.abs().max().item() + 1e-6
    bytes_per_entry = (
        (sh_quantisation.BYTES_PER_GAUSSIAN - _NON_SH_BYTES) * len(harmonics) / len(entries)
    )
    return (
        sh_quantisation.quantise_sh(
            entries / sh_scale, weights, view_statistics.basis_covariance, bytes_per_entry
        ),
        labels,
        sh_scale,
    )


def _describe_files(*names: str) -> dict[str, list[str]]:
    return {"files": [f"{name}.webp" for name in names]}


def _create_image(pixels: Tensor, width: int) -> Image.Image:
    """Arrange (N, 3 or 4) values in [0, 255] as an image, in row-major order."""
    padded = F.pad(pixels.byte(), (0, 0, 0, -len(pixels) % width))
    return Image.fromarray(padded.unflatten(0, (-1, width)).numpy())


def _encode_webp(image: Image.Image) -> bytes:
    file = io.BytesIO()
    # Without `exact`, the values under a transparent pixel would be discarded.
    image.save(file, "WEBP", lossless=True, exact=True, method=1, quality=25)
    return file.getvalue()
