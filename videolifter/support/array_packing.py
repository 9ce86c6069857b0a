"""Converts lists of flat dataclasses to and from the arrays that a checkpoint stores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from videolifter.support.checkpoints import Arrays


def pack_records(name: str, records: Sequence[Any]) -> dict[str, np.ndarray]:
    """Return one array per field of `records`, with keys prefixed by `name`.

    Array fields may differ in length, and are concatenated.
    """
    arrays = {}
    for field in fields(records[0]) if records else ():
        key, values = f"{name}.{field.name}", [getattr(record, field.name) for record in records]
        if isinstance(values[0], np.ndarray):
            arrays[key] = np.concatenate(values)
            arrays[f"{key}.ends"] = np.cumsum([len(value) for value in values])
        else:
            arrays[key] = np.array(values)
    return arrays


def unpack_records[Record](name: str, record_type: type[Record], arrays: Arrays) -> list[Record]:
    """Return the records that `pack_records` stored under `name`, or [] if `arrays` has none."""
    columns = []
    for field in fields(record_type):  # type: ignore[arg-type]
        if (key := f"{name}.{field.name}") not in arrays:
            return []
        ends = arrays.get(f"{key}.ends")
        columns.append(arrays[key].tolist() if ends is None else np.split(arrays[key], ends[:-1]))
    return [record_type(*values) for values in zip(*columns, strict=True)]
