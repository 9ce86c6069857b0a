"""The command `scale`."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import videolifter
from videolifter.cli import settings
from videolifter.cli.result_output import add_output_options, add_relocation_options, produce_result
from videolifter.cli.settings import Command
from videolifter.config import SCALE_SETTINGS

if TYPE_CHECKING:
    from videolifter.progress import Event


def add_commands(add_command: Callable[[str, Command], argparse.ArgumentParser]) -> None:
    command = add_command("scale", _run_scale)
    command.add_argument("result", type=Path, metavar="DIR", help="The result to scale.")
    add_output_options(command, "DIR itself")
    settings.add_settings(command, [*SCALE_SETTINGS, "numbered_from", "device"])
    add_relocation_options(command, " Only for a model.")


def _run_scale(arguments: argparse.Namespace) -> None:
    """Scale a result to metres."""
    from videolifter.formats.result_directory import SCENE_FILE
    from videolifter.pipeline.storage import RESULT_FILES, TRACK_RESULT_FILES

    def scale_result(
        callback: Callable[[Event], None], resume: Path, **scale_settings: Any
    ) -> videolifter.TrackResult:
        result = videolifter.load(arguments.result, callback)
        return videolifter.scale(
            result,
            callback,
            input=arguments.input or (),
            masks=arguments.mask_paths or (),
            **scale_settings,
        )

    has_scene = (arguments.result.expanduser() / SCENE_FILE).exists()
    file_names = RESULT_FILES if has_scene else TRACK_RESULT_FILES
    produce_result(
        arguments, scale_result, file_names, str(arguments.result), base_directory=arguments.result
    )
