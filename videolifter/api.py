"""`lift`, `extend`, `refine_scene` and `track`: the public entry points."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from videolifter.capture import FrameInput
from videolifter.capture.sources import split_into_clips
from videolifter.config import MIN_GAUSSIANS, SCALE_SOURCES, Config
from videolifter.errors import VideoLifterError
from videolifter.formats.result_directory import lock_directory
from videolifter.pipeline.extension import append_input
from videolifter.pipeline.inputs.input_files import digest_source
from videolifter.pipeline.inputs.source_frames import list_paths
from videolifter.pipeline.refinement import RefinementRun
from videolifter.pipeline.resume import (
    build_run_identity,
    digest_gaussians,
    digest_prior,
    open_checkpoint_store,
)
from videolifter.pipeline.run import InputRun, connect_cluster, split_settings
from videolifter.pipeline.scaling import check_scale_before_tracking
from videolifter.pipeline.storage import load
from videolifter.progress import Event, Progress
from videolifter.scene.reconstruction import SparseReconstruction
from videolifter.scene.result import Result, TrackResult, require_scene
from videolifter.support.checkpoints import CheckpointStore
from videolifter.tracking import register_footage

if TYPE_CHECKING:
    from videolifter.distributed import RayWorkers
    from videolifter.lifting.chunks.existing_scene import ExistingScene
    from videolifter.priors import Prior

DirectoryPath = str | os.PathLike[str]
EventCallback = Callable[[Event], None] | None

_SINGLE_INPUT_SETTINGS = ("start", "end", "masks", "depth", "poses", "focal", "fov")


def lift(
    frames: FrameInput,
    progress: EventCallback = None,
    *,
    resume: DirectoryPath | None = None,
    **settings: Any,
) -> Result:
    """Reconstruct a Gaussian splat scene and the camera path.

    `frames` is a video file, a directory of images, a list of image paths, or any iterable of H×W×3
    arrays, torch tensors or PIL images. In a list of videos or directories, each extends the
    scene of those before it. `progress` is called with each `Advance`, `Note` and `Preview`;
    without it, warnings are issued as `VideoLifterWarning`. `settings` are the fields of
    `Config`, and `prior` may also be a custom object.

    With a `resume` directory, checkpoints are written there, and the same call resumes from them.
    Saving this call's result to that directory deletes them.

    Raises `VideoLifterError` if no scene can be reconstructed from the input.
    """
    return _lift_inputs(None, split_into_clips(frames), progress, resume, settings)


def extend(
    scene: Result | DirectoryPath,
    frames: FrameInput,
    progress: EventCallback = None,
    *,
    resume: DirectoryPath | None = None,
    **settings: Any,
) -> Result:
    """Return `scene`, a result or its directory, with more `frames` merged in, from any camera.

    The scene keeps its coordinates and, by default, its preset. Neither it nor its directory is
    changed. Raises `VideoLifterError` if `frames` do not overlap it.
    """
    existing_result = _load_scene(scene, progress)
    if settings.get("preset") is None:
        settings["preset"] = existing_result.typed_report.input_records[-1].preset
    if conflicting_settings := [
        name for name in ("poses", *SCALE_SOURCES) if settings.get(name) is not None
    ]:
        raise VideoLifterError(
            f"{conflicting_settings[0]} is not supported by extend, since the scene keeps its "
            "coordinates and scale. Omit it.",
            "invalid_argument",
        )
    return _lift_inputs(existing_result, split_into_clips(frames), progress, resume, settings)


def refine_scene(
    result: Result | DirectoryPath,
    progress: EventCallback = None,
    *,
    frames: FrameInput | Sequence[FrameInput] | None = None,
    masks: DirectoryPath | Sequence[str] | None = None,
    resume: DirectoryPath | None = None,
    **settings: Any,
) -> Result:
    """Return `result`, or the result in that directory, trained further. Neither is changed.

    The default `preset` is the next higher one than the result's. With `time_limit` and no
    `preset`, training uses the time given. The other `settings` are `gaussian_count`,
    `max_gaussians`, `step_count`, `max_size`, `device`, `rasterizer`, `without` and `seed`.

    The inputs and their masks are read from their recorded paths. `frames` and `masks` replace
    those that have moved or were arrays; for several inputs, pass lists. `progress` and `resume`
    are as for `lift`.
    """
    reporter = Progress(progress)
    result = _load_scene(result, progress)
    run = RefinementRun(result, frames, list_paths(masks or ()), settings, reporter)
    with ExitStack() as stack:
        checkpoints = CheckpointStore()
        if resume is not None:
            checkpoints = _enter_checkpoint_store(resume, run.build_identity(), reporter, stack)
        refined_result = run.refine_result(checkpoints)
    checkpoint_ids = (*result.checkpoint_ids, *_get_checkpoint_ids([checkpoints]))
    return replace(refined_result, checkpoint_ids=checkpoint_ids)


def track(
    frames: FrameInput,
    progress: EventCallback = None,
    *,
    resume: DirectoryPath | None = None,
    **settings: Any,
) -> TrackResult:
    """Estimate only the camera path, as the first stage of `lift` does with the same settings."""
    run = InputRun.from_input(frames, Config(**settings), Progress(progress))
    check_scale_before_tracking(run.config, run.uncropped_frames)
    with ExitStack() as stack:
        checkpoints = _open_checkpoints(run, resume, stack)
        reconstruction = run.restore_or_track(checkpoints, run.estimate_reconstruction)
    result = run.apply_scale(run.build_track_result(reconstruction))
    return replace(result, checkpoint_ids=_get_checkpoint_ids([checkpoints]))


def _load_scene(scene: Result | DirectoryPath, progress: EventCallback) -> Result:
    return require_scene(scene if isinstance(scene, TrackResult) else load(scene, progress))


def _lift_inputs(
    scene: Result | None,
    clips: Sequence[FrameInput],
    progress: EventCallback,
    resume: DirectoryPath | None,
    settings: dict[str, Any],
) -> Result:
    config, custom_prior = split_settings(settings)
    if len(clips) > 1 and (
        ambiguous_settings := [
            name for name in _SINGLE_INPUT_SETTINGS if getattr(config, name) is not None
        ]
    ):
        raise VideoLifterError(
            f"{ambiguous_settings[0]} applies to a single input, but there are {len(clips)}. "
            "Reconstruct one input, and extend the result with each of the others.",
            "invalid_argument",
        )
    existing_gaussian_count = len(scene.gaussians) if scene else 0
    runs = [
        InputRun.from_input(
            clip,
            _configure_input(config, input_index, len(clips), existing_gaussian_count),
            Progress(progress),
        )
        for input_index, clip in enumerate(clips)
    ]
    for run, clip in zip(runs, clips, strict=True):
        if isinstance(clip, list | tuple) and isinstance(clip[0], str | os.PathLike):
            run.input_files.digests["source"] = digest_source(
                Path(path).expanduser() for path in clip
            )
    _reject_duplicate_inputs(scene, runs)

    from videolifter.lifting import check_config  # torch is slow to import

    check_config(runs[0].config, runs[0].uncropped_frames)
    check_scale_before_tracking(runs[0].config, runs[0].uncropped_frames)
    with ExitStack() as stack:
        cluster = connect_cluster(config, stack)
        prior_digest = None if resume is None else digest_prior(config, custom_prior)
        checkpoint_stores = []
        for run in runs:
            if run is not runs[0]:
                run.progress.reset_start_time()
            checkpoint_stores.append(_open_checkpoints(run, resume, stack, scene, prior_digest))
            scene = _lift_input(run, scene, custom_prior, checkpoint_stores[-1], cluster)
    assert scene is not None
    return replace(scene, checkpoint_ids=_get_checkpoint_ids(checkpoint_stores))


def _get_checkpoint_ids(stores: list[CheckpointStore]) -> tuple[str, ...]:
    return tuple(store.directory.name for store in stores if store.directory)


def _lift_input(
    run: InputRun,
    existing_result: Result | None,
    custom_prior: Prior | None,
    checkpoints: CheckpointStore,
    cluster: RayWorkers | None,
) -> Result:
    """Lift the input of `run`, and append it to `existing_result` unless that is None."""
    from videolifter.lifting import SceneBuilder

    builder = SceneBuilder(run.config, run.progress, custom_prior, cluster)
    if existing_result is None:
        return run.lift_frames(run.estimate_reconstruction, builder, custom_prior, checkpoints)
    existing_scene = _build_existing_scene(existing_result)

    def register_frames(scope: CheckpointStore) -> SparseReconstruction:
        reference_views = existing_scene.render_reference_views(builder.device)
        return register_footage(run.frame_source, reference_views, run.config, run.progress, scope)

    addition = run.lift_frames(register_frames, builder, custom_prior, checkpoints, existing_scene)
    return append_input(existing_result, addition)


def _build_existing_scene(result: Result) -> ExistingScene:
    from videolifter.lifting.chunks.existing_scene import ExistingScene

    report = result.typed_report
    pixel_count = max(record.training_pixel_count for record in report.input_records)
    training_indices = report.frames_used or [camera.index for camera in result.cameras]
    return ExistingScene(
        result.gaussians, result.get_cropped_reconstruction(), training_indices, pixel_count
    )


def _configure_input(
    config: Config, input_index: int, input_count: int, existing_gaussian_count: int
) -> Config:
    """Return `config` for input `input_index`, with its fraction of the budget settings.

    Only the first input keeps the scale settings.
    """
    overrides: dict[str, Any] = {}
    if input_index:
        overrides |= dict.fromkeys((*SCALE_SOURCES, "metric_depth_unit"))
    if config.time_limit is not None:
        overrides["time_limit"] = max(1, config.time_limit / input_count)
    if config.step_count is not None:
        overrides["step_count"] = max(1, config.step_count // input_count)
    for name in ("max_gaussians", "gaussian_count"):
        if (total_count := getattr(config, name)) is None:
            continue
        gaussians_per_input = (total_count - existing_gaussian_count) // input_count
        if gaussians_per_input < MIN_GAUSSIANS:
            raise VideoLifterError(
                f"{name}={total_count} is too small: the scene has "
                f"{existing_gaussian_count:,} Gaussians, and each new input needs "
                f"{MIN_GAUSSIANS:,}. Set {name} to at least "
                f"{existing_gaussian_count + input_count * MIN_GAUSSIANS:,}.",
                "invalid_argument",
            )
        overrides[name] = total_count - gaussians_per_input * (input_count - 1 - input_index)
    return replace(config, **overrides)


def _reject_duplicate_inputs(existing_result: Result | None, runs: list[InputRun]) -> None:
    """Raise if an input of `runs` is in `existing_result` or repeats an earlier input."""
    existing_ranges = set()
    for record in existing_result.inputs if existing_result else []:
        # Formats 1 and 2 store a path and no digest.
        if source_key := record.files.digests.get("source") or (
            record.source and record.source.resolve()
        ):
            existing_ranges.add((source_key, record.settings.start or 0, record.settings.end))
    for run in runs:
        digest = run.input_files.digests.get("source")
        time_range = run.config.start or 0, run.config.end
        source_keys = digest, run.source and run.source.resolve()
        if any((source_key, *time_range) in existing_ranges for source_key in source_keys):
            raise VideoLifterError(
                f"{run.source or 'This list of images'} is part of the scene already. "
                "Pass a different input, or select a different range with --start and --end.",
                "invalid_argument",
            )
        if digest:
            existing_ranges.add((digest, *time_range))


def _open_checkpoints(
    run: InputRun,
    resume: DirectoryPath | None,
    stack: ExitStack,
    existing_result: Result | None = None,
    prior_digest: str | None = None,
) -> CheckpointStore:
    if resume is None:
        return CheckpointStore()
    identity = build_run_identity(run.source or run.uncropped_frames, run.config)
    if existing_result is not None:
        identity["scene"] = digest_gaussians(existing_result.gaussians)
    if prior_digest is not None:
        identity["prior code or weights"] = prior_digest
    return _enter_checkpoint_store(resume, identity, run.progress, stack)


def _enter_checkpoint_store(
    resume: DirectoryPath, identity: dict[str, Any], progress: Progress, stack: ExitStack
) -> CheckpointStore:
    """Lock `resume` and open the checkpoints of `identity` in it, until `stack` closes."""
    directory = Path(resume).expanduser()
    stack.enter_context(lock_directory(directory))
    return stack.enter_context(open_checkpoint_store(directory, identity, progress))
