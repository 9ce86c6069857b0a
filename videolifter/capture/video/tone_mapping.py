"""Tone-maps HDR video (ITU-R BT.2100) to sRGB.

The curve is fixed, because one that adapts to each frame would change a surface's colour from view
to view. FFmpeg's scaler is not used: it clips highlights or shifts the sky's hue, by its intent.
"""

from __future__ import annotations

from functools import cache

import numpy as np

PQ, HLG = 16, 18
"""The transfer functions' codes in ITU-T H.273."""

_WHITE_NITS = 300.0  # phones expose brighter than the 203 of ITU-R BT.2408
_HLG_PEAK_NITS, _HLG_GAMMA = 1000.0, 1.2
_KNEE = 0.4  # luminance below this fraction of diffuse white is unchanged
_LEVEL_COUNT = 2**16
_BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593], np.float32)
_BT2020_PRIMARIES = 9
_BT709_FROM_PRIMARIES = {
    1: np.eye(3),
    9: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    12: [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]],  # Display P3
}


def apply_tone_mapping(
    signal: np.ndarray, transfer: int, primaries: int = _BT2020_PRIMARIES
) -> np.ndarray:
    """Return (H, W, 3) uint16 R'G'B' as uint8 sRGB. Unknown `primaries` default to BT.2020."""
    linear = _build_luminance_table(transfer)[signal]
    if transfer == HLG:
        linear *= (_HLG_PEAK_NITS / _WHITE_NITS * (linear @ _BT2020_LUMA) ** (_HLG_GAMMA - 1))[
            ..., None
        ]
    matrix = _BT709_FROM_PRIMARIES.get(primaries, _BT709_FROM_PRIMARIES[_BT2020_PRIMARIES])
    linear = np.maximum(linear @ np.array(matrix, np.float32).T, 0)
    # One gain for the three channels keeps the hue.
    peak = np.maximum(np.maximum(linear[..., 0], linear[..., 1]), np.maximum(linear[..., 2], _KNEE))
    excess = (peak - _KNEE) / (1 - _KNEE)
    gain = (_KNEE + (1 - _KNEE) * excess / (1 + excess)) / peak
    return _build_srgb_table()[(linear * (gain * (_LEVEL_COUNT - 1))[..., None]).astype(np.uint16)]


@cache
def _build_luminance_table(transfer: int) -> np.ndarray:
    """Return scene light in [0, 1] for HLG, or display light relative to diffuse white for PQ."""
    signal = np.linspace(0, 1, _LEVEL_COUNT)
    if transfer == HLG:
        log_segment = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        return np.where(signal <= 0.5, signal**2 / 3, log_segment).astype(np.float32)
    root = signal ** (1 / 78.84375)
    ratio = np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)
    return (10_000 / _WHITE_NITS * ratio ** (1 / 0.1593017578125)).astype(np.float32)


@cache
def _build_srgb_table() -> np.ndarray:
    linear = np.linspace(0, 1, _LEVEL_COUNT)
    encoded = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    return np.rint(255 * encoded).astype(np.uint8)
