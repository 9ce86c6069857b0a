"""`benchmark`: a resumable run of one evaluation for each scene of a data set."""

from __future__ import annotations

import os
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from videolifter import __version__
from videolifter.distributed import open_ray_workers
from videolifter.distributed.file_staging import StagedJob, run_staged_jobs
from videolifter.errors import VideoLifterError
from videolifter.evaluation.datasets.clips import Clip
from videolifter.evaluation.datasets.discovery import find_scenes
from videolifter.evaluation.datasets.published import PUBLISHED_DATASETS
from videolifter.evaluation.prerequisites import (
    check_dependencies,
    check_settings,
    get_custom_prior,
)
from videolifter.evaluation.protocols import EvaluationProtocol, get_protocol
from videolifter.evaluation.tables import compute_mean_scores, write_tables
from videolifter.evaluation.trial import (
    SCENE_DIRECTORY,
    SCORES_DIRECTORY,
    Trial,
)
from videolifter.formats.report import read_report
from videolifter.formats.result_directory import lock_directory, write_directory
from videolifter.pipeline.inputs.input_files import digest_setting_path, find_setting_paths
from videolifter.pipeline.job_lists import create_job_record, read_job_list, send_job_warnings
from videolifter.pipeline.reruns import check_same_conditions
from videolifter.pipeline.resume import digest_prior
from videolifter.pipeline.run import serialise_config
from videolifter.progress import Event, Note, ignore_event, issue_warning
from videolifter.scene.privacy import redact_settings
from videolifter.scene.result import Result
from videolifter.support.digests import digest_code
from videolifter.support.processes import Outcome, get_peak_memory_gb, run_isolated

_SUMMARY_EXCLUDED_KEYS = ("withheld", "config", "files", "made_from")
"""Keys of a scene's scores that the summary omits."""


def benchmark(
    dataset: str,
    root: str | os.PathLike[str],
    output: str | os.PathLike[str],
    progress: Callable[[Event], None] | None = None,
    *,
    protocol: str | None = None,
    scenes: Collection[str] | None = None,
    reference_poses: bool = False,
    lpips: bool = True,
    restart: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Evaluate every scene of `dataset` under `root`.

    `dataset` is `mipnerf360`, `tanks-3dgs`, `deep-blending`, `co3d`, `tanks`, `tanks-long`, or
    `folder` for any sequences. With `reference_poses`, the cameras are the data set's own.

    Scenes that `output` already holds are reused, unless `restart`. A scene that fails is listed
    under `failed` in the returned report. Each scene runs in its own process, so a script must call
    this under `if __name__ == "__main__":`. With `ray`, scenes run in parallel on its workers.
    """
    published_dataset = PUBLISHED_DATASETS.get(dataset)
    default_protocol = published_dataset.protocol if published_dataset else "standard"
    evaluation_protocol = get_protocol(protocol or default_protocol, reference_poses)
    output_directory = Path(output).expanduser()
    send_event = issue_warning if progress is None else progress
    ray_address = settings.pop("ray", None)  # `ray` does not affect scores
    checked_config = check_settings(settings, evaluation_protocol)
    custom_prior = get_custom_prior(settings)
    config = serialise_config(checked_config, custom_prior)
    clip_loaders = find_scenes(dataset, Path(root).expanduser())
    if unknown_names := [name for name in scenes or () if name not in clip_loaders]:
        raise VideoLifterError(
            f"There is no scene {unknown_names[0]}. The scenes are {', '.join(clip_loaders)}.",
            "invalid_argument",
        )
    if len(scenes or clip_loaders) > 1 and (config["masks"] or config["depth"]):
        raise VideoLifterError(
            "A directory of masks or depth maps applies to one scene. Select it with --scenes.",
            "invalid_argument",
        )
    conditions: dict[str, Any] = {
        "dataset": dataset,
        "protocol": evaluation_protocol.name,
        "reference_poses": reference_poses,
        "videolifter_version": __version__,
    }
    setting_paths = find_setting_paths(config)
    conditions |= {
        f"{name}_digest": digest_setting_path(name, path)[:16]
        for name, path in setting_paths.items()
    }
    conditions["code_digest"] = digest_code()
    with suppress(VideoLifterError):  # with Ray, only the workers need a learned prior
        conditions["prior_digest"] = digest_prior(checked_config, custom_prior)
    report = _initialise_report(
        output_directory, conditions | {"config": redact_settings(config)}, restart
    )
    check_dependencies(lpips and ray_address is None)
    settings |= setting_paths  # a `Path` is staged on the worker with its files
    private_paths = [Path(root), output_directory, *setting_paths.values()]

    def save_report() -> None:
        report["scenes"] = {
            name: report["scenes"][name] for name in clip_loaders if name in report["scenes"]
        }
        # A mean without the failed scenes would be biased upwards.
        report["mean"] = {} if report["failed"] else compute_mean_scores(report["scenes"].values())
        write_directory(output_directory, partial(write_tables, report), report)

    selected_names = list(scenes or clip_loaders)

    def forward_event(name: str, event: Event) -> None:
        if isinstance(event, Note) and event.severity != "info":
            event = event.add_prefix(name)
        send_event(event)

    def record_outcome(name: str, outcome: Outcome) -> None:
        job_record = create_job_record(outcome, [*private_paths, Path(root, name)])
        if error := outcome.error:
            send_event(
                Note(
                    "\n".join([f"{name} failed: {error}", *getattr(error, "__notes__", ())]),
                    error.code,
                )
            )
            report["failed_codes"][name] = job_record.error_code
            report["failed"][name] = job_record.error_message
        else:
            report["scenes"][name] = {
                key: value
                for key, value in job_record.value.items()
                if key not in _SUMMARY_EXCLUDED_KEYS
            }
        save_report()

    def prepare_scene(name: str) -> dict[str, Any] | Callable[..., dict[str, Any]]:
        return _load_scores_or_create_task(
            clip_loaders[name](),
            evaluation_protocol,
            output_directory / name,
            settings,
            lpips,
            report["run"],
        )

    def iter_pending_scenes() -> Iterator[tuple[str, Callable[..., dict[str, Any]]]]:
        for scene_number, name in enumerate(selected_names, 1):
            send_event(
                Note(f"Scene {scene_number} of {len(selected_names)}: {name}", "step_started")
            )
            report["scenes"].pop(name, None)
            preparation_outcome = Outcome.from_call(partial(prepare_scene, name))
            if callable(preparation_outcome.value):
                yield name, preparation_outcome.value
                continue
            if not preparation_outcome.error:
                send_event(Note("It is done already.", "step_done"))
                send_job_warnings(name, preparation_outcome.value, send_event)
            record_outcome(name, preparation_outcome)

    with lock_directory(output_directory):
        if ray_address is None:
            save_report()
            for name, task in iter_pending_scenes():
                record_outcome(
                    name,
                    Outcome.from_call(partial(run_isolated, task, partial(forward_event, name))),
                )
            return report
        with open_ray_workers(
            ray_address, config["device"] != "cpu", len(selected_names)
        ) as workers:
            save_report()
            jobs = (
                (name, _create_ray_job(task, output_directory / name, lpips))
                for name, task in iter_pending_scenes()
            )
            for name, outcome in run_staged_jobs(jobs, workers):
                record_outcome(name, outcome)
                if not outcome.error:
                    send_job_warnings(name, outcome.value, send_event)
                    send_event(Note(f"{name} is done.", "step_done"))
    return report


def _initialise_report(
    output_directory: Path, conditions: dict[str, Any], restart: bool
) -> dict[str, Any]:
    """Return the initial report, with the scenes of an earlier run under the same `conditions`."""
    run_id, scenes = uuid.uuid4().hex, {}
    if stored_job_list := read_job_list(output_directory, "run", restart):
        current_conditions = conditions | conditions["config"]
        del current_conditions["config"]
        stored_job_list.check_conditions(current_conditions, "a benchmark", "--restart")
        run_id, scenes = stored_job_list.report["run"], stored_job_list.report["scenes"]
    return conditions | {"run": run_id, "scenes": scenes, "failed": {}, "failed_codes": {}}


def _load_scores_or_create_task(
    clip: Clip,
    protocol: EvaluationProtocol,
    scene_directory: Path,
    settings: Mapping[str, Any],
    lpips: bool,
    run_id: str,
) -> dict[str, Any] | Callable[..., dict[str, Any]]:
    scene_provenance = {"run": run_id, "input_digest": clip.digest_frames()[:16]}
    scores_provenance = scene_provenance | {"reference": clip.digest_reference()}
    if protocol.uses_reference_poses:
        scene_provenance = scores_provenance
    scores = read_report(scene_directory / SCORES_DIRECTORY) or {}
    if scores.get("made_from") == scores_provenance and ("lpips" in scores or not lpips):
        return scores
    create_trial = partial(Trial, clip, protocol, scene_directory, settings)
    return partial(_evaluate_scene, create_trial, scene_provenance, scores_provenance, lpips)


def _create_ray_job(
    task: Callable[..., dict[str, Any]], scene_directory: Path, lpips: bool
) -> StagedJob:
    return StagedJob(
        partial(_run_on_worker, task, lpips),
        (scene_directory / SCENE_DIRECTORY, scene_directory / SCORES_DIRECTORY),
    )


def _run_on_worker(task: Callable[..., dict[str, Any]], lpips: bool) -> dict[str, Any]:
    """Run `task` in a subprocess, since a reused Ray worker would misreport peak memory."""
    check_dependencies(lpips)
    return run_isolated(task, ignore_event)


def _evaluate_scene(
    create_trial: Callable[..., Trial],
    scene_provenance: dict[str, str],
    scores_provenance: dict[str, str],
    lpips: bool,
    callback: Callable[[Event], None],
) -> dict[str, Any]:
    """Return the scene's scores. Reconstruct it first, unless this run has already saved it."""
    trial = create_trial(callback)
    scene_report = read_report(trial.directory / SCENE_DIRECTORY) or {}
    stored_provenance = scene_report.get("evaluation", {}).get("made_from", {})
    result = None
    if stored_provenance.get("run") == scene_provenance["run"]:  # only `restart` begins another run
        check_same_conditions(
            trial.directory, "a scene", stored_provenance, scene_provenance, "--restart"
        )
        result = trial.load_scene()
    if not isinstance(result, Result):
        result = trial.reconstruct_scene()
        run_details = {"made_from": scene_provenance, "peak_memory_gb": get_peak_memory_gb()}
        evaluation = (result.typed_report.evaluation or {}) | run_details
        result = result.replace_report(evaluation=evaluation)
        result.save(trial.directory / SCENE_DIRECTORY)
    trial.score_result(result, lpips, made_from=scores_provenance)
    return read_report(trial.directory / SCORES_DIRECTORY) or {}
