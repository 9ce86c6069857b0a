"""The state of one evaluation: its frame split, its reference and its output directory."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from videolifter.api import lift
from videolifter.capture import Frame, open_frame_source
from videolifter.capture.core.frame_listing import list_frames
from videolifter.capture.core.frame_source import TimeRange
from videolifter.capture.frame_subset import FrameSubset
from videolifter.errors import VideoLifterError
from videolifter.evaluation.datasets.clips import Clip
from videolifter.evaluation.figures import plot_trajectory
from videolifter.evaluation.metrics.trajectory import (
    MIN_POSE_COUNT,
    align_trajectories,
    compute_trajectory_errors,
)
from videolifter.evaluation.pose_transfer import PoseTransfer
from videolifter.evaluation.prerequisites import check_settings, get_custom_prior
from videolifter.evaluation.protocols import EvaluationProtocol
from videolifter.evaluation.reference_training import UprightFrameSubset, write_temporary_model
from videolifter.evaluation.references import has_intrinsics, read_reference
from videolifter.evaluation.scoring import score_frames
from videolifter.evaluation.splitting import split_frames
from videolifter.evaluation.tables import format_protocol
from videolifter.formats.cameras.tum import write_tum
from videolifter.formats.report import read_report
from videolifter.formats.result_directory import ReplacePolicy, check_destination, write_directory
from videolifter.geometry import Camera, Rigid
from videolifter.pipeline.inputs.input_files import record_input_files
from videolifter.pipeline.inputs.masking import apply_masks
from videolifter.pipeline.inputs.pose_import import read_poses
from videolifter.pipeline.reruns import Invocation, describe_invocation
from videolifter.pipeline.resume import digest_pixels, digest_prior
from videolifter.pipeline.storage import RESULT_FILES, load
from videolifter.progress import Event, Note, Progress, read_notes, read_warnings, serialise_notes
from videolifter.scene.privacy import redact_report, redact_settings
from videolifter.scene.result import Result, TrackResult
from videolifter.support.digests import digest_code

SCENE_DIRECTORY, SCORES_DIRECTORY = "scene", "scores"
"""The subdirectories of an evaluation's output directory."""
_TRAJECTORY_PLOT_FILE, _WITHHELD_POSES_FILE = "trajectory.png", "withheld.tum"


class Trial:
    """One evaluation of `clip`. Construction splits it, and validates reference and `directory`."""

    def __init__(
        self,
        clip: Clip,
        protocol: EvaluationProtocol,
        directory: Path,
        settings: Mapping[str, Any],
        callback: Callable[[Event], None] | None,
        replace_policy: ReplacePolicy = "unmodified",
    ) -> None:
        self.clip, self.protocol, self.directory = clip, protocol, directory
        self._settings, self._config = dict(settings), check_settings(settings, protocol)
        self._progress = Progress(callback)
        self._replace_policy = replace_policy
        check_destination(directory / SCENE_DIRECTORY, RESULT_FILES, replace_policy)
        check_destination(
            directory / SCORES_DIRECTORY, self._list_stored_score_files(), replace_policy
        )
        self._frame_source = open_frame_source(
            clip.source, self._progress.record_note, self._config.start, self._config.end
        )
        self._frame_size = protocol.get_frame_size(self._frame_source.size)
        time_range = TimeRange.from_bounds(self._config.start, self._config.end)
        self._reference_cameras = self._read_reference_cameras()
        self._reference = self._read_reference()
        # 3DGS reads only the images that its COLMAP model lists.
        has_model = isinstance(clip.reference, Path) and has_intrinsics(clip.reference)
        eligible_indices = self._reference if protocol.splits_by_name and has_model else None
        self._training_frames, self._withheld_frames = split_frames(
            self._frame_source, clip, protocol, time_range, self._progress, eligible_indices
        )
        self._check_reference_coverage()
        # `lift` detects that the masks are applied already.
        self._frame_source = apply_masks(
            self._frame_source, self._config, self._progress.record_note
        )

    def describe_invocation(self) -> Invocation:
        """Return the inputs, settings and digests that determine the scene and its scores."""
        source = self.clip.source
        return describe_invocation(
            "evaluate",
            [source] if isinstance(source, Path) else [],
            asdict(self._config),
            frames=None if isinstance(source, Path) else digest_pixels(self._frame_source),
            protocol=self.protocol.name,
            reference_poses=self.protocol.uses_reference_poses,
            reference=self.clip.digest_reference(),
            code=digest_code(),
            prior_digest=digest_prior(self._config, get_custom_prior(self._settings)),
        )

    def load_scene(self) -> TrackResult:
        return load(self.directory / SCENE_DIRECTORY, self._progress.forward_event)

    def reconstruct_scene(self) -> Result:
        """Call `lift` on a frame source that omits the withheld frames."""
        settings = dict(self._settings)
        if self._config.focal is not None:
            settings["focal"] = (
                self._config.focal * self._frame_size[0] / self._frame_source.size[0]
            )
        with ExitStack() as stack:
            if cameras := self._reference_cameras:
                indices = [frame.index for frame in self._training_frames if frame.index in cameras]
                training_cameras = [cameras[index] for index in indices]
                settings["poses"] = stack.enter_context(write_temporary_model(training_cameras))
            frames = self._select_frames(self._training_frames)
            result = lift(frames, self._progress.forward_event, **settings)
        # Warnings about the input and the reference were issued before `lift` began.
        lift_notes = result.typed_report.notes or []
        input_notes = [note for note in self._progress.warnings if note not in lift_notes]
        redacted_notes = read_notes(self._serialise_notes(input_notes + lift_notes))
        withheld_labels = [
            {"index": frame.index, "name": frame.name} for frame in self._withheld_frames
        ]
        evaluation = self._describe_protocol() | {"withheld": withheld_labels}
        result = result.replace_report(notes=redacted_notes, evaluation=evaluation)
        if isinstance(source := self.clip.source, Path):
            input_files = record_input_files(source, self._config)
            result = replace(result, source=source.absolute(), input_files=(input_files,))
        return result

    def score_result(
        self, result: Result, lpips: bool, **extra_report_fields: Any
    ) -> dict[str, Any]:
        """Write the scores directory, and return its report."""
        self._progress.restore_notes(read_warnings(result.report))
        start_time, stale_files = time.perf_counter(), set(self._list_stored_score_files())
        scene_report = result.typed_report
        report: dict[str, Any] = {
            **self._describe_protocol(),
            "frame_size": list(self._frame_size),
            "picture": list(result.picture),
            "frames": len(self._training_frames) + len(self._withheld_frames),
            "posed": len(result.cameras) / len(self._training_frames),
            "gaussians": len(result.gaussians),
            "seconds": scene_report.total_seconds,
            "peak_memory_gb": (scene_report.evaluation or {}).get("peak_memory_gb"),
        }

        def write_scores(directory: Path) -> None:
            frames, device = self._select_frames(self._withheld_frames), self._config.device
            scored_frames = list(
                score_frames(
                    result,
                    frames,
                    self.protocol,
                    device,
                    lpips,
                    directory,
                    self._progress,
                    self._transfer_withheld_poses(result),
                )
            )
            if not scored_frames:
                raise VideoLifterError(
                    f"All {len(self._withheld_frames)} withheld frames are fully masked. "
                    "Check the setting masks.",
                    "invalid_mask",
                )
            cameras, frame_scores = zip(*scored_frames, strict=True)
            for name in list(frame_scores[0])[2:]:
                report[name] = float(np.mean([scores[name] for scores in frame_scores]))
            write_tum(directory / _WITHHELD_POSES_FILE, list(cameras))
            report.update(
                self._score_trajectory(result, cameras, directory / _TRAJECTORY_PLOT_FILE)
            )
            report.update(
                extra_report_fields, scoring_seconds=round(time.perf_counter() - start_time, 2)
            )
            report.update(
                config=redact_settings(scene_report.config or {}), withheld=list(frame_scores)
            )
            report.update(self._serialise_notes(self._progress.warnings))
            stale_files.difference_update(path.name for path in directory.iterdir())

        write_directory(
            self.directory / SCORES_DIRECTORY, write_scores, report, self._replace_policy
        )
        for name in stale_files:  # images of frames that are no longer withheld
            (self.directory / SCORES_DIRECTORY / Path(name).name).unlink(missing_ok=True)
        return report

    def _describe_protocol(self) -> dict[str, Any]:
        protocol = self.protocol
        return {"protocol": protocol.name, "reference_poses": protocol.uses_reference_poses}

    def _transfer_withheld_poses(self, result: Result) -> dict[int, Rigid] | None:
        """Return the withheld frames' reference poses in `result`, if the protocol uses them."""
        if not (cameras := self._reference_cameras):
            return None
        transfer = PoseTransfer(result.path, cameras)
        return {
            frame.index: transfer.transfer_pose(cameras[frame.index])
            for frame in self._withheld_frames
        }

    def _score_trajectory(
        self, result: Result, withheld_cameras: tuple[Camera, ...], plot_path: Path
    ) -> dict[str, float]:
        # Poses that started from the reference have no independent error against it.
        reference = {} if self.protocol.uses_reference_poses else self._reference
        trajectories = align_trajectories(
            result.cameras, reference, [frame.index for frame in result.unposed]
        )
        title, errors = format_protocol(self._describe_protocol(), capitalised=True), {}
        if trajectories is not None:
            errors = compute_trajectory_errors(trajectories, self.protocol.normalises_trajectory)
            title += f": ATE {errors['ate']:.3g}, or {errors['ate_percent']:.2g}% of the radius"
        elif reference:
            self._progress.record_note(
                Note(
                    "Too few posed frames have distinct reference poses for an ATE.",
                    "measurement_unreliable",
                )
            )
        centres = (
            np.array([camera.centre for camera in cameras])
            for cameras in (result.cameras, withheld_cameras)
        )
        plot_trajectory(plot_path, title, next(centres), next(centres), trajectories)
        return errors

    def _read_reference_cameras(self) -> dict[int, Camera]:
        """Return the reference's cameras by frame index, or {} if the protocol estimates poses."""
        if not self.protocol.uses_reference_poses:
            return {}
        path, config = self.clip.reference, self._config
        if not isinstance(path, Path) or (path.is_file() and not has_intrinsics(path)):
            raise VideoLifterError(
                "reference_poses requires a reference with intrinsics, a COLMAP model or a "
                f"transforms.json, and {self.clip.name} has none. Specify one, or omit the option.",
                "invalid_argument",
            )
        cameras = read_poses(
            path, self._frame_source, self._progress.record_note, None, config.numbered_from
        )
        intrinsics = cameras[0].intrinsics.resized(*self._frame_size)
        return {camera.index: replace(camera, intrinsics=intrinsics) for camera in cameras}

    def _read_reference(self) -> Mapping[int, Rigid]:
        if cameras := self._reference_cameras:
            return {index: camera.cam_from_world for index, camera in cameras.items()}
        path = self.clip.reference
        if not isinstance(path, Path):
            return path or {}
        return read_reference(
            path,
            list_frames(self._frame_source),
            self._frame_source.size,
            self._progress.record_note,
            self._config.numbered_from,
        )

    def _check_reference_coverage(self) -> None:
        path, poses = self.clip.reference, self._reference
        paired_count = sum(frame.index in poses for frame in self._training_frames)
        if isinstance(path, Path) and paired_count < MIN_POSE_COUNT:
            raise VideoLifterError(
                f"{path} has poses for only {paired_count} of the frames that are not withheld. "
                "Its image names or timestamps must match those of the frames.",
                "pairing_failed",
            )
        unpaired_names = [frame.name for frame in self._withheld_frames if frame.index not in poses]
        if self.protocol.uses_reference_poses and unpaired_names:
            raise VideoLifterError(
                f"{path} has no pose for the withheld frame {unpaired_names[0]}, which "
                "reference_poses requires. Remove that frame, or skip it with protocol=3dgs.",
                "pairing_failed",
            )

    def _serialise_notes(self, notes: list[Note]) -> dict[str, Any]:
        private_paths = self.directory, self.clip.source, self.clip.reference
        return redact_report(
            serialise_notes(notes), [path for path in private_paths if isinstance(path, Path)]
        )

    def _select_frames(self, frames: list[Frame]) -> FrameSubset:
        subset_type = UprightFrameSubset if self._reference_cameras else FrameSubset
        return subset_type(self._frame_source, (frame.index for frame in frames), self._frame_size)

    def _list_stored_score_files(self) -> list[str]:
        return list((read_report(self.directory / SCORES_DIRECTORY) or {}).get("files", ()))
