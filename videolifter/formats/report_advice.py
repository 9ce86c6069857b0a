"""Finds the problems of a capture, and gives advice for the next one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from scipy.ndimage import maximum_filter1d

from videolifter.scene.orientation import find_subject
from videolifter.scene.reconstruction import SparseReconstruction

_MIN_POINT_THRESHOLD, _MAX_POINT_THRESHOLD, _MIN_MEDIAN_FRACTION = 30, 100, 0.25
_MIN_SHARPNESS_RATIO, _MAX_BLURRED_FRACTION = 0.6, 0.2
_MAX_ROTATION_DEGREES = 12
_MIN_COVERAGE_DEGREES = 30
_MIN_LONG_SIDE = 900


@dataclass(frozen=True)
class ProblemRange:
    """Consecutive frames with one problem."""

    first_index: int
    last_index: int
    problem: str


def find_weak_frames(reconstruction: SparseReconstruction) -> np.ndarray:
    """Return for each camera of `reconstruction` whether it observes too few points."""
    point_counts = np.array(
        [len(observations.point_ids) for observations in reconstruction.observations]
    )
    return point_counts < np.clip(
        _MIN_MEDIAN_FRACTION * np.median(point_counts), _MIN_POINT_THRESHOLD, _MAX_POINT_THRESHOLD
    )


def find_problem_ranges(reconstruction: SparseReconstruction) -> list[ProblemRange]:
    problems = {frame.index: f"not posed: {frame.reason}" for frame in reconstruction.unposed} | {
        camera.index: "few points were tracked" if is_weak else ""
        for camera, is_weak in zip(
            reconstruction.cameras, find_weak_frames(reconstruction), strict=True
        )
    }
    runs = [
        (problem, list(run)) for problem, run in groupby(sorted(problems), problems.__getitem__)
    ]
    return [ProblemRange(run[0], run[-1], problem) for problem, run in runs if problem]


def list_capture_advice(
    reconstruction: SparseReconstruction, input_boundaries: Sequence[int] = ()
) -> list[str]:
    """Return advice on `reconstruction`, whose later inputs begin at `input_boundaries`."""
    advice = []
    if reconstruction.unposed:
        advice.append(
            f"{len(reconstruction.unposed):,} of the frames could not be placed. "
            "Film in one take, and keep something that was already seen in view."
        )
    if find_weak_frames(reconstruction).mean() > 0.05:
        advice.append(
            "Some views had little to track. Keep textured surfaces in view when you pass "
            "bare walls, sky or glass."
        )
    local_maxima = [
        maximum_filter1d(sharpness, 7)
        for sharpness in np.split(reconstruction.sharpness, input_boundaries)
    ]
    blurred_fraction = (
        reconstruction.sharpness < _MIN_SHARPNESS_RATIO * np.concatenate(local_maxima)
    ).mean()
    if blurred_fraction > _MAX_BLURRED_FRACTION:
        advice.append(
            f"{blurred_fraction:.0%} of the frames are much softer than their neighbours. "
            "Move more slowly, add light, or set a shorter exposure."
        )
    rotations = np.array([camera.cam_from_world.rotation for camera in reconstruction.cameras])
    cosines = ((rotations[1:] * rotations[:-1]).sum((1, 2)) - 1) / 2
    angles = np.degrees(np.arccos(cosines.clip(-1, 1)))
    angles[[boundary - 1 for boundary in input_boundaries]] = 0
    if angles.max() > _MAX_ROTATION_DEGREES:
        index = reconstruction.cameras[angles.argmax() + 1].index
        advice.append(
            f"The view turns by {angles.max():.0f}° at frame {index}. "
            "Turn slowly, and keep walking while you do."
        )
    centres = np.array([camera.centre for camera in reconstruction.cameras])
    radius = np.linalg.norm(centres - centres.mean(0), axis=1).max()
    coverage_degrees = 2 * np.degrees(np.arctan2(radius, find_subject(reconstruction)[1]))
    if coverage_degrees < _MIN_COVERAGE_DEGREES:
        advice.append(
            f"The subject is seen from directions only {coverage_degrees:.0f}° apart, "
            "so the scene is accurate only near the path. Walk further around it."
        )
    intrinsics = min(
        (camera.intrinsics for camera in reconstruction.cameras),
        key=lambda intrinsics: max(intrinsics.width, intrinsics.height),
    )
    if max(intrinsics.width, intrinsics.height) < _MIN_LONG_SIDE:
        advice.append(
            f"The frames are only {intrinsics.width}×{intrinsics.height}. "
            "Use the camera's own file if you have it: messaging apps shrink videos."
        )
    return advice
