"""The one rule that pairs masks, depth maps, poses and references with their frames.

An entry is paired by its name, else by its number or timestamp, else by order where there is one
entry per frame. The full input is paired, so that `start`, `end` and withheld frames change
nothing. An ambiguous pairing raises `VideoLifterError`. docs/pairing.md states the rule.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from videolifter.capture.core.frame_listing import FrameListing
from videolifter.capture.pairing.by_name import (
    group_by_directory,
    match_names,
    pair_by_name,
    parse_frame_names,
)
from videolifter.capture.pairing.by_timestamp import (
    are_frame_numbers,
    list_time_bases,
    pair_by_timestamp,
)
from videolifter.capture.pairing.frame_names import parse_name
from videolifter.capture.pairing.matches import Pairing, PairingMethod, pair_in_order
from videolifter.capture.pairing.numbering import (
    AmbiguousPairingError,
)
from videolifter.capture.pairing.timestamps import match_nearest
from videolifter.errors import VideoLifterError
from videolifter.progress import Note, NoteCallback

__all__ = [
    "Pairing",
    "PairingMethod",
    "match_identical_frames",
    "match_without_checks",
    "pair_entries",
]


_TIMESTAMP_TOLERANCE = 0.002  # seconds; some containers store milliseconds


def pair_entries(
    listing: FrameListing,
    description: str,
    entry_count: int,
    *,
    names: Sequence[str] | None = None,
    timestamps: np.ndarray | None = None,
    numbered_from: int | None = None,
    record_note: NoteCallback | None = None,
) -> Pairing:
    """Pair `entry_count` entries, which have `names`, `timestamps` or neither, with the frames.

    `description` names the entries in errors, as in "the poses of a.tum".
    """
    with _convert_ambiguity_errors(description):
        if names is not None:
            pairing = pair_by_name(listing, [*map(parse_name, names)], numbered_from)
        elif timestamps is not None:
            pairing = pair_by_timestamp(listing, timestamps, numbered_from)
        else:
            pairing = pair_in_order(listing, range(entry_count))
    if not pairing.rows:
        example = f" (such as {names[0]})" if names else ""
        raise VideoLifterError(
            f"Cannot pair {description} with the frames: none of the {entry_count}{example} "
            f"matches one of the {len(listing.frames)} frames (such as {listing.frames[0].name}). "
            "Provide one for every frame, or label each with its frame's name, index or timestamp.",
            "pairing_failed",
        )
    if record_note and pairing.method == "order" and (names is not None or timestamps is not None):
        position, row = min(pairing.rows.items())
        first_entry = parse_name(names[row]).file_name if names else f"row {row + 1}"
        record_note(
            Note(
                "Entry labels differ from the frames', so they are paired in order: "
                f"{first_entry} belongs to {listing.frames[position].name}.",
                "paired_in_order",
            )
        )
    return pairing


def match_identical_frames(listing: FrameListing, recorded_listing: FrameListing) -> dict[int, int]:
    """Return positions in `recorded_listing` by position in `listing`, or {} if the inputs differ.

    A result records each frame's index and timestamp, so its numbering is unambiguous.
    """
    if (
        listing.is_complete
        and recorded_listing.is_complete
        and len(listing.frames) != len(recorded_listing.frames)
    ):
        return {}
    rows = {
        label.index: i
        for i, label in enumerate(recorded_listing.frames)
        if label.index in recorded_listing.selected_indices
    }
    matches = {
        i: rows[label.index] for i, label in enumerate(listing.frames) if label.index in rows
    }
    pairs = (
        (listing.frames[position], recorded_listing.frames[row])
        for position, row in matches.items()
    )
    is_identical = all(
        frame.name == recorded_frame.name
        and (
            abs(frame.timestamp - recorded_frame.timestamp) < _TIMESTAMP_TOLERANCE
            or frame.index not in listing.selected_indices
        )
        for frame, recorded_frame in pairs
    )
    return matches if is_identical else {}


def match_without_checks(listing: FrameListing, labels: Sequence[str] | np.ndarray) -> Pairing:
    """Pair `labels` with `listing` by equal name or nearest timestamp, as the user specified."""
    if not isinstance(labels, np.ndarray):
        entries = [*map(parse_name, labels)]
        rows: dict[int, int] = {}
        frames = parse_frame_names(listing)
        with _convert_ambiguity_errors("the poses"):
            for positions, group in group_by_directory(listing.frames, frames, entries):
                matches = match_names([frames[i] for i in positions], [entries[i] for i in group])
                rows |= {positions[i]: group[row] for i, row in matches.items()}
        return Pairing(rows, "name")
    are_numbers = are_frame_numbers(labels)
    indices = np.array([frame.index for frame in listing.frames], float)
    pairings = [
        Pairing(match_nearest(labels, frame_times), "time", None if are_numbers else frame_times)
        for frame_times in (indices, *list_time_bases(listing))
        if are_frame_numbers(frame_times) == are_numbers
    ]
    return max(pairings, key=lambda pairing: len(pairing.rows), default=Pairing({}, "time"))


@contextmanager
def _convert_ambiguity_errors(description: str) -> Iterator[None]:
    try:
        yield
    except AmbiguousPairingError as error:
        raise VideoLifterError(
            f"Cannot pair {description} with the frames: {error}", "pairing_failed"
        ) from None
