"""The run that trains a finished result further: its settings, its inputs and its report."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from videolifter import __version__
from videolifter.capture import FrameInput
from videolifter.capture.core.frame_source import get_masks
from videolifter.capture.sources import split_into_clips
from videolifter.config import REFINEMENT_SETTINGS, Config, Preset
from videolifter.errors import VideoLifterError
from videolifter.pipeline.extension import accumulate_run
from videolifter.pipeline.inputs.masking import digest_masks
from videolifter.pipeline.inputs.source_frames import (
    ResultFrameSource,
    record_reopened_inputs,
    reopen_inputs,
    resolve_sources,
)
from videolifter.pipeline.resume import digest_gaussians, digest_input
from videolifter.pipeline.run import get_progress_fields
from videolifter.progress import Note, Progress
from videolifter.scene.reconstruction import SparseReconstruction
from videolifter.scene.report import RefinementRecord, Report
from videolifter.scene.result import Result
from videolifter.support.checkpoints import CheckpointStore
from videolifter.support.digests import digest_arrays, digest_code

if TYPE_CHECKING:  # torch is slow to import
    from videolifter.lifting.scene_refiner import RefinedInput

_PRESET_ORDER: tuple[Preset, ...] = ("fast", "default", "best")
_QUALITY_WARNING_CODES = ("time_limit_exceeded", "refinement_discarded")
"""The warnings that are obsolete once the scene has been improved."""


class RefinementRun:
    def __init__(
        self,
        result: Result,
        frames: FrameInput | Sequence[FrameInput] | None,
        mask_paths: Sequence[str],
        settings: Mapping[str, Any],
        progress: Progress,
    ) -> None:
        """Validate `settings`, and reopen and verify the inputs of `result`."""
        settings = {name: value for name, value in settings.items() if value is not None}
        self._config, self._progress = _create_config(result, settings), progress
        self._fills_time_limit = "time_limit" in settings and "preset" not in settings
        if not len(result.gaussians):
            raise VideoLifterError(
                "The scene has 0 Gaussians, so there is nothing to refine. Create one with "
                "`videolifter reconstruct`.",
                "scene_missing",
            )
        self._sources = sources = resolve_sources(result, _split_inputs(frames, len(result.inputs)))
        self._frame_sources = reopen_inputs(result, sources, progress.send_note, mask_paths)
        self._result = record_reopened_inputs(result, sources, self._frame_sources)

    def build_identity(self) -> dict[str, Any]:
        """Return the cache key of the run's checkpoints. Notes quote its field names."""
        result, mask_sets = self._result, map(get_masks, self._frame_sources)
        poses = (camera.cam_from_world.as_matrix() for camera in result.cameras)
        return {
            "code": digest_code(),
            "scene": digest_gaussians(result.gaussians),
            "cameras": digest_arrays(*poses),
            "input": [
                digest_input(source if isinstance(source, Path) else frame_source)
                for source, frame_source in zip(self._sources, self._frame_sources, strict=True)
            ],
            "masks": [masks and digest_masks(masks) for masks in mask_sets],
            **self._get_settings(),
        }

    def refine_result(self, checkpoints: CheckpointStore) -> Result:
        """Return the refined result, with this run in its report."""
        result, config, progress = self._result, self._config, self._progress
        for pass_index in count():
            start_time = time.perf_counter()
            result, refined_inputs = self._run_pass(
                result, checkpoints.create_scope(f"pass{pass_index}")
            )
            if pass_index == 0:
                _report_discarded_chunks(refined_inputs, progress)
            # `best` may need less than the time limit. It is repeated while a whole pass fits.
            next_end_time = 2 * time.perf_counter() - start_time
            if not (
                self._fills_time_limit
                and config.step_count is None
                and any(refined_input.is_changed for refined_input in refined_inputs)
                and next_end_time < progress.start_time + (config.time_limit or 0)
            ):
                break
        return self._record_run(result)

    def _run_pass(
        self, result: Result, checkpoints: CheckpointStore
    ) -> tuple[Result, list[RefinedInput]]:
        from videolifter.lifting.scene_refiner import RefinementInput, SceneRefiner

        reconstruction = result.get_cropped_reconstruction()
        inputs = [
            RefinementInput(
                ResultFrameSource(result, scene_input, frame_source),
                _select_rows(reconstruction, scene_input.rows),
                record.training_pixel_count,
            )
            for scene_input, record, frame_source in zip(
                result.inputs, result.typed_report.input_records, self._frame_sources, strict=True
            )
        ]
        refiner = SceneRefiner(self._config, self._progress, inputs, result.exposure_gains)
        gaussians, refined_inputs = refiner.refine_gaussians(result.gaussians, checkpoints)
        for input_index, refined_input in enumerate(refined_inputs):
            if refined_input.is_changed:
                result = self._update_input(result, input_index, refined_input)
                result = replace(result, gaussians=gaussians)
        return result, refined_inputs

    def _update_input(self, result: Result, input_index: int, refined: RefinedInput) -> Result:
        """Return `result` with the poses, gains and report fields of one `refined` input."""
        from videolifter.lifting.pose_propagation import propagate_poses

        rows, cameras = result.inputs[input_index].rows, list(result.cameras)
        reconstruction = propagate_poses(
            _select_rows(result.path, rows), refined.training_rows, refined.corrections
        )
        cameras[rows] = reconstruction.cameras
        input_indices = {camera.index for camera in reconstruction.cameras}
        training_indices = [reconstruction.cameras[row].index for row in refined.training_rows]
        gains = {
            index: gain
            for index, gain in result.exposure_gains.items()
            if index not in input_indices
        }
        gains.update(zip(training_indices, refined.gains, strict=True))

        report = result.typed_report
        other_indices = set(report.frames_used or ()) - input_indices
        # A time limit alone says nothing about the quality, so the input keeps its preset.
        previous_preset = report.input_records[input_index].preset
        preset = previous_preset if self._fills_time_limit else self._config.preset
        report = report.replace_details(input_index, refined.details | {"preset": preset})
        return replace(
            result,
            path=replace(result.path, cameras=cameras, points=reconstruction.points),
            report=replace(
                report, frames_used=sorted([*other_indices, *training_indices])
            ).to_dict(),
            exposure_gains=dict(sorted(gains.items())),
        )

    def _record_run(self, result: Result) -> Result:
        report, run = result.typed_report, Report(**get_progress_fields(self._progress))
        if result.gaussians is not self._result.gaussians:
            notes = [note for note in report.notes or [] if note.code not in _QUALITY_WARNING_CODES]
            report = replace(report, notes=notes)
        record = RefinementRecord(
            videolifter_version=__version__,
            config=self._get_settings(),
            seconds=run.seconds,
            total_seconds=run.total_seconds,
            initial_gaussian_count=len(self._result.gaussians),
            gaussian_count=len(result.gaussians),
        )
        # The other keys let `evaluate` and `benchmark` reuse the scene as that of their settings.
        evaluation = report.evaluation and {
            key: value
            for key, value in report.evaluation.items()
            if key in ("protocol", "withheld")
        }
        report = replace(
            accumulate_run(report, run),
            refinements=[*(report.refinements or []), record],
            evaluation=evaluation,
        )
        return replace(result, report=report.to_dict())

    def _get_settings(self) -> dict[str, Any]:
        return {name: getattr(self._config, name) for name in REFINEMENT_SETTINGS}


def _create_config(result: Result, settings: Mapping[str, Any]) -> Config:
    """Return the `Config` of `settings`, with the defaults that depend on `result`."""
    if unsupported_names := [name for name in settings if name not in REFINEMENT_SETTINGS]:
        raise VideoLifterError(
            f"{unsupported_names[0]} is not a setting of refine, which takes only "
            f"{', '.join(REFINEMENT_SETTINGS)}. Omit it.",
            "invalid_argument",
        )
    for name, value in settings.items():
        if (name, value) == ("preset", "paper") or (name == "without" and value != "poses"):
            raise VideoLifterError(
                f"{name}={value} applies to fragments and their merge tree, which refine does "
                f"not build. Omit {name}, or use reconstruct.",
                "invalid_argument",
            )
    records = result.typed_report.input_records
    next_index = max(
        _PRESET_ORDER.index(record.preset) + 1 if record.preset in _PRESET_ORDER else 2
        for record in records
    )
    defaults: dict[str, Any] = {
        "preset": "best" if "time_limit" in settings else _PRESET_ORDER[min(next_index, 2)]
    }
    if any(record.settings.has_fixed_poses for record in records):
        defaults["without"] = "poses"
    return Config(**defaults | dict(settings))


def _split_inputs(
    frames: FrameInput | Sequence[FrameInput] | None, input_count: int
) -> list[FrameInput]:
    """Return the inputs in `frames`. A list is one input if it has over `input_count` frames."""
    if frames is None:
        return []
    if isinstance(frames, list | tuple) and len(frames) <= input_count:
        return list(frames)
    return split_into_clips(frames)


def _select_rows(reconstruction: SparseReconstruction, rows: slice) -> SparseReconstruction:
    return replace(
        reconstruction,
        cameras=reconstruction.cameras[rows],
        observations=reconstruction.observations[rows],
        sharpness=reconstruction.sharpness[rows],
    )


def _report_discarded_chunks(refined_inputs: list[RefinedInput], progress: Progress) -> None:
    discarded_count = sum(refined_input.discarded_count for refined_input in refined_inputs)
    chunk_count = sum(refined_input.details["sections"] for refined_input in refined_inputs)
    if discarded_count:
        subject = (
            "the scene, so it is"
            if discarded_count == chunk_count
            else f"{discarded_count} of the {chunk_count} sections, so they are"
        )
        text = (
            f"Refinement did not lower the image error of {subject} left unchanged. "
            "Choose a higher preset, or a larger time_limit or step_count."
        )
        progress.record_note(Note(text, "refinement_discarded"))
