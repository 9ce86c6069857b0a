"""The command `track`, for one clip or for many."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from functools import partial
from pathlib import Path

import videolifter
from videolifter.batch import CLIP_TIMEOUT_SECONDS
from videolifter.cli import settings
from videolifter.cli.result_output import add_output_options, get_input_name, produce_result
from videolifter.cli.settings import Command
from videolifter.config import SCALE_SETTINGS
from videolifter.progress import Event, ignore_event

_TRACK_SETTINGS = (
    "start",
    "end",
    "masks",
    "focal",
    "fov",
    "poses",
    "numbered_from",
    *SCALE_SETTINGS,
    "device",
    "seed",
    "ray",
)


def add_commands(add_command: Callable[[str, Command], argparse.ArgumentParser]) -> None:
    command = add_command("track", _run_track)
    command.add_argument(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="A video file, or a directory of frames. For many clips: several of those, a "
        "directory of them, or a .txt file with a path on each line.",
    )
    add_output_options(command, "the input's name, or clips, + -cameras")
    batch_group = command.add_argument_group("many clips")
    batch_group.add_argument(
        "--workers",
        type=int,
        metavar="N",
        help="Clips to track in parallel. (default: one per core, or one with a model)",
    )
    batch_group.add_argument(
        "--clip-timeout",
        type=float,
        metavar="SECONDS",
        help=f"The timeout per clip, after which it fails. (default: {CLIP_TIMEOUT_SECONDS})",
    )
    batch_group.add_argument(
        "--restart", action="store_true", help="Track finished clips again, instead of resuming."
    )
    settings.add_settings(command, _TRACK_SETTINGS)


def _run_track(arguments: argparse.Namespace) -> None:
    """Estimate only the camera path, as a COLMAP model, for one or more clips."""
    from videolifter.capture.clip_discovery import is_clip_collection
    from videolifter.capture.sources import split_into_clips
    from videolifter.pipeline.storage import TRACK_RESULT_FILES

    first_input, *additional_inputs = inputs = arguments.inputs
    is_image_list = bool(additional_inputs) and len(split_into_clips(inputs)) == 1
    is_batch = (
        not is_image_list
        if additional_inputs
        else first_input and is_clip_collection(Path(first_input).expanduser())
    )
    directory = (
        f"{'clips' if additional_inputs and is_batch else get_input_name(first_input)}-cameras"
    )
    batch_options = arguments.workers, arguments.ray, arguments.clip_timeout
    if is_batch or arguments.restart or any(value is not None for value in batch_options):
        _run_track_many(arguments, arguments.output or Path(directory))
        return
    compute_result = partial(videolifter.track, inputs if is_image_list else first_input)
    produce_result(arguments, compute_result, TRACK_RESULT_FILES, directory, inputs)


def _run_track_many(arguments: argparse.Namespace, output_directory: Path) -> None:
    from videolifter.batch.manifest import MANIFEST_FILE
    from videolifter.batch.tracking import track_many
    from videolifter.cli.display import open_progress_display

    # Programs parse the JSON lines on standard output, so Ray's messages are redirected.
    stdout, timeout = sys.stdout, arguments.clip_timeout
    # On a terminal the JSON lines would corrupt a bar, and they include the warnings already.
    display: AbstractContextManager[Callable[[Event], None]] = (
        nullcontext(ignore_event) if stdout.isatty() else open_progress_display(arguments.quiet)
    )
    with redirect_stdout(sys.stderr), display as show_event:
        records = track_many(
            arguments.inputs,
            output_directory,
            show_event,
            on_clip=lambda record: print(json.dumps(record), file=stdout, flush=True),
            workers=arguments.workers,
            restart=arguments.restart,
            overwrite=arguments.overwrite,
            clip_timeout=CLIP_TIMEOUT_SECONDS if timeout is None else timeout,
            **settings.get_settings(arguments),
        )
    if failed_count := sum(record["status"] == "failed" for record in records):
        raise videolifter.VideoLifterError(
            f"{failed_count} of {len(records)} clips failed; see "
            f"{output_directory / MANIFEST_FILE}. Run the same command to retry them.",
            "items_failed",
        )
