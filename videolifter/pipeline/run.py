"""The stages for one input, which `lift`, `track`, `extend` and `Lifter` share."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from videolifter import __version__
from videolifter.capture import FrameInput, open_frame_source
from videolifter.capture.bars import CropBox, CroppedFrameSource, detect_crop_box
from videolifter.capture.clip_discovery import is_clip_directory, locate_frames
from videolifter.capture.core.frame_source import FrameSource, TimeRange, get_masks
from videolifter.capture.thumbnails import ThumbnailFrameSource
from videolifter.config import Config
from videolifter.errors import VideoLifterError
from videolifter.geometry import Camera
from videolifter.pipeline.inputs.input_files import record_input_files
from videolifter.pipeline.inputs.masking import apply_masks, digest_masks, report_unused_masks
from videolifter.pipeline.inputs.pose_import import read_poses
from videolifter.pipeline.scaling import apply_scale_settings, check_scale_after_tracking
from videolifter.progress import Note, Progress, read_notes, serialise_notes
from videolifter.scene.inputs import InputFiles
from videolifter.scene.orientation import orient_upright
from videolifter.scene.privacy import PRIVATE, redact_settings
from videolifter.scene.reconstruction import (
    SparseReconstruction,
    deserialise_reconstruction,
    serialise_reconstruction,
)
from videolifter.scene.report import Report
from videolifter.scene.result import Result, TrackResult, shift_principal_point
from videolifter.support.checkpoints import (
    CheckpointError,
    CheckpointStore,
    decode_json,
    encode_json,
)
from videolifter.tracking import track_footage, triangulate_from_cameras

if TYPE_CHECKING:  # torch is slow to import, and tracking does not need it
    from videolifter.distributed import RayWorkers
    from videolifter.lifting import LiftedScene, SceneBuilder
    from videolifter.lifting.chunks.existing_scene import ExistingScene
    from videolifter.lifting.chunks.streaming_scene import StreamingScene
    from videolifter.priors import Prior

_TRACKING_ERROR_CODES = ("too_little_texture", "too_little_overlap", "invalid_poses")


def split_settings(settings: dict[str, Any]) -> tuple[Config, Prior | None]:
    """Return the `Config`, and the setting `prior` separately if it is a custom object."""
    if isinstance(settings.get("prior", ""), str):
        return Config(**settings), None
    return Config(**{name: value for name, value in settings.items() if name != "prior"}), settings[
        "prior"
    ]


def serialise_config(config: Config, custom_prior: object | None) -> dict[str, Any]:
    """Return `config` as a dictionary, with `prior` set to the class name of any `custom_prior`."""
    settings = asdict(config)
    if custom_prior is not None:
        settings["prior"] = type(custom_prior).__name__
    return settings


def get_progress_fields(progress: Progress) -> dict[str, Any]:
    """Return the `Report` fields for the timings and notes so far."""
    return {
        "seconds": {
            stage: round(duration, 2) for stage, duration in progress.stage_seconds.items()
        },
        "total_seconds": round(time.perf_counter() - progress.start_time, 2),
        "notes": list(progress.notes),
    }


def connect_cluster(config: Config, stack: ExitStack) -> RayWorkers | None:
    """Return the workers of `config.ray`, if set, which stay connected until `stack` closes."""
    if config.ray is None:
        return None
    from videolifter.distributed import open_ray_workers

    return stack.enter_context(open_ray_workers(config.ray, use_gpu=config.device != "cpu"))


def detect_and_report_crop_box(frame_source: FrameSource, progress: Progress) -> CropBox | None:
    """Return the crop box that excludes black bars or blurred fill, and report it in a note."""
    if crop_box := detect_crop_box(frame_source):
        size = f"{crop_box.width}x{crop_box.height}"
        text = f"Leaving out black bars or blurred fill; the cropped frame is {size}."
        progress.record_note(Note(text, "input_adjusted"))
    return crop_box


@contextmanager
def diagnose_transparency(frame_source: FrameSource) -> Iterator[None]:
    """Replace a tracking error by its cause if every visible pixel has an alpha of 0."""
    try:
        yield
    except VideoLifterError as error:
        if error.code not in _TRACKING_ERROR_CODES or any(
            frame.alpha is None or (frame.alpha & (255 if frame.mask is None else frame.mask)).any()
            for frame in frame_source.iter_frames()
        ):
            raise
        raise VideoLifterError(
            "The alpha channel is 0 in every pixel of every frame, so the frames are entirely "
            "transparent. Save or pass them as RGB, without the alpha channel.",
            "too_little_texture",
        ) from error


class InputRun:
    """One input with its settings. The stages work in the pixel coordinates of its crop box."""

    def __init__(
        self,
        uncropped_frames: FrameSource,
        crop_box: CropBox | None,
        config: Config,
        progress: Progress,
        source: Path | None = None,
    ) -> None:
        self.uncropped_frames, self._crop_box, self.source = uncropped_frames, crop_box, source
        self.config, self.progress = config, progress
        self.cropped_frames = (
            CroppedFrameSource(uncropped_frames, crop_box) if crop_box else uncropped_frames
        )
        self.frame_source = ThumbnailFrameSource(self.cropped_frames)
        """The cropped frames. The first pass over them also records thumbnails."""
        self._masks = get_masks(uncropped_frames)

    @classmethod
    def from_input(cls, frames: FrameInput, config: Config, progress: Progress) -> InputRun:
        """Open `frames`, apply their masks and detect their crop box."""
        if isinstance(frames, str | os.PathLike) and (path := Path(frames).expanduser()).is_dir():
            frames = locate_frames(path) if is_clip_directory(path) else path
        frame_source = open_frame_source(frames, progress.record_note, config.start, config.end)
        frame_source = apply_masks(frame_source, config, progress.record_note)
        report_unused_masks(frame_source, config, progress.record_note)
        source = (
            Path(frames).expanduser().absolute() if isinstance(frames, str | os.PathLike) else None
        )
        return cls(
            frame_source,
            detect_and_report_crop_box(frame_source, progress),
            config,
            progress,
            source,
        )

    @cached_property
    def input_files(self) -> InputFiles:
        files = record_input_files(self.source, self.config)
        masks = self._masks
        if masks and (self.config.masks is None or masks.has_stored_layout):
            files.paths["masks"] = masks.source.absolute()
            files.digests["masks"] = digest_masks(masks)
        return files

    def lift_frames(
        self,
        track_frames: Callable[[CheckpointStore], SparseReconstruction],
        builder: SceneBuilder,
        custom_prior: Prior | None,
        checkpoints: CheckpointStore,
        existing_scene: ExistingScene | None = None,
        streaming_scene: StreamingScene | None = None,
    ) -> Result:
        """Run the stages in order: track, bridge gaps, build the scene, and scale it.

        With an `existing_scene`, the result keeps that scene's scale.
        """
        from videolifter.pipeline.gap_bridging import bridge_gaps  # torch is slow to import

        frame_source, config, progress = self.frame_source, self.config, self.progress

        def track_and_bridge(scope: CheckpointStore) -> SparseReconstruction:
            return bridge_gaps(frame_source, track_frames(scope), builder.prior, config, progress)

        reconstruction = self.restore_or_track(checkpoints, track_and_bridge)
        check_scale_after_tracking(config, self.build_track_result(reconstruction))
        scene = builder.build_scene(
            frame_source, reconstruction, checkpoints, existing_scene, streaming_scene
        )
        result = self.build_result(scene, custom_prior)
        return self.apply_scale(result) if existing_scene is None else result

    def estimate_reconstruction(self, checkpoints: CheckpointStore) -> SparseReconstruction:
        """Estimate the poses, or triangulate points for those of `config.poses`."""
        frame_source, config, progress = self.frame_source, self.config, self.progress
        with diagnose_transparency(self.uncropped_frames):
            if config.poses is None:
                return orient_upright(track_footage(frame_source, config, progress, checkpoints))
            cameras = self._read_cameras(Path(config.poses).expanduser())
            return triangulate_from_cameras(frame_source, cameras, config, progress, checkpoints)

    def restore_or_track(
        self,
        checkpoints: CheckpointStore,
        track_frames: Callable[[CheckpointStore], SparseReconstruction],
    ) -> SparseReconstruction:
        """Return the checkpointed reconstruction, or call `track_frames` and checkpoint it."""
        notes = self.progress.notes
        if (entry := checkpoints.read_arrays("path")) is not None:
            self.progress.restore_notes(read_notes(decode_json(entry["notes"])))
            for index in entry["snapshots"].tolist():
                self.frame_source.thumbnails[index] = entry[f"snapshot{index}"].tobytes()
            return deserialise_reconstruction(entry)
        scope, previous_notes = checkpoints.create_scope("tracking"), set(notes)
        try:
            reconstruction = track_frames(scope)
        except VideoLifterError as error:
            if not isinstance(error, CheckpointError):  # a resumed run would fail in the same way
                scope.delete_checkpoints()
            raise
        if checkpoints.directory is not None:
            thumbnails = self.frame_source.thumbnails
            thumbnail_arrays = {
                f"snapshot{index}": np.frombuffer(jpeg, np.uint8)
                for index, jpeg in thumbnails.items()
            }
            note_fields = serialise_notes(note for note in notes if note not in previous_notes)
            metadata = {
                "notes": encode_json(note_fields),
                "snapshots": np.array([*thumbnails], int),
            }
            checkpoints.write_arrays(
                "path", {**serialise_reconstruction(reconstruction), **thumbnail_arrays, **metadata}
            )
        scope.delete_checkpoints()
        return reconstruction

    def build_track_result(self, reconstruction: SparseReconstruction) -> TrackResult:
        report = self._build_report().to_dict()
        return TrackResult(self._undo_crop(reconstruction), report, **self._get_input_fields())

    def build_result(self, scene: LiftedScene, custom_prior: Prior | None) -> Result:
        report = replace(
            self._build_report(custom_prior), details=scene.details, frames_used=scene.frames_used
        )
        return Result(
            self._undo_crop(scene.reconstruction),
            report.to_dict(),
            scene.gaussians,
            exposure_gains=scene.gains,
            **self._get_input_fields(),
        )

    def apply_scale[AnyResult: TrackResult](self, result: AnyResult) -> AnyResult:
        """Apply any scale setting, and update the report's timings and notes."""
        result = apply_scale_settings(result, self.uncropped_frames, self.config, self.progress)
        return result.replace_report(**get_progress_fields(self.progress))

    def _get_input_fields(self) -> dict[str, Any]:
        return {
            "source": self.source,
            "thumbnails": self.frame_source.thumbnails,
            "input_files": (self.input_files,),
        }

    def _read_cameras(self, poses_path: Path) -> list[Camera]:
        time_range = TimeRange.from_bounds(self.config.start, self.config.end)
        all_cameras = read_poses(
            poses_path,
            self.uncropped_frames,
            self.progress.record_note,
            self.source,
            self.config.numbered_from,
        )
        cameras = [camera for camera in all_cameras if camera.timestamp in time_range]
        if len(cameras) < 2:
            raise VideoLifterError(
                f"{poses_path} has poses for {len(cameras)} of the frames from start to end. "
                "At least 2 are required. Widen the range, or omit poses.",
                "pairing_failed",
            )
        # As in Nerfstudio, every frame has a mask or none does.
        if self._masks and self.config.masks is None:
            for camera in cameras:
                self._masks.get_path(camera.name)
        if self._crop_box:
            intrinsics = self._crop_box.crop_intrinsics(cameras[0].intrinsics)
            return [replace(camera, intrinsics=intrinsics) for camera in cameras]
        return cameras

    def _undo_crop(self, reconstruction: SparseReconstruction) -> SparseReconstruction:
        """Return `reconstruction` in the pixel coordinates of the uncropped frames."""
        if not self._crop_box:
            return reconstruction
        cropped_intrinsics = reconstruction.cameras[0].intrinsics
        intrinsics = self._crop_box.uncrop_intrinsics(
            cropped_intrinsics, self.uncropped_frames.size
        )
        return shift_principal_point(reconstruction, intrinsics)

    def _build_report(self, custom_prior: Prior | None = None) -> Report:
        config = redact_settings(serialise_config(self.config, custom_prior))
        # This marks a data set's own masks as required, so that an export fails without them.
        if self._masks and self.config.masks is None:
            config["masks"] = PRIVATE
        if config["ray"] not in (None, "local"):  # a network address is private too
            config["ray"] = "cluster"
        return Report(
            videolifter_version=__version__,
            config=config,
            frame_size=list(self.uncropped_frames.size),
            picture=list(self._crop_box or (0, 0, *self.uncropped_frames.size)),
            **get_progress_fields(self.progress),
        )
