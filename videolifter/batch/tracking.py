"""`track_many`: runs `track` on each clip, in local worker processes or on a Ray cluster."""

from __future__ import annotations

import hashlib
import json
import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from videolifter import __version__
from videolifter.batch import CLIP_TIMEOUT_SECONDS
from videolifter.batch.manifest import MANIFEST_FILE, ClipRecord, open_manifest, read_manifest
from videolifter.capture import open_frame_source
from videolifter.capture.clip_discovery import (
    digest_file_metadata,
    find_clips,
    get_clip_name,
    list_entries,
    locate_frames,
)
from videolifter.config import Config
from videolifter.distributed import open_ray_workers
from videolifter.distributed.file_staging import StagedJob, run_staged_jobs
from videolifter.errors import VideoLifterError
from videolifter.formats.project import make_relative_path, read_project, write_project
from videolifter.formats.report import REPORT_FILE, read_report
from videolifter.formats.result_directory import (
    CAMERA_FILE,
    MODEL_DIRECTORY,
    SCENE_FILE,
    ReplacePolicy,
    check_destination,
    find_modified_files,
    lock_directory,
    write_directory,
)
from videolifter.pipeline.inputs.input_files import find_setting_paths
from videolifter.pipeline.job_lists import create_job_record, read_job_list, send_job_warnings
from videolifter.pipeline.reruns import (
    Invocation,
    describe_invocation,
    is_already_done,
)
from videolifter.progress import (
    Event,
    Progress,
    ignore_event,
    serialise_notes,
)
from videolifter.scene.privacy import redact_report, redact_settings
from videolifter.support.digests import digest_code
from videolifter.support.processes import Outcome, run_in_processes

_SINGLE_CLIP_SETTINGS = ("poses", "camera_distance", "depth")
_PER_CLIP_DIRECTORY_SETTINGS = ("masks", "metric_depth")
_COMMAND = "track --workers"
_MAX_NAME_LENGTH = 50
_STATISTIC_KEYS = ("frames", "frames_posed", "metric", "seconds")

_ResumeMode = Literal["resume", "overwrite", "restart"]


def track_many(
    inputs: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    output: str | os.PathLike[str],
    progress: Callable[[Event], None] | None = None,
    *,
    on_clip: Callable[[ClipRecord], None] | None = None,
    workers: int | None = None,
    restart: bool = False,
    overwrite: bool = False,
    clip_timeout: float = CLIP_TIMEOUT_SECONDS,
    **settings: Any,
) -> list[ClipRecord]:
    """Track `inputs`: videos, frame directories, directories of clips, or `.txt` lists of clips.

    Return each clip's record of `clips.jsonl`, in input order and with the absolute path in `clip`;
    `on_clip` is called with each record as its clip ends. A clip that fails, or takes more than
    `clip_timeout` seconds, does not raise. Results that `output` already holds are kept, unless
    `restart`. A result of another input or settings is replaced only if `overwrite` or `restart`.
    The clips are tracked by `workers` processes, so a script must call this under
    `if __name__ == "__main__":`, or else on the cluster that the setting `ray` names.
    """
    output_directory, ray_address = Path(output).expanduser().resolve(), settings.pop("ray", None)
    config = _validate_settings(settings, workers, ray_address)
    if not 0 < clip_timeout < math.inf:
        raise VideoLifterError(
            f"clip_timeout must be a positive number of seconds, not {clip_timeout}.",
            "invalid_argument",
        )
    clip_paths = find_clips(
        [inputs] if isinstance(inputs, str | os.PathLike) else inputs, output_directory
    )
    if not clip_paths:
        raise VideoLifterError(
            "inputs contains no clips to track. Specify at least one clip.", "invalid_argument"
        )
    mode: _ResumeMode = "restart" if restart else "overwrite" if overwrite else "resume"
    clips = [
        _Clip(path, output_directory, settings, mode, config["weights_digest"])
        for path in clip_paths
    ]
    if any(settings.get(name) for name in _PER_CLIP_DIRECTORY_SETTINGS):
        _check_unique_clip_names(clips)
    reporter = Progress(progress)

    with lock_directory(output_directory), ExitStack() as exit_stack:
        records = _read_resumable_records(output_directory, config, mode)

        def get_record_with_path(clip: _Clip) -> ClipRecord:
            return records[clip.id] | {"clip": str(clip.path)}

        def report_clip(clip: _Clip) -> None:
            send_job_warnings(clip.directory.name, records[clip.id], reporter.send_note)
            if on_clip:
                on_clip(get_record_with_path(clip))

        pending_clips = [clip for clip in clips if not clip.is_up_to_date(records.get(clip.id))]
        # Most failures recur, so failed clips are retried last and do not delay new clips.
        pending_clips.sort(key=lambda clip: clip.id in records)
        outcomes = _start_jobs(
            pending_clips, workers, ray_address, clip_timeout, config, exit_stack
        )
        append_record = _open_output_directory(output_directory, config, clips, records, exit_stack)
        pending_paths = {clip.path for clip in pending_clips}
        for clip in clips:
            if clip.path not in pending_paths:
                report_clip(clip)
        with reporter.time_stage("track clips", len(pending_clips)) as advance:
            for (clip, fingerprint), outcome in outcomes:
                append_record(clip.create_record(outcome, fingerprint))
                report_clip(clip)
                advance(1)
    return list(map(get_record_with_path, clips))


@dataclass(frozen=True)
class _Clip:
    path: Path
    output_directory: Path
    settings: dict[str, Any]
    mode: _ResumeMode
    weights_digest: str | None

    @property
    def name(self) -> str:
        return get_clip_name(self.path)

    @property
    def id(self) -> str:
        """A digest of `path` only, which is stable when the list of clips changes."""
        return hashlib.sha256(os.fsencode(self.path)).hexdigest()[:12]

    @property
    def directory(self) -> Path:
        return self.output_directory / f"{self.name[:_MAX_NAME_LENGTH].lstrip('.')}-{self.id}"

    @property
    def source(self) -> Path:
        return Path(os.path.realpath(locate_frames(self.path)))

    @property
    def setting_directories(self) -> dict[str, Path]:
        """The clip's subdirectory of each setting in `_PER_CLIP_DIRECTORY_SETTINGS`."""
        return {
            name: Path(root).expanduser().absolute() / self.name
            for name in _PER_CLIP_DIRECTORY_SETTINGS
            if (root := self.settings.get(name))
        }

    def compute_fingerprint(self) -> str | None:
        """Return a digest of the input files' metadata, or None if a file is inaccessible.

        Unlike `digest_source` it reads no content, so a rerun skips tracked clips at no cost.
        """
        from videolifter.pipeline.inputs.data_set_masks import list_mask_files

        mask_paths = list_mask_files(self.source) if os.path.isdir(self.source) else []
        paths = self.source, *self.setting_directories.values(), *mask_paths
        try:
            return digest_file_metadata(
                file for path in paths for file in (list_entries(path) if path.is_dir() else [path])
            )
        except OSError:
            return None

    def is_up_to_date(self, record: ClipRecord | None) -> bool:
        """Return whether `record` is of a tracked clip with unmodified input and result files.

        This does not read the clip. `_choose_replace_policy` handles all other clips.
        """
        if record is None or record.get("status") != "tracked" or not record.get("stamp"):
            return False
        if record["stamp"] != self.compute_fingerprint():
            return False
        has_result_files = all(
            (self.directory / name).is_file() for name in (REPORT_FILE, CAMERA_FILE)
        )
        return (
            has_result_files
            and read_report(self.directory) is not None
            and not _find_modified_track_files(self.directory)
        )

    def create_task(self) -> Callable[[], ClipRecord]:
        settings = self.settings | self.setting_directories
        return partial(
            _track_clip, self.source, self.directory, settings, self.mode, self.weights_digest
        )

    def create_record(self, outcome: Outcome, fingerprint: str | None) -> ClipRecord:
        private_paths = [self.path, self.source, self.directory, *self.setting_directories.values()]
        private_paths += find_setting_paths(self.settings).values()
        job_record = create_job_record(outcome, private_paths, self.directory)
        statistics = (
            {**dict.fromkeys(_STATISTIC_KEYS), **serialise_notes(())}
            if job_record.has_failed
            else job_record.value
        )
        return {
            "id": self.id,
            "clip": self.path.name if self.path.is_file() else self.name,
            "status": "failed" if job_record.has_failed else "tracked",
            "error": job_record.error_message,
            "error_code": job_record.error_code,
            "folder": None if job_record.has_failed else self.directory.name,
            **redact_report(statistics, private_paths),
            "stamp": fingerprint,
        }


def _find_modified_track_files(directory: Path) -> list[str]:
    """Return the modified files in `directory`, except `SCENE_FILE`, which `track` never writes."""
    return [name for name in find_modified_files(directory) if name != SCENE_FILE]


def _choose_replace_policy(
    directory: Path, invocation: Invocation, mode: _ResumeMode
) -> ReplacePolicy | None:
    """Return the policy for writing to `directory`, or None if it has `invocation`'s result."""
    if mode == "restart":
        return "modified"
    try:
        return None if is_already_done(directory, invocation) else "nothing"
    except VideoLifterError:
        if mode == "overwrite":
            return "modified"
        if read_project(directory).get("invocation") != invocation:
            raise
    # The stored result has the same `invocation`, so tracking again only restores its files.
    has_modified_model = any(
        name.startswith(MODEL_DIRECTORY) for name in _find_modified_track_files(directory)
    )
    return "modified" if has_modified_model else "unmodified"


def _validate_settings(
    settings: dict[str, Any], workers: int | None, ray_address: str | None
) -> dict[str, Any]:
    """Validate `settings` and `workers`, and return the redacted config for the report."""
    if single_clip_names := [
        name for name in _SINGLE_CLIP_SETTINGS if settings.get(name) is not None
    ]:
        raise VideoLifterError(
            f"The setting {single_clip_names[0]} is for a single clip. Track that clip separately.",
            "invalid_argument",
        )
    if workers is not None and (ray_address is not None or workers < 1):
        raise VideoLifterError(
            f"workers={workers} is invalid: it must be at least 1, "
            "and cannot be combined with ray.",
            "invalid_argument",
        )
    config = json.loads(json.dumps(asdict(Config(**settings)), default=float))
    weights_digest = None
    if metric_model := config["metric_model"]:
        from videolifter.pipeline.scaling.depth_model import digest_depth_model

        settings["metric_model"] = (
            metric_model  # a str, since a `Path`'s files are sent with every clip
        )
        with (
            suppress(VideoLifterError) if ray_address else nullcontext()
        ):  # only Ray's workers need it
            weights_digest = digest_depth_model(metric_model)[:16]
    return redact_settings(config) | {"weights_digest": weights_digest}


def _check_unique_clip_names(clips: list[_Clip]) -> None:
    [(clip_name, clip_count)] = Counter(clip.name for clip in clips).most_common(1)
    if clip_count > 1:
        raise VideoLifterError(
            f"{clip_count} clips are named {clip_name}, and would share their masks or "
            "depth maps. Rename them, or track them in separate runs.",
            "invalid_argument",
        )


def _read_resumable_records(
    directory: Path, config: dict[str, Any], mode: _ResumeMode
) -> dict[str, ClipRecord]:
    """Return the records in `directory`. A manifest holds only one `config` and code digest."""
    stored_job_list = read_job_list(directory, "ledger", restart=mode == "restart")
    if stored_job_list is None:
        return {}
    records, conditions = read_manifest(directory), {"code_digest": digest_code()} | config
    if mode == "overwrite":
        return records if stored_job_list.matches_conditions(conditions) else {}
    if records or any(directory.glob(f"*/{REPORT_FILE}")):
        stored_job_list.check_conditions(conditions, "clips", "--overwrite")
    return records


def _open_output_directory(
    directory: Path,
    config: dict[str, Any],
    clips: list[_Clip],
    records: dict[str, ClipRecord],
    exit_stack: ExitStack,
) -> Callable[[ClipRecord], None]:
    report = {
        "ledger": MANIFEST_FILE,
        "videolifter_version": __version__,
        "code_digest": digest_code(),
        "config": config,
    }
    clip_paths = read_project(directory).get("clips", {})
    clip_paths |= {clip.id: make_relative_path(directory, clip.path) for clip in clips}
    if read_report(directory) and not records:  # delete stale records before storing `config`
        (directory / MANIFEST_FILE).unlink(missing_ok=True)
    write_directory(
        directory, lambda staging: write_project(staging, {"clips": clip_paths}), report
    )
    return exit_stack.enter_context(open_manifest(directory, records))


def _start_jobs(
    clips: list[_Clip],
    workers: int | None,
    ray_address: str | None,
    timeout_seconds: float,
    config: dict[str, Any],
    exit_stack: ExitStack,
) -> Iterator[tuple[tuple[_Clip, str | None], Outcome]]:
    """Start a job for each of `clips`, and return the outcomes by clip and fingerprint.

    A fingerprint is computed before its clip is read, so the next run detects a concurrent change.
    """
    if ray_address is not None and clips:
        use_gpu = bool(config["metric_model"]) and config["device"] != "cpu"
        jobs = (
            ((clip, clip.compute_fingerprint()), StagedJob(clip.create_task(), (clip.directory,)))
            for clip in clips
        )
        return run_staged_jobs(
            jobs, exit_stack.enter_context(open_ray_workers(ray_address, use_gpu)), timeout_seconds
        )

    from cv2 import getNumberOfCPUs  # applies the cgroup CPU quota

    # A metric model needs gigabytes of memory in each process.
    worker_count = workers or (1 if config["metric_model"] else getNumberOfCPUs())
    keyed_tasks = (((clip, clip.compute_fingerprint()), clip.create_task()) for clip in clips)
    thread_count = max(1, getNumberOfCPUs() // worker_count)
    return exit_stack.enter_context(
        closing(run_in_processes(keyed_tasks, worker_count, thread_count, timeout_seconds))
    )


def _track_clip(
    source: Path,
    directory: Path,
    settings: dict[str, Any],
    mode: _ResumeMode,
    weights_digest: str | None,
) -> ClipRecord:
    from videolifter.api import track
    from videolifter.capture.video.container import check_not_truncated
    from videolifter.exporting.cameras import list_camera_file_notes
    from videolifter.pipeline.storage import TRACK_RESULT_FILES, load, write_result

    start_time = time.perf_counter()
    invocation = describe_invocation(
        _COMMAND, [source], asdict(Config(**settings)), code=digest_code(), weights=weights_digest
    )
    if None in invocation["input"]:
        open_frame_source(source)  # raises the error that makes `source` unreadable
    if policy := _choose_replace_policy(directory, invocation, mode):
        check_destination(directory, (*TRACK_RESULT_FILES, CAMERA_FILE), policy)
        if source.is_file():
            check_not_truncated(source, end=settings.get("end"))
        result = track(source, ignore_event, **settings)
        write_result(result, directory, policy, invocation, with_camera_file=True)
        seconds = round(time.perf_counter() - start_time, 2)
    else:
        result = load(directory, ignore_event)
        seconds = result.typed_report.total_seconds or 0.0
    notes = [*(result.typed_report.notes or []), *list_camera_file_notes(result)]
    posed_count = len(result.cameras)
    statistics = posed_count + len(result.unposed), posed_count, result.metric, seconds
    return {**dict(zip(_STATISTIC_KEYS, statistics, strict=True)), **serialise_notes(notes)}
