"""Decides which frame a sequence number refers to.

FFmpeg numbers the frames that it extracts from 1, most other programs from 0, and both renumber a
subsampled sequence. A numbering is accepted only if the numbers exclude the alternatives.
Each function returns the frame's position in the listing for each entry number.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import median

from videolifter.capture.core.frame_listing import FrameListing

_MAX_MISSING_TAIL = 2  # decoders disagree about a video's last frames
_MAX_STRIDE = 60


class AmbiguousPairingError(Exception):
    """Contains the cause and the remedy. The caller adds the name of the file or directory."""


def resolve_indices(
    numbers: Sequence[int], listing: FrameListing, numbered_from: int | None, has_frame_names: bool
) -> dict[int, int]:
    """Resolve ascending `numbers` that count frames, for frames without such numbers of their own.

    `has_frame_names` is whether the entries are named exactly as the frames are.
    """
    frame_count, first_number, last_number = len(listing.frames), numbers[0], numbers[-1]
    selected_numbers = [
        i for i, frame in enumerate(listing.frames) if frame.index in listing.selected_indices
    ]
    if listing.is_complete and len(numbers) == frame_count:
        return dict(zip(numbers, range(frame_count), strict=True))
    step = _compute_median_step(numbers)
    is_at_end = frame_count - 1 - last_number <= min(_MAX_MISSING_TAIL, math.ceil(frame_count / 20))
    if (
        first_number == 0
        and last_number < frame_count
        and (is_at_end or step > 1 or last_number == 0)
    ):
        origin = 0
    elif numbered_from is not None:
        origin = numbered_from
    elif has_frame_names and (first_number, last_number) == (
        selected_numbers[0],
        selected_numbers[-1],
    ):
        origin = 0
    elif (
        not listing.is_complete
        and first_number <= 1
        and last_number - first_number >= selected_numbers[-1]
    ):
        origin = first_number
    elif first_number > 0 and last_number == frame_count:
        origin = 1
    elif (
        is_consecutive_numbering(numbers)
        and len(numbers) == len(selected_numbers)
        and not _is_subsampling(frame_count, len(numbers))
    ):
        return dict(zip(numbers, selected_numbers, strict=True))
    elif last_number > frame_count - (first_number == 0):
        raise _build_ambiguity_error(
            numbers, frame_count, "they may be of another video or frame rate"
        )
    elif first_number <= 1 and step == 1 and not is_at_end:
        raise _build_ambiguity_error(
            numbers, frame_count, "they may be the first frames or every Nth frame"
        )
    else:
        raise _build_ambiguity_error(numbers, frame_count, "they may count from 0 or from 1")
    return {number: number - origin for number in numbers if 0 <= number - origin < frame_count}


def resolve_numbers(
    numbers: Sequence[int],
    frame_numbers: Sequence[int],
    listing: FrameListing,
    numbered_from: int | None,
    are_file_names: bool = True,
) -> dict[int, int]:
    """Resolve ascending `numbers` that follow the same naming scheme as `frame_numbers`.

    Numbers from equal file names are stronger evidence than timestamps.
    """
    frame_count, origin = len(frame_numbers), min(frame_numbers)
    entry_set, frame_set = set(numbers), set(frame_numbers)
    consecutive_flags = (
        is_consecutive_numbering(numbers),
        is_consecutive_numbering(sorted(frame_numbers)),
    )
    is_renumbered = any(consecutive_flags) and 2 * len(entry_set & frame_set) <= frame_count + 1
    if len(numbers) == frame_count and (all(consecutive_flags) or is_renumbered):
        return dict(zip(numbers, range(frame_count), strict=True))
    selected_numbers = [
        number
        for number, frame in zip(frame_numbers, listing.frames, strict=True)
        if frame.index in listing.selected_indices
    ]
    offset, cause = 0, None
    spans_selection = (numbers[0], numbers[-1]) == (selected_numbers[0], selected_numbers[-1])
    # FFmpeg numbers from 1 without gaps at any frame rate, so equal names are no evidence then.
    has_matching_names = (
        are_file_names and entry_set <= frame_set and (spans_selection or not consecutive_flags[0])
    )
    is_one_past_end = numbers[0] > 0 and numbers[-1] == max(frame_set) + 1
    if origin == 0 and not has_matching_names and (numbers[0] == 1 or is_one_past_end):
        cause = "they may count from 1 while the frames count from 0"
    elif origin == 1 and numbers[0] == 0 and max(frame_set) not in entry_set:
        cause = "they may count from 0 while the frames count from 1"
    elif consecutive_flags[1] and not spans_selection:
        range_length = numbers[-1] + (numbers[0] == 0)
        is_prefix = numbers[0] <= 1 + range_length // 4 and _compute_median_step(numbers) == 1
        if is_prefix and 1 < range_length <= math.ceil(frame_count / 2):
            cause = "they may be the first frames or every Nth frame"
        elif (
            consecutive_flags[0]
            and numbers[0] == origin == 1
            and _is_subsampling(range_length, frame_count)
        ):
            cause = "the frames may be the first ones or every Nth one"
    if cause:
        if numbered_from is None:
            raise _build_ambiguity_error(numbers, frame_count, cause)
        offset = (0 if numbers[0] == 0 else numbered_from) - origin
    return {
        frame_number + offset: i
        for i, frame_number in enumerate(frame_numbers)
        if frame_number + offset in entry_set
    }


def is_consecutive_numbering(numbers: Sequence[int]) -> bool:
    """Return whether `numbers` are consecutive and start at 0 or 1."""
    first_number = numbers[0]
    return first_number in (0, 1) and list(numbers) == list(
        range(first_number, first_number + len(numbers))
    )


def _compute_median_step(numbers: Sequence[int]) -> float:
    return median([current - previous for previous, current in pairwise(numbers)] or [1])


def _is_subsampling(total_count: int, sample_count: int) -> bool:
    """Return whether a constant stride over `total_count` frames gives `sample_count` frames."""
    return any(abs(total_count / stride - sample_count) < 1 for stride in range(2, _MAX_STRIDE + 1))


def _build_ambiguity_error(
    numbers: Sequence[int], frame_count: int, cause: str
) -> AmbiguousPairingError:
    return AmbiguousPairingError(
        f"there are {len(numbers)}, numbered {numbers[0]} to {numbers[-1]}, for {frame_count} "
        f"frames, so {cause}. If they derive from extracted frames, use that directory as the "
        "input. If their numbers count every frame of this input, pass --numbered-from 0 or 1."
    )
