"""Niantic's SPZ, in version 3, which more programs read than version 4."""

from __future__ import annotations

import math
import struct
from typing import BinaryIO

import torch
from torch import Tensor

from videolifter.formats.splats import sh_quantisation
from videolifter.formats.splats.packing import (
    ViewStatistics,
    encode_smallest_three,
    iter_row_batches,
    normalise_quaternions,
    round_to_bytes,
)
from videolifter.splatting import Gaussians
from videolifter.splatting.ordering import compute_morton_order

_VERSION = 3
_COLOUR_SCALE, _COLOUR_BYTES = 0.15, 2.7
_POSITION_BITS = 23
_BITS_PER_MEDIAN_SCALE = 6


def write_spz(file: BinaryIO, gaussians: Gaussians, view_statistics: ViewStatistics) -> None:
    # The encoded rows are sorted, since sorting `gaussians` would copy four times as many bytes.
    order, fraction_bits = compute_morton_order(gaussians.means), _choose_fraction_bits(gaussians)
    batches = [
        _encode_geometry(gaussians[rows], fraction_bits) for rows in iter_row_batches(len(order))
    ]
    streams = [torch.cat(parts).index_select(0, order) for parts in zip(*batches, strict=True)]
    sh_dc = gaussians.harmonics[:, 0]
    if gaussians.degree:
        stream_bytes = sum(map(sh_quantisation.measure_compressed_size, streams))
        used_bytes = _COLOUR_BYTES + stream_bytes / len(gaussians)
        sh_rest = gaussians.harmonics[:, 1:]
        sh_byte_budget = sh_quantisation.BYTES_PER_GAUSSIAN - used_bytes
        codes = sh_quantisation.quantise_sh(
            sh_rest, view_statistics.weights, view_statistics.basis_covariance, sh_byte_budget
        )
        sh_dc = view_statistics.compensate_dc(
            gaussians.harmonics, lambda rows: sh_quantisation.dequantise_sh(codes[rows])
        )
        streams.append(codes.index_select(0, order))
    streams.insert(2, round_to_bytes(255 * (0.5 + _COLOUR_SCALE * sh_dc))[order])

    header = b"NGSP", _VERSION, len(gaussians), gaussians.degree, fraction_bits
    compressor = sh_quantisation.create_huffman_compressor()
    file.write(compressor.compress(struct.pack("<4sIIBBxx", *header)))
    for stream in streams:
        file.write(compressor.compress(stream.flatten().numpy().data))
    file.write(compressor.flush())


def _encode_geometry(gaussians: Gaussians, fraction_bits: int) -> list[Tensor]:
    """Return the bytes of the positions, opacities, scales and rotations, a row per Gaussian."""
    max_position = 2**_POSITION_BITS - 1
    fixed_point_means = (
        (gaussians.means * 2**fraction_bits).round().clamp(-max_position, max_position).int()
    )
    largest_index, smallest_three = encode_smallest_three(
        normalise_quaternions(gaussians).roll(-1, 1)
    )
    magnitudes = (511 * smallest_three.abs()).round().clamp(max=511).long()
    quaternion_fields = magnitudes | (smallest_three < 0).long() << 9
    return [
        _extract_low_bytes(fixed_point_means, 3).reshape(-1, 9),
        round_to_bytes(255 * gaussians.opacity_logits.sigmoid()),
        round_to_bytes(16 * (gaussians.log_scales + 10)),
        _extract_low_bytes(
            largest_index << 30 | (quaternion_fields << torch.tensor([20, 10, 0])).sum(1), 4
        ),
    ]


def _choose_fraction_bits(gaussians: Gaussians) -> int:
    """Return the fraction bits that resolve the median scale of `gaussians` without overflow."""
    integer_bits = math.frexp(gaussians.means.abs().max().item() * 1.001)[1]
    median_log2_scale = gaussians.log_scales.median().item() / math.log(2)
    required_bits = math.ceil(_BITS_PER_MEDIAN_SCALE - median_log2_scale)
    return max(0, min(required_bits, _POSITION_BITS - max(0, integer_bits)))


def _extract_low_bytes(integers: Tensor, byte_count: int) -> Tensor:
    return integers.flatten()[:, None].view(torch.uint8)[:, :byte_count]
