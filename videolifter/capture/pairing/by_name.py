"""Pairs entries with frames by their file names, and by the numbers in those names."""

from __future__ import annotations

import operator
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import numpy as np

from videolifter.capture.core.frame_listing import FrameLabel, FrameListing
from videolifter.capture.pairing.by_timestamp import are_frame_numbers, pair_by_time
from videolifter.capture.pairing.frame_names import ParsedName, get_sequence_numbers, parse_name
from videolifter.capture.pairing.matches import Pairing, pair_in_order
from videolifter.capture.pairing.numbering import (
    AmbiguousPairingError,
    is_consecutive_numbering,
    resolve_indices,
    resolve_numbers,
)


def pair_by_name(
    listing: FrameListing, entries: Sequence[ParsedName], numbered_from: int | None
) -> Pairing:
    frames = parse_frame_names(listing)
    rows: dict[int, int] = {}
    pairing = Pairing(rows, "name")
    for positions, entry_rows in group_by_directory(listing.frames, frames, entries):
        group_listing = replace(listing, frames=[listing.frames[i] for i in positions])
        if not any(frame.index in listing.selected_indices for frame in group_listing.frames):
            continue
        group_frames, group_entries = (
            [frames[i] for i in positions],
            [entries[i] for i in entry_rows],
        )
        pairing = _pair_sequence(group_listing, group_frames, group_entries, numbered_from)
        rows |= {positions[i]: entry_rows[row] for i, row in pairing.rows.items()}
    return Pairing(rows, pairing.method)


def match_names(frames: Sequence[ParsedName], entries: Sequence[ParsedName]) -> dict[int, int]:
    """Return rows of `entries` by position in `frames`, for equal names, ignoring directories."""
    frame_files = {frame.file_name for frame in frames}

    def get_file_name(name: ParsedName) -> str:
        is_frame = name.file_name in frame_files
        return name.file_name if is_frame else os.path.splitext(name.file_name)[0]

    # The most tolerant key that keeps the frames distinct.
    key_functions: list[Callable[[ParsedName], Hashable]] = [
        lambda name: name.key,
        lambda name: name.stem,
    ]
    get_key = next(
        (
            key_function
            for key_function in key_functions
            if len(set(map(key_function, frames))) == len(frames)
        ),
        get_file_name,
    )
    rows_by_key = defaultdict(list)
    for row, entry in enumerate(entries):
        rows_by_key[get_key(entry)].append(row)
    matches = {}
    for position, frame in enumerate(frames):
        rows = rows_by_key.get(get_key(frame), [])
        if len(rows) > 1:
            rows = [row for row in rows if entries[row].stem == frame.stem] or rows
        if len(rows) > 1:
            first_name, second_name = (entries[row].file_name for row in rows[:2])
            raise AmbiguousPairingError(
                f"both {first_name} and {second_name} match the frame {frame.file_name}. "
                "Remove one."
            )
        if rows:
            matches[position] = rows[0]
    return matches


def parse_frame_names(listing: FrameListing) -> list[ParsedName]:
    """Return the parsed names of `listing`, with the paths' directories if those differ."""
    names = [parse_name(frame.name) for frame in listing.frames]
    parents = [frame.path.parent for frame in listing.frames if frame.path]
    if len(parents) < len(names) or len(set(parents)) < 2:
        return names
    root_length = len(Path(os.path.commonpath(parents)).parts)
    return [
        name._replace(directories=parent.parts[root_length:])
        for name, parent in zip(names, parents, strict=True)
    ]


def group_by_directory(
    labels: Sequence[FrameLabel], frames: Sequence[ParsedName], entries: Sequence[ParsedName]
) -> Iterator[tuple[Sequence[int], Sequence[int]]]:
    """Yield the indices of `frames` and of `entries` by directory, if file names repeat."""
    frame_groups: dict[tuple[str, ...], list[int]] = defaultdict(list)
    entry_groups: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for groups, names in (frame_groups, frames), (entry_groups, entries):
        for row, name in enumerate(names):
            groups[name.directories].append(row)
    if not _has_duplicates_across_directories(frames) and not _has_duplicates_across_directories(
        entries
    ):
        yield range(len(frames)), range(len(entries))
        return
    for directories, positions in frame_groups.items():
        label = labels[positions[0]]
        parents = label.path.parent.parts if label.path else directories
        keys = {frames[position].key for position in positions}
        scores = {
            candidate: (
                _count_common_suffix(parents, candidate),
                len(set(directories) & set(candidate)),
                candidate == directories,
            )
            for candidate, rows in entry_groups.items()
            if any(entries[row].key in keys for row in rows)
            and all(
                _count_common_suffix(other_directories, candidate)
                <= _count_common_suffix(directories, candidate)
                for other_directories in frame_groups
            )
        }
        best_candidates = [
            candidate for candidate, score in scores.items() if score == max(scores.values())
        ]
        if len(best_candidates) == 1 and any(scores[best_candidates[0]]):
            yield positions, entry_groups[best_candidates[0]]
        elif best_candidates:
            entry_name = "/".join(
                [*best_candidates[0], entries[entry_groups[best_candidates[0]][0]].file_name]
            )
            frame_name = "/".join([*directories, frames[positions[0]].file_name])
            raise AmbiguousPairingError(
                f"file names repeat across directories, so {entry_name} may or may not belong to "
                f"{frame_name}. Put each entry in a directory named like that of its frame."
            )


def _has_duplicates_across_directories(names: Sequence[ParsedName]) -> bool:
    return len({name.key for name in names}) < len({(name.directories, name.key) for name in names})


def _count_common_suffix(left_parts: Sequence[str], right_parts: Sequence[str]) -> int:
    return sum(takewhile(bool, map(operator.eq, reversed(left_parts), reversed(right_parts))))


def _pair_sequence(
    listing: FrameListing,
    frames: Sequence[ParsedName],
    entries: Sequence[ParsedName],
    numbered_from: int | None,
) -> Pairing:
    matches = match_names(frames, entries)
    if len(matches) == len(frames) == len(entries):
        return Pairing(matches, "name")
    # Unrelated files, such as a preview, have a different template from the sequence.
    candidates = [entries[row] for row in matches.values()] or entries
    (template, template_count), *other_templates = Counter(
        name.template for name in candidates
    ).most_common(2)
    is_shared_template = all(frame.template == template for frame in frames)
    if matches and not is_shared_template:
        return Pairing(matches, "name")
    if other_templates and other_templates[0][1] == template_count:
        return Pairing({}, "name")
    rows = [row for row, entry in enumerate(entries) if entry.template == template]
    rows.sort(key=lambda row: entries[row].key)
    numbers = get_sequence_numbers([entries[row] for row in rows])
    frame_numbers = get_sequence_numbers(frames)
    if numbers is None:
        if matches or len({entries[row].key for row in rows}) < len(rows):
            return Pairing(matches, "name")
        return pair_in_order(listing, [] if is_shared_template else rows)
    if not are_frame_numbers(timestamps := np.array(numbers, float)):
        if len(matches) == min(len(frames), len(rows)):
            return Pairing(matches, "name")
        pairing = pair_by_time(listing, timestamps)
        return Pairing({i: rows[row] for i, row in pairing.rows.items()}, pairing.method)

    entry_numbers = [int(number) for number in numbers]
    frame_integers = [int(number) for number in frame_numbers or ()]
    if is_shared_template and not listing.has_generated_names:
        is_other_sequence = not matches and template.count(None) > 1  # cam0_7 and cam1_7
        if is_other_sequence or frame_numbers != frame_integers:
            return Pairing(matches, "name")
        positions = resolve_numbers(entry_numbers, frame_integers, listing, numbered_from)
    elif frame_integers and is_consecutive_numbering(frame_integers):
        has_frame_names = bool(matches) and all(
            frames[i].stem == entries[row].stem or entries[row].roles for i, row in matches.items()
        )
        positions = resolve_indices(entry_numbers, listing, numbered_from, has_frame_names)
    elif entry_numbers[-1] > len(frames) and set(entry_numbers) <= set(frame_integers):
        positions = {number: i for i, number in enumerate(frame_integers)}
    else:
        return pair_in_order(listing, rows)
    paired_rows = {
        positions[frame_number]: row
        for frame_number, row in zip(entry_numbers, rows, strict=True)
        if frame_number in positions
    }
    return Pairing(paired_rows, "name" if paired_rows == matches else "order")
