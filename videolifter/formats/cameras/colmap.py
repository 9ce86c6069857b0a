"""COLMAP sparse models. An image's id is its frame's index plus one."""

from __future__ import annotations

import errno
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from videolifter.errors import VideoLifterError
from videolifter.formats.cameras.colmap_layout import find_corrupt_file
from videolifter.geometry import Camera, Intrinsics, Rigid
from videolifter.scene.reconstruction import Observations, SparseReconstruction
from videolifter.support.pycolmap_import import pycolmap

MODEL_FILES = ("cameras.bin", "frames.bin", "images.bin", "points3D.bin", "rigs.bin")

_RADIAL_MODELS = ("SIMPLE_PINHOLE", "PINHOLE", "SIMPLE_RADIAL", "RADIAL", "OPENCV", "FULL_OPENCV")


@dataclass(frozen=True, eq=False)
class ColmapModel:
    cameras: list[Camera]
    observations: list[Observations]
    points: np.ndarray
    colours: np.ndarray
    dropped_terms: set[str]
    """Distortion coefficients in the file that `Intrinsics` has no field for."""


def write_model(
    directory: Path, reconstruction: SparseReconstruction, input_boundaries: Sequence[int] = ()
) -> None:
    """Write a binary model, with a new COLMAP camera from each position in `input_boundaries`."""
    model = pycolmap.Reconstruction()
    for camera_id, start in enumerate([0, *input_boundaries], 1):
        model.add_camera_with_trivial_rig(
            _convert_to_colmap_camera(reconstruction.cameras[start].intrinsics, camera_id)
        )
    for point, colour in zip(reconstruction.points, reconstruction.colours, strict=True):
        model.add_point3D(point, pycolmap.Track(), colour)
    for position, (camera, frame_observations) in enumerate(
        zip(reconstruction.cameras, reconstruction.observations, strict=True)
    ):
        image_id, camera_id = camera.index + 1, bisect_right(input_boundaries, position) + 1
        pixels = np.asarray(frame_observations.pixels, np.float64).reshape(-1, 2)
        image = pycolmap.Image(
            name=camera.name, keypoints=pixels, camera_id=camera_id, image_id=image_id
        )
        pose = pycolmap.Rigid3d(camera.cam_from_world.as_matrix()[:3])
        model.add_image_with_trivial_frame(image, pose)
        for row, point_id in enumerate(frame_observations.point_ids.tolist()):
            model.add_observation(point_id + 1, pycolmap.TrackElement(image_id, row))
    model.update_point_3d_errors()
    directory.mkdir(parents=True)
    try:
        model.write_binary(directory)
    except (ValueError, RuntimeError) as error:
        raise OSError(errno.EIO, "a file of the COLMAP model could not be created") from error
    missing_paths = (directory / name for name in MODEL_FILES if not (directory / name).is_file())
    if incomplete_path := next(missing_paths, None) or find_corrupt_file(directory):
        raise OSError(errno.ENOSPC, f"{incomplete_path.name} was not written completely")


def read_model(directory: Path) -> ColmapModel:
    """Return the binary or text model in `directory`, with its posed images ordered by id."""
    if corrupt_path := find_corrupt_file(directory):
        raise VideoLifterError(
            f"{directory} is not a complete COLMAP model: {corrupt_path.name} is truncated or "
            "corrupt. Copy it again.",
            "invalid_poses",
        )
    try:
        model = pycolmap.Reconstruction(directory)
    except (ValueError, IndexError, RuntimeError, MemoryError) as error:
        raise VideoLifterError(
            f"{directory} is not a complete COLMAP model. It needs valid cameras, images and "
            "points3D files, all .bin or all .txt.",
            "invalid_poses",
        ) from error
    point_ids = np.sort(list(model.point3D_ids()))
    cameras, observations, dropped_terms = [], [], set()
    get_intrinsics = cache(
        lambda camera_id: _convert_to_intrinsics(model.camera(camera_id), directory)
    )
    for image_id in sorted(model.reg_image_ids()):
        image = model.image(image_id)
        intrinsics, camera_dropped_terms = get_intrinsics(image.camera_id)
        dropped_terms |= camera_dropped_terms
        pose = Rigid.from_matrix(image.cam_from_world().matrix())
        cameras.append(Camera(intrinsics, pose, image_id - 1, image.name))
        keypoints = image.get_observation_points2D()
        rows = np.searchsorted(point_ids, [point.point3D_id for point in keypoints])
        observations.append(
            Observations(rows, np.reshape([point.xy for point in keypoints], (-1, 2)))
        )
    points = [model.point3D(point_id) for point_id in point_ids.tolist()]
    return ColmapModel(
        cameras,
        observations,
        np.reshape([point.xyz for point in points], (-1, 3)),
        np.array([point.color for point in points], np.uint8).reshape(-1, 3),
        dropped_terms,
    )


def _convert_to_colmap_camera(intrinsics: Intrinsics, camera_id: int) -> pycolmap.Camera:
    distortion = [intrinsics.k1, intrinsics.k2, 0, 0] if intrinsics.k1 or intrinsics.k2 else []
    return pycolmap.Camera(
        camera_id=camera_id,
        model="OPENCV" if distortion else "PINHOLE",
        width=intrinsics.width,
        height=intrinsics.height,
        params=[intrinsics.fx, intrinsics.fy, intrinsics.cx, intrinsics.cy, *distortion],
    )


def _convert_to_intrinsics(camera: pycolmap.Camera, directory: Path) -> tuple[Intrinsics, set[str]]:
    if camera.model.name not in _RADIAL_MODELS:
        raise VideoLifterError(
            f"{directory} uses the {camera.model.name} camera model, which is not supported. "
            "Undistort the frames and the model with `colmap image_undistorter` first.",
            "unsupported_format",
        )
    parameters = dict(zip(camera.params_info.split(", "), camera.params.tolist(), strict=True))
    focal = parameters.pop("f", 0.0)
    intrinsics = Intrinsics(
        camera.width,
        camera.height,
        fx=parameters.pop("fx", focal),
        fy=parameters.pop("fy", focal),
        cx=parameters.pop("cx"),
        cy=parameters.pop("cy"),
        k1=parameters.pop("k1", parameters.pop("k", 0.0)),
        k2=parameters.pop("k2", 0.0),
    )
    return intrinsics, {name for name, value in parameters.items() if value}
