"""Pairs the files in a directory of masks or depth maps with their frames."""

from __future__ import annotations

import os
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Literal

from videolifter.capture.core.frame_listing import FrameListing
from videolifter.capture.pairing.by_name import parse_frame_names
from videolifter.capture.pairing.frame_names import parse_name
from videolifter.capture.pairing.rule import pair_entries
from videolifter.errors import VideoLifterError
from videolifter.progress import NoteCallback


def pair_files(
    directory: Path,
    listing: FrameListing,
    role: Literal["mask", "depth"],
    suffixes: Sequence[str],
    numbered_from: int | None = None,
    record_note: NoteCallback | None = None,
) -> dict[str, Path]:
    """Return the file in `directory` for each frame that has one, by frame name.

    Of two files with one name, that whose extension comes first in `suffixes` is used.
    """
    noun = {"mask": "masks", "depth": "depth maps"}[role]
    if not directory.is_dir():
        raise VideoLifterError(
            f"{directory} is not a directory. Specify the directory of {noun}.", "input_not_found"
        )
    paths = _list_files(directory, listing, role, suffixes)
    if not paths:
        raise VideoLifterError(
            f"{directory} contains no {noun} ({', '.join(suffixes)}).", "input_not_found"
        )
    names = [path.relative_to(directory).as_posix() for path in paths]
    description = f"the {noun} in {directory}"
    pairing = pair_entries(
        listing,
        description,
        len(names),
        names=names,
        numbered_from=numbered_from,
        record_note=record_note,
    )
    return {listing.frames[position].name: paths[row] for position, row in pairing.rows.items()}


def _list_files(
    directory: Path, listing: FrameListing, role: str, suffixes: Sequence[str]
) -> list[Path]:
    frame_paths = {frame.path for frame in listing.frames}
    max_depth = max(len(name.directories) for name in parse_frame_names(listing))
    patterns = ("*/" * level + "*" for level in range(max_depth + 1))
    parsed_names = {
        path: parse_name(path.name)
        for pattern in patterns
        for path in sorted(directory.glob(pattern))
        if path.suffix.lower() in suffixes
        and not any(component.startswith(".") for component in path.relative_to(directory).parts)
        and Path(os.path.abspath(path)) not in frame_paths
        and not path.is_dir()
    }
    # `0.depth.png` excludes `0.color.png`, but alone that may be a mask named like its frame.
    if any(role in name.roles for name in parsed_names.values()):
        parsed_names = {
            path: name
            for path, name in parsed_names.items()
            if role in name.roles or not name.roles
        }
    ranks = {
        path: (suffixes.index(path.suffix.lower()), role not in name.roles, len(name.roles))
        for path, name in parsed_names.items()
    }
    best_ranks: dict[Hashable, tuple[int, bool, int]] = {}
    for path in sorted(parsed_names, key=ranks.__getitem__):
        best_ranks.setdefault((path.parent, parsed_names[path].key), ranks[path])
    return [
        path
        for path in parsed_names
        if ranks[path] == best_ranks[path.parent, parsed_names[path].key]
    ]
