"""Progress on standard error: bars on a terminal, and plain lines in a log."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from time import monotonic
from typing import Any, TextIO, cast

from rich import progress as rich_progress
from rich.console import Console

from videolifter.progress import Advance, Event, Note, Preview

_LOG_INTERVAL_SECONDS = 10.0


@contextmanager
def open_progress_display(quiet: bool) -> Iterator[Callable[[Event], None]]:
    stream = cast(TextIO, _BestEffortStream(sys.stderr))
    console = Console(file=stream, markup=False, emoji=False, highlight=False)
    if quiet:
        yield partial(_show_warning, console)
        return
    if not console.is_interactive:
        yield _ProgressLog(console)
        return
    with rich_progress.Progress(
        rich_progress.TextColumn("{task.description}", markup=False),
        rich_progress.BarColumn(),
        rich_progress.TaskProgressColumn(),
        rich_progress.TimeElapsedColumn(),
        rich_progress.TextColumn("left"),
        rich_progress.TimeRemainingColumn(),
        console=console,
        refresh_per_second=4,
    ) as progress_bars:
        yield _ProgressBars(progress_bars)


def _format_note(note: Note) -> str:
    return f"Warning: {note.text}" if note.severity == "warning" else note.text


def _show_warning(console: Console, event: Event) -> None:
    if isinstance(event, Note) and event.severity != "info":
        console.print(_format_note(event), soft_wrap=True)


class _BestEffortStream:
    """Ignores write errors, so that a closed pipe or terminal does not abort the work."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        with suppress(OSError):
            self._stream.write(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _ProgressBars:
    def __init__(self, progress_bars: rich_progress.Progress) -> None:
        self._progress_bars = progress_bars
        self._task_ids: dict[str, rich_progress.TaskID] = {}

    def __call__(self, event: Event) -> None:
        if isinstance(event, Preview):
            return
        if isinstance(event, Note):
            self._progress_bars.console.print(_format_note(event))
            return
        if event.stage not in self._task_ids:
            self._task_ids[event.stage] = self._progress_bars.add_task(
                event.stage, total=event.total
            )
        elif event.done == 0:
            self._progress_bars.reset(self._task_ids[event.stage])
        self._progress_bars.update(
            self._task_ids[event.stage], completed=event.done, total=event.total
        )


class _ProgressLog:
    """Prints a line when a stage starts, periodically while it runs, and when it ends."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._start_times: dict[str, float] = {}
        self._last_line_time = 0.0

    def __call__(self, event: Event) -> None:
        if isinstance(event, Preview):
            return
        current_time = monotonic()
        line = (
            _format_note(event)
            if isinstance(event, Note)
            else self._format_advance(event, current_time)
        )
        if line:
            self._console.print(line, soft_wrap=True)
            self._last_line_time = current_time

    def _format_advance(self, event: Advance, current_time: float) -> str | None:
        stage, completed_units, total_units = event.stage, event.done, event.total
        if stage not in self._start_times:
            if completed_units:
                return None
            self._start_times[stage] = current_time
            return f"{stage}: started"
        elapsed_seconds = current_time - self._start_times[stage]
        if total_units is not None and completed_units >= total_units:
            del self._start_times[stage]
            return f"{stage}: done in {elapsed_seconds:.1f} s"
        if not completed_units or current_time - self._last_line_time < _LOG_INTERVAL_SECONDS:
            return None
        if total_units is None:
            return f"{stage}: running for {elapsed_seconds:.0f} s"
        remaining_seconds = elapsed_seconds * (total_units / completed_units - 1)
        return f"{stage}: {completed_units / total_units:.0%}, about {remaining_seconds:.0f} s left"
