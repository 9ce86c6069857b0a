"""Selects the training resolution and the chunks, and loads each chunk's frames on demand."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import torch

from videolifter.capture import FrameSource
from videolifter.capture.core.frame_source import compute_reduced_size
from videolifter.config import Preset
from videolifter.errors import VideoLifterError
from videolifter.geometry import Camera
from videolifter.lifting.chunks.partition import Chunk, partition_into_chunks
from videolifter.lifting.optimisation.budgets import CPU_BUDGETS, GPU_BUDGETS, PresetBudget
from videolifter.lifting.training_images import load_training_images
from videolifter.lifting.training_set import TrainingSet
from videolifter.progress import Progress
from videolifter.scene.frame_selection import compute_relative_sharpness
from videolifter.scene.reconstruction import SparseReconstruction
from videolifter.splatting.devices import get_free_memory

REPLAY_VIEW_FRACTION = 0.5
"""The capacity for replay views, as a fraction of a chunk's maximum number of views."""
MIN_CHUNK_SECONDS, MIN_CHUNK_GAUSSIANS = 15, 20_000
"""The minimum allocation per chunk. `SceneLimits` that allow less reduce the chunk count."""


class SceneLimits(NamedTuple):
    """The settings of the same names in `Config`."""

    preset: Preset
    max_size: int | None
    time_limit: float | None
    max_gaussians: int | None


class ChunkLoader:
    def __init__(
        self,
        frame_source: FrameSource,
        reconstruction: SparseReconstruction,
        limits: SceneLimits,
        device: torch.device,
        min_pixel_count: int = 0,
    ) -> None:
        """Partition `reconstruction`. `min_pixel_count` preserves an existing scene's detail."""
        self._frame_source, self._reconstruction = frame_source, reconstruction
        self._device, self.budget = device, _select_budget(limits.preset, device)
        size = compute_reduced_size(
            frame_source.size, limits.max_size or self.budget.max_image_side
        )
        if not limits.max_size and (scale := math.sqrt(min_pixel_count / math.prod(size))) > 1.05:
            size = round(scale * size[0]), round(scale * size[1])
        self.size, self._intrinsics = size, reconstruction.cameras[0].intrinsics.resized(*size)
        pinhole = self._intrinsics.compute_pinhole_cover()
        max_views = self.budget.compute_max_views(pinhole.width * pinhole.height)
        max_chunks = min(
            1 if self.budget.fragment_length else math.inf,
            (limits.time_limit or math.inf) / MIN_CHUNK_SECONDS,
            (limits.max_gaussians or math.inf) / MIN_CHUNK_GAUSSIANS,
        )
        self.chunks = partition_into_chunks(reconstruction, max_views, max_chunks)
        self.has_neighbours = len(self.chunks) > 1 or min_pixel_count > 0
        """Whether a chunk is connected to other chunks or to an existing scene."""
        replay_capacity = math.ceil(REPLAY_VIEW_FRACTION * max_views)
        self._replay_capacity = replay_capacity if self.has_neighbours else 0

    @property
    def fingerprint(self) -> str:
        """A hash of the device type, image size and partition, which checkpoints depend on."""
        key = self._device.type, self.size, [list(chunk.points) for chunk in self.chunks]
        return f"{zlib.crc32(repr(key).encode()):08x}"

    @property
    def training_rows(self) -> list[int]:
        """The rows of all training frames in the reconstruction."""
        return [row for chunk in self.chunks for row in chunk.points]

    def get_cameras(self, chunk: Chunk) -> list[Camera]:
        cameras = self._reconstruction.cameras
        return [replace(cameras[row], intrinsics=self._intrinsics) for row in chunk.points]

    def describe_setup(self) -> str:
        (width, height), (input_width, input_height) = self.size, self._frame_source.size
        description = f"Training on {len(self.training_rows)} frames at {width}×{height}"
        if width < input_width:
            description += f", reduced from {input_width}×{input_height}"
        if len(self.chunks) > 1:
            description += f", in {len(self.chunks)} sections"
        return f"{description}."

    def load_training_sets(
        self, chunks: Sequence[Chunk], progress: Progress
    ) -> Iterator[TrainingSet]:
        """Return a lazy iterator of the training sets of `chunks`, which decodes the input once."""
        all_cameras = [camera for chunk in chunks for camera in self.get_cameras(chunk)]
        images = load_training_images(self._frame_source, all_cameras)
        sharpness = compute_relative_sharpness(self._reconstruction)

        def load_chunk(chunk: Chunk) -> TrainingSet:
            cameras, points = self.get_cameras(chunk), list(chunk.points.values())
            with progress.time_stage("load frames", len(cameras)) as advance_progress:

                def read_images() -> Iterator[torch.Tensor]:
                    for image in islice(images, len(cameras)):
                        yield image
                        advance_progress(1)

                training_set = TrainingSet(
                    cameras,
                    read_images(),
                    points,
                    self._device,
                    self._replay_capacity,
                    sharpness[list(chunk.points)],
                )
            if not training_set.views.images[:, 3].any():
                raise VideoLifterError(
                    f"The masks hide everything in frames {cameras[0].name} to {cameras[-1].name}. "
                    "Set the mask to white (255) at the pixels to train on.",
                    "invalid_mask",
                )
            return training_set

        return map(load_chunk, chunks)


def _select_budget(preset: Preset, device: torch.device) -> PresetBudget:
    if device.type != "cuda":
        return CPU_BUDGETS[preset]
    budget = GPU_BUDGETS[preset]
    gigabytes = 0.4e-9 * get_free_memory(device) / (1 + REPLAY_VIEW_FRACTION)
    # Quantised, so that a resumed run selects the same frames.
    gigabytes = 1.5 ** math.floor(math.log(gigabytes, 1.5))
    return replace(budget, max_image_gigabytes=min(budget.max_image_gigabytes, gigabytes))
