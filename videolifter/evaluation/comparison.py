"""Scores a video's cameras, or a saved path, against a reference path."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, get_args

from videolifter.api import track
from videolifter.capture import FrameInput, FrameSource, open_frame_source
from videolifter.capture.bars import CroppedFrameSource, detect_crop_box
from videolifter.capture.core.frame_listing import FrameListing, list_frames
from videolifter.capture.images.reader import is_image, read_image
from videolifter.capture.pairing.rule import PairingMethod
from videolifter.config import Config
from videolifter.errors import VideoLifterError
from videolifter.evaluation.metrics.trajectory import (
    MIN_POSE_COUNT,
    align_poses,
    compute_camera_control_errors,
    compute_trajectory_errors,
    has_translation,
)
from videolifter.evaluation.pairing import Trajectory, list_pose_pairs, pair_trajectories
from videolifter.formats.cameras.exif_poses import read_orientation
from videolifter.formats.report import REPORT_FILE
from videolifter.geometry import Rigid
from videolifter.geometry.field_of_view import convert_fov_to_focal
from videolifter.motion.rotation_only import estimate_rotations, has_dominant_foreground_motion
from videolifter.pipeline.inputs.pose_import import pair_cameras
from videolifter.progress import Event, Note, NoteCallback, Progress, serialise_notes
from videolifter.scene.result import TrackResult
from videolifter.support.optional_dependencies import require_packages

_POSE_SUFFIXES = (".tum", ".txt", ".csv", ".tsv", ".kitti", ".json", ".npy")
_MODEL_ENTRY_NAMES = ("images.bin", "images.txt", "0", "sparse", "transforms.json")
_MAX_SCALE_RATIO = 1.25


@dataclass(frozen=True)
class Comparison:
    """Lengths are in the reference's unit. A metric that the paths do not define is None."""

    rot_err: float
    """CameraCtrl's: radians, summed over all frames that the reference has."""
    rot_err_mean_degrees: float
    trans_err: float | None
    """CameraCtrl's: distances, summed, after scaling by the first step."""
    trans_err_squared: float | None
    trans_err_normalised: float | None
    """Distances, summed, after scaling each path so that its furthest camera is at 1."""
    first_step_scale: float | None
    whole_path_scale: float | None
    ate: float | None
    ate_percent: float | None
    rpe_translation: float | None
    rpe_degrees: float
    poses_compared: int
    frames: int
    frames_not_posed: int
    reference_poses: int
    paired_by: PairingMethod
    rotation_only: bool
    """Whether the frames have no parallax, so that the camera's position is assumed constant."""
    notes: list[str]
    coded_notes: list[dict[str, str]]

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def format_summary(self) -> str:
        def format_value(value: float | None) -> str:
            return "undefined" if value is None else f"{value:.4g}"

        percentage = "" if self.ate_percent is None else f" ({self.ate_percent:.2g}% of the radius)"
        lines = [
            f"Compared {self.poses_compared} of {self.frames} frames, paired by {self.paired_by} "
            f"with the reference's {self.reference_poses}; {self.frames_not_posed} have no pose.",
            f"RotErr    {format_value(self.rot_err)} rad in all, "
            f"{format_value(self.rot_err_mean_degrees)}° a frame",
            f"TransErr  {format_value(self.trans_err)} in all, "
            f"{format_value(self.trans_err_normalised)} with both paths normalised",
            f"ATE       {format_value(self.ate)}{percentage}",
            f"RPE       {format_value(self.rpe_translation)} and "
            f"{format_value(self.rpe_degrees)}° a step",
        ]
        return "\n".join(lines + ["The poses are rotations only."] * self.rotation_only)


def compare(
    estimate: FrameInput | TrackResult,
    reference: str | os.PathLike[str] | TrackResult,
    progress: Callable[[Event], None] | None = None,
    *,
    pair_by: PairingMethod | None = None,
    focal: float | None = None,
    fov: float | None = None,
    numbered_from: int | None = None,
) -> Comparison:
    """Return CameraCtrl's rotation and translation errors, with ATE and RPE.

    `estimate` and `reference` are each a result or its directory, a TUM, KITTI or RealEstate10K
    file, a COLMAP model or a transforms.json. `estimate` may also be any input of `track`, with
    its `focal` or `fov`.
    Without `pair_by`, frames are paired only where that is unambiguous.
    """
    require_packages("evaluation", "Comparing paths", "evo")
    if pair_by not in (None, *get_args(PairingMethod)):
        raise VideoLifterError(
            f"pair_by must be name, time or order, not {pair_by!r}.", "invalid_argument"
        )
    config, reporter = Config(focal=focal, fov=fov, numbered_from=numbered_from), Progress(progress)
    reference_trajectory = _load_trajectory(reference, reporter)
    rotation_only, frame_source = False, None
    if isinstance(estimate, TrackResult) or _is_pose_source(estimate):
        estimated_trajectory = _load_trajectory(estimate, reporter)
    else:
        frame_source = open_frame_source(estimate, reporter.record_note)
        estimated_trajectory = Trajectory.from_listing(list_frames(frame_source), {}, ())
    if (
        estimated_trajectory.listing
        and reference_trajectory.names
        and not reference_trajectory.listing
    ):
        oriented_trajectory = _read_oriented_reference(
            reference, estimated_trajectory.listing, numbered_from, reporter.record_note
        )
        reference_trajectory = oriented_trajectory or reference_trajectory
    # Pairing runs first, so that a pairing error is raised before tracking.
    pairing = pair_trajectories(
        estimated_trajectory, reference_trajectory, pair_by, numbered_from, reporter.record_note
    )
    if frame_source and (listing := estimated_trajectory.listing):
        poses, rotation_only = _estimate_poses(frame_source, config, reporter)
        unposed_indices = set(listing.selected_indices) - poses.keys()
        estimated_trajectory = Trajectory.from_listing(listing, poses, unposed_indices)

    pose_pairs = list_pose_pairs(estimated_trajectory, reference_trajectory, pairing)
    posed_count = sum(actual is not None for actual, _ in pose_pairs)
    if posed_count < MIN_POSE_COUNT:
        raise VideoLifterError(
            f"Only {posed_count} frames have a pose in both paths, and a comparison needs "
            f"{MIN_POSE_COUNT}. Check that the reference belongs to these frames.",
            "pairing_failed",
        )
    if posed_count < len(pose_pairs):
        reporter.record_note(
            Note(
                f"{len(pose_pairs) - posed_count} of the reference's {len(pose_pairs)} frames "
                "lack a pose in the estimate. Each counts with the error of an interpolated pose, "
                "and at least with the largest error of a posed frame.",
                "frames_not_posed",
            )
        )
    unposed_count = len(estimated_trajectory.unposed_rows)
    return Comparison(
        **_compute_scores(
            pose_pairs, estimated_trajectory.listing is not None, reporter.record_note
        ),
        frames=sum(map(bool, estimated_trajectory.cam_from_world)) + unposed_count,
        frames_not_posed=unposed_count,
        reference_poses=len(reference_trajectory),
        paired_by=pairing.method,
        rotation_only=rotation_only,
        **serialise_notes(reporter.notes),
    )


def _read_oriented_reference(
    reference: Any, listing: FrameListing, numbered_from: int | None, on_note: NoteCallback
) -> Trajectory | None:
    """Return the reference for the upright frames, or None if no image has an EXIF rotation."""
    image_path = next(
        (frame.path for frame in listing.frames if frame.path and read_orientation(frame.path) > 1),
        None,
    )
    if image_path is None:
        return None
    image_size = read_image(image_path).shape[1::-1]
    cameras, _ = pair_cameras(
        Path(reference).expanduser(), listing, image_size, on_note, None, numbered_from
    )
    return Trajectory.from_listing(
        listing, {camera.index: camera.cam_from_world for camera in cameras}, ()
    )


def _is_pose_source(source: object) -> bool:
    if not isinstance(source, str | os.PathLike):
        return False
    path = Path(source).expanduser()
    if path.is_dir():
        has_model = any((path / name).exists() for name in _MODEL_ENTRY_NAMES)
        return (path / REPORT_FILE).is_file() or (
            has_model and not any(map(is_image, path.iterdir()))
        )
    return path.suffix.lower() in _POSE_SUFFIXES


def _load_trajectory(source: Any, reporter: Progress) -> Trajectory:
    if isinstance(source, TrackResult):
        return Trajectory.from_result(source)
    trajectory = Trajectory.from_file(Path(source).expanduser(), reporter.forward_event)
    if len(trajectory) < MIN_POSE_COUNT:
        raise VideoLifterError(
            f"{source} contains {len(trajectory)} poses, and a comparison needs {MIN_POSE_COUNT}.",
            "invalid_poses",
        )
    return trajectory


def _estimate_poses(
    frame_source: FrameSource, config: Config, reporter: Progress
) -> tuple[dict[int, Rigid], bool]:
    """Return `cam_from_world` by frame index, and whether the poses are rotations only."""
    crop_box = detect_crop_box(frame_source)
    cropped_source = CroppedFrameSource(frame_source, crop_box) if crop_box else frame_source
    if has_dominant_foreground_motion(cropped_source) and (
        poses := _estimate_rotation_only_poses(cropped_source, config, reporter)
    ):
        return poses, True
    try:
        result = track(frame_source, reporter.forward_event, focal=config.focal, fov=config.fov)
    except VideoLifterError:
        if poses := _estimate_rotation_only_poses(cropped_source, config, reporter):
            return poses, True
        raise
    reporter.restore_notes(result.typed_report.notes or [])
    return {camera.index: camera.cam_from_world for camera in result.cameras}, False


def _estimate_rotation_only_poses(
    cropped_source: FrameSource, config: Config, reporter: Progress
) -> dict[int, Rigid]:
    focal = config.focal and config.focal / max(cropped_source.size)
    focal = focal or (config.fov and convert_fov_to_focal(math.radians(config.fov), 1))
    with reporter.time_stage("measure rotation"):
        poses = estimate_rotations(cropped_source, focal)
    if len(poses) < MIN_POSE_COUNT:
        return {}
    reporter.record_note(
        Note(
            "The background has too little parallax to track, so the camera's position is assumed "
            "constant, and only its rotation is measured.",
            "rotation_only",
        )
    )
    return poses


def _compute_scores(
    pose_pairs: list[tuple[Rigid | None, Rigid]], lists_unposed_frames: bool, on_note: NoteCallback
) -> dict[str, Any]:
    scores = compute_camera_control_errors(*zip(*pose_pairs, strict=True))
    posed_pairs = [(actual, expected) for actual, expected in pose_pairs if actual]
    # A pose file may cover a subrange. ATE and RPE are means, so they remain valid.
    trajectories = align_poses(
        *zip(*(pose_pairs if lists_unposed_frames else posed_pairs), strict=True)
    )
    scores |= compute_trajectory_errors(trajectories, unit_norm=False)
    estimate, reference = zip(*posed_pairs, strict=True)
    scale_ratio = scores["first_step_scale"] / scores["whole_path_scale"]
    if not has_translation(reference):
        scores["ate_percent"] = math.nan
        if has_translation(estimate):
            scores["ate"] = scores["rpe_translation"] = math.nan
            on_note(
                Note(
                    "The estimate translates, but the reference does not and so defines no "
                    "scale. Position errors are undefined.",
                    "measurement_unreliable",
                )
            )
    elif max(scale_ratio, 1 / scale_ratio) > _MAX_SCALE_RATIO:
        on_note(
            Note(
                f"The first step gives {scale_ratio:.2g} times the scale that the whole path "
                "gives, which inflates TransErr. The normalised error and ATE do not depend on "
                "that step.",
                "measurement_unreliable",
            )
        )
    return {name: None if math.isnan(value) else value for name, value in scores.items()}
