"""The bit depth of 16-bit values, in which cameras and libraries often store fewer bits."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from videolifter.progress import Note, NoteCallback

MAX_BIT_DEPTH = 16
_BIT_DEPTHS = (8, 10, 12, 14, MAX_BIT_DEPTH)


def measure_bit_depth(pixels: np.ndarray) -> int:
    """Return the lowest common depth that fits the colours of uint16 `pixels`; 0 for uint8."""
    if pixels.dtype != np.uint16:
        return 0
    max_value = int(pixels[..., :3].max(initial=0))
    return next(bit_depth for bit_depth in _BIT_DEPTHS if max_value < 2**bit_depth)


def select_bit_depth(frame_depths: Iterable[int]) -> int:
    """Return the maximum of `frame_depths`, so that all frames are scaled by the same factor."""
    bit_depth = 0
    for frame_depth in frame_depths:
        bit_depth = max(bit_depth, frame_depth)
        if bit_depth == MAX_BIT_DEPTH:
            break
    return bit_depth or MAX_BIT_DEPTH


def report_bit_depth(bit_depth: int, record_note: NoteCallback) -> None:
    if bit_depth < MAX_BIT_DEPTH:
        record_note(
            Note(
                f"The 16-bit frames have no value above {2**bit_depth - 1}, "
                f"so they are read as {bit_depth}-bit.",
                "bit_depth_guessed",
            )
        )


def scale_to_uint8(pixels: np.ndarray, bit_depth: int) -> np.ndarray:
    """Convert (H, W, C) uint16 `pixels` whose colours have `bit_depth` bits."""
    max_values = np.full(pixels.shape[2], 2**bit_depth - 1, np.uint32)
    if pixels.shape[2] == 4 and pixels[..., 3].max(initial=0) > max_values[3]:
        max_values[3] = 2**MAX_BIT_DEPTH - 1
    scaled = (pixels.astype(np.uint32) * 255 + max_values // 2) // max_values
    return scaled.clip(max=255).astype(np.uint8)
