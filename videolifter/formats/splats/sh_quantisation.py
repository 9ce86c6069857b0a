"""Quantises the higher SH bands to bytes that compress to a budget with minimal image error."""

from __future__ import annotations

import zlib

import torch
from torch import Tensor

from videolifter.formats.splats.packing import iter_row_batches

BYTES_PER_GAUSSIAN = 30.0
"""The budget of a compact format: an eighth of a PLY's 248, less a margin."""

_WEIGHT_EXPONENT = -0.35
_SAMPLE_COUNT = 4000
_BISECTION_STEPS, _MAX_LOG2_STEP = 7, 6


def create_huffman_compressor() -> zlib._Compress:
    """Return a Huffman-only gzip stream. String matching is slower and gains nothing here."""
    return zlib.compressobj(wbits=16 + zlib.MAX_WBITS, strategy=zlib.Z_HUFFMAN_ONLY)


def measure_compressed_size(values: Tensor) -> int:
    compressor = create_huffman_compressor()
    return len(compressor.compress(values.flatten().numpy().data) + compressor.flush())


def quantise_sh(
    harmonics: Tensor, weights: Tensor, basis_covariance: Tensor, bytes_per_row: float
) -> Tensor:
    """Quantise (N, K − 1, 3) `harmonics` in [−1, 1] to codes 128 × (1 + value).

    The codes compress to `bytes_per_row` bytes per row. Readers accept any byte, so each row
    has its own quantisation step, which is finer for a larger weight.
    """
    relative_steps = (weights / weights.mean()) ** _WEIGHT_EXPONENT
    feedback = torch.linalg.cholesky(basis_covariance.flip(0, 1).inverse()).flip(0, 1)
    feedback = feedback / feedback.diagonal()
    stride = 1 + len(harmonics) // _SAMPLE_COUNT
    min_log2_step, max_log2_step = -3.0, _MAX_LOG2_STEP + 1.0
    for _ in range(_BISECTION_STEPS):
        log2_step = (min_log2_step + max_log2_step) / 2
        sample_codes = _quantise_with_feedback(
            harmonics[::stride], 2**log2_step * relative_steps[::stride], feedback
        )
        is_within_budget = measure_compressed_size(sample_codes) <= bytes_per_row * len(
            sample_codes
        )
        min_log2_step, max_log2_step = (
            (min_log2_step, log2_step) if is_within_budget else (log2_step, max_log2_step)
        )
    codes = torch.empty(harmonics.shape, dtype=torch.uint8)
    for rows in iter_row_batches(len(harmonics)):
        steps = 2**max_log2_step * relative_steps[rows]
        codes[rows] = _quantise_with_feedback(harmonics[rows], steps, feedback)
    return codes


def dequantise_sh(codes: Tensor) -> Tensor:
    return codes.float().sub_(128).div_(128)


def _quantise_with_feedback(harmonics: Tensor, steps: Tensor, feedback: Tensor) -> Tensor:
    """Round `harmonics` to `steps`, last coefficient first, diffusing errors by `feedback`."""
    steps = steps.log2().round().clamp(0, _MAX_LOG2_STEP).exp2()
    values = (128 * harmonics).permute(1, 2, 0).contiguous()
    for coefficient_index in reversed(range(len(values))):
        rounded = (values[coefficient_index] / steps).round_().mul_(steps).clamp_(-128, 127)
        values[:coefficient_index].addcmul_(
            feedback[:coefficient_index, coefficient_index, None, None],
            rounded - values[coefficient_index],
        )
        values[coefficient_index] = rounded
    return values.add_(128).byte().permute(2, 0, 1).contiguous()
