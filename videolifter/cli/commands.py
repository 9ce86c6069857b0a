"""The subcommands. Each imports its libraries only when it runs, so that `--help` is instant."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import videolifter
from videolifter.cli import analysis, evaluation, refinement, scaling, settings, sharing, tracking
from videolifter.cli.result_output import (
    add_live_view_options,
    add_output_options,
    get_input_name,
    produce_result,
)
from videolifter.config import SCALE_SETTINGS


def build_parser() -> argparse.ArgumentParser:
    """Return the parser. It sets `run_command` to the function that takes the parsed arguments."""
    parser = argparse.ArgumentParser(
        prog="videolifter",
        description="Reconstruct a 3D Gaussian splat scene and a camera path from a video.",
        epilog="`videolifter demo` needs no video. Each command has its own --help.",
    )
    parser.add_argument("--version", action="version", version=videolifter.__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add_command(
        name: str, run_command: Callable[[argparse.Namespace], None]
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(
            name, help=run_command.__doc__, description=run_command.__doc__
        )
        command.add_argument(
            "--traceback", action="store_true", help="Show the traceback of a failure."
        )
        command.set_defaults(run_command=run_command, command=name)
        return command

    command = add_command("reconstruct", _run_reconstruct)
    _add_input_argument(command)
    command.add_argument(
        "additional_inputs",
        nargs="*",
        metavar="MORE",
        help="Further inputs of the same scene, to extend with.",
    )
    add_output_options(command, "the input's name + -scene")
    add_live_view_options(command)
    settings.add_settings(command, settings.ALL_SETTINGS)

    command = add_command("extend", _run_extend)
    command.add_argument("scene", type=Path, metavar="DIR", help="The result to add to.")
    command.add_argument(
        "additional_inputs",
        nargs="+",
        metavar="INPUT",
        help="A video or a directory of frames that overlaps it.",
    )
    add_output_options(command, "DIR itself")
    add_live_view_options(command)
    inherited_settings = ("poses", *SCALE_SETTINGS)
    settings.add_settings(
        command,
        [name for name in settings.ALL_SETTINGS if name not in inherited_settings],
        preset=None,
    )

    refinement.add_commands(add_command)
    sharing.add_commands(add_command)
    scaling.add_commands(add_command)
    tracking.add_commands(add_command)

    command = add_command("demo", _run_demo)
    add_output_options(command, "demo-scene")
    settings.add_settings(command, ("preset", "device"), preset="fast")

    analysis.add_commands(add_command)
    evaluation.add_commands(add_command)
    add_command("doctor", _run_doctor)
    return parser


def _add_input_argument(command: argparse.ArgumentParser) -> None:
    command.add_argument("input", metavar="INPUT", help="A video file, or a directory of frames.")


def _run_reconstruct(arguments: argparse.Namespace) -> None:
    """Reconstruct a Gaussian splat scene and a camera path."""
    from videolifter.pipeline.storage import RESULT_FILES

    sources = [arguments.input, *arguments.additional_inputs]
    compute_result = partial(
        videolifter.lift, sources if arguments.additional_inputs else arguments.input
    )
    default_directory = f"{get_input_name(arguments.input)}-scene"
    produce_result(arguments, compute_result, RESULT_FILES, default_directory, sources)


def _run_extend(arguments: argparse.Namespace) -> None:
    """Merge more inputs of the same scene into a result."""
    from videolifter.pipeline.storage import RESULT_FILES

    frames = (
        arguments.additional_inputs
        if len(arguments.additional_inputs) > 1
        else arguments.additional_inputs[0]
    )
    compute_result = partial(videolifter.extend, arguments.scene, frames)
    produce_result(
        arguments,
        compute_result,
        RESULT_FILES,
        str(arguments.scene),
        arguments.additional_inputs,
        arguments.scene,
    )


def _run_demo(arguments: argparse.Namespace) -> None:
    """Render a video of a synthetic room and reconstruct it."""
    from videolifter.diagnostics.demo import DEMO_FILES, run_demo

    produce_result(arguments, run_demo, DEMO_FILES, "demo-scene")


def _run_doctor(arguments: argparse.Namespace) -> None:
    """Show versions and devices, and check the kernels."""
    from videolifter.diagnostics.doctor import check_installation

    failed_topics = []
    for check in check_installation():
        print(check, flush=True)
        failed_topics += [check.topic] * check.has_failed
    if failed_topics:
        raise videolifter.VideoLifterError(
            f"The check failed for {', '.join(failed_topics)}; see above.", "items_failed"
        )
