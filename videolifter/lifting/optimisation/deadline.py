"""Fits a schedule into a time limit, by timing a sample of each kind of work."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Callable

from videolifter.lifting.optimisation.schedule import Schedule
from videolifter.progress import Note, Progress

SAVE_SECONDS, SAVE_SECONDS_PER_GAUSSIAN, SAVE_SECONDS_PER_OBSERVATION = 1.3, 6e-6, 2e-6
"""Reserved for writing the result, and for process start-up and exit."""
TREE_TIME_FRACTION = 0.4
FRAGMENT_COST_IN_LEAVES = 2
"""The time for a fragment and its merges on two cores, relative to the time for one leaf."""
MIN_FRAGMENTS = 4
MIN_REMAINING_SECONDS = 1.0
MIN_REPORTED_SECONDS = 10


class Deadline:
    def __init__(
        self, time_limit: float | None, progress: Progress, observation_count: int = 0
    ) -> None:
        self._progress, self._work_fraction = progress, 1.0
        save_seconds = SAVE_SECONDS + SAVE_SECONDS_PER_OBSERVATION * observation_count
        self._end_time = progress.start_time + (time_limit or math.inf) - save_seconds
        if self.get_remaining_seconds() < MIN_REMAINING_SECONDS:
            progress.record_note(
                Note(
                    f"The time_limit of {time_limit:g} s was exhausted before training, so the run "
                    "will exceed it and train only briefly. Increase time_limit, or use a shorter "
                    "range of the video.",
                    "time_limit_exceeded",
                )
            )
            self._end_time = time.perf_counter() + MIN_REMAINING_SECONDS

    def get_remaining_seconds(self) -> float:
        return max(0.0, self._end_time - time.perf_counter())

    def allocate_fraction(self, fraction: float, stored_count: int) -> Deadline:
        """Return a deadline for `fraction` of the time, less saving `stored_count` Gaussians."""
        deadline = copy.copy(self)
        deadline._work_fraction = fraction
        if self._end_time != math.inf:
            seconds = self.get_remaining_seconds() - SAVE_SECONDS_PER_GAUSSIAN * stored_count
            deadline._end_time = time.perf_counter() + fraction * seconds
        return deadline

    def limit_fragment_count(self, max_count: int, build_leaf: Callable[[], object]) -> int:
        """Return the fragment count, up to `max_count`, that fits given `build_leaf`'s duration."""
        if self._end_time == math.inf:
            return max_count
        start_time = time.perf_counter()
        build_leaf()
        fragment_seconds = FRAGMENT_COST_IN_LEAVES * (time.perf_counter() - start_time)
        fragment_count = int(TREE_TIME_FRACTION * self.get_remaining_seconds() / fragment_seconds)
        return min(max_count, max(MIN_FRAGMENTS, fragment_count))

    def fit_refinement(self, schedule: Schedule, expected_seconds: float) -> Schedule:
        """Return `schedule`, shortened if its `expected_seconds` exceed the remaining time.

        An estimate is sufficient, because each stage also checks the elapsed time.
        """
        duration_fraction = self.get_remaining_seconds() / max(expected_seconds, 1e-3)
        if duration_fraction < 1:
            schedule = schedule.scale_duration(max(duration_fraction, 1e-3))
        self._end_time -= SAVE_SECONDS_PER_GAUSSIAN * schedule.expected_count
        return schedule

    def report_estimate(self, chunk_seconds: float) -> None:
        """Send the time for all remaining chunks, if this one takes `chunk_seconds`."""
        seconds = min(chunk_seconds, self.get_remaining_seconds()) / self._work_fraction
        if seconds >= MIN_REPORTED_SECONDS:
            duration = f"{seconds / 60:.0f} min" if seconds >= 90 else f"{round(seconds, -1):.0f} s"
            self._progress.send_note(Note(f"Training will take about {duration}.", "time_estimate"))
