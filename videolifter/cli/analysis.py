"""The commands `motion` and `compare`."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path

from videolifter.cli import settings
from videolifter.cli.result_output import get_input_name
from videolifter.cli.settings import Command
from videolifter.progress import Note


def add_commands(add_command: Callable[[str, Command], argparse.ArgumentParser]) -> None:
    command = add_command("motion", _run_motion)
    command.add_argument("input", metavar="VIDEO", help="A video file, or a directory of frames.")
    plot_options = command.add_mutually_exclusive_group()
    plot_options.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="The plot: a .png, .svg or .pdf. (default: the input's name + -motion.png)",
    )
    plot_options.add_argument("--no-plot", action="store_true", help="Write no file.")
    command.add_argument("--overwrite", action="store_true", help="Replace the plot if it exists.")
    _add_common_options(command)
    settings.add_settings(command, ("start", "end"))

    command = add_command("compare", _run_compare)
    command.add_argument(
        "input",
        metavar="VIDEO_OR_TRAJECTORY",
        help="A video or a frame directory to track, or a trajectory in any format of REFERENCE.",
    )
    command.add_argument(
        "reference",
        metavar="REFERENCE",
        help="A result directory, a RealEstate10K, TUM or KITTI file, a COLMAP model or a "
        "transforms.json.",
    )
    command.add_argument(
        "--pair-by",
        choices=("name", "time", "order"),
        help="How frames are paired with reference poses. (default: whichever is unambiguous)",
    )
    _add_common_options(command)
    settings.add_settings(command, ("numbered_from", "focal", "fov"))


def _add_common_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="Print one line of JSON.")
    command.add_argument(
        "-q", "--quiet", action="store_true", help="Show only warnings and errors."
    )


def _run_motion(arguments: argparse.Namespace) -> None:
    """Report whether the camera or the scene moves, and plot the motion spectrum."""
    from videolifter.cli.display import open_progress_display
    from videolifter.motion.analysis import analyse_motion, check_plot_path
    from videolifter.support.atomic_files import create_output_file

    with open_progress_display(arguments.quiet) as show_event:
        plot_path = arguments.output
        if plot_path is None and not arguments.no_plot:
            if find_spec("matplotlib"):
                plot_path = Path(f"{get_input_name(arguments.input)}-motion.png")
            else:
                show_event(
                    Note(
                        "The plot needs matplotlib. Run `pip install '.[evaluation]'`.",
                        "step_skipped",
                    )
                )
        if plot_path:
            check_plot_path(plot_path)
        with (
            create_output_file(plot_path.expanduser(), arguments.overwrite)
            if plot_path
            else nullcontext() as temporary_path
        ):
            motion = analyse_motion(arguments.input, show_event, **settings.get_settings(arguments))
            if temporary_path:
                motion.plot(temporary_path)
    if arguments.json:
        print(
            json.dumps(
                {"input": arguments.input, **motion.as_dict(), "plot": plot_path and str(plot_path)}
            )
        )
    else:
        print(
            f"{motion.kind}: {motion.format_description()}."
            + (f"\nSaved to {plot_path}." if plot_path else "")
        )


def _run_compare(arguments: argparse.Namespace) -> None:
    """Score a video's camera, or a saved path, against a reference path."""
    from videolifter.cli.display import open_progress_display
    from videolifter.evaluation.comparison import compare

    with open_progress_display(arguments.quiet) as show_event:
        comparison = compare(
            arguments.input,
            arguments.reference,
            show_event,
            pair_by=arguments.pair_by,
            **settings.get_settings(arguments),
        )
    inputs = {"input": arguments.input, "reference": arguments.reference}
    print(
        json.dumps(inputs | comparison.as_dict()) if arguments.json else comparison.format_summary()
    )
