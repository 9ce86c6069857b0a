"""Trains a scene's chunks in order, and checkpoints each finished one."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from videolifter.lifting.checkpointing import load_or_compute
from videolifter.lifting.chunks.checkpoints import (
    FinishedChunk,
    decode_chunk,
    encode_chunk,
    read_chunk_gaussians,
)
from videolifter.lifting.chunks.gaussian_store import GaussianStore
from videolifter.lifting.chunks.occlusion_maps import OcclusionMaps
from videolifter.lifting.pipeline import LiftedChunk
from videolifter.lifting.training_set import TrainingSet
from videolifter.progress import Note, Progress
from videolifter.splatting import GaussianModel, Gaussians
from videolifter.support.checkpoints import CheckpointStore


@dataclass(frozen=True)
class ChunkSequence:
    chunk_count: int
    checkpoints: CheckpointStore
    finished_checkpoints: CheckpointStore
    """Holds the finished chunks. With more than one chunk it is always on disk."""

    def list_pending_indices(self) -> list[int]:
        """Return the indices of the chunks that `iterate_chunks` will train."""
        stored_names = set(self.finished_checkpoints.list_names())
        return [index for index in range(self.chunk_count) if str(index) not in stored_names]

    def iterate_chunks(
        self,
        store: GaussianStore,
        train_chunk: Callable[[int, CheckpointStore], FinishedChunk],
        progress: Progress,
    ) -> Iterator[FinishedChunk]:
        """Yield each chunk after adding it to `store`.

        `train_chunk` receives the index and the checkpoint scope of each pending chunk.
        """

        def compute_chunk(chunk_index: int, scope: CheckpointStore) -> FinishedChunk:
            if self.chunk_count > 1:
                text = f"Section {chunk_index + 1} of {self.chunk_count}."
                progress.send_note(Note(text, "step_started"))
            return train_chunk(chunk_index, scope)

        for chunk_index in range(self.chunk_count):
            name = str(chunk_index)
            scope = self.checkpoints.create_scope(name)
            chunk = load_or_compute(
                self.finished_checkpoints,
                name,
                partial(compute_chunk, chunk_index, scope),
                encode_chunk,
                decode_chunk,
            )
            scope.delete_checkpoints()
            load_gaussians = self._create_gaussian_loader(name, chunk.gaussians)
            store.add_chunk(load_gaussians, chunk.occlusion_maps, chunk.replaced_indices)
            yield chunk
            del chunk  # frees its Gaussians before the next chunk is trained

    def _create_gaussian_loader(self, name: str, gaussians: Gaussians) -> Callable[[], Gaussians]:
        """Return a loader that retains `gaussians` only if they are not on disk."""
        if self.finished_checkpoints.directory is None:
            return lambda: gaussians
        return partial(read_chunk_gaussians, self.finished_checkpoints, name)


@contextmanager
def open_chunk_sequence(chunk_count: int, checkpoints: CheckpointStore) -> Iterator[ChunkSequence]:
    """Yield the sequence. The Gaussians that it adds to a store are readable until it closes."""
    if checkpoints.directory is None and chunk_count > 1:
        with tempfile.TemporaryDirectory(prefix="videolifter-") as directory:
            yield ChunkSequence(chunk_count, checkpoints, CheckpointStore(Path(directory)))
    else:
        yield ChunkSequence(chunk_count, checkpoints, checkpoints.create_scope("finished"))


def finish_chunk(
    lifted_chunk: LiftedChunk, training_set: TrainingSet, is_last_chunk: bool
) -> FinishedChunk:
    """Return `lifted_chunk` with the occlusion maps, poses and gains of its `training_set`."""
    views, frame_count = training_set.views, training_set.frame_count
    # Only later chunks read occlusion maps, so the last chunk stores none.
    records = views.records[:0] if is_last_chunk else views.records[:frame_count]
    model = GaussianModel(lifted_chunk.gaussians.to(training_set.device))
    return FinishedChunk(
        lifted_chunk.gaussians,
        OcclusionMaps.from_model(model, records, training_set.image_size),
        lifted_chunk.replaced_indices,
        training_set.compute_corrections(),
        views.gains[:frame_count],
        lifted_chunk.counts | {"sections": 1},
    )
