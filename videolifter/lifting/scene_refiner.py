"""Trains a finished scene further on its frames, one chunk at a time.

The entire scene starts in a `GaussianStore`. Each chunk detaches the Gaussians that it sees, trains
them, and adds them back. Replay views of the other chunks preserve what those see.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from videolifter.capture import FrameSource
from videolifter.config import Config
from videolifter.geometry import Similarity
from videolifter.lifting.chunk_sequence import finish_chunk, open_chunk_sequence
from videolifter.lifting.chunks.checkpoints import FinishedChunk
from videolifter.lifting.chunks.existing_scene import ExistingScene
from videolifter.lifting.chunks.gaussian_store import GaussianStore
from videolifter.lifting.chunks.loader import ChunkLoader
from videolifter.lifting.chunks.occlusion_maps import OcclusionMaps
from videolifter.lifting.chunks.overlap import sample_evenly
from videolifter.lifting.chunks.partition import Chunk
from videolifter.lifting.image_probe import ImageProbe
from videolifter.lifting.optimisation.deadline import Deadline
from videolifter.lifting.pipeline import ChunkTrainer, LiftedChunk
from videolifter.lifting.scene_builder import SceneBuilder
from videolifter.lifting.settings import BudgetSettings
from videolifter.lifting.training_set import TrainingSet
from videolifter.progress import Note, Progress
from videolifter.scene.reconstruction import SparseReconstruction
from videolifter.splatting import Gaussians, use_rasterizer
from videolifter.support.checkpoints import CheckpointStore
from videolifter.support.digests import digest_text

Gain = tuple[float, float, float]

_MAX_VISIBILITY_VIEWS, _MAX_ERROR_VIEWS = 120, 24
_PENDING_VIEW_STRIDE = 4
"""A pending chunk's views are subsampled for replay. They only have to prevent pruning, and their
renderings are blurrier than the frames that they compete with."""


class RefinementInput(NamedTuple):
    """One input of the scene, in the pixel coordinates of its crop box."""

    frame_source: FrameSource
    reconstruction: SparseReconstruction
    training_pixel_count: int
    """The number of pixels in each image that it was last trained on."""


@dataclass(frozen=True, eq=False)
class RefinedInput:
    training_rows: list[int]
    """The rows of its training frames in its reconstruction."""
    corrections: list[Similarity]
    gains: list[Gain]
    details: dict[str, Any]

    @property
    def discarded_count(self) -> int:
        """The number of chunks that training made worse, and that were left unchanged."""
        return self.details.get("discarded_sections", 0)

    @property
    def is_changed(self) -> bool:
        return self.discarded_count < self.details["sections"]


class _ChunkTask(NamedTuple):
    input_index: int
    chunk: Chunk


class SceneRefiner:
    def __init__(
        self,
        config: Config,
        progress: Progress,
        inputs: Sequence[RefinementInput],
        gains: Mapping[int, Gain],
    ) -> None:
        """Select the frames and chunks. `gains` are the saved ones, by frame index."""
        self._builder, self._rasterizer = SceneBuilder(config, progress), config.rasterizer
        self._progress, self._inputs, self._gains = progress, inputs, gains
        self._loaders = self._create_loaders()
        self._tasks = [
            _ChunkTask(input_index, chunk)
            for input_index, loader in enumerate(self._loaders)
            for chunk in loader.chunks
        ]

    def refine_gaussians(
        self, gaussians: Gaussians, checkpoints: CheckpointStore
    ) -> tuple[Gaussians, list[RefinedInput]]:
        """Return the refined scene, and each input's pose corrections and gains."""
        builder, progress, tasks = self._builder, self._progress, self._tasks
        for loader in self._loaders:
            if (note := Note(loader.describe_setup(), "training_setup")) not in progress.notes:
                progress.record_note(note)
        fingerprint = digest_text(*(loader.fingerprint for loader in self._loaders))
        checkpoints = checkpoints.create_scope(fingerprint[:8])
        observation_count = sum(
            len(frame.pixels)
            for scene_input in self._inputs
            for frame in scene_input.reconstruction.observations
        )
        deadline = Deadline(builder.limits.time_limit, progress, observation_count)
        areas = [task.chunk.coverage_keyframe_count for task in tasks]
        target_count = builder.limits.max_gaussians
        is_shrinking = target_count is not None and target_count < len(gaussians)
        summaries: list[FinishedChunk] = []
        with (
            use_rasterizer(self._rasterizer),
            open_chunk_sequence(len(tasks), checkpoints) as sequence,
        ):
            initial_maps = self._render_occlusion_maps(gaussians)
            store = GaussianStore()
            store.add_chunk(lambda: gaussians, OcclusionMaps.create_empty(), np.zeros(0, int))
            pending_tasks = [tasks[index] for index in sequence.list_pending_indices()]
            training_sets = [
                loader.load_training_sets(
                    [task.chunk for task in pending_tasks if task.input_index == input_index],
                    progress,
                )
                for input_index, loader in enumerate(self._loaders)
            ]

            def train_chunk(chunk_index: int, scope: CheckpointStore) -> FinishedChunk:
                input_index, chunk = tasks[chunk_index]
                training_set = next(training_sets[input_index])
                is_last_chunk = chunk_index == len(tasks) - 1
                indices = (
                    store.list_indices()
                    if len(tasks) == 1
                    else _find_visible_indices(store, initial_maps[chunk_index])
                )
                budget = _allocate_gaussians(
                    builder.budget, store, indices, len(gaussians), is_last_chunk
                )
                trainer = builder.create_trainer(
                    self._loaders[input_index],
                    chunk,
                    deadline.allocate_fraction(
                        areas[chunk_index] / sum(areas[chunk_index:]), len(store) - len(indices)
                    ),
                    scope,
                    budget.allocate_steps(areas, chunk_index),
                )
                pending_maps = [
                    maps.select_views(slice(None, None, _PENDING_VIEW_STRIDE))
                    for maps in initial_maps[chunk_index + 1 :]
                ]
                chunk_gaussians = store.detach_gaussians(indices, pending_maps)
                self._initialise_gains(training_set, input_index, chunk_gaussians)
                lifted_chunk = _refine_chunk(
                    trainer, training_set, chunk_gaussians, store, is_shrinking
                )
                replaced_indices = np.union1d(indices, lifted_chunk.replaced_indices)
                lifted_chunk = lifted_chunk._replace(replaced_indices=replaced_indices)
                return finish_chunk(lifted_chunk, training_set, is_last_chunk)

            for finished_chunk in sequence.iterate_chunks(store, train_chunk, progress):
                summaries.append(finished_chunk._replace(gaussians=gaussians[:0]))
                del finished_chunk  # frees its Gaussians before the next chunk is trained
            return store.load_scene(), self._collect_inputs(summaries)

    def _create_loaders(self) -> list[ChunkLoader]:
        """Return each input's loader. Only `max_size` reduces the scene's training resolution."""
        inputs, limits, device = self._inputs, self._builder.limits, self._builder.device
        limits = limits._replace(
            time_limit=limits.time_limit and limits.time_limit / len(inputs),
            max_gaussians=limits.max_gaussians and limits.max_gaussians // len(inputs),
        )

        def create_loader(scene_input: RefinementInput, min_pixel_count: int) -> ChunkLoader:
            frame_source, reconstruction, _ = scene_input
            if len(inputs) > 1:
                return ChunkLoader(frame_source, reconstruction, limits, device, min_pixel_count)
            # `min_pixel_count` would tell the loader that the chunks have neighbours.
            scale = math.sqrt(min_pixel_count / math.prod(frame_source.size))
            max_size = round(scale * max(frame_source.size)) if min_pixel_count > 1 else None
            single_limits = limits._replace(max_size=limits.max_size or max_size)
            return ChunkLoader(frame_source, reconstruction, single_limits, device)

        loaders = [create_loader(scene_input, 1) for scene_input in inputs]
        pixel_count = max(
            max(math.prod(loader.size), scene_input.training_pixel_count)
            for loader, scene_input in zip(loaders, inputs, strict=True)
        )
        return [
            loader
            if limits.max_size or math.prod(loader.size) == pixel_count
            else create_loader(scene_input, pixel_count)
            for loader, scene_input in zip(loaders, inputs, strict=True)
        ]

    def _render_occlusion_maps(self, gaussians: Gaussians) -> list[OcclusionMaps]:
        """Return the maps of each chunk's training views. A single chunk needs none."""
        if len(self._tasks) == 1:
            return []
        cameras, observations = [], []
        for input_index, chunk in self._tasks:
            reconstruction = self._inputs[input_index].reconstruction
            cameras += [reconstruction.cameras[row] for row in chunk.points]
            observations += [reconstruction.observations[row] for row in chunk.points]
        reconstruction = replace(reconstruction, cameras=cameras, observations=observations)
        scene = ExistingScene(gaussians, reconstruction, [camera.index for camera in cameras], 0)
        maps = scene.render_occlusion_maps(self._builder.device)
        stops = accumulate(len(task.chunk.points) for task in self._tasks)
        return [
            maps.select_views(slice(stop - len(task.chunk.points), stop))
            for task, stop in zip(self._tasks, stops, strict=True)
        ]

    def _initialise_gains(
        self, training_set: TrainingSet, input_index: int, gaussians: Gaussians
    ) -> None:
        """Interpolate the input's saved gains, or estimate them if the result has none."""
        cameras = self._inputs[input_index].reconstruction.cameras
        saved_indices = [camera.index for camera in cameras if camera.index in self._gains]
        if saved_indices:
            input_gains = np.array([self._gains[index] for index in saved_indices])
            indices = [camera.index for camera in training_set.initial_cameras]
            channels = [np.interp(indices, saved_indices, channel) for channel in input_gains.T]
            gains = np.column_stack(channels)
        else:
            probe = ImageProbe(training_set, training_set.frame_count)
            input_gains = gains = probe.estimate_gains(gaussians)
        # A later input may have another exposure than the scene, which its gains' prior must keep.
        median_gain = np.median(input_gains, 0)
        training_set.views.divide_gains(1 / median_gain, include_priors=True)
        training_set.views.divide_gains(median_gain / gains)

    def _collect_inputs(self, chunks: list[FinishedChunk]) -> list[RefinedInput]:
        refined_inputs = []
        for input_index, loader in enumerate(self._loaders):
            corrections: list[Similarity] = []
            gains: list[Gain] = []
            counts = Counter[str]()
            for task, chunk in zip(self._tasks, chunks, strict=True):
                if task.input_index == input_index:
                    corrections += chunk.corrections
                    gains += map(tuple, chunk.gains.tolist())
                    counts.update(chunk.counts)
            details = self._builder.describe_training(loader, counts)
            refined_inputs.append(RefinedInput(loader.training_rows, corrections, gains, details))
        return refined_inputs


def _find_visible_indices(store: GaussianStore, maps: OcclusionMaps) -> np.ndarray:
    view_indices = sample_evenly(np.arange(len(maps.records)), _MAX_VISIBILITY_VIEWS)
    return store.find_visible_indices(maps.select_views(view_indices))


def _allocate_gaussians(
    budget: BudgetSettings,
    store: GaussianStore,
    indices: np.ndarray,
    initial_count: int,
    is_last_chunk: bool,
) -> BudgetSettings:
    """Return the budget of the chunk that replaces the Gaussians `indices` of `store`.

    The `initial_count` Gaussians of the unrefined scene come first in `store`. They all grow or
    shrink by one factor, and refined ones keep their number.
    """
    if is_last_chunk:
        return budget.allocate_gaussians(1, len(store) - len(indices))
    unrefined_count = int((store.list_indices() < initial_count).sum())
    selected_count = int((indices < initial_count).sum())
    return budget.allocate_gaussians(
        selected_count / max(1, unrefined_count),
        len(store) - unrefined_count,
        retained_count=len(indices) - selected_count,
    )


def _refine_chunk(
    trainer: ChunkTrainer,
    training_set: TrainingSet,
    gaussians: Gaussians,
    store: GaussianStore,
    is_shrinking: bool,
) -> LiftedChunk:
    """Return the trained chunk, or `gaussians` with their poses if training increased the error.

    A short schedule can end before it recovers from its initial learning rates. A scene that
    `is_shrinking` is expected to get worse.
    """
    unchanged_chunk = LiftedChunk(gaussians, np.zeros(0, int), {"discarded_sections": 1})
    if not len(gaussians):
        return unchanged_chunk
    if is_shrinking:
        return trainer.refine_chunk(training_set, gaussians, store)
    probe, frame_views = ImageProbe(training_set, _MAX_ERROR_VIEWS), range(training_set.frame_count)
    initial_error, initial_state = (
        probe.measure_error(gaussians),
        training_set.get_state(frame_views),
    )
    lifted_chunk = trainer.refine_chunk(training_set, gaussians, store)
    if probe.measure_error(lifted_chunk.gaussians) < initial_error:
        return lifted_chunk
    training_set.set_state(frame_views, initial_state)
    return unchanged_chunk
