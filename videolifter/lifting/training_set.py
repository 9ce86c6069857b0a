"""The training frames of one chunk: their images, cameras and tracked points."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from videolifter.geometry import Camera, Similarity
from videolifter.geometry.clipping import compute_near_plane
from videolifter.lifting.view_overlap import ViewOverlap, compute_view_overlap
from videolifter.splatting import Views, view_records


class ViewState(NamedTuple):
    """The trainable state of a range of views."""

    records: np.ndarray
    scales: np.ndarray
    """The factor by which alignment has scaled the world around each view."""


class TrainingSet:
    """Frames are indexed in time order. Training changes their poses and exposure gains."""

    def __init__(
        self,
        cameras: Sequence[Camera],
        images: Iterable[Tensor],
        points: Sequence[np.ndarray],
        device: torch.device,
        replay_capacity: int = 0,
        relative_sharpness: np.ndarray | None = None,
    ) -> None:
        """Store each camera's image on its `compute_pinhole_cover()`, and its (M, 3) `points`.

        `views` reserves memory for `replay_capacity` replay views after the frames.
        """
        self.distorted_intrinsics = cameras[0].intrinsics
        self.intrinsics = intrinsics = self.distorted_intrinsics.compute_pinhole_cover()
        self.device, self.initial_cameras = device, list(cameras)
        self.relative_sharpness = (
            np.ones(len(cameras)) if relative_sharpness is None else relative_sharpness
        )
        self._scales = np.ones(len(cameras))
        poses = [camera.cam_from_world for camera in cameras]
        # In camera coordinates, so that they move with the camera when a fragment is aligned.
        camera_points = [
            pose.transform_points(world_points)
            for pose, world_points in zip(poses, points, strict=True)
        ]
        self._camera_points = [view_points[view_points[:, 2] > 0] for view_points in camera_points]
        median_depths = [np.median(view_points[:, 2]) for view_points in self._camera_points]
        records = np.stack([
            view_records.create_record(intrinsics, pose, compute_near_plane(depth))
            for pose, depth in zip(poses, median_depths, strict=True)
        ])  # fmt: skip
        pose_bases = [
            _compute_pose_basis(view_points, intrinsics.fx) for view_points in self._camera_points
        ]
        view_records.set_pose_bases(records, pose_bases)
        self.views = Views(intrinsics, records, images, device, replay_capacity)
        """One view for each frame, then any replay views of earlier chunks."""

    @property
    def frame_count(self) -> int:
        return len(self.initial_cameras)

    @property
    def has_replay_views(self) -> bool:
        return len(self.views) > self.frame_count

    @property
    def image_size(self) -> tuple[int, int]:
        return self.intrinsics.width, self.intrinsics.height

    def fork_state(self) -> TrainingSet:
        """Return a copy that shares the images and has its own view state."""
        forked_set = copy.copy(self)
        forked_set.views, forked_set._scales = copy.copy(self.views), self._scales.copy()
        forked_set.views.records = self.views.records.copy()
        return forked_set

    def copy_without_views(self, view_indices: Collection[int]) -> TrainingSet:
        """Return a copy that has no `views` attribute, and the points of `view_indices` only."""
        subset = copy.copy(self)
        del subset.views
        subset._scales = self._scales.copy()
        subset._camera_points = [
            points if view_index in view_indices else points[:0]
            for view_index, points in enumerate(self._camera_points)
        ]
        return subset

    def get_state(self, views: range) -> ViewState:
        return ViewState(self.views.records[views], self._scales[views])

    def set_state(self, views: range, state: ViewState) -> None:
        self.views.records[views], self._scales[views] = state

    def get_camera(self, view_index: int) -> Camera:
        pose = self.views.get_pose(view_index)
        return replace(
            self.initial_cameras[view_index], intrinsics=self.intrinsics, cam_from_world=pose
        )

    def get_points(self, view_index: int) -> np.ndarray:
        """Return the view's (M, 3) tracked points in world coordinates."""
        world_from_cam = self.views.get_pose(view_index).compute_inverse()
        return world_from_cam.transform_points(
            self._scales[view_index] * self._camera_points[view_index]
        )

    def transform_views(self, views: range, new_from_old: Similarity) -> None:
        """Move the cameras of `views` with a scene that was transformed by `new_from_old`."""
        for view_index in views:
            self.views.set_pose(
                view_index, new_from_old.transform_pose(self.views.get_pose(view_index))
            )
        self._scales[views] *= new_from_old.scale

    def compute_corrections(self) -> list[Similarity]:
        """Return, for each frame, the `new_from_old` world transform that training has applied."""
        return [self._compute_correction(view_index) for view_index in range(self.frame_count)]

    def compute_overlap(self, view_index: int, other_views: Sequence[int]) -> ViewOverlap:
        records = self.views.records[list(other_views)]
        translations = view_records.get_translations(records)[..., None]
        poses = np.concatenate([view_records.get_rotations(records), translations], -1)
        centre = self.get_camera(view_index).centre
        return compute_view_overlap(self.get_points(view_index), centre, self.intrinsics, poses)

    def _compute_correction(self, view_index: int) -> Similarity:
        cam_from_old = self.initial_cameras[view_index].cam_from_world
        new_from_cam, scale = (
            self.views.get_pose(view_index).compute_inverse(),
            float(self._scales[view_index]),
        )
        rotation = new_from_cam.rotation @ cam_from_old.rotation
        return Similarity(
            scale, rotation, new_from_cam.transform_points(scale * cam_from_old.translation)
        )


def _compute_pose_basis(points: np.ndarray, focal_length: float) -> np.ndarray:
    """Return six twists that each move the projected `points` by 1 pixel RMS, orthogonally.

    In this basis a lateral translation and a rotation are decorrelated for Adam, and the squared
    norm of an update is, to second order, the increase in the tracks' reprojection error.
    """
    inverse_depth = 1 / points[:, 2]
    x, y = points[:, 0] * inverse_depth, points[:, 1] * inverse_depth
    zero = np.zeros_like(x)
    jacobian = focal_length * np.concatenate([
        np.stack([inverse_depth, zero, -x * inverse_depth, -x * y, 1 + x * x, -y], 1),
        np.stack([zero, inverse_depth, -y * inverse_depth, -1 - y * y, x * y, x], 1),
    ])  # fmt: skip
    information_matrix = jacobian.T @ jacobian / len(points)
    # Damped, because points in one corner of the image leave the pose ill-conditioned.
    information_matrix += 2e-3 * np.diag(np.repeat(information_matrix.diagonal()[[0, 4]], 3))
    return np.linalg.inv(np.linalg.cholesky(information_matrix)).T
