"""Writes a result's frames and cameras as a data set for other trainers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

import cv2
import numpy as np

from videolifter.capture import Frame, FrameSource, compute_reduced_size
from videolifter.capture.masks.inpainting import inpaint_hidden_pixels
from videolifter.exporting.options import ExportOptions
from videolifter.formats.cameras.colmap import write_model
from videolifter.formats.cameras.transforms_json import write_transforms
from videolifter.formats.result_directory import MODEL_DIRECTORY
from videolifter.formats.splats.ply import write_points
from videolifter.geometry import Intrinsics, format_frame_name
from videolifter.geometry.undistortion import UndistortionMap
from videolifter.pipeline.inputs.source_frames import iter_cropped_frames, reopen_inputs
from videolifter.progress import Progress
from videolifter.scene.frame_selection import select_frames
from videolifter.scene.inputs import ResultInput
from videolifter.scene.reconstruction import Observations, SparseReconstruction
from videolifter.scene.result import TrackResult
from videolifter.support.atomic_files import write_image

_IMAGE_DIRECTORY, _MASK_DIRECTORY, _POINTS_FILE = "images", "masks", "sparse_pc.ply"


def write_colmap_data_set(
    directory: Path, result: TrackResult, options: ExportOptions, progress: Progress
) -> None:
    reconstruction, rows = _write_frames(directory, result, options, progress)
    input_boundaries = set(np.searchsorted(rows, result.input_boundaries).tolist()) - {0, len(rows)}
    write_model(directory / MODEL_DIRECTORY, reconstruction, sorted(input_boundaries))


def write_nerfstudio_data_set(
    directory: Path, result: TrackResult, options: ExportOptions, progress: Progress
) -> None:
    reconstruction, _ = _write_frames(directory, result, options, progress)
    write_points(directory / _POINTS_FILE, reconstruction.points, reconstruction.colours)
    mask_paths = (
        [_get_mask_path(camera.name) for camera in reconstruction.cameras]
        if _has_masks(result)
        else []
    )
    write_transforms(
        directory / "transforms.json",
        reconstruction.cameras,
        _IMAGE_DIRECTORY,
        _POINTS_FILE,
        mask_paths,
    )


def _has_masks(result: TrackResult) -> bool:
    """Return whether any input has masks. Nerfstudio needs a mask for every frame or for none."""
    return any(record.config.get("masks") for record in result.inputs)


def _write_frames(
    directory: Path, result: TrackResult, options: ExportOptions, progress: Progress
) -> tuple[SparseReconstruction, list[int]]:
    """Write the selected frames, undistorted because many trainers read only centred pinholes.

    Return their reconstruction, and their rows in `result.cameras`.
    """
    frame_sources = reopen_inputs(
        result, options.input or (), progress.record_note, options.masks or ()
    )
    has_masks, reconstruction = _has_masks(result), result.get_cropped_reconstruction()
    selected_rows = list(range(len(reconstruction.cameras)))
    if options.max_frames:
        selected_rows = select_frames(reconstruction, options.max_frames)
    cameras, observations, used_names = [], [], set()
    with progress.time_stage("write frames", len(selected_rows)) as advance:
        for input_record, frame_source in zip(result.inputs, frame_sources, strict=True):
            for row, pinhole, frame in _undistort_frames(
                result, input_record, frame_source, set(selected_rows), options
            ):
                camera = reconstruction.cameras[row]
                frame_observations = reconstruction.observations[row]
                suffix = ".jpg" if frame.alpha is None else ".png"
                image_name = PurePosixPath(camera.name).with_suffix(suffix).as_posix()
                if image_name.lower() in used_names:  # a name collision, as of a.png and a.jpg
                    frame_stem = PurePosixPath(format_frame_name(camera.index)).stem
                    image_name = f"{image_name}.{frame_stem}{suffix}"
                used_names.add(image_name.lower())
                _write_frame(directory / _IMAGE_DIRECTORY / image_name, frame)
                if has_masks:
                    _write_mask(directory / _get_mask_path(image_name), frame)
                cameras.append(replace(camera, intrinsics=pinhole, name=image_name))
                rays = camera.intrinsics.compute_rays(frame_observations.pixels)
                observations.append(
                    Observations(frame_observations.point_ids, pinhole.project(rays))
                )
                advance(1)
    points, colours = reconstruction.points, reconstruction.colours
    sharpness = reconstruction.sharpness[selected_rows]
    return SparseReconstruction(
        cameras, observations, sharpness, points, colours, []
    ), selected_rows


def _get_mask_path(image_name: str) -> str:
    """Return COLMAP's mask path for `image_name`, relative to the data set's directory."""
    return f"{_MASK_DIRECTORY}/{image_name}.png"


def _write_frame(path: Path, frame: Frame) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if frame.alpha is None:
        write_image(path, frame.pixels, quality=95, subsampling=0)
    else:
        premultiplied_rgba = np.dstack(
            [np.minimum(frame.pixels, frame.alpha[..., None]), frame.alpha]
        )
        write_image(path, cv2.cvtColor(premultiplied_rgba, cv2.COLOR_mRGBA2RGBA))


def _write_mask(path: Path, frame: Frame) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    mask = np.full(frame.pixels.shape[:2], 255, np.uint8) if frame.mask is None else frame.mask
    write_image(path, mask)


def _undistort_frames(
    result: TrackResult,
    input_record: ResultInput,
    frame_source: FrameSource,
    selected_rows: set[int],
    options: ExportOptions,
) -> Iterator[tuple[int, Intrinsics, Frame]]:
    """Yield the undistorted frames of `selected_rows`. Masks are 0 or 255; masked pixels are 0."""
    output_size = compute_reduced_size(input_record.picture[2:], options.max_size or np.inf)
    intrinsics = input_record.cropped_intrinsics.resized(*output_size)
    pinhole = _compute_inscribed_pinhole(intrinsics)
    undistort_image = UndistortionMap(intrinsics, pinhole).undistort_image
    for row, frame in iter_cropped_frames(
        result, input_record, frame_source, selected_rows, output_size
    ):
        pixels, mask = undistort_image(inpaint_hidden_pixels(frame), cv2.INTER_CUBIC), None
        if frame.mask is not None:
            mask = 255 * (undistort_image(frame.mask, cv2.INTER_LINEAR) == 255).astype(np.uint8)
            pixels = pixels & mask[..., None]
        alpha = None if frame.alpha is None else undistort_image(frame.alpha, cv2.INTER_CUBIC)
        yield row, pinhole, replace(frame, pixels=pixels, alpha=alpha, mask=mask)


def _compute_inscribed_pinhole(intrinsics: Intrinsics) -> Intrinsics:
    """Return the widest centred pinhole of the same size that has no pixel outside the image."""
    half_size = np.array([intrinsics.width, intrinsics.height]) / 2
    if not (intrinsics.k1 or intrinsics.k2) and np.allclose(
        half_size, (intrinsics.cx, intrinsics.cy)
    ):
        return intrinsics
    pixel_grid = np.stack(np.meshgrid(*np.linspace((0, 0), 2 * half_size, 65).T), -1)
    pinhole_offsets = intrinsics.compute_rays(pixel_grid)[..., :2] * (intrinsics.fx, intrinsics.fy)
    x, y = np.abs(pinhole_offsets).transpose(2, 0, 1)
    focal_scale = float((half_size / (x[:, [0, -1]].min(), y[[0, -1]].min())).max())
    return Intrinsics(
        intrinsics.width,
        intrinsics.height,
        focal_scale * intrinsics.fx,
        focal_scale * intrinsics.fy,
        *half_size.tolist(),
    )
