"""Runs jobs that use files on workers that share no file system with the driver.

Each `Path` in a job is sent with its content, and is recreated on the worker at the same path
below a temporary directory. Relative paths in a result are therefore valid on both machines.
"""

from __future__ import annotations

import io
import os
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from videolifter.distributed.workers import RayWorkers
from videolifter.errors import VideoLifterError
from videolifter.formats.report import REPORT_FILE, read_report
from videolifter.formats.result_directory import write_directory
from videolifter.support.processes import Outcome, run_with_timeout


class StagedJob(NamedTuple):
    task: Callable[[], Any]
    """A directory argument is sent with its direct files, unless it is a result or its parent."""
    result_directories: tuple[Path, ...]
    """The result directories that `task` may write. They are copied to the worker and back."""


class _ResultFiles(NamedTuple):
    report: dict[str, Any]
    files: dict[str, bytes]


def run_staged_jobs[Key](
    jobs: Iterable[tuple[Key, StagedJob]], workers: RayWorkers, timeout_seconds: float | None = None
) -> Iterator[tuple[Key, Outcome]]:
    """Yield outcomes in completion order. Files are read only when a worker is about to be free.

    `timeout_seconds` counts from a job's start on its worker, so time in the queue is excluded.
    """
    pending_jobs: dict[Future[Any], tuple[Key, StagedJob]] = {}

    def wait_for_outcomes() -> Iterator[tuple[Key, Outcome]]:
        for future in wait(pending_jobs, return_when=FIRST_COMPLETED).done:
            key, job = pending_jobs.pop(future)
            yield key, Outcome.from_call(partial(_store_results, future, job))

    for key, job in jobs:
        submission = Outcome.from_call(partial(_submit_job, job, workers, timeout_seconds))
        if submission.error:
            yield key, submission
            continue
        pending_jobs[submission.value] = key, job
        while len(pending_jobs) > 1.25 * workers.capacity:
            yield from wait_for_outcomes()
    while pending_jobs:
        yield from wait_for_outcomes()


class _PathPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, result_directories: list[Path]) -> None:
        super().__init__(file)
        self._output_directories = {
            directory
            for result_directory in result_directories
            for directory in (result_directory, result_directory.parent)
        }
        self.directories: set[str] = set()
        self.files: dict[str, bytes] = {}

    def persistent_id(self, value: Any) -> str | None:
        if not isinstance(value, Path):
            return None
        path = Path(os.path.abspath(value))
        member_paths = [path]
        if path.is_dir() and path not in self._output_directories:
            self.directories.add(str(path))
            member_paths = [
                member_path
                for member_path in path.iterdir()
                if not member_path.name.startswith(".")
            ]
        self.files.update({str(file): file.read_bytes() for file in member_paths if file.is_file()})
        return str(path)


class _PathUnpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, root: str) -> None:
        super().__init__(file)
        self._root = root

    def persistent_load(self, path: str) -> Path:
        return Path(self._root + path)


def _submit_job(job: StagedJob, workers: RayWorkers, timeout_seconds: float | None) -> Future[Any]:
    result_directories = [Path(os.path.abspath(directory)) for directory in job.result_directories]
    pickler = _PathPickler(pickled_job := io.BytesIO(), result_directories)
    pickler.dump((job.task, job.result_directories))
    for directory in result_directories:
        if existing_result := _read_result(directory):
            pickler.files |= {
                str(directory / name): data for name, data in existing_result.files.items()
            }
            pickler.files[str(directory / REPORT_FILE)] = (directory / REPORT_FILE).read_bytes()
    return workers.submit(
        _run_staged_job, pickled_job.getvalue(), pickler.directories, pickler.files, timeout_seconds
    )


def _run_staged_job(
    pickled_job: bytes,
    directories: set[str],
    files: dict[str, bytes],
    timeout_seconds: float | None,
) -> tuple[Outcome, list[_ResultFiles | None]]:
    with tempfile.TemporaryDirectory(prefix="videolifter-") as temporary_directory:
        root = os.path.realpath(temporary_directory)
        for directory in directories:
            os.makedirs(root + directory, exist_ok=True)
        _write_files(files, Path(root))
        files.clear()
        task, result_directories = _PathUnpickler(io.BytesIO(pickled_job), root).load()
        previous_reports = [read_report(directory) for directory in result_directories]
        # Only another process can stop a job that hangs in native code.
        outcome = (
            run_with_timeout(task, timeout_seconds) if timeout_seconds else Outcome.from_call(task)
        )
        if outcome.error:
            outcome.error.args = (str(outcome.error).replace(root, ""),)
        return outcome, [
            _read_result(directory) if read_report(directory) != report else None
            for directory, report in zip(result_directories, previous_reports, strict=True)
        ]


def _store_results(
    future: Future[tuple[Outcome, list[_ResultFiles | None]]], job: StagedJob
) -> Any:
    """Store the results, also those completed before a failure, as a local run would."""
    outcome, results = future.result()
    for directory, result in zip(job.result_directories, results, strict=True):
        if result:
            write_directory(directory, partial(_write_files, result.files), result.report)
            for name in result.report["files"].keys() - result.files.keys():
                (directory / name).unlink(missing_ok=True)  # the job deleted its copy
    if outcome.error:
        raise outcome.error
    return outcome.value


def _read_result(directory: Path) -> _ResultFiles | None:
    if (report := read_report(directory)) is None:
        return None
    if any(Path(name).is_absolute() or ".." in Path(name).parts for name in report["files"]):
        raise VideoLifterError(
            f"{directory / REPORT_FILE} lists files outside its directory. Remove it.",
            "result_damaged",
        )
    existing_names = (name for name in report["files"] if (directory / name).is_file())
    return _ResultFiles(report, {name: (directory / name).read_bytes() for name in existing_names})


def _write_files(files: dict[str, bytes], directory: Path) -> None:
    for name, data in files.items():
        path = directory / name.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
