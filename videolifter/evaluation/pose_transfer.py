"""Maps the reference pose of a withheld frame into a scene that was trained from reference poses.

Training refines the poses and the intrinsics, so the scene drifts from the reference's coordinates,
and not by the same transform everywhere. The training cameras exist in both, so they give each
sparse point a position in both. A withheld camera then gets the pose from which the nearby points
project to the same pixels as in the reference. No withheld image is read.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from videolifter.geometry import Camera, Rigid
from videolifter.scene.orientation import find_subject
from videolifter.scene.reconstruction import SparseReconstruction

_NEIGHBOUR_COUNT = 8
"""The training cameras whose points determine a pose. Their individual corrections average out."""
_MIN_POINT_COUNT, _MAX_POINT_COUNT = 8, 1000
_DEPTH_PRIOR_WEIGHT = 1e-5
"""The weight of an error along a ray, relative to one across it. It matters without parallax."""


class PoseTransfer:
    def __init__(
        self, reconstruction: SparseReconstruction, reference_cameras: Mapping[int, Camera]
    ) -> None:
        """`reference_cameras` has each camera of `reconstruction` by frame index, at its size."""
        self._reconstruction = reconstruction
        self._reference_cameras = [
            reference_cameras[camera.index] for camera in reconstruction.cameras
        ]
        scene_extent, reference_extent = (
            np.linalg.norm(np.std([camera.centre for camera in cameras], axis=0))
            for cameras in (reconstruction.cameras, self._reference_cameras)
        )
        self._scene_scale = float(scene_extent / reference_extent)
        self._viewing_distance = find_subject(reconstruction)[1] / self._scene_scale
        self._reference_points = self._triangulate_in_reference()

    def transfer_pose(self, reference_camera: Camera) -> Rigid:
        """Return the `cam_from_world` in the scene that has the view of `reference_camera`."""
        rows = self._find_neighbour_rows(reference_camera)
        neighbour = self._reconstruction.cameras[rows[0]]
        neighbour_pose = self._reference_cameras[rows[0]].cam_from_world
        offset = reference_camera.cam_from_world @ neighbour_pose.compute_inverse()
        offset = replace(offset, translation=self._scene_scale * offset.translation)
        initial_pose = offset @ neighbour.cam_from_world

        observations = self._reconstruction.observations
        point_ids = np.unique(np.concatenate([observations[row].point_ids for row in rows]))
        pixels, depths = reference_camera.project(self._reference_points[point_ids])
        image_size = reference_camera.intrinsics.width, reference_camera.intrinsics.height
        is_visible = (depths > 0) & ((pixels > 0) & (pixels < image_size)).all(1)
        if is_visible.sum() < _MIN_POINT_COUNT:
            return initial_pose
        sample = np.flatnonzero(is_visible)[:: 1 + is_visible.sum() // _MAX_POINT_COUNT]
        points = initial_pose.transform_points(self._reconstruction.points[point_ids[sample]])
        median_depth = np.median(points[:, 2])

        def create_update(twist: np.ndarray) -> Rigid:
            return Rigid(Rotation.from_rotvec(twist[3:]).as_matrix(), median_depth * twist[:3])

        def compute_residuals(twist: np.ndarray) -> np.ndarray:
            projections = neighbour.intrinsics.project(
                create_update(twist).transform_points(points)
            )
            return (projections - pixels[sample]).ravel()

        solution = least_squares(compute_residuals, np.zeros(6), loss="soft_l1")
        return create_update(solution.x) @ initial_pose

    def _find_neighbour_rows(self, reference_camera: Camera) -> list[int]:
        """Return the rows of the training cameras with the most similar views, nearest first."""
        centres = np.array([camera.centre for camera in self._reference_cameras])
        axes = np.array([camera.cam_from_world.rotation[2] for camera in self._reference_cameras])
        distances = np.linalg.norm(centres - reference_camera.centre, axis=1)
        axis_chords = np.linalg.norm(axes - reference_camera.cam_from_world.rotation[2], axis=1)
        costs = distances / self._viewing_distance + axis_chords
        return costs.argsort()[:_NEIGHBOUR_COUNT].tolist()

    def _triangulate_in_reference(self) -> np.ndarray:
        """Return the (P, 3) intersections of the reference's rays through each point's pixels."""
        reconstruction = self._reconstruction
        point_count = len(reconstruction.points)
        normal_matrices = np.tile(1e-14 * np.eye(3), (point_count, 1, 1))
        right_sides = np.zeros((point_count, 3, 1))
        for camera, reference_camera, observations in zip(
            reconstruction.cameras,
            self._reference_cameras,
            reconstruction.observations,
            strict=True,
        ):
            point_ids = observations.point_ids
            pixels, depths = camera.project(reconstruction.points[point_ids])
            points = reference_camera.unproject(pixels, depths / self._scene_scale)
            rays = points - reference_camera.centre
            rays /= np.linalg.norm(rays, axis=1, keepdims=True)
            weights = np.eye(3) - (1 - _DEPTH_PRIOR_WEIGHT) * rays[:, :, None] * rays[:, None]
            normal_matrices[point_ids] += weights
            right_sides[point_ids] += weights @ points[:, :, None]
        return np.linalg.solve(normal_matrices, right_sides)[..., 0]
