"""Progress as a stream of events that front ends consume, and the storage of notes in reports."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypedDict

from videolifter.errors import Code, Severity, WarningCode, get_severity

if TYPE_CHECKING:
    from videolifter.geometry import Camera
    from videolifter.splatting import Gaussians


@dataclass(frozen=True)
class Note:
    """A message for the user. Programs read `code` and `severity`, since `text` may change."""

    text: str
    code: Code = "unspecified"

    @property
    def severity(self) -> Severity:
        return get_severity(self.code)

    def add_prefix(self, prefix: str) -> Note:
        """Return a copy whose text names the clip or scene `prefix`."""
        return replace(self, text=f"{prefix}: {self.text}")

    def __str__(self) -> str:
        return self.text


NoteCallback = Callable[[Note], None]


class VideoLifterWarning(UserWarning):
    """A `Note` above the severity `info`, in a call that has no `progress` callback."""

    def __init__(self, message: str, code: Code = "unspecified") -> None:
        super().__init__(message)
        self.code = code

    @property
    def severity(self) -> Severity:
        return get_severity(self.code)


def issue_warning(event: object) -> None:
    """Pass a note above `info` to `warnings`, and ignore other events: the default callback."""
    if isinstance(event, Note) and event.severity != "info":
        warnings.warn(
            VideoLifterWarning(event.text, event.code),
            skip_file_prefixes=(os.path.dirname(__file__) + os.sep,),
            stacklevel=2,
        )


def ignore_event(event: object) -> None:
    """Discard `event`: the callback for calls whose notes are unused or reported elsewhere."""


class NoteFields(TypedDict):
    notes: list[str]
    coded_notes: list[dict[str, str]]


def serialise_notes(notes: Iterable[Note]) -> NoteFields:
    """Return the two keys under which reports store `notes`."""
    records = [{"code": note.code, "severity": note.severity, "text": note.text} for note in notes]
    return {"notes": [record["text"] for record in records], "coded_notes": records}


def read_notes(report: Mapping[str, Any]) -> list[Note]:
    """Return the notes in `report`. Those of formats 1 and 2 have the code `unspecified`."""
    if "coded_notes" in report:
        return [Note(record["text"], record["code"]) for record in report["coded_notes"]]
    return [Note(text) for text in report.get("notes", ())]


def read_warnings(report: Mapping[str, Any]) -> list[Note]:
    return [note for note in read_notes(report) if note.severity != "info"]


@dataclass(frozen=True)
class Advance:
    """`stage` has completed `done` of `total` work units. `total` is None if unknown.

    The units have approximately equal cost.
    """

    stage: str
    done: float
    total: float | None


@dataclass(frozen=True)
class Preview:
    """The current scene in the result's coordinates, sent several times per second."""

    gaussians: Callable[[], Gaussians]
    """Returns a copy on the CPU. It is valid only until the callback returns."""
    cameras: list[Camera]


Event = Advance | Note | Preview


class Progress:
    """Sends events to a callback, and records the notes and the duration of each stage.

    Without a callback, warnings go to the `warnings` module.
    """

    def __init__(self, callback: Callable[[Event], None] | None = None) -> None:
        self._callback = issue_warning if callback is None else callback
        self.start_time = time.perf_counter()
        self.stage_seconds: dict[str, float] = {}
        self.notes: list[Note] = []
        self.on_warnings_changed: Callable[[], None] | None = None

    def reset_start_time(self) -> None:
        """Reset the start time, for a run that was queued behind another."""
        self.start_time = time.perf_counter()

    @property
    def warnings(self) -> list[Note]:
        return [note for note in self.notes if note.severity != "info"]

    def record_note(self, note: Note) -> None:
        """Store `note` for the report and send it. A duplicate warning is ignored."""
        if note in self.warnings:
            return
        self.notes.append(note)
        if note.severity != "info" and self.on_warnings_changed:
            self.on_warnings_changed()
        self.send_note(note)

    def send_note(self, note: Note) -> None:
        """Send `note` without storing it in the report."""
        self._callback(note)

    def restore_notes(self, notes: Iterable[Note]) -> None:
        """Store the `notes` of an earlier run, and resend only those that are warnings."""
        for note in notes:
            if note.severity == "info":
                self.notes.append(note)
            else:
                self.record_note(note)

    def retract_warning(self, code: WarningCode) -> None:
        """Remove the warnings with `code` from the report, since they are obsolete."""
        self.notes[:] = [note for note in self.notes if note.code != code]
        if self.on_warnings_changed:
            self.on_warnings_changed()

    def forward_event(self, event: Event) -> None:
        """Send a nested call's `event`, and store its warnings as this run's."""
        if isinstance(event, Note) and event.severity != "info":
            self.record_note(event)
        else:
            self._callback(event)

    def send_preview(self, gaussians: Callable[[], Gaussians], cameras: list[Camera]) -> None:
        self._callback(Preview(gaussians, cameras))

    @contextmanager
    def time_stage(
        self, name: str, total: float | None = None
    ) -> Iterator[Callable[[float], None]]:
        """Time the block as stage `name`, and yield a callback for each increment of work."""
        start_time, completed_units = time.perf_counter(), 0.0

        def advance_progress(increment: float) -> None:
            nonlocal completed_units
            completed_units += increment
            self._callback(Advance(name, completed_units, total))

        advance_progress(0)
        yield advance_progress
        self.stage_seconds[name] = (
            self.stage_seconds.get(name, 0.0) + time.perf_counter() - start_time
        )
        self._callback(Advance(name, completed_units or 1, completed_units or 1))
