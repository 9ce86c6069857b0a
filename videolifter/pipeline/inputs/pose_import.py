"""Pairs imported cameras with the frames of an input."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path

import numpy as np

from videolifter.capture import FrameSource
from videolifter.capture.core.frame_listing import FrameListing, list_frames
from videolifter.capture.core.frame_source import has_same_aspect_ratio
from videolifter.capture.pairing.rule import pair_entries
from videolifter.errors import VideoLifterError
from videolifter.formats.cameras.colmap import ColmapModel, read_model
from videolifter.formats.cameras.discovery import (
    find_result_directory,
    locate_cameras,
)
from videolifter.formats.cameras.exif_poses import (
    ColourSamples,
    get_stored_size,
    orient_cameras,
    sample_stored_pixels,
)
from videolifter.formats.cameras.transforms_json import (
    read_transforms,
    read_transforms_masks,
    resolve_entry_path,
)
from videolifter.geometry import Camera, Intrinsics
from videolifter.pipeline.inputs.result_poses import select_input_cameras
from videolifter.progress import Note, NoteCallback, ignore_event

_MAX_RELATIVE_FOCAL_RANGE = 0.1


def read_poses(
    path: Path,
    frame_source: FrameSource,
    record_note: NoteCallback,
    source: Path | None = None,
    numbered_from: int | None = None,
) -> list[Camera]:
    """Return a camera for each frame that `path` covers, with shared intrinsics in input pixels.

    `source` is the path of `frame_source`, which identifies it among a result's inputs.
    """
    listing = list_frames(frame_source)
    cameras, dropped_terms = pair_cameras(
        path, listing, frame_source.size, record_note, source, numbered_from
    )
    if len(cameras) < 2:
        raise VideoLifterError(
            f"{path} has a pose for only {len(cameras)} of the frames. At least 2 are required, "
            f"each named like its frame ({listing.frames[0].name} onwards).",
            "pairing_failed",
        )
    intrinsics = _compute_shared_intrinsics(
        [camera.intrinsics for camera in cameras], frame_source.size, path
    )
    if dropped_terms:
        terms = ", ".join(sorted(dropped_terms))
        record_note(
            Note(
                f"Ignoring the distortion terms {terms}: only k1 and k2 are modelled.",
                "distortion_dropped",
            )
        )
    return [replace(camera, intrinsics=intrinsics) for camera in cameras]


def read_mask_paths(
    path: Path, listing: FrameListing, numbered_from: int | None = None
) -> dict[str, Path]:
    """Return the `mask_path` of a transforms.json by frame name, or {} if it has none."""
    path = locate_cameras(path)
    if not path.is_file() or not any(mask_paths := read_transforms_masks(path)):
        return {}
    cameras = read_transforms(path, (2, 2))[0]
    rows = _pair_by_name(path, cameras, listing, numbered_from)
    return {
        listing.frames[i].name: mask_path
        for i, row in rows.items()
        if (mask_path := mask_paths[row])
    }


def pair_cameras(
    path: Path,
    listing: FrameListing,
    size: tuple[int, int],
    record_note: NoteCallback,
    source: Path | None = None,
    numbered_from: int | None = None,
) -> tuple[list[Camera], set[str]]:
    """Return the cameras of `path` for the upright frames, and the dropped distortion terms.

    Each camera has the index, name and timestamp of its frame, and they are in time order.
    """
    return _read_upright_cameras(path, listing, size, record_note, source, numbered_from)[:2]


def uses_stored_orientation(
    path: Path, listing: FrameListing, size: tuple[int, int], numbered_from: int | None
) -> bool:
    """Return whether the cameras of `path` ignore the frames' EXIF orientation."""
    return _read_upright_cameras(path, listing, size, ignore_event, None, numbered_from)[2]


def _read_upright_cameras(
    path: Path,
    listing: FrameListing,
    size: tuple[int, int],
    record_note: NoteCallback,
    source: Path | None,
    numbered_from: int | None,
) -> tuple[list[Camera], set[str], bool]:
    """Return the result of `pair_cameras`, and whether the cameras were rotated."""
    path = locate_cameras(path)
    sample_colours: Callable[[int], ColourSamples | None]
    if path.is_file():
        cameras, dropped_terms = read_transforms(
            path, get_stored_size(listing.frames[0].path, size)
        )
        sample_colours = partial(_sample_referenced_image, path, cameras)
    else:
        model = read_model(path)
        cameras, dropped_terms = model.cameras, model.dropped_terms
        sample_colours = partial(_sample_point_colours, model)
    if result_directory := find_result_directory(path):
        cameras, rows = select_input_cameras(result_directory, cameras, listing, size, source)
        rows = rows or _pair_by_name(path, cameras, listing, numbered_from, record_note)
    else:
        rows = _pair_by_name(path, cameras, listing, numbered_from, record_note)
    frames = [listing.frames[position] for position in sorted(rows)]
    camera_rows = [rows[position] for position in sorted(rows)]
    cameras = [cameras[row] for row in camera_rows]
    rotated_cameras = None
    if not result_directory:  # a result's cameras describe the upright frames
        paths = [frame.path for frame in frames]
        rotated_cameras = orient_cameras(
            cameras, paths, size, lambda row: sample_colours(camera_rows[row]), record_note
        )
    cameras = [
        replace(camera, index=frame.index, name=frame.name, timestamp=frame.timestamp)
        for camera, frame in zip(rotated_cameras or cameras, frames, strict=True)
    ]
    return cameras, dropped_terms, rotated_cameras is not None


def _pair_by_name(
    path: Path,
    cameras: list[Camera],
    listing: FrameListing,
    numbered_from: int | None,
    record_note: NoteCallback | None = None,
) -> dict[int, int]:
    if not cameras:
        raise VideoLifterError(
            f"{path} contains no poses. Specify a file or model with posed images.", "invalid_poses"
        )
    names = [camera.name for camera in cameras]
    description = f"the poses of {path}"
    return pair_entries(
        listing,
        description,
        len(names),
        names=names,
        numbered_from=numbered_from,
        record_note=record_note,
    ).rows


def _sample_point_colours(model: ColmapModel, row: int) -> ColourSamples:
    intrinsics, observations = model.cameras[row].intrinsics, model.observations[row]
    return observations.pixels / (intrinsics.width, intrinsics.height), model.colours[
        observations.point_ids
    ]


def _sample_referenced_image(path: Path, cameras: list[Camera], row: int) -> ColourSamples | None:
    image_path = resolve_entry_path(path, cameras[row].name)
    return sample_stored_pixels(image_path) if image_path.is_file() else None


def _compute_shared_intrinsics(
    all_intrinsics: list[Intrinsics], size: tuple[int, int], path: Path
) -> Intrinsics:
    """Return the median of `all_intrinsics` at `size`: COLMAP by default has one per image."""
    for intrinsics in all_intrinsics:
        if not (np.isfinite(astuple(intrinsics)).all() and min(astuple(intrinsics)[:4]) > 0):
            raise VideoLifterError(
                f"{path} has invalid intrinsics, {intrinsics}. Check the file.", "invalid_poses"
            )
        if not has_same_aspect_ratio((intrinsics.width, intrinsics.height), size):
            raise VideoLifterError(
                f"{path} describes {intrinsics.width}x{intrinsics.height} images, but the frames "
                f"are {size[0]}x{size[1]}. Use the frames that the poses describe.",
                "size_mismatch",
            )
    resized_intrinsics = [intrinsics.resized(*size) for intrinsics in all_intrinsics]
    parameter_names = ("fx", "fy", "cx", "cy", "k1", "k2")
    median_parameters = {
        name: np.median([getattr(intrinsics, name) for intrinsics in resized_intrinsics]).item()
        for name in parameter_names
    }
    if (
        np.ptp(np.percentile([intrinsics.fx for intrinsics in resized_intrinsics], [5, 95]))
        > _MAX_RELATIVE_FOCAL_RANGE * median_parameters["fx"]
    ):
        raise VideoLifterError(
            f"The focal length changes between the images of {path}, but all frames must share "
            "their intrinsics. Estimate the poses with a single camera, or omit them.",
            "invalid_poses",
        )
    return replace(resized_intrinsics[0], **median_parameters)
