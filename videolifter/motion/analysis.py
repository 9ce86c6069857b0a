"""Classifies a video by whether the camera moves, the scene moves, both or neither."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
from threadpoolctl import threadpool_limits

from videolifter.capture import Frame, FrameInput
from videolifter.config import Config
from videolifter.errors import VideoLifterError
from videolifter.motion.classification import MIN_OUTLIER_AREA, SegmentMotion, classify_segment
from videolifter.motion.point_tracks import track_segments
from videolifter.motion.sampling import RUN_FRAMES, sample_runs
from videolifter.motion.spectrum import Spectrum, measure_spectrum, plot_spectrum
from videolifter.progress import Event, Note, Progress, serialise_notes
from videolifter.support.atomic_files import create_output_file
from videolifter.support.optional_dependencies import require_packages

MotionKind = Literal["neither", "camera", "scene", "both"]

_DESCRIPTIONS: dict[MotionKind, str] = {
    "neither": "neither the camera nor the scene moves",
    "camera": "the camera moves and the scene is still",
    "scene": "the scene moves and the camera is fixed",
    "both": "the camera and the scene both move",
}
_MIN_TIME_FRACTION = 0.2
_STEPS_PER_RUN = RUN_FRAMES - 1
_MAX_SEGMENTS = 30


@dataclass(frozen=True)
class Motion:
    camera_moves: bool
    scene_moves: bool
    camera_share: float
    """The fraction of the examined frames in which the camera moves."""
    scene_share: float
    """The fraction of the examined frames in which the scene moves."""
    moving_area: float
    """The mean fraction of the image whose motion the camera does not explain."""
    frames_examined: int
    spectrum: Spectrum
    notes: list[str]
    coded_notes: list[dict[str, str]]

    @property
    def kind(self) -> MotionKind:
        return list(_DESCRIPTIONS)[self.camera_moves + 2 * self.scene_moves]

    def format_description(self) -> str:
        """Return a clause that describes `kind`."""
        return _DESCRIPTIONS[self.kind]

    def as_dict(self) -> dict[str, Any]:
        """Return the fields and `kind` as a JSON-serialisable dictionary."""
        return {"kind": self.kind} | asdict(self)

    def plot(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Plot `spectrum` to the PNG, SVG or PDF file at `path`."""
        plot_path = Path(path).expanduser()
        check_plot_path(plot_path)
        with create_output_file(plot_path, overwrite) as temporary_path:
            plot_spectrum(
                temporary_path, self.spectrum, f"Motion spectrum: {self.format_description()}"
            )


def check_plot_path(plot_path: Path) -> None:
    """Raise unless matplotlib is installed and `plot_path` has a supported suffix."""
    require_packages("evaluation", "Plotting the spectrum", "matplotlib")
    if plot_path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise VideoLifterError(
            f"Cannot plot to {plot_path}: the suffix {plot_path.suffix!r} is not supported. "
            "Use .png, .svg or .pdf.",
            "invalid_argument",
        )


def analyse_motion(
    frames: FrameInput,
    progress: Callable[[Event], None] | None = None,
    *,
    start: float | None = None,
    end: float | None = None,
) -> Motion:
    """Classify the motion in `frames`: a video, or any other input of `lift`.

    Raises `VideoLifterError` if `frames` overlap too little to be tracked.
    """
    config, reporter = Config(start=start, end=end), Progress(progress)
    with reporter.time_stage("read frames"):
        runs = sample_runs(frames, reporter.record_note, config.start, config.end)
    with threadpool_limits(1, "blas"), reporter.time_stage("measure motion", 1) as advance_progress:
        chunks = [
            run[start_index : start_index + RUN_FRAMES]
            for run in runs
            for start_index in range(0, len(run) - 1, _STEPS_PER_RUN)
        ]
        step_motions: list[SegmentMotion] = []
        step_count = 0
        for chunk in chunks:
            # Large displacements produce many short segments, of which a sample suffices.
            chunk_motions = _classify_steps(chunk, _MAX_SEGMENTS // len(chunks))
            step_motions += filter(None, chunk_motions)
            step_count += len(chunk_motions)
            advance_progress(1 / (len(chunks) + 1))
        _check_tracked_steps(len(step_motions), step_count, reporter)
        camera_fraction = np.mean([motion.camera_moves for motion in step_motions]).item()
        scene_fraction = np.mean([motion.scene_moves for motion in step_motions]).item()
        moving_area = np.mean([motion.moving_area for motion in step_motions]).item()
        camera_moves = camera_fraction >= _MIN_TIME_FRACTION
        # Reflections and occlusion edges cause sporadic outliers. With a static camera, any change
        # is reliable.
        is_persistent = scene_fraction >= _MIN_TIME_FRACTION and (
            moving_area > MIN_OUTLIER_AREA or not camera_moves
        )
        scene_moves = is_persistent or (scene_fraction > 0 and not camera_fraction)
        if not camera_moves and (time_lapse_motions := _classify_time_lapse(runs)):
            # Slow parallax resembles scene motion until the camera's drift accumulates.
            camera_moves = 2 * sum(motion.camera_moves for motion in time_lapse_motions) > len(
                time_lapse_motions
            )
            scene_moves &= not camera_moves
            scene_moves |= any(
                motion.scene_moves
                for motion in time_lapse_motions
                if motion.camera_moves == camera_moves
            )
        spectrum = measure_spectrum(runs)
    frame_count = step_count + len(runs)
    return Motion(
        camera_moves,
        scene_moves,
        camera_fraction,
        scene_fraction,
        moving_area,
        frame_count,
        spectrum,
        **serialise_notes(reporter.notes),
    )


def _classify_steps(frames: list[Frame], max_segments: int) -> list[SegmentMotion | None]:
    """Return the motion of each step between consecutive `frames`, or None if untracked."""
    step_motions = []
    for tracks in islice(track_segments(frames), max_segments):
        step_motions += [classify_segment(tracks)] * (len(tracks.frames) - 1)
    return step_motions


def _check_tracked_steps(tracked_count: int, step_count: int, reporter: Progress) -> None:
    """Raise if `tracked_count` is below 20% of `step_count`, and emit a note below 80%."""
    if tracked_count < 0.2 * step_count:
        raise VideoLifterError(
            f"Too little can be tracked to classify the motion: {tracked_count} of {step_count} "
            "steps between frames. The frames must be in time order, show textured surfaces and "
            "overlap by more than half.",
            "too_little_overlap",
        )
    if tracked_count < 0.8 * step_count:
        reporter.record_note(
            Note(
                f"Only {tracked_count} of {step_count} steps between frames could be tracked.",
                "measurement_unreliable",
            )
        )


def _classify_time_lapse(runs: list[list[Frame]]) -> list[SegmentMotion]:
    """Classify distant frames of `runs`, to detect motion too slow or brief for a segment."""
    keyframes = [frame for run in runs for frame in run[:-1:_STEPS_PER_RUN]]
    return list(filter(None, _classify_steps([*keyframes, runs[-1][-1]], _MAX_SEGMENTS)))
