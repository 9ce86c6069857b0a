"""Parses numeric text tables, including the dialects that spreadsheets save."""

from __future__ import annotations

import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

_COMMENT = re.compile(r"(?:^|\s)#(?!N/A|[A-Z/0]+[!?])")  # #N/A and #REF! are spreadsheet errors
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_SPACED_DECIMAL_COMMAS = re.compile(r"([+-]?\d+(,\d+)?([eE][+-]?\d+)?(\s+|$)){3,}")


class TableRow(NamedTuple):
    line_number: int
    cells: list[str]
    is_comment: bool


def read_rows(path: Path) -> list[TableRow]:
    """Return the non-empty lines of `path`, split at semicolons, commas, tabs or spaces."""
    data = path.read_bytes()
    text = data.decode(
        "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace"
    )
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").replace('"', "")
    rows = []
    for line_number, line in enumerate(text.splitlines(), 1):
        content, *comment = _COMMENT.split(line, maxsplit=1)
        is_comment = bool(comment) and not content.strip()
        cells = _split_line(comment[0] if is_comment else content)
        if any(character.isalnum() for cell in cells for character in cell):
            rows.append(TableRow(line_number, cells, is_comment))
    return rows


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def _split_line(line: str) -> list[str]:
    line = line.rstrip(" \t,;")
    if ";" in line:  # spreadsheets use it where the comma is the decimal mark
        return [cell.strip().replace(",", ".") for cell in line.split(";")]
    if _SPACED_DECIMAL_COMMAS.fullmatch(line.strip()):
        return line.replace(",", ".").split()
    if "," not in line:
        return line.split()
    cells = [cell.strip() for cell in line.split(",")]
    # Hand-written rows mix commas and spaces.
    return [
        token
        for cell in cells
        for token in (cell.split() if cell and all(map(is_number, cell.split())) else [cell])
    ]
