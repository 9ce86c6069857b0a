"""The unrefined scene of a stream, which is deformed whenever its cameras are re-estimated."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from videolifter.geometry import Camera, Similarity
from videolifter.lifting.hierarchy.merging import Node
from videolifter.lifting.training_set import TrainingSet
from videolifter.scene.reconstruction import SparseReconstruction
from videolifter.splatting import Gaussians

_MIN_COMMON_TRACKS = 5
_MAX_MISSING_FRAMES = 5
"""The number of consecutive frames that may be absent from the scene."""


@dataclass(frozen=True, eq=False)
class StreamingScene:
    """Frames are identified by input index, because each snapshot selects its own views."""

    reconstruction: SparseReconstruction
    gaussians: Gaussians
    origin_frames: Tensor
    """(N,) the index of the frame that seeded each Gaussian."""
    keyframes: list[int]
    frames_used: list[int]

    @classmethod
    def create_empty(cls, reconstruction: SparseReconstruction) -> StreamingScene:
        return cls(
            reconstruction, Gaussians.allocate_tensors(0, degree=0), torch.zeros(0).int(), [], []
        )

    def update_cameras(self, reconstruction: SparseReconstruction) -> StreamingScene:
        """Return the scene moved so that each Gaussian keeps its pixel in its origin frame.

        So a loop closure deforms the scene with the camera path. Gaussians whose origin frame is
        not in `reconstruction` are removed.
        """
        old_rows, new_rows = (
            {camera.index: row for row, camera in enumerate(indexed_reconstruction.cameras)}
            for indexed_reconstruction in (self.reconstruction, reconstruction)
        )
        # A newly posed frame range has no fragments, and the tree only appends at the end.
        is_new = [index not in old_rows for index in new_rows]
        new_counts = np.convolve(is_new, np.ones(_MAX_MISSING_FRAMES + 1))
        new_range_ends = np.flatnonzero(new_counts > _MAX_MISSING_FRAMES)
        if len(new_range_ends):
            new_rows = dict(list(new_rows.items())[: new_range_ends[0] - _MAX_MISSING_FRAMES])
        origin_order = self.origin_frames.argsort(stable=True)
        origin_frames, gaussian_counts = self.origin_frames[origin_order].unique_consecutive(
            return_counts=True
        )
        gaussian_groups, retained_indices = [self.gaussians[:0]], [origin_order[:0]]
        for origin, indices in zip(
            origin_frames.tolist(), origin_order.split(gaussian_counts.tolist()), strict=True
        ):
            if origin not in new_rows:
                continue
            old_row, new_row = old_rows[origin], new_rows[origin]
            if depth_scale := _estimate_depth_scale(
                self.reconstruction, old_row, reconstruction, new_row
            ):
                old_camera, new_camera = (
                    self.reconstruction.cameras[old_row],
                    reconstruction.cameras[new_row],
                )
                gaussian_groups.append(
                    _reproject_gaussians(
                        self.gaussians[indices], old_camera, new_camera, depth_scale
                    )
                )
                retained_indices.append(indices)
        retained_origins = self.origin_frames[torch.cat(retained_indices)]
        keyframes = sorted(set(self.keyframes).intersection(retained_origins.unique().tolist()))
        training_frame_indices = [index for index in self.frames_used if index in new_rows]
        gaussians = Gaussians.concatenate_subsets(gaussian_groups)
        return StreamingScene(
            reconstruction, gaussians, retained_origins, keyframes, training_frame_indices
        )

    def extract_prefix(self, frames: range, training_set: TrainingSet) -> Node | None:
        """Return the scene's node for the chunk of `frames`, if it covers the chunk's start."""
        frame_indices = [camera.index for camera in training_set.initial_cameras]
        keyframes = [index for index in self.keyframes if index in frames]
        keyframe_views = np.unique(
            np.searchsorted(frame_indices, keyframes).clip(max=len(frame_indices) - 1)
        ).tolist()
        training_frame_indices = [index for index in self.frames_used if index in frames]
        if (
            not keyframe_views
            or not training_frame_indices
            or np.searchsorted(frame_indices, training_frame_indices[0]) > _MAX_MISSING_FRAMES
        ):
            return None
        origin_mask = self._get_origin_mask(frames)
        node = Node(
            self.gaussians[origin_mask],
            range(keyframe_views[-1] + 1),
            keyframe_views,
            self.origin_frames[origin_mask],
        )
        return node.to(training_set.device)

    def replace_chunk(self, frames: range, training_set: TrainingSet, root: Node) -> StreamingScene:
        """Return the scene with `root` in place of the Gaussians that `frames` seeded."""
        keep_mask, root = ~self._get_origin_mask(frames), root.to("cpu")
        frame_indices = [camera.index for camera in training_set.initial_cameras]
        other_keyframes = [index for index in self.keyframes if index not in frames]
        return StreamingScene(
            self.reconstruction,
            Gaussians.concatenate_subsets([self.gaussians[keep_mask], root.gaussians]),
            torch.cat([self.origin_frames[keep_mask], root.origin_frames]),
            sorted(other_keyframes + [frame_indices[view_index] for view_index in root.keyframes]),
            sorted([index for index in self.frames_used if index not in frames] + frame_indices),
        )

    def _get_origin_mask(self, frames: range) -> Tensor:
        return (self.origin_frames >= frames.start) & (self.origin_frames < frames.stop)


def _reproject_gaussians(
    gaussians: Gaussians, old_camera: Camera, new_camera: Camera, depth_scale: float
) -> Gaussians:
    """Return `gaussians` at the same pixels in `new_camera`, with depths times `depth_scale`."""
    cam_from_old, new_from_cam = (
        old_camera.cam_from_world,
        new_camera.cam_from_world.compute_inverse(),
    )
    camera_gaussians = gaussians.apply_similarity(
        Similarity(1, cam_from_old.rotation, cam_from_old.translation)
    )
    old_intrinsics, new_intrinsics = old_camera.intrinsics, new_camera.intrinsics
    ray_transform = np.diag(
        [old_intrinsics.fx / new_intrinsics.fx, old_intrinsics.fy / new_intrinsics.fy, 1]
    )
    ray_transform[2, :2] = (
        (old_intrinsics.cx - new_intrinsics.cx) / new_intrinsics.fx,
        (old_intrinsics.cy - new_intrinsics.cy) / new_intrinsics.fy,
    )
    camera_gaussians = replace(
        camera_gaussians,
        means=camera_gaussians.means @ camera_gaussians.means.new_tensor(ray_transform),
    )
    return camera_gaussians.apply_similarity(
        Similarity(depth_scale, new_from_cam.rotation, new_from_cam.translation)
    )


def _estimate_depth_scale(
    old_reconstruction: SparseReconstruction,
    old_row: int,
    new_reconstruction: SparseReconstruction,
    new_row: int,
) -> float | None:
    """Return the median ratio of new to old depth in one frame. Tracks are matched by pixel."""
    pixels, depths = [], []
    for reconstruction, row in (old_reconstruction, old_row), (new_reconstruction, new_row):
        observations = reconstruction.observations[row]
        pixels.append(observations.pixels @ [1, 1j])
        points = reconstruction.points[observations.point_ids]
        depths.append(reconstruction.cameras[row].project(points)[1])
    _, old_indices, new_indices = np.intersect1d(pixels[0], pixels[1], return_indices=True)
    if len(old_indices) < _MIN_COMMON_TRACKS:
        return None
    scale = float(np.median(depths[1][new_indices] / depths[0][old_indices]))
    return scale if scale > 0 else None
