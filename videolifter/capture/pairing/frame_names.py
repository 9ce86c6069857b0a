"""Parses the file names of frames and of the masks, depth maps and poses that belong to them."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_EXTENSIONS = re.compile(
    r"(\.(jpe?g|png|tiff?|webp|bmp|p[gpf]m|avif|hei[cf]|exr|dng|cr[23]|nef|arw|np[yz]))+$", re.I
)
_TOKENS = re.compile(r"\d+(?:\.\d+)?|[^\W\d_]+")
_WORDS_BY_ROLE = {
    "colour": ("color", "colour", "rgb"),
    "depth": ("depth", "disp", "disparity", "geometric"),
    "mask": ("mask", "matte", "alpha"),
    "confidence": ("conf", "confidence"),
    "normal": ("normal", "normals"),
}
_ROLE_BY_WORD = {word: role for role, words in _WORDS_BY_ROLE.items() for word in words}

NameKey = tuple[str | Decimal, ...]


class ParsedName(NamedTuple):
    directories: tuple[str, ...]
    file_name: str
    stem: str
    """`file_name` without its extensions: `a` for `a.jpg` and for COLMAP's `a.jpg.png`."""
    key: NameKey
    """The words and numbers of `stem`, ignoring case, separators, leading zeros and role words."""
    roles: frozenset[str]
    """The content that the role words state: `depth` for `7.depth.png`."""

    @property
    def template(self) -> tuple[str | None, ...]:
        """`key` with None for each number, which the names of one sequence share."""
        return tuple(token if isinstance(token, str) else None for token in self.key)


def parse_name(name: str) -> ParsedName:
    path = PurePosixPath(unicodedata.normalize("NFC", name).replace("\\", "/"))
    stem = _EXTENSIONS.sub("", path.name)
    tokens = _TOKENS.findall(stem.casefold())
    key = tuple(
        Decimal(token) if token[0].isdecimal() else token
        for token in tokens
        if token not in _ROLE_BY_WORD and not _EXTENSIONS.fullmatch(f".{token}")
    )
    roles = frozenset(_ROLE_BY_WORD[token] for token in tokens if token in _ROLE_BY_WORD)
    return ParsedName(path.parent.parts, path.name, stem, key, roles)


def get_sequence_numbers(names: Sequence[ParsedName]) -> list[Decimal] | None:
    """Return each name's number, or None unless `names` differ in exactly one distinct number."""
    if len({name.template for name in names}) != 1:
        return None
    columns = [
        [Decimal(token) for token in column]
        for column in zip(*(name.key for name in names), strict=True)
        if isinstance(column[0], Decimal)
    ]
    varying_columns = [column for column in columns if len(set(column)) > 1] or columns[-1:]
    return (
        varying_columns[0]
        if len(varying_columns) == 1 and len(set(varying_columns[0])) == len(names)
        else None
    )


def exclude_auxiliary_images(paths: Sequence[Path]) -> list[Path]:
    """Return `paths` without the depth, mask, confidence and normal images of colour frames."""
    names = [parse_name(path.name) for path in paths]
    colour_keys = {name.key for name in names if name.roles <= {"colour"}}
    return [
        path
        for path, name in zip(paths, names, strict=True)
        if name.roles <= {"colour"} or name.key not in colour_keys
    ]
