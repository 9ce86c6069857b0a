"""Converts cameras that describe an image's stored pixels to its upright frame.

COLMAP and Nerfstudio ignore the EXIF orientation, whereas frames are read upright.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from videolifter.capture.core.frame_source import has_same_aspect_ratio
from videolifter.capture.images.orientation import TRANSPOSED_ORIENTATIONS
from videolifter.capture.images.reader import open_image, read_image, read_orientation
from videolifter.errors import VideoLifterError
from videolifter.geometry import Camera, Intrinsics, Rigid
from videolifter.progress import Note, NoteCallback

ColourSamples = tuple[np.ndarray, np.ndarray]
"""(N, 2) positions as fractions of the camera's image size, and their (N, 3) colours."""

_QUARTER_TURNS_BY_ORIENTATION = {6: 1, 3: 2, 8: 3}  # clockwise, from stored to upright
_MIRRORED_ORIENTATIONS = (2, 4, 5, 7)
_CLOCKWISE_QUARTER_TURN = Rigid(np.array([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]]))
_MAX_SAMPLED_FRAMES = 3
_UPRIGHT_ERROR_RATIO = 0.7


def get_stored_size(path: Path | None, upright_size: tuple[int, int]) -> tuple[int, int]:
    is_transposed = read_orientation(path) in TRANSPOSED_ORIENTATIONS
    return (upright_size[1], upright_size[0]) if is_transposed else upright_size


def orient_cameras(
    cameras: Sequence[Camera],
    paths: Sequence[Path | None],
    upright_size: tuple[int, int],
    sample_colours: Callable[[int], ColourSamples | None],
    record_note: NoteCallback,
) -> list[Camera] | None:
    """Return `cameras` for the upright images at `paths`, or None if they describe those already.

    The cameras may come from copies that were rotated beforehand. The image size shows that for
    transposed images, and `sample_colours(row)` for the others.
    """
    orientations = [read_orientation(path) for path in paths]
    rotated_paths = {
        row: path for row, path in enumerate(paths) if path and 1 < orientations[row] <= 8
    }
    if not rotated_paths:
        return None
    transposed_rows = [row for row in rotated_paths if orientations[row] > 4]
    if transposed_rows and not has_same_aspect_ratio(upright_size, upright_size[::-1]):
        intrinsics = cameras[transposed_rows[0]].intrinsics
        is_upright = not has_same_aspect_ratio((intrinsics.height, intrinsics.width), upright_size)
    else:
        errors = np.zeros(2)
        for row in list(rotated_paths)[:: len(rotated_paths) // _MAX_SAMPLED_FRAMES + 1]:
            if (samples := sample_colours(row)) is not None:
                errors += _measure_colour_errors(rotated_paths[row], samples)
        is_upright = bool(errors[0] < _UPRIGHT_ERROR_RATIO * errors[1])
    if is_upright:
        return None
    if mirrored_paths := [
        rotated_paths[row] for row in rotated_paths if orientations[row] in _MIRRORED_ORIENTATIONS
    ]:
        raise VideoLifterError(
            f"The EXIF orientation of {mirrored_paths[0]} mirrors it, and its pose describes the "
            "unmirrored pixels. Remove the orientation tags, or estimate the poses from copies "
            "with the orientation applied.",
            "invalid_poses",
        )
    record_note(
        Note(
            f"Rotated the poses of {len(rotated_paths)} images by their EXIF orientation.",
            "input_adjusted",
        )
    )
    return [
        rotate_camera(camera, _QUARTER_TURNS_BY_ORIENTATION.get(orientation, 0))
        for camera, orientation in zip(cameras, orientations, strict=True)
    ]


def rotate_camera(camera: Camera, quarter_turns: int) -> Camera:
    """Return `camera` for its image rotated clockwise by `quarter_turns` × 90°."""
    for _ in range(quarter_turns):
        unrotated = camera.intrinsics
        intrinsics = Intrinsics(
            unrotated.height,
            unrotated.width,
            unrotated.fy,
            unrotated.fx,
            unrotated.height - unrotated.cy,
            unrotated.cx,
            unrotated.k1,
            unrotated.k2,
        )
        pose = _CLOCKWISE_QUARTER_TURN @ camera.cam_from_world
        camera = replace(camera, intrinsics=intrinsics, cam_from_world=pose)
    return camera


def sample_stored_pixels(path: Path) -> ColourSamples:
    """Return a grid of samples of the image at `path`, ignoring its EXIF orientation."""
    grid = Intrinsics.centred(16, 16, 1).compute_pixel_centres().reshape(-1, 2) / 16
    return grid, _sample_image(_read_stored_pixels(path), grid)


def _read_stored_pixels(path: Path) -> np.ndarray:
    with open_image(path) as image:
        return np.asarray(image.convert("RGB"))


def _sample_image(pixels: np.ndarray, positions: np.ndarray) -> np.ndarray:
    columns, rows = (positions.clip(0, 1 - 1e-9) * pixels.shape[1::-1]).astype(int).T
    return pixels[rows, columns].astype(float)


def _measure_colour_errors(path: Path, samples: ColourSamples) -> list[float]:
    """Return the total colour error of `samples` in the upright and in the stored image."""
    positions, colours = samples
    images = read_image(path), _read_stored_pixels(path)
    return [np.abs(_sample_image(image, positions) - colours).sum() for image in images]
