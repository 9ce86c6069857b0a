"""Detects the blurred fill that editors and social media apps add beside a narrower image."""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import product

import numpy as np

from videolifter.capture.core import limits

_DETAIL_THRESHOLD = 4  # second difference of 8-bit values; blur stays below it
_MIN_SEAM_DETAIL_FRACTION = 0.15  # a plain floor matches its own blurred copy on most rows
_MIN_SEAM_GRADIENT_RATIO = 3
_MAX_FILL_DETAIL_FRACTION = 0.12
_MIN_DETAIL_RATIO = 3
_END_FRACTION = 0.1
_MIN_VISIBLE_FRACTION = 0.1
_RINGING_PIXELS = 8
_CENTRING_TOLERANCE_PIXELS = 2


def measure_columns(channel: np.ndarray, is_visible: np.ndarray | None = None) -> np.ndarray:
    """Return (3, W) statistics of the columns of `channel`, NaN where `is_visible` is false.

    They are the fraction of high-frequency pixels, the larger of that fraction at the column's two
    ends, and the mean absolute horizontal gradient.
    """
    gradients = np.diff(channel.astype(np.int16), axis=1)
    has_detail = np.pad(np.abs(np.diff(gradients, axis=1)) >= _DETAIL_THRESHOLD, ((0, 0), (1, 1)))
    is_valid = None if is_visible is None else ~_dilate_columns(~is_visible, 1)

    def average_rows(values: np.ndarray, rows: slice) -> np.ndarray:
        if is_valid is None:
            return values[rows].mean(0)
        means = (values[rows] * is_valid[rows]).sum(0) / is_valid[rows].sum(0).clip(1)
        return np.where(is_valid[rows].mean(0) >= _MIN_VISIBLE_FRACTION, means, np.nan)

    end_length, all_rows = math.ceil(_END_FRACTION * len(channel)), slice(None)
    end_fractions = np.fmax(
        average_rows(has_detail, slice(end_length)),
        average_rows(has_detail, slice(-end_length, None)),
    )
    mean_gradients = average_rows(np.pad(np.abs(gradients), ((0, 0), (1, 0))), all_rows)
    return np.stack([average_rows(has_detail, all_rows), end_fractions, mean_gradients])


def find_sharp_range(measurements: Iterable[np.ndarray]) -> tuple[int, int]:
    """Return the start and length of the columns between two fills, or of all columns.

    Fills are equally wide, lack detail, and end at a static, straight seam that extends to the
    frame's edge. The outline of an object against a plain background does not.
    """
    means = np.ma.masked_invalid(list(measurements)).mean(0).filled(np.nan)
    detail_fractions, end_fractions, gradients = means
    column_count = len(gradients)
    # Only the outermost pair, since seams further in would have the same columns in their fills.
    for start, end in _list_seam_pairs(np.fmin(detail_fractions, end_fractions), gradients)[:1]:
        # The median, because a fill may contain a logo.
        left_detail, content_detail, right_detail = map(
            _compute_median, np.split(detail_fractions, [start, end])
        )
        if np.fmax(left_detail, right_detail) < np.minimum(
            _MAX_FILL_DETAIL_FRACTION, content_detail / _MIN_DETAIL_RATIO
        ):
            return int(start), int(end - start)
    return 0, column_count


def _dilate_columns(mask: np.ndarray, radius: int) -> np.ndarray:
    import cv2  # only masked frames need it

    return cv2.dilate(mask.astype(np.uint8), np.ones((1, 2 * radius + 1), np.uint8)) > 0


def _compute_median(values: np.ndarray) -> float:
    valid_values = values[~np.isnan(values)]
    return float(np.median(valid_values)) if valid_values.size else math.nan


def _list_seam_pairs(seam_fractions: np.ndarray, gradients: np.ndarray) -> list[tuple[int, int]]:
    """Return the start and end columns of each centred pair of seams, outermost first.

    Without a visible pair, a hidden seam is assumed to mirror the other one.
    """
    column_count, is_hidden = len(gradients), np.isnan(gradients)
    starts = _find_seams(seam_fractions, gradients)
    ends = column_count - _find_seams(seam_fractions[::-1], np.roll(gradients[::-1], 1))
    pairs = [
        (start, end)
        for start, end in product(starts, ends)
        if abs(start + end - column_count) <= _CENTRING_TOLERANCE_PIXELS
    ]
    if not pairs and is_hidden.any():
        is_obscured = _dilate_columns(is_hidden[None], _RINGING_PIXELS)[0]
        widths = sorted([*starts[is_obscured[-starts]], *(column_count - ends[is_obscured[-ends]])])
        widths = widths or np.flatnonzero(is_hidden & is_hidden[::-1]).tolist()
        pairs = [(width, column_count - width) for width in widths]
    return [(start, end) for start, end in pairs if end - start >= limits.MIN_SIDE]


def _find_seams(seam_fractions: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """Return the ascending columns of the left half where `gradients` peak after a fill."""
    columns = np.arange(_RINGING_PIXELS, len(gradients) // 2)
    offsets = np.arange(1, _RINGING_PIXELS + 1)
    outer_gradients, inner_gradients = (
        gradients[columns[:, None] - offsets],
        gradients[columns[:, None] + offsets],
    )
    is_seam = (
        (gradients[columns] > _MIN_SEAM_GRADIENT_RATIO * np.median(outer_gradients, 1))
        & (
            gradients[columns] * _MIN_SEAM_GRADIENT_RATIO > inner_gradients.max(1)
        )  # not a seam's ringing
        & (seam_fractions[columns] >= _MIN_SEAM_DETAIL_FRACTION)
    )
    return columns[is_seam]
