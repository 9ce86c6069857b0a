"""Measures the scale factor by the method in the settings, and applies it to a result."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from videolifter.capture import FrameSource, compute_reduced_size
from videolifter.config import SCALE_SETTINGS, SCALE_SOURCES, Config
from videolifter.errors import VideoLifterError
from videolifter.geometry import Similarity
from videolifter.pipeline.inputs.source_frames import iter_cropped_frames, list_paths, reopen_inputs
from videolifter.pipeline.scaling.depth_directory import MetricDepthDirectory
from videolifter.pipeline.scaling.depth_model import MetricDepthModel
from videolifter.pipeline.scaling.fitting import fit_depth_scale, fit_distance_scale
from videolifter.progress import Event, Note, Progress, ignore_event
from videolifter.scene.frame_selection import select_frames
from videolifter.scene.orientation import find_subject, transform_reconstruction
from videolifter.scene.privacy import redact_settings
from videolifter.scene.report import ScaleRecord
from videolifter.scene.result import Result, TrackResult

_MODEL_FRAME_COUNT, _MODEL_MAX_SIDE = 6, 1280
# Scenes are float32, and rendering squares lengths.
_MIN_SUBJECT_METRES, _MAX_SUBJECT_METRES = 1e-6, 1e9


def scale[AnyResult: TrackResult](
    result: AnyResult,
    progress: Callable[[Event], None] | None = None,
    *,
    input: str | os.PathLike[str] | Sequence[str] = (),
    masks: str | os.PathLike[str] | Sequence[str] | None = (),
    **settings: Any,
) -> AnyResult:
    """Return a copy in metres, by the setting `camera_distance`, `metric_depth` or `metric_model`.

    A model needs the frames; `input` and `masks` give their paths if they have moved.
    """
    config, reporter = Config(**settings), Progress(progress)
    if not _has_scale_source(config):
        raise VideoLifterError(
            "No scale source is set. Pass --camera-distance, --metric-depth or --metric-model.",
            "invalid_argument",
        )
    frame_sources = []
    if config.metric_model:
        frame_sources = reopen_inputs(
            result, list_paths(input), reporter.record_note, list_paths(masks or ())
        )
    result = _scale_to_metres(result, frame_sources, config, reporter)
    if (run_config := result.typed_report.config) is None:
        return result
    scale_settings = redact_settings({name: getattr(config, name) for name in SCALE_SETTINGS})
    return result.replace_report(config=run_config | scale_settings)


def check_scale_before_tracking(config: Config, frame_source: FrameSource) -> None:
    """Raise the errors of `apply_scale_settings` that can be detected before tracking."""
    if config.camera_distance is not None:
        indices = config.camera_distance[:2]
        if missing_indices := set(indices) - {
            frame.index for frame in frame_source.iter_frames((2, 2), indices)
        }:
            raise VideoLifterError(
                f"camera_distance names frame {min(missing_indices)}, which is not in the range. "
                "Frame indices count from 0 at the start of the untrimmed input.",
                "invalid_argument",
            )
    elif config.metric_depth is not None:
        MetricDepthDirectory(
            config.metric_depth, config.metric_depth_unit, config.numbered_from
        ).check_frames(frame_source)
    elif config.metric_model is not None:
        MetricDepthModel(config.metric_model, config.device)


def check_scale_after_tracking(config: Config, track_result: TrackResult) -> None:
    """Raise the errors of `apply_scale_settings` that can be detected before training."""
    if _has_scale_source(config) and config.metric_model is None:
        _check_scale_factor(
            track_result, _measure_scale(track_result, [], config, Progress(ignore_event)).factor
        )


def apply_scale_settings[AnyResult: TrackResult](
    result: AnyResult, frame_source: FrameSource, config: Config, progress: Progress
) -> AnyResult:
    """Scale `result` if `config` has a scale source. `frame_source` is its uncropped input."""
    return (
        _scale_to_metres(result, [frame_source], config, progress)
        if _has_scale_source(config)
        else result
    )


def scale_result[AnyResult: TrackResult](result: AnyResult, factor: float) -> AnyResult:
    """Return `result` scaled by `factor` about the origin, which changes no rendering."""
    scaled_fields: dict[str, Any] = {
        "path": transform_reconstruction(result.path, Similarity(factor))
    }
    if isinstance(result, Result):
        scaled_fields["gaussians"] = result.gaussians.apply_similarity(Similarity(factor))
    return replace(result, **scaled_fields)


def _has_scale_source(config: Config) -> bool:
    return any(getattr(config, name) is not None for name in SCALE_SOURCES)


def _scale_to_metres[AnyResult: TrackResult](
    result: AnyResult, frame_sources: Sequence[FrameSource], config: Config, progress: Progress
) -> AnyResult:
    note_count = len(progress.notes)
    record = _measure_scale(result, frame_sources, config, progress)
    _check_scale_factor(result, record.factor)
    result = scale_result(result, record.factor)
    # These two lengths let a user notice a wrong unit or distance.
    path_extent = np.linalg.norm(np.ptp([camera.centre for camera in result.cameras], axis=0))
    progress.record_note(
        Note(
            f"The unit is now a metre: the path spans {path_extent:.3g} m, and the cameras "
            f"are about {find_subject(result.path)[1]:.3g} m from their subject.",
            "scale_applied",
        )
    )
    report, scale_notes = result.typed_report, progress.notes[note_count:]
    previous_scale = report.scale or ScaleRecord()
    other_notes = [note for note in report.notes or [] if note not in (previous_scale.notes or [])]
    return result.replace_report(
        scale=replace(record, factor=record.factor * previous_scale.factor, notes=scale_notes),
        notes=other_notes + scale_notes,
    )


def _check_scale_factor(result: TrackResult, factor: float) -> None:
    distance = factor * float(find_subject(result.path)[1])
    if not _MIN_SUBJECT_METRES <= distance <= _MAX_SUBJECT_METRES:
        raise VideoLifterError(
            f"This scale puts the cameras {distance:.3g} m from their subject, and a result can "
            f"hold {_MIN_SUBJECT_METRES:g} to {_MAX_SUBJECT_METRES:g} m. "
            "Check the distance or the depth unit.",
            "limit_exceeded",
        )


def _measure_scale(
    result: TrackResult, frame_sources: Sequence[FrameSource], config: Config, progress: Progress
) -> ScaleRecord:
    if config.camera_distance is not None:
        factor = fit_distance_scale(result.path, config.camera_distance, progress.record_note)
        return ScaleRecord(factor=factor, camera_distance=list(config.camera_distance))
    if config.metric_depth is not None:
        depth_directory = MetricDepthDirectory(
            config.metric_depth, config.metric_depth_unit, config.numbered_from
        )
        depth_maps = _report_progress(
            depth_directory.read_maps(result, progress.record_note), len(result.cameras), progress
        )
        fit = fit_depth_scale(result.path, depth_maps, progress.record_note)
        progress.record_note(
            Note(
                f"Used the depth maps of {fit.frames} frames, "
                f"in units of {depth_directory.unit:g} m.",
                "scale_applied",
            )
        )
        return ScaleRecord(**fit._asdict(), metric_depth_unit=depth_directory.unit)
    assert config.metric_model is not None
    model = MetricDepthModel(config.metric_model, config.device)
    camera_indices = select_frames(result.path, _MODEL_FRAME_COUNT)
    predicted_maps = (
        (camera_index, model.predict_depth(frame.pixels))
        for record, frame_source in zip(result.inputs, frame_sources, strict=False)
        for camera_index, frame in iter_cropped_frames(
            result,
            record,
            frame_source,
            camera_indices,
            compute_reduced_size(record.picture[2:], _MODEL_MAX_SIDE),
        )
    )
    fit = fit_depth_scale(
        result.get_cropped_reconstruction(),
        _report_progress(predicted_maps, len(camera_indices), progress),
        progress.record_note,
    )
    progress.record_note(
        Note(
            "The scale from --metric-model is approximate: lengths may be wrong by 10% or more. "
            "To measure, use --camera-distance or --metric-depth.",
            "scale_approximate",
        )
    )
    return ScaleRecord(**fit._asdict(), metric_model=model.name)


def _report_progress(
    depth_maps: Iterable[tuple[int, np.ndarray]], total: int, progress: Progress
) -> Iterator[tuple[int, np.ndarray]]:
    with progress.time_stage("measure scale", total) as advance_progress:
        for entry in depth_maps:
            yield entry
            advance_progress(1)
