"""Pairs entries with frames by their timestamps, which are frame numbers or times."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from videolifter.capture.core.frame_listing import FrameListing
from videolifter.capture.pairing.frame_names import get_sequence_numbers, parse_name
from videolifter.capture.pairing.matches import Pairing, pair_in_order
from videolifter.capture.pairing.numbering import (
    AmbiguousPairingError,
    is_consecutive_numbering,
    resolve_numbers,
)
from videolifter.capture.pairing.timestamps import check_coverage, resolve_timestamps

_MIN_TIMESTAMP_STEP = 1000  # larger steps imply microseconds or nanoseconds


def pair_by_timestamp(
    listing: FrameListing, timestamps: np.ndarray, numbered_from: int | None
) -> Pairing:
    order = np.argsort(timestamps, kind="stable").tolist()
    if not np.ptp(timestamps):  # hand-written paths often have the timestamp 0 in every row
        return pair_in_order(listing, order)
    if len(np.unique(timestamps)) < len(timestamps):
        repeated_timestamp = timestamps[order][np.flatnonzero(np.diff(timestamps[order]) == 0)[0]]
        raise AmbiguousPairingError(
            f"the timestamp {repeated_timestamp:.15g} occurs more than once. Remove the repeated "
            "rows, or save the timestamps with more digits."
        )
    if not are_frame_numbers(timestamps):
        return pair_by_time(listing, timestamps)

    entry_numbers = [int(timestamps[row]) for row in order]
    indices = [frame.index for frame in listing.frames]
    if listing.is_complete and len(timestamps) == len(indices) and _is_evenly_spaced(entry_numbers):
        return Pairing(dict(enumerate(order)), "time" if entry_numbers == indices else "order")
    frame_numbers = _select_frame_numbers(listing, entry_numbers, numbered_from)
    positions = resolve_numbers(
        entry_numbers, frame_numbers, listing, numbered_from, are_file_names=False
    )
    rows = {
        positions[frame_number]: row
        for frame_number, row in zip(entry_numbers, order, strict=True)
        if frame_number in positions
    }
    return Pairing(rows, "time")


def pair_by_time(listing: FrameListing, timestamps: np.ndarray) -> Pairing:
    for frame_times in list_time_bases(listing):
        if not are_frame_numbers(frame_times) and (
            rows := resolve_timestamps(timestamps, frame_times, listing.is_complete)
        ):
            if (
                listing.is_complete
                and listing.frames[max(rows)].index < listing.selected_indices[-1]
            ):
                check_coverage(timestamps, frame_times)
            return Pairing(rows, "time", frame_times)
    return pair_in_order(listing, np.argsort(timestamps, kind="stable").tolist())


def are_frame_numbers(values: np.ndarray) -> bool:
    """Return whether `values` are frame numbers, not seconds or smaller units of time."""
    steps = np.diff(np.sort(values))
    return not (values % 1).any() and not (steps.size and np.median(steps) >= _MIN_TIMESTAMP_STEP)


def list_time_bases(listing: FrameListing) -> list[np.ndarray]:
    """Return the timestamps of `listing`, and the numbers in its frame names if it has any."""
    time_bases = np.array([frame.timestamp for frame in listing.frames]), _get_name_numbers(listing)
    return [frame_times for frame_times in time_bases if frame_times is not None]


def _get_name_numbers(listing: FrameListing) -> np.ndarray | None:
    """Return the number in each frame's file name, or None if the names form no sequence."""
    numbers = get_sequence_numbers([parse_name(frame.name) for frame in listing.frames])
    return None if numbers is None else np.array(numbers, float)


def _is_evenly_spaced(numbers: Sequence[int]) -> bool:
    return len(set(np.diff(numbers).tolist())) == 1


def _select_frame_numbers(
    listing: FrameListing, timestamps: Sequence[int], numbered_from: int | None
) -> list[int]:
    """Return the frame indices or the file name numbers, whichever `timestamps` refer to."""
    indices, name_numbers = [frame.index for frame in listing.frames], _get_name_numbers(listing)
    if name_numbers is None or not are_frame_numbers(name_numbers) or numbered_from == 0:
        return indices
    numbers = [int(number) for number in name_numbers]
    candidates = [
        candidate for candidate in (indices, numbers) if set(timestamps) <= set(candidate)
    ]
    candidates = candidates or [
        candidate for candidate in (indices, numbers) if set(timestamps) >= set(candidate)
    ]
    is_subsequence = set(timestamps) > set(numbers) and not is_consecutive_numbering(
        numbers
    )  # of a longer sequence
    if is_subsequence or (numbered_from == 1 and is_consecutive_numbering(numbers)):
        return numbers
    if len(candidates) == 2 and numbers != indices:
        raise AmbiguousPairingError(
            f"their timestamps, {timestamps[0]} to {timestamps[-1]}, may be frame indices or the "
            "numbers in the frames' file names. Provide one for every frame, or pass "
            "--numbered-from 0 if they are indices."
        )
    if candidates:
        return candidates[0]
    return max(indices, numbers, key=lambda candidate: len(set(timestamps) & set(candidate)))
