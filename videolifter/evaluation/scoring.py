"""Locates withheld frames in a scene, renders them, and computes their image metrics."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from videolifter.capture import Frame, FrameSource
from videolifter.config import Device
from videolifter.evaluation.figures import write_side_by_side_image
from videolifter.evaluation.metrics.image import (
    compute_psnr,
    compute_psnr_after_gains,
    compute_ssim,
)
from videolifter.evaluation.prerequisites import download_vgg_weights
from videolifter.evaluation.protocols import EvaluationProtocol
from videolifter.geometry import Camera, Rigid
from videolifter.pipeline.inputs.source_frames import apply_crop_box
from videolifter.progress import Progress
from videolifter.scene.result import Result


def score_frames(
    result: Result,
    withheld_frames: FrameSource,
    protocol: EvaluationProtocol,
    requested_device: Device,
    lpips: bool,
    output_directory: Path,
    progress: Progress,
    known_poses: Mapping[int, Rigid] | None = None,
) -> Iterator[tuple[Camera, dict[str, Any]]]:
    """Yield the camera and the scores of each of `withheld_frames` that is not fully masked.

    A frame's pose is that of its index in `known_poses`, or else is estimated from its pixels.
    Each frame is also written to `output_directory`, side by side with its rendering.
    """
    from videolifter.evaluation.localisation import FrameLocator  # torch is slow to import
    from videolifter.evaluation.metrics.perceptual import Lpips
    from videolifter.splatting import render_image, select_device

    device = select_device(requested_device, "native")
    gaussians = result.gaussians.to(device)
    training_cameras = result.get_cropped_reconstruction().cameras

    def get_known_camera(frame: Frame) -> Camera:
        intrinsics, pose = training_cameras[0].intrinsics, (known_poses or {})[frame.index]
        return Camera(intrinsics, pose, frame.index, frame.name, frame.timestamp)

    locate_frame: Callable[[Frame], Camera] = get_known_camera
    if known_poses is None:
        locate_frame = FrameLocator(gaussians, training_cameras, result.near_plane).locate_frame
    # Training excludes bars and blurred fill, so scoring does too.
    cropped_frames = apply_crop_box(withheld_frames, result.inputs[0])
    lpips_metric = Lpips(download_vgg_weights(), device) if lpips else None
    with progress.time_stage("score withheld frames", withheld_frames.count) as advance:
        for frame in cropped_frames.iter_frames():
            is_visible = None if frame.mask is None else frame.mask == 255
            if is_visible is not None and not is_visible.any():
                advance(1)
                continue
            camera = locate_frame(frame)
            image, target = render_image(gaussians, camera, result.near_plane), frame.pixels
            scored_pixels = image, target
            if is_visible is not None:
                scored_pixels = image[None, is_visible], target[None, is_visible]
                image, target = image * is_visible[..., None], target * is_visible[..., None]
            frame_scores = {
                "index": frame.index,
                "name": frame.name,
                "psnr": compute_psnr(*scored_pixels),
                "psnr_after_gains": compute_psnr_after_gains(*scored_pixels),
                "ssim": compute_ssim(image, target, protocol.pads_ssim),
            }
            if lpips_metric:
                frame_scores["lpips"] = lpips_metric(image, target, protocol.centres_lpips)
            write_side_by_side_image(
                output_directory / f"withheld_{frame.index:06d}.jpg", target, image
            )
            advance(1)
            yield camera, frame_scores
