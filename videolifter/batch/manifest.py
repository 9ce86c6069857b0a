"""The manifest `clips.jsonl`: one record per clip, which is the state that a run resumes from."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from videolifter.support.atomic_files import create_output_file
from videolifter.support.staging import explain_write_errors

MANIFEST_FILE = "clips.jsonl"

ClipRecord = dict[str, Any]


def read_manifest(directory: Path) -> dict[str, ClipRecord]:
    """Return the last complete record of each clip in `directory`'s manifest, by clip id."""
    records = {}
    with suppress(FileNotFoundError), (directory / MANIFEST_FILE).open("rb") as file:
        for line in file:
            with suppress(ValueError, KeyError, TypeError):  # a truncated line, as after SIGKILL
                record = json.loads(line)
                records[record["id"]] = record
    return records


def write_manifest(directory: Path, records: dict[str, ClipRecord]) -> None:
    with (
        create_output_file(directory / MANIFEST_FILE, overwrite=True) as temporary_path,
        temporary_path.open("w") as file,
    ):
        file.writelines(f"{json.dumps(record)}\n" for record in records.values())


@contextmanager
def open_manifest(
    directory: Path, records: dict[str, ClipRecord]
) -> Iterator[Callable[[ClipRecord], None]]:
    """Yield a function that appends a record. Superseded records are removed on exit."""
    write_manifest(directory, records)

    def append_record(record: ClipRecord) -> None:
        records[record["id"]] = record
        with explain_write_errors(directory), (directory / MANIFEST_FILE).open("a") as file:
            file.write(f"{json.dumps(record)}\n")

    try:
        yield append_record
    finally:
        write_manifest(directory, records)
