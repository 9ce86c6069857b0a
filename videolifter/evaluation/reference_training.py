"""Reconstructs from the reference's cameras, without its withheld frames or its 3D points."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from videolifter.capture.core.frame_listing import FrameListing
from videolifter.capture.frame_subset import FrameSubset
from videolifter.formats.cameras.colmap import write_model
from videolifter.geometry import Camera
from videolifter.scene.reconstruction import Observations, SparseReconstruction


class UprightFrameSubset(FrameSubset):
    """Lists no file paths, so that cameras of the upright frames are not rotated by EXIF again."""

    def list_frames(self) -> FrameListing:
        listing = super().list_frames()
        return replace(listing, frames=[frame._replace(path=None) for frame in listing.frames])


@contextmanager
def write_temporary_model(cameras: list[Camera]) -> Iterator[Path]:
    """Yield a COLMAP model of only `cameras`. A reference's points depend on withheld frames."""
    observations = [Observations(np.empty(0, int), np.empty((0, 2)))] * len(cameras)
    points, sharpness = np.empty((0, 3)), np.ones(len(cameras))
    reconstruction = SparseReconstruction(cameras, observations, sharpness, points, points, [])
    with tempfile.TemporaryDirectory() as directory:
        write_model(model_directory := Path(directory, "training_poses"), reconstruction)
        yield model_directory
