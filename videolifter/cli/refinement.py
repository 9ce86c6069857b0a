"""The command `refine`."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import videolifter
from videolifter.cli import settings
from videolifter.cli.result_output import (
    add_live_view_options,
    add_output_options,
    add_relocation_options,
    produce_result,
)
from videolifter.cli.settings import Command
from videolifter.config import REFINEMENT_SETTINGS


def add_commands(add_command: Callable[[str, Command], argparse.ArgumentParser]) -> None:
    command = add_command("refine", _run_refine)
    command.epilog = (
        "The default preset is the next higher one than the result's. With --time-limit and no "
        "--preset, training uses the time given."
    )
    command.add_argument("result", type=Path, metavar="DIR", help="The result to refine.")
    add_output_options(command, "DIR itself")
    add_relocation_options(command)
    add_live_view_options(command)
    settings.add_settings(command, REFINEMENT_SETTINGS, preset=None)


def _run_refine(arguments: argparse.Namespace) -> None:
    """Train a result further, at a higher preset or for a given time."""
    from videolifter.pipeline.inputs.input_files import digest_settings
    from videolifter.pipeline.reruns import Continuation
    from videolifter.pipeline.storage import RESULT_FILES

    mask_paths = arguments.mask_paths or ()
    compute_result = partial(
        videolifter.refine_scene, arguments.result, frames=arguments.input, masks=mask_paths
    )
    continuation = Continuation(
        is_idempotent=arguments.preset is not None and arguments.time_limit is None,
        fields={"masks": [digest_settings({"masks": path})["masks"] for path in mask_paths]},
    )
    produce_result(
        arguments,
        compute_result,
        RESULT_FILES,
        str(arguments.result),
        base_directory=arguments.result,
        continuation=continuation,
    )
