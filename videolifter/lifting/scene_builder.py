"""Builds a scene from frames and their sparse reconstruction, one chunk at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from videolifter.capture import FrameSource
from videolifter.config import Config
from videolifter.geometry import Similarity
from videolifter.lifting.chunk_sequence import ChunkSequence, finish_chunk, open_chunk_sequence
from videolifter.lifting.chunks.checkpoints import FinishedChunk
from videolifter.lifting.chunks.gaussian_store import GaussianStore
from videolifter.lifting.chunks.loader import ChunkLoader, SceneLimits
from videolifter.lifting.chunks.partition import Chunk
from videolifter.lifting.chunks.streaming_scene import StreamingScene
from videolifter.lifting.hierarchy.remote import RemoteExecutor
from videolifter.lifting.optimisation.deadline import Deadline
from videolifter.lifting.optimisation.densification import subsample_gaussians
from videolifter.lifting.pipeline import ChunkTrainer
from videolifter.lifting.pose_propagation import propagate_poses
from videolifter.lifting.settings import BudgetSettings, MethodSettings
from videolifter.priors import Prior
from videolifter.priors.factory import check_prior, create_prior, prepare_prior
from videolifter.progress import Note, Progress
from videolifter.scene.reconstruction import SparseReconstruction
from videolifter.splatting import Gaussians, select_device, use_rasterizer
from videolifter.support.checkpoints import CheckpointStore

if TYPE_CHECKING:
    from videolifter.distributed import RayWorkers
    from videolifter.lifting.chunks.existing_scene import ExistingScene


@dataclass(frozen=True, eq=False)
class LiftedScene:
    gaussians: Gaussians
    reconstruction: SparseReconstruction
    frames_used: list[int]
    details: dict[str, Any]
    gains: dict[int, tuple[float, float, float]] = field(default_factory=dict)
    """RGB exposure gains by the index of each training frame: frame = gain × render."""


def check_config(config: Config, frame_source: FrameSource) -> None:
    """Raise if `config` selects an unusable device or prior, so that tracking does not start."""
    select_device(config.device, config.rasterizer)
    check_prior(config, frame_source)


class SceneBuilder:
    """Passes each stage its `Config` fields. Owns the device and prior, which a stream reuses."""

    def __init__(
        self,
        config: Config,
        progress: Progress,
        prior: Prior | None = None,
        cluster: RayWorkers | None = None,
    ) -> None:
        self._progress, self._rasterizer = progress, config.rasterizer
        self._settings = MethodSettings.from_config(config)
        self.budget = BudgetSettings.from_config(config)
        max_gaussians = config.gaussian_count or config.max_gaussians
        self.limits = SceneLimits(config.preset, config.max_size, config.time_limit, max_gaussians)
        self._remote_executor = (
            None if cluster is None else RemoteExecutor(cluster, config.device, config.rasterizer)
        )
        self.device = select_device(config.device, config.rasterizer, progress.record_note)
        self.prior = create_prior(config, self.device) if prior is None else prior

    def build_scene(
        self,
        frame_source: FrameSource,
        reconstruction: SparseReconstruction,
        checkpoints: CheckpointStore | None = None,
        existing_scene: ExistingScene | None = None,
        streaming_scene: StreamingScene | None = None,
    ) -> LiftedScene:
        """Return the trained scene, which includes the Gaussians of any `existing_scene`.

        The merged fragments of a `streaming_scene` are reused.
        """
        min_pixel_count = existing_scene.pixel_count if existing_scene else 0
        loader = self._create_loader(frame_source, reconstruction, min_pixel_count)
        self._progress.record_note(Note(loader.describe_setup(), "training_setup"))
        observation_count = sum(len(frame.pixels) for frame in reconstruction.observations)
        deadline = Deadline(self.limits.time_limit, self._progress, observation_count)
        streaming_scene = _update_cameras(streaming_scene, reconstruction)
        checkpoints = (checkpoints or CheckpointStore()).create_scope(loader.fingerprint)
        corrections: list[Similarity] = []
        gains: list[tuple[float, float, float]] = []
        counts = Counter[str]()
        with (
            use_rasterizer(self._rasterizer),
            open_chunk_sequence(len(loader.chunks), checkpoints) as sequence,
        ):
            store = self._create_store(existing_scene)
            for chunk in self._lift_chunks(loader, store, streaming_scene, deadline, sequence):
                corrections += chunk.corrections
                gains += map(tuple, chunk.gains.tolist())
                counts.update(chunk.counts)
                del chunk  # frees its Gaussians before the next chunk is trained
            gaussians = store.load_scene()
        training_rows = loader.training_rows
        training_frame_indices = [reconstruction.cameras[row].index for row in training_rows]
        details = self.describe_training(loader, counts)
        gains_by_frame = dict(zip(training_frame_indices, gains, strict=True))
        corrected_reconstruction = propagate_poses(reconstruction, training_rows, corrections)
        return LiftedScene(
            gaussians, corrected_reconstruction, training_frame_indices, details, gains_by_frame
        )

    def update_streaming_scene(
        self,
        frame_source: FrameSource,
        reconstruction: SparseReconstruction,
        previous_scene: StreamingScene | None,
    ) -> StreamingScene:
        """Return `previous_scene` after rerunning the merge tree of each chunk with new frames."""
        loader = self._create_loader(frame_source, reconstruction)
        scene = _update_cameras(previous_scene, reconstruction)
        previous_frame_indices = (
            set()
            if previous_scene is None
            else {camera.index for camera in previous_scene.reconstruction.cameras}
        )
        changed_chunks = [
            chunk
            for chunk in loader.chunks
            if not any(index in chunk.frames for index in scene.keyframes)
            or any(
                camera.index not in previous_frame_indices for camera in loader.get_cameras(chunk)
            )
        ]
        corrections = dict.fromkeys(loader.training_rows, Similarity())
        with use_rasterizer(self._rasterizer):
            training_sets = loader.load_training_sets(changed_chunks, self._progress)
            for chunk in changed_chunks:
                training_set = next(training_sets)
                max_count = self.limits.max_gaussians
                if max_count is not None:
                    max_count = int(max_count * _compute_area_fraction(chunk, loader.chunks))
                deadline = Deadline(None, self._progress)
                trainer = self.create_trainer(
                    loader, chunk, deadline, CheckpointStore(), BudgetSettings(max_count)
                )
                prefix = scene.extract_prefix(chunk.frames, training_set)
                root, _ = trainer.merge_fragments(training_set, prefix)
                if max_count is not None:
                    root = root[subsample_gaussians(root.gaussians, max_count)]
                scene = scene.replace_chunk(chunk.frames, training_set, root)
                corrections |= zip(chunk.points, training_set.compute_corrections(), strict=True)
                del training_set, prefix  # frees the images before the next chunk's are loaded
        corrected_reconstruction = propagate_poses(
            reconstruction, list(corrections), list(corrections.values())
        )
        return replace(scene, reconstruction=corrected_reconstruction)

    def create_trainer(
        self,
        loader: ChunkLoader,
        chunk: Chunk,
        deadline: Deadline,
        checkpoints: CheckpointStore,
        budget: BudgetSettings,
    ) -> ChunkTrainer:
        return ChunkTrainer(
            prior=self.prior,
            budget=loader.budget,
            settings=self._settings,
            progress=self._progress,
            deadline=deadline,
            checkpoints=checkpoints,
            remote_executor=self._remote_executor,
            max_gaussians=budget.max_gaussians,
            gaussian_count=budget.gaussian_count,
            step_count=budget.step_count,
            has_neighbours=loader.has_neighbours,
        )

    def describe_training(self, loader: ChunkLoader, counts: Counter[str]) -> dict[str, Any]:
        """Return the report's `details`, given the sums of the chunks' `counts`."""
        return {"device": self.device.type, "working_size": list(loader.size), **counts}

    def _lift_chunks(
        self,
        loader: ChunkLoader,
        store: GaussianStore,
        streaming_scene: StreamingScene,
        deadline: Deadline,
        sequence: ChunkSequence,
    ) -> Iterator[FinishedChunk]:
        """Yield each chunk after adding it to `store`. Train those that `sequence` lacks."""
        chunks = loader.chunks
        pending_chunks = [chunks[index] for index in sequence.list_pending_indices()]
        training_sets = loader.load_training_sets(pending_chunks, self._progress)
        areas = [chunk.coverage_keyframe_count for chunk in chunks]

        def train_chunk(chunk_index: int, checkpoints: CheckpointStore) -> FinishedChunk:
            chunk = chunks[chunk_index]
            area_fraction = _compute_area_fraction(chunk, chunks[chunk_index:])
            budget = self.budget.allocate_gaussians(area_fraction, len(store))
            trainer = self.create_trainer(
                loader,
                chunk,
                deadline.allocate_fraction(area_fraction, len(store)),
                checkpoints,
                budget.allocate_steps(areas, chunk_index),
            )
            training_set = next(training_sets)
            prefix = streaming_scene.extract_prefix(chunk.frames, training_set)
            lifted_chunk = trainer.lift_chunk(training_set, store, prefix)
            return finish_chunk(lifted_chunk, training_set, chunk_index == len(chunks) - 1)

        return sequence.iterate_chunks(store, train_chunk, self._progress)

    def _create_loader(
        self,
        frame_source: FrameSource,
        reconstruction: SparseReconstruction,
        min_pixel_count: int = 0,
    ) -> ChunkLoader:
        prepare_prior(self.prior, frame_source, self._progress.record_note)
        return ChunkLoader(frame_source, reconstruction, self.limits, self.device, min_pixel_count)

    def _create_store(self, existing_scene: ExistingScene | None) -> GaussianStore:
        store = GaussianStore(has_existing_scene=existing_scene is not None)
        if existing_scene is not None:
            occlusion_maps = existing_scene.render_occlusion_maps(self.device)
            store.add_chunk(lambda: existing_scene.gaussians, occlusion_maps, np.zeros(0, int))
        return store


def _update_cameras(
    streaming_scene: StreamingScene | None, reconstruction: SparseReconstruction
) -> StreamingScene:
    return (
        StreamingScene.create_empty(reconstruction)
        if streaming_scene is None
        else streaming_scene.update_cameras(reconstruction)
    )


def _compute_area_fraction(chunk: Chunk, chunks: list[Chunk]) -> float:
    """Return the fraction of the area of `chunks` that `chunk` covers."""
    return chunk.coverage_keyframe_count / sum(
        other_chunk.coverage_keyframe_count for other_chunk in chunks
    )
