"""Decides whether a command may replace the finished result in its output directory."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from videolifter.capture.clip_discovery import locate_frames
from videolifter.errors import VideoLifterError
from videolifter.formats.project import (
    make_relative_path,
    read_project,
    resolve_relative_path,
    write_project,
)
from videolifter.formats.report import read_report
from videolifter.formats.result_directory import (
    MODEL_DIRECTORY,
    SCENE_FILE,
    find_modified_files,
    write_directory,
)
from videolifter.pipeline.inputs.input_files import (
    digest_setting_path,
    digest_settings,
    digest_source,
    find_setting_paths,
)
from videolifter.support.digests import digest_files

Invocation = dict[str, Any]
"""A command's name, settings and input digests. It is saved in the project file."""


class Continuation(NamedTuple):
    """Marks a command that only improves a result, which stays that of its original command."""

    is_idempotent: bool
    """Whether repeating the command in place has nothing to do."""
    fields: Mapping[str, Any]
    """Further values that identify the invocation."""


def describe_invocation(
    command: str,
    sources: Iterable[str | os.PathLike[str]],
    settings: Mapping[str, Any],
    **extra_fields: Any,
) -> Invocation:
    invocation = {
        "command": command,
        "input": [_try_digest_source(source) for source in sources],
        **digest_settings(settings),
        **extra_fields,
    }
    return json.loads(json.dumps(invocation, default=float))


def digest_result(directory: Path) -> str:
    """Return the content digest of a saved result's scene and cameras."""
    paths = [directory / SCENE_FILE, *sorted((directory / MODEL_DIRECTORY).glob("*.bin"))]
    return digest_files(filter(Path.is_file, paths))


def list_differences(
    stored_values: Mapping[str, Any], current_values: Mapping[str, Any]
) -> list[str]:
    return [name for name in current_values if current_values[name] != stored_values.get(name)]


def check_same_conditions(
    directory: Path,
    content: str,
    stored_conditions: Mapping[str, Any],
    current_conditions: Mapping[str, Any],
    option: str,
) -> None:
    """Raise if `stored_conditions` and `current_conditions` differ.

    The message names the `content` of `directory`, and the `option` that replaces it.
    """
    if changed_names := list_differences(stored_conditions, current_conditions):
        name = changed_names[0]
        raise VideoLifterError(
            f"{directory} holds {content} whose {name} is {stored_conditions.get(name)}, not "
            f"{current_conditions[name]}. Choose another output directory, or pass {option} to "
            "replace its contents.",
            "output_exists",
        )


def read_original_invocation(directory: Path) -> Invocation | None:
    """Return the invocation that made the result in `directory`, before any continuation."""
    invocation = read_project(directory).get("invocation")
    return invocation and (invocation.get("original") or invocation)


def is_last_invocation(directory: Path, invocation: Invocation) -> bool:
    """Return whether `invocation` last wrote to `directory`, from whichever scene."""
    stored_invocation = read_project(directory).get("invocation") or {}
    changed_names = set(list_differences(stored_invocation, invocation))
    return changed_names <= {"scene"} and not find_modified_files(directory)


def is_already_done(directory: Path, invocation: Invocation) -> bool:
    """Return whether `invocation` produced the result in `directory`.

    Raise if `directory` holds any other result, or this one with modified files.
    """
    if "frames_posed" not in (report := read_report(directory) or {}):
        return False
    project, stored_invocation = read_project(directory), read_original_invocation(directory)
    if stored_invocation is None:
        reason = "a finished result"
    elif stored_invocation["command"] != invocation["command"]:
        reason = f"a finished result of `videolifter {stored_invocation['command']}`"
    elif changed_names := list_differences(stored_invocation, invocation):
        reason = f"a finished result that differs in: {', '.join(changed_names)}"
    elif modified_files := find_modified_files(directory):
        reason = f"this command's result, but {modified_files[0]} is missing, damaged or edited"
    else:
        return True
    added_sources = [record.get("source") for record in project.get("inputs", [])[1:]]
    if added_names := [Path(source).name for source in added_sources if source]:
        reason += f" (extended with {', '.join(added_names)})"
    if report.get("refinements"):
        reason += " (refined)"
    raise VideoLifterError(
        f"{directory} holds {reason}. "
        "Choose another output directory with -o, or pass --overwrite to replace it.",
        "output_exists",
    )


def update_input_paths(
    directory: Path, sources: Iterable[str | os.PathLike[str]], settings: Mapping[str, Any]
) -> None:
    """Record the current paths of a finished result's inputs, which are matched by digest."""
    project = read_project(directory)
    source_paths = [locate_frames(Path(source).expanduser()) for source in sources]
    setting_paths = find_setting_paths(settings)
    records, has_moved = [], False
    for record in project["inputs"]:
        stored_paths = record["paths"] | {"source": record["source"]}
        recorded_paths = {
            name: path
            for name, relative_path in stored_paths.items()
            if (path := resolve_relative_path(directory, project, relative_path))
        }
        paths = dict(recorded_paths)
        for name, digest in record["digests"].items():
            candidates: Sequence[Path | None] = (
                source_paths if name == "source" else [setting_paths.get(name)]
            )
            # The recorded path comes first, so that a rerun on a temporary copy changes nothing.
            for path in filter(None, [recorded_paths.get(name), *candidates]):
                if _has_digest(name, path, digest):
                    paths[name] = path if path == recorded_paths.get(name) else path.resolve()
                    break
        recorded_poses_path = recorded_paths.get("poses")
        recorded_masks_path = recorded_paths.get("masks")
        if (
            recorded_poses_path and recorded_masks_path and not settings.get("masks")
        ):  # a transforms.json names them
            with suppress(ValueError):
                paths["masks"] = paths["poses"] / recorded_masks_path.relative_to(
                    recorded_poses_path
                )
        has_moved |= paths != recorded_paths
        relative_paths = {name: make_relative_path(directory, path) for name, path in paths.items()}
        records.append(
            record | {"source": relative_paths.pop("source", None), "paths": relative_paths}
        )
    if has_moved:
        write_files = partial(write_project, project=project | {"inputs": records})
        write_directory(directory, write_files, read_report(directory) or {})


def _has_digest(name: str, path: Path, digest: str) -> bool:
    if name == "source":
        return _try_digest_source(path) == digest
    return path.exists() and digest_setting_path(name, path) == digest


def _try_digest_source(source: str | os.PathLike[str]) -> str | None:
    """Return the digest of `source`, or None if it is unreadable. Its reader reports the cause."""
    try:
        return digest_source(Path(source).expanduser())
    except (OSError, VideoLifterError):
        return None
