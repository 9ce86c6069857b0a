"""The Gaussians of finished chunks. Each is loaded only if it is visible in a later chunk."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from videolifter.lifting.chunks.occlusion_maps import OcclusionMaps, compute_bounding_spheres
from videolifter.lifting.optimisation.schedule import SH_DEGREE
from videolifter.splatting import Gaussians


@dataclass(frozen=True, eq=False)
class _StoredChunk:
    load_gaussians: Callable[[], Gaussians]
    first_index: int
    is_current: np.ndarray
    """False for the Gaussians that a later chunk has replaced."""
    bounding_spheres: Tensor
    """A fifteenth of the Gaussians' size, and sufficient for visibility tests."""


class GaussianStore:
    """Gaussians are indexed in insertion order. Replacing one does not change other indices."""

    def __init__(self, has_existing_scene: bool = False) -> None:
        self.has_existing_scene = has_existing_scene
        """Whether the first chunk is a scene that was built from other inputs."""
        self.has_detached_gaussians = False
        """Whether the chunk in training starts from Gaussians of this store, not from fragments."""
        self._pending_maps: Sequence[OcclusionMaps] = ()
        self._chunks: list[_StoredChunk] = []
        self._occlusion_maps: list[OcclusionMaps] = []

    def __len__(self) -> int:
        return sum(int(chunk.is_current.sum()) for chunk in self._chunks)

    @property
    def occlusion_maps(self) -> OcclusionMaps:
        return OcclusionMaps.concatenate([*self._occlusion_maps, *self._pending_maps])

    def add_chunk(
        self,
        load_gaussians: Callable[[], Gaussians],
        occlusion_maps: OcclusionMaps,
        replaced_indices: np.ndarray,
    ) -> None:
        self._remove_gaussians(replaced_indices)
        self.has_detached_gaussians, self._pending_maps = False, ()
        spheres = compute_bounding_spheres(load_gaussians())
        first_index = sum(len(chunk.is_current) for chunk in self._chunks)
        is_current = np.ones(len(spheres), bool)
        self._chunks.append(_StoredChunk(load_gaussians, first_index, is_current, spheres))
        self._occlusion_maps.append(occlusion_maps)

    def detach_gaussians(
        self, indices: np.ndarray, pending_maps: Sequence[OcclusionMaps]
    ) -> Gaussians:
        """Remove and return the Gaussians at the ascending `indices`, for a chunk to refine.

        Until that chunk is added, `occlusion_maps` includes the `pending_maps` of later chunks.
        """
        self._remove_gaussians(indices)
        self.has_detached_gaussians, self._pending_maps = True, pending_maps
        return self.load_gaussians(indices)

    def list_indices(self) -> np.ndarray:
        """Return the ascending indices of the Gaussians that have not been replaced."""
        return np.flatnonzero(np.concatenate([chunk.is_current for chunk in self._chunks]))

    def find_visible_indices(self, occlusion_maps: OcclusionMaps) -> np.ndarray:
        """Return the ascending indices of the Gaussians that are visible in `occlusion_maps`."""
        visibility_masks = [
            occlusion_maps.find_visible_spheres(chunk.bounding_spheres).numpy() & chunk.is_current
            for chunk in self._chunks
        ]
        return np.flatnonzero(np.concatenate(visibility_masks))

    def load_gaussians(self, indices: np.ndarray) -> Gaussians:
        """Return the Gaussians at the ascending `indices`."""
        # Preallocated, because concatenation would double the memory for an entire scene.
        start_index, gaussians = 0, Gaussians.allocate_tensors(len(indices), SH_DEGREE)
        for chunk, rows in self._split_indices(indices):
            chunk_gaussians = chunk.load_gaussians()[torch.from_numpy(rows)].convert_to_degree(
                SH_DEGREE
            )
            for target, source in zip(
                gaussians.get_tensors(), chunk_gaussians.get_tensors(), strict=True
            ):
                target[start_index : start_index + len(rows)] = source
            start_index += len(rows)
        return gaussians

    def load_scene(self) -> Gaussians:
        return self.load_gaussians(self.list_indices())

    def _remove_gaussians(self, indices: np.ndarray) -> None:
        for chunk, rows in self._split_indices(indices):
            chunk.is_current[rows] = False

    def _split_indices(self, indices: np.ndarray) -> Iterator[tuple[_StoredChunk, np.ndarray]]:
        """Yield each chunk that holds some of the ascending `indices`, with their rows in it."""
        for chunk in self._chunks:
            first_index = chunk.first_index
            start, stop = np.searchsorted(
                indices, [first_index, first_index + len(chunk.is_current)]
            )
            if stop > start:
                yield chunk, indices[start:stop] - first_index
