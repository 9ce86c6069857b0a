"""The camera of each rendered frame, from a generated trajectory or from a camera file."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from videolifter.capture.core.frame_source import compute_reduced_size
from videolifter.errors import VideoLifterError
from videolifter.formats.cameras.camera_file import read_camera_file
from videolifter.formats.cameras.realestate import is_realestate
from videolifter.geometry import Camera, Intrinsics, Rigid
from videolifter.progress import Note, NoteCallback
from videolifter.rendering.options import RenderOptions
from videolifter.rendering.trajectories import (
    create_capture_trajectory,
    create_keyframe_trajectory,
    create_orbit_trajectory,
)
from videolifter.scene.orientation import find_subject
from videolifter.scene.reconstruction import SparseReconstruction
from videolifter.scene.result import TrackResult

_MAX_DEFAULT_SIZE_PIXELS = 1280
_MAX_RELATIVE_START_DISTANCE = 0.5  # as a fraction of the viewing distance


def create_render_cameras(
    result: TrackResult, options: RenderOptions, needs_even_size: bool, on_note: NoteCallback
) -> list[Camera]:
    """Return pinhole cameras of one size, with the video's timestamps.

    `needs_even_size` rounds the width and the height up to even numbers.
    """
    reconstruction, camera_file_path = (
        result.get_cropped_reconstruction(),
        Path(options.path).expanduser(),
    )
    input_intrinsics = reconstruction.cameras[0].intrinsics
    resize_intrinsics: Callable[[Intrinsics, int, int], Intrinsics] = _fit_intrinsics
    if options.path in ("capture", "orbit"):
        cameras = [
            Camera(input_intrinsics, pose)
            for pose in _create_trajectory(reconstruction, result.input_boundaries, options)
        ]
    else:
        cameras = _align_cameras(
            read_camera_file(camera_file_path, input_intrinsics), reconstruction, options, on_note
        )
        # The frames then match the ray maps that video models compute from the same file.
        resize_intrinsics = (
            Intrinsics.resize_to_fill if is_realestate(camera_file_path) else _fit_intrinsics
        )
        if options.seconds:
            poses = create_keyframe_trajectory(
                [camera.cam_from_world for camera in cameras], options.fps, options.seconds
            )
            cameras = [Camera(cameras[0].intrinsics, pose) for pose in poses]
    first_intrinsics = cameras[0].intrinsics
    width, height = options.size or compute_reduced_size(
        (first_intrinsics.width, first_intrinsics.height), _MAX_DEFAULT_SIZE_PIXELS
    )
    if needs_even_size:  # for H.264's 4:2:0 chroma subsampling
        width, height = width + width % 2, height + height % 2
    return [
        Camera(
            resize_intrinsics(camera.intrinsics, width, height),
            camera.cam_from_world,
            frame_index,
            timestamp=frame_index / options.fps,
        )
        for frame_index, camera in enumerate(cameras)
    ]


def _create_trajectory(
    reconstruction: SparseReconstruction, input_boundaries: list[int], options: RenderOptions
) -> list[Rigid]:
    if options.path_start is not None or options.path_scale is not None:
        raise VideoLifterError(
            "--path-start and --path-scale apply only to a camera file. Specify --path FILE.",
            "invalid_argument",
        )
    if options.path == "orbit":
        return create_orbit_trajectory(reconstruction, options.fps, options.seconds)
    return create_capture_trajectory(reconstruction, options.fps, options.seconds, input_boundaries)


def _align_cameras(
    cameras: list[Camera],
    reconstruction: SparseReconstruction,
    options: RenderOptions,
    on_note: NoteCallback,
) -> list[Camera]:
    start_pose = cameras[0].cam_from_world
    if options.path_start is not None:
        start_pose = reconstruction.get_camera(options.path_start).cam_from_world
    elif not _is_near_input_cameras(cameras[0], reconstruction):
        on_note(
            Note(
                "The camera file starts far from the input path. If it is from another clip, pass "
                f"--path-start {reconstruction.cameras[0].index} to start it at that frame.",
                "camera_path_distant",
            )
        )
    translation_scale = 1.0 if options.path_scale is None else options.path_scale
    world_from_first = cameras[0].cam_from_world.compute_inverse()
    relative_poses = (camera.cam_from_world @ world_from_first for camera in cameras)
    return [
        replace(
            camera,
            cam_from_world=Rigid(
                relative_pose.rotation, translation_scale * relative_pose.translation
            )
            @ start_pose,
        )
        for camera, relative_pose in zip(cameras, relative_poses, strict=True)
    ]


def _is_near_input_cameras(camera: Camera, reconstruction: SparseReconstruction) -> bool:
    distances = np.linalg.norm(
        [input_camera.centre for input_camera in reconstruction.cameras] - camera.centre, axis=1
    )
    return bool(distances.min() < _MAX_RELATIVE_START_DISTANCE * find_subject(reconstruction)[1])


def _fit_intrinsics(intrinsics: Intrinsics, width: int, height: int) -> Intrinsics:
    """Return a pinhole of `width` x `height` pixels that contains the view of `intrinsics`."""
    scale = min(width / intrinsics.width, height / intrinsics.height)
    cx = (intrinsics.cx - intrinsics.width / 2) * scale
    cy = (intrinsics.cy - intrinsics.height / 2) * scale
    return Intrinsics(
        width, height, intrinsics.fx * scale, intrinsics.fy * scale, width / 2 + cx, height / 2 + cy
    )
