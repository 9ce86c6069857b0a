"""Checkpoint helpers for the lifting stages: memoisation and the encoding of transforms."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from videolifter.geometry import Similarity
from videolifter.support.checkpoint_writer import CheckpointWriter
from videolifter.support.checkpoints import Arrays, CheckpointStore


def load_or_compute[T](
    checkpoints: CheckpointStore,
    name: str,
    compute_value: Callable[[], T],
    encode_value: Callable[[T], Arrays],
    decode_value: Callable[[Arrays], T],
    writer: CheckpointWriter | None = None,
) -> T:
    """Return the value of checkpoint `name`. If it is missing, compute the value and write it."""
    if (arrays := checkpoints.read_arrays(name)) is not None:
        return decode_value(arrays)
    value = compute_value()
    (writer or checkpoints).write_arrays(name, encode_value(value))
    return value


def encode_similarities(transforms: Sequence[Similarity]) -> np.ndarray:
    """Return an (N, 13) array of scale, row-major rotation and translation."""
    return np.array(
        [
            [transform.scale, *transform.rotation.flat, *transform.translation]
            for transform in transforms
        ]
    )


def decode_similarities(encoded_rows: np.ndarray) -> list[Similarity]:
    return [Similarity(float(row[0]), row[1:10].reshape(3, 3), row[10:]) for row in encoded_rows]
