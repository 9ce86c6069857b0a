"""The sparse reconstruction: cameras, 3D points and their observations."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from videolifter.errors import VideoLifterError
from videolifter.geometry import Camera, Intrinsics, Rigid
from videolifter.support.array_packing import pack_records, unpack_records
from videolifter.support.checkpoints import Arrays


@dataclass(frozen=True, eq=False)
class Observations:
    """The observations of 3D points in one frame."""

    point_ids: np.ndarray
    """(M,) indices into the reconstruction's `points`."""
    pixels: np.ndarray
    """(M, 2) measured positions, in input pixels."""


@dataclass(frozen=True)
class UnposedFrame:
    """A frame that has no pose, and the reason."""

    index: int
    name: str
    timestamp: float
    reason: str


@dataclass(frozen=True, eq=False)
class SparseReconstruction:
    cameras: list[Camera]
    """Every posed frame in time order. They share one set of intrinsics, in input pixels."""
    observations: list[Observations]
    """One for each camera."""
    sharpness: np.ndarray
    """One for each camera; higher is sharper, and only comparable between nearby frames."""
    points: np.ndarray
    """(P, 3) triangulated tracks."""
    colours: np.ndarray
    """(P, 3) uint8."""
    unposed: list[UnposedFrame]

    def get_camera(self, index: int) -> Camera:
        """Return the camera of the frame with `index`. Raise if that frame has no pose."""
        nearest_camera = min(self.cameras, key=lambda camera: abs(camera.index - index))
        if nearest_camera.index != index:
            raise VideoLifterError(
                f"Frame {index} has no camera. The nearest posed frame is {nearest_camera.index}.",
                "invalid_argument",
            )
        return nearest_camera


def concatenate_reconstructions(
    base: SparseReconstruction, addition: SparseReconstruction
) -> SparseReconstruction:
    """Return the frames and points of `base` followed by those of `addition`.

    Both must be in the same coordinate system. The point ids of `addition` are offset.
    """
    point_id_offset = len(base.points)
    return SparseReconstruction(
        [*base.cameras, *addition.cameras],
        [
            *base.observations,
            *(
                Observations(observations.point_ids + point_id_offset, observations.pixels)
                for observations in addition.observations
            ),
        ],
        np.concatenate([base.sharpness, addition.sharpness]),
        np.concatenate([base.points, addition.points]),
        np.concatenate([base.colours, addition.colours]),
        [*base.unposed, *addition.unposed],
    )


def serialise_reconstruction(reconstruction: SparseReconstruction) -> dict[str, np.ndarray]:
    """Convert `reconstruction` losslessly to named arrays."""
    cameras = reconstruction.cameras
    return {
        "indices": np.array([camera.index for camera in cameras]),
        "names": np.array([camera.name for camera in cameras]),
        "timestamps": np.array([camera.timestamp for camera in cameras]),
        "sharpness": reconstruction.sharpness,
        "points": reconstruction.points,
        "colours": reconstruction.colours,
        **pack_records("lenses", [camera.intrinsics for camera in cameras]),
        **pack_records("poses", [camera.cam_from_world for camera in cameras]),
        **pack_records("sightings", reconstruction.observations),
        **pack_records("unposed", reconstruction.unposed),
    }


def deserialise_reconstruction(arrays: Arrays) -> SparseReconstruction:
    """Return the reconstruction that `serialise_reconstruction` converted to `arrays`."""
    intrinsics, poses = (
        unpack_records("lenses", Intrinsics, arrays),
        unpack_records("poses", Rigid, arrays),
    )
    frame_metadata = (arrays[name].tolist() for name in ("indices", "names", "timestamps"))
    return SparseReconstruction(
        cameras=list(map(Camera, intrinsics, poses, *frame_metadata)),
        observations=unpack_records("sightings", Observations, arrays),
        sharpness=arrays["sharpness"],
        points=arrays["points"],
        colours=arrays["colours"],
        unposed=unpack_records("unposed", UnposedFrame, arrays),
    )
