"""Writes a result's RealEstate10K camera file, and reports the data that the format omits."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from videolifter.formats.cameras.realestate import write_realestate
from videolifter.geometry import Intrinsics
from videolifter.progress import Note

if TYPE_CHECKING:
    from videolifter.exporting.options import ExportOptions
    from videolifter.progress import Progress
    from videolifter.scene.result import TrackResult


def write_camera_file(
    path: Path, result: TrackResult, options: ExportOptions, progress: Progress
) -> None:
    """Write the cameras of the uncropped frames, because the file accompanies the input video."""
    write_realestate(path, result.cameras)
    for note in list_camera_file_notes(result):
        progress.record_note(note)


def list_camera_file_notes(result: TrackResult) -> list[Note]:
    notes = []
    if result.unposed or result.cameras[-1].index != len(result.cameras) - 1:
        notes.append(
            Note(
                "Some frames have no camera, so pair the file's lines with the frames by "
                "timestamp, not by order.",
                "frames_not_posed",
            )
        )
    distortion_pixels = max(
        _measure_corner_distortion(record.cropped_intrinsics) for record in result.inputs
    )
    if distortion_pixels > 1:
        notes.append(
            Note(
                f"The format has no lens distortion, which is {distortion_pixels:.0f} px in the "
                "corners.",
                "distortion_dropped",
            )
        )
    if not result.metric:
        notes.append(
            Note(
                "The scale is not metric. Run `videolifter scale` to convert it to metres.",
                "scale_not_metric",
            )
        )
    return notes


def _measure_corner_distortion(intrinsics: Intrinsics) -> float:
    """Return the displacement in pixels of the image corner by the distortion of `intrinsics`."""
    undistorted_corner = replace(intrinsics, k1=0.0, k2=0.0).project(
        intrinsics.compute_rays(np.zeros(2))
    )
    return float(np.linalg.norm(undistorted_corner))
