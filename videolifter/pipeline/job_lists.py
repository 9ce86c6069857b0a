"""The resumable job list of a batch or a benchmark: its resume conditions and its job records."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from videolifter.errors import VideoLifterError
from videolifter.formats.report import read_report
from videolifter.pipeline.reruns import check_same_conditions, list_differences
from videolifter.progress import NoteCallback, read_warnings
from videolifter.scene.privacy import redact_text
from videolifter.support.processes import Outcome


@dataclass(frozen=True)
class StoredJobList:
    """The report of a previous run, whose results are reused only under equal conditions.

    Conditions are keys of the report or of its `config`, with their values.
    """

    directory: Path
    report: dict[str, Any]

    def matches_conditions(self, conditions: Mapping[str, Any]) -> bool:
        return not list_differences(self._stored_conditions, conditions)

    def check_conditions(self, conditions: Mapping[str, Any], content: str, option: str) -> None:
        """Raise if `conditions` differ, with a message that names `content` and `option`."""
        check_same_conditions(self.directory, content, self._stored_conditions, conditions, option)

    @property
    def _stored_conditions(self) -> dict[str, Any]:
        return {**self.report, **self.report["config"]}


def read_job_list(directory: Path, marker_key: str, restart: bool) -> StoredJobList | None:
    """Return the job list to resume, or None if `directory` has no report or `restart` is set.

    Raise if the report lacks `marker_key`, which identifies the command that wrote it.
    """
    report = read_report(directory)
    if report is not None and marker_key not in report:
        raise VideoLifterError(
            f"{directory} holds another kind of result. Specify a different output directory.",
            "output_exists",
        )
    return None if report is None or restart else StoredJobList(directory, report)


@dataclass(frozen=True)
class JobRecord:
    """The stored form of a job's `Outcome`: its return value, or its redacted error."""

    value: Any = None
    error_message: str | None = None
    error_code: str | None = None

    @property
    def has_failed(self) -> bool:
        return self.error_message is not None


def create_job_record(
    outcome: Outcome, private_paths: list[Path], job_directory: Path | None = None
) -> JobRecord:
    """Return the record of `outcome`, with `private_paths` redacted from its error message.

    The message refers to `job_directory` by its name, which the job list stores anyway.
    """
    if outcome.error is None:
        return JobRecord(outcome.value)
    message = str(outcome.error)
    if job_directory is not None:
        message = message.replace(str(job_directory), job_directory.name)
    return JobRecord(None, redact_text(message, private_paths), outcome.error.code)


def send_job_warnings(job_name: str, job_report: Mapping[str, Any], on_note: NoteCallback) -> None:
    """Send the warnings that `job_report` stores, each with `job_name` as its prefix."""
    for warning in read_warnings(job_report):
        on_note(warning.add_prefix(job_name))
