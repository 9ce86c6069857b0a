"""The checkpoint formats of a chunk's overlap and of a finished chunk."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from videolifter.geometry import Similarity
from videolifter.lifting.checkpointing import decode_similarities, encode_similarities
from videolifter.lifting.chunks.occlusion_maps import OcclusionMaps
from videolifter.lifting.chunks.overlap import ChunkOverlap
from videolifter.splatting import Gaussians
from videolifter.support.checkpoints import (
    Arrays,
    CheckpointError,
    CheckpointStore,
    decode_json,
    encode_json,
)

_OVERLAP_KEYS = ("shared", "witnesses", "context", "bystanders")
"""The stored keys of the fields of `ChunkOverlap`, in order."""


class FinishedChunk(NamedTuple):
    gaussians: Gaussians
    occlusion_maps: OcclusionMaps
    replaced_indices: np.ndarray
    corrections: list[Similarity]
    gains: np.ndarray
    counts: dict[str, int]


def encode_overlap(overlap: ChunkOverlap) -> Arrays:
    return dict(zip(_OVERLAP_KEYS, overlap, strict=True))


def decode_overlap(arrays: Arrays) -> ChunkOverlap:
    return ChunkOverlap(*(arrays[key] for key in _OVERLAP_KEYS))


def encode_chunk(chunk: FinishedChunk) -> Arrays:
    return {
        **chunk.gaussians.to_arrays(),
        **chunk.occlusion_maps._asdict(),
        "reworked": chunk.replaced_indices,
        "moves": encode_similarities(chunk.corrections),
        "gains": chunk.gains,
        "counts": encode_json(chunk.counts),
    }


def decode_chunk(arrays: Arrays) -> FinishedChunk:
    return FinishedChunk(
        Gaussians.from_arrays(arrays),
        OcclusionMaps(arrays["records"], arrays["depths"]),
        arrays["reworked"],
        decode_similarities(arrays["moves"]),
        arrays["gains"],
        decode_json(arrays["counts"]),
    )


def read_chunk_gaussians(checkpoints: CheckpointStore, name: str) -> Gaussians:
    if (arrays := checkpoints.read_arrays(name)) is None:
        raise CheckpointError(
            f"The checkpoint {name!r} in {checkpoints.directory} was deleted during the run. "
            "Rerun the command to recompute it.",
            "checkpoint_damaged",
        )
    return Gaussians.from_arrays(arrays)
