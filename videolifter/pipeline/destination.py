"""The output directory of a command: its lock, its replace policy, and reuse of its result."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from videolifter.formats.result_directory import ReplacePolicy, check_destination, lock_directory
from videolifter.pipeline.reruns import (
    Continuation,
    Invocation,
    describe_invocation,
    digest_result,
    is_already_done,
    is_last_invocation,
    read_original_invocation,
    update_input_paths,
)
from videolifter.pipeline.storage import read_result_report, write_result
from videolifter.progress import Event, read_warnings
from videolifter.scene.result import TrackResult


@dataclass(frozen=True)
class Destination:
    """A locked output directory that is up to date, or that `invocation` may write to."""

    directory: Path
    settings: dict[str, Any]
    invocation: Invocation
    replace_policy: ReplacePolicy
    is_up_to_date: bool

    def update_result(
        self, compute_result: Callable[..., TrackResult], callback: Callable[[Event], None]
    ) -> TrackResult | None:
        """Call `compute_result` as `lift` is called, and save and return its result.

        If `is_up_to_date`, only send the stored warnings to `callback`, and return None.
        """
        if self.is_up_to_date:
            for warning in read_warnings(read_result_report(self.directory)):
                callback(warning)
            return None
        result = compute_result(callback, resume=self.directory, **self.settings)
        write_result(result, self.directory, self.replace_policy, self.invocation)
        return result


@contextmanager
def open_destination(
    directory: Path,
    file_names: Collection[str],
    command: str,
    sources: Sequence[str],
    settings: dict[str, Any],
    *,
    base_directory: Path | None,
    overwrite: bool,
    continuation: Continuation | None = None,
) -> Iterator[Destination]:
    """Lock `directory`, and raise unless it is up to date or `file_names` may be written to it.

    `sources` are the inputs that `command` reads. `base_directory` holds the result that it
    modifies, which is replaced without `overwrite`.
    """
    is_in_place = base_directory is not None and base_directory.resolve() == directory.resolve()
    policy: ReplacePolicy = "modified" if overwrite else "unmodified" if is_in_place else "nothing"
    if base_directory is not None:
        read_result_report(base_directory)  # raises before `directory` is created
    with lock_directory(directory):
        base_digest = digest_result(base_directory) if base_directory else None
        extra_fields = continuation.fields if continuation else {}
        invocation = describe_invocation(
            command, sources, settings, scene=base_digest, **extra_fields
        )
        is_up_to_date = policy == "nothing" and is_already_done(directory, invocation)
        if continuation and is_in_place:
            if continuation.is_idempotent and not overwrite:
                is_up_to_date = is_last_invocation(directory, invocation)
            invocation["original"] = read_original_invocation(directory)
        if is_up_to_date:
            update_input_paths(directory, sources, settings)
        else:
            check_destination(directory, file_names, policy)
        yield Destination(directory, settings, invocation, policy, is_up_to_date)
