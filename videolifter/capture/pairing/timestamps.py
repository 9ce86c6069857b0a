"""Decides which frame a timestamp refers to."""

from __future__ import annotations

import numpy as np

from videolifter.capture.pairing.numbering import AmbiguousPairingError

_COINCIDENCE_TOLERANCE = 0.15  # of the frame interval
_RATE_TOLERANCE = 0.02
_MIN_ABSOLUTE_TIME = 1e6  # a larger timestamp is relative to an epoch


def match_nearest(timestamps: np.ndarray, frame_times: np.ndarray) -> dict[int, int]:
    """Return rows of `timestamps` by position in `frame_times`.

    A pair is mutually nearest, and less than half of the frame interval apart.
    """
    rows, positions = (
        _find_nearest_indices(timestamps, frame_times),
        _find_nearest_indices(frame_times, timestamps),
    )
    is_mutual = positions[rows] == np.arange(len(frame_times))
    is_close = np.abs(timestamps[rows] - frame_times) < _compute_median_interval(frame_times) / 2
    return {i: int(rows[i]) for i in np.flatnonzero(is_mutual & is_close).tolist()}


def resolve_timestamps(
    timestamps: np.ndarray, frame_times: np.ndarray, is_complete: bool
) -> dict[int, int] | None:
    """Return rows of `timestamps` by position in `frame_times`, or None if the time bases differ.

    Programs derive timestamps from an assumed frame rate, so a time base that starts near 0 is
    accepted only if `timestamps` coincide with `frame_times` or span the same duration.
    """
    rows = match_nearest(timestamps, frame_times)
    if not rows or min(frame_times) > _MIN_ABSOLUTE_TIME:
        return rows or None
    frame_interval, entry_interval = (
        _compute_median_interval(frame_times),
        _compute_median_interval(timestamps),
    )
    margins = np.array([min(frame_times) - min(timestamps), max(timestamps) - max(frame_times)])
    has_same_rate = abs(entry_interval / frame_interval - 1) < _RATE_TOLERANCE
    is_coincident = are_aligned_with_frames(timestamps, frame_times)
    if len(timestamps) == len(frame_times):
        if len(rows) == len(timestamps):
            return rows
        if is_complete and np.abs(margins).max() > _COINCIDENCE_TOLERANCE * frame_interval:
            return None
        if has_same_rate and min(margins) * max(margins) < -((frame_interval / 2) ** 2):
            raise AmbiguousPairingError(
                f"there is one per frame, but they are offset by {-margins[0]:+.3g} s, so only "
                f"{len(rows)} match by time. Subtract that offset, or use frame indices instead."
            )
    has_same_duration = np.abs(margins).max() <= 1.01 * max(entry_interval, frame_interval)
    is_dense_superset = (
        entry_interval < (1 + _RATE_TOLERANCE) * frame_interval and margins.min() > -frame_interval
    )
    is_subset = is_coincident and (has_same_rate or margins.max() < frame_interval / 2)
    if has_same_duration or is_dense_superset or is_subset:
        return rows
    raise AmbiguousPairingError(
        f"their {len(timestamps)} timestamps run from {min(timestamps):.6g} to "
        f"{max(timestamps):.6g} s at {1 / entry_interval:.4g} Hz, and the {len(frame_times)} "
        f"frames from {min(frame_times):.6g} to {max(frame_times):.6g} s at "
        f"{1 / frame_interval:.4g} Hz, so they may assume another frame rate. "
        "Use the frames' indices or timestamps, or provide one for every frame."
    )


def check_coverage(timestamps: np.ndarray, frame_times: np.ndarray) -> None:
    """Raise if `timestamps` may be those of every Nth frame, timed as consecutive frames."""
    start_seconds, end_seconds = (
        min(timestamps) - min(frame_times),
        max(timestamps) - min(frame_times),
    )
    is_relative = min(frame_times) < _MIN_ABSOLUTE_TIME
    if (
        is_relative
        and start_seconds <= end_seconds / 4
        and 0 < end_seconds <= np.ptp(frame_times) / 2 + 1e-3
    ):
        raise AmbiguousPairingError(
            f"their timestamps end at {max(timestamps):.6g} s and the frames at "
            f"{max(frame_times):.6g} s, so they may be the first frames or every Nth frame. Use "
            "frame indices as timestamps, or select the frames that they cover with --end."
        )


def are_aligned_with_frames(timestamps: np.ndarray, frame_times: np.ndarray) -> bool:
    """Return whether each of `timestamps` in the range of `frame_times` is close to one of them."""
    tolerance = _COINCIDENCE_TOLERANCE * _compute_median_interval(frame_times)
    inner_timestamps = timestamps[(timestamps > min(frame_times)) & (timestamps < max(frame_times))]
    offsets = inner_timestamps - frame_times[_find_nearest_indices(frame_times, inner_timestamps)]
    return bool((np.abs(offsets) < tolerance).all())


def _find_nearest_indices(values: np.ndarray, queries: np.ndarray) -> np.ndarray:
    order = np.argsort(values, kind="stable")
    return order[np.searchsorted((values[order][1:] + values[order][:-1]) / 2, queries)]


def _compute_median_interval(times: np.ndarray) -> float:
    steps = np.diff(np.unique(times))
    return float(np.median(steps)) if steps.size else 1.0
