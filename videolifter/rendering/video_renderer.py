"""Renders a scene along a trajectory, to a video or to a directory of images."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch

from videolifter.errors import VideoLifterError
from videolifter.formats.cameras.realestate import write_realestate
from videolifter.formats.video import write_video
from videolifter.geometry import Camera
from videolifter.progress import Event, Progress
from videolifter.rendering.cameras import create_render_cameras
from videolifter.rendering.options import RenderOptions
from videolifter.scene.result import TrackResult, require_scene
from videolifter.splatting import Gaussians, PackedScene, select_device
from videolifter.support.atomic_files import (
    create_output_directory,
    create_output_file,
    write_image,
)

_VIDEO_SUFFIXES = (".mp4", ".mov", ".mkv")
_MIN_SURFACE_ALPHA = 0.5
_DEPTH_SAMPLE_VIEWS = 8


class SceneRenderer:
    """Renders many pinhole views of one scene as NumPy images."""

    def __init__(self, gaussians: Gaussians, near_plane: float) -> None:
        self._scene = PackedScene(gaussians, near_plane)

    def render_colour(self, camera: Camera) -> np.ndarray:
        """Return an (H, W, 3) uint8 image."""
        channels = self._scene.render_camera(camera).colour.permute(2, 0, 1)
        channels = channels.mul_(255).add_(0.5).clamp_(0, 255)
        return cv2.merge(list(channels.byte().cpu().numpy()))

    def render_depth(self, camera: Camera) -> np.ndarray:
        """Return (H, W) float32 depth along the camera's axis, with 0 for empty pixels."""
        rendering = self._scene.render_camera(camera)
        return (
            torch.where(rendering.alpha > _MIN_SURFACE_ALPHA, rendering.surface_depth, 0)
            .cpu()
            .numpy()
        )


def film(
    result: TrackResult,
    output: str | os.PathLike[str],
    progress: Callable[[Event], None] | None = None,
    **options: Any,
) -> int:
    """Write a video, or a directory of images if `output` has no suffix. Return the frame count.

    `options` are the fields of `RenderOptions`.
    """
    render_options, output_path, scene = (
        RenderOptions(**options),
        Path(output).expanduser(),
        require_scene(result),
    )
    if output_path.suffix.lower() not in (*_VIDEO_SUFFIXES, "") and not output_path.is_dir():
        raise VideoLifterError(
            f"Cannot render to {output_path.name}. Use one of the suffixes "
            f"{', '.join(_VIDEO_SUFFIXES)} for a video, or no suffix for a directory of images.",
            "invalid_argument",
        )
    is_video = output_path.suffix.lower() in _VIDEO_SUFFIXES
    reporter, camera_file_path = (
        Progress(progress),
        _resolve_camera_file_path(render_options, output_path),
    )
    cameras = create_render_cameras(scene, render_options, is_video, reporter.record_note)
    with (
        create_output_file(output_path, render_options.overwrite)
        if is_video
        else create_output_directory(output_path) as temporary_path,
        create_output_file(camera_file_path, render_options.overwrite)
        if camera_file_path
        else nullcontext() as temporary_camera_file_path,
        reporter.time_stage("render", len(cameras)) as advance,
    ):
        if temporary_camera_file_path:
            write_realestate(temporary_camera_file_path, cameras)
        renderer = SceneRenderer(
            scene.gaussians.to(select_device(render_options.device)), scene.near_plane
        )
        render_frame: Callable[[Camera], np.ndarray] = renderer.render_colour
        if render_options.depth:
            render_frame = (
                _create_depth_visualiser(renderer, cameras) if is_video else renderer.render_depth
            )
        frames = _prefetch_frames(render_frame, cameras, advance)
        if is_video:
            intrinsics = cameras[0].intrinsics
            write_video(
                temporary_path, frames, (intrinsics.width, intrinsics.height), render_options.fps
            )
        else:
            for frame_index, pixels in enumerate(frames):
                file_name = f"frame_{frame_index:06d}.{'tiff' if render_options.depth else 'png'}"
                write_image(temporary_path / file_name, pixels, compress_level=1)
    return len(cameras)


def _resolve_camera_file_path(options: RenderOptions, output_path: Path) -> Path | None:
    if options.save_cameras is None:
        return None
    camera_file_path = Path(options.save_cameras).expanduser()
    if camera_file_path.resolve() == output_path.resolve():
        raise VideoLifterError(
            f"--save-cameras and --output are both {output_path}. Specify different paths.",
            "invalid_argument",
        )
    return camera_file_path


def _create_depth_visualiser(
    renderer: SceneRenderer, cameras: list[Camera]
) -> Callable[[Camera], np.ndarray]:
    """Return a renderer of red (near) to blue (far) depth, with one range to prevent flicker."""
    sample_cameras = cameras[:: -(-len(cameras) // _DEPTH_SAMPLE_VIEWS)]
    depths = np.concatenate(
        [renderer.render_depth(camera)[::4, ::4].ravel() for camera in sample_cameras]
    )
    log_near, log_far = (
        np.log(np.quantile(depths[depths > 0], [0.01, 0.98])) if depths.any() else (0, 1)
    )

    def render_depth_colours(camera: Camera) -> np.ndarray:
        depth = renderer.render_depth(camera)
        colour_map_position = (log_far - np.log(depth.clip(1e-9))) / max(log_far - log_near, 1e-6)
        colours = cv2.applyColorMap(
            (255 * colour_map_position.clip(0, 1)).astype(np.uint8), cv2.COLORMAP_TURBO
        )
        return colours[..., ::-1] * (depth > 0)[..., None]

    return render_depth_colours


def _prefetch_frames(
    render_frame: Callable[[Camera], np.ndarray],
    cameras: list[Camera],
    advance: Callable[[float], None],
) -> Iterator[np.ndarray]:
    """Yield the frames, rendering the next one while the caller encodes the current one."""
    with ThreadPoolExecutor(1) as executor:
        frame_future = executor.submit(render_frame, cameras[0])
        for camera in cameras[1:]:
            frame, frame_future = frame_future.result(), executor.submit(render_frame, camera)
            advance(1)
            yield frame
        yield frame_future.result()
