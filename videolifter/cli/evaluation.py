"""The commands `evaluate` and `benchmark`."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path

from videolifter.cli import settings
from videolifter.cli.settings import Command
from videolifter.config import SCALE_SETTINGS
from videolifter.errors import VideoLifterError

_EXCLUDED_SETTINGS = ("poses", *SCALE_SETTINGS)  # no score depends on the scale


def add_commands(add_command: Callable[[str, Command], argparse.ArgumentParser]) -> None:
    command = add_command("evaluate", _run_evaluate)
    command.add_argument(
        "input",
        metavar="INPUT",
        help="A video, a directory of frames, or a directory with images/.",
    )
    command.add_argument(
        "--reference",
        metavar="PATH",
        help="Reference poses, for ATE and RPE: a TUM or KITTI file, a COLMAP model, a "
        "transforms.json or a poses_bounds.npy. (default: a file next to the frames)",
    )
    _add_common_options(command, "the input's name + -evaluation", "standard")
    command.add_argument(
        "--overwrite", action="store_true", help="Replace a finished evaluation in the output."
    )

    command = add_command("benchmark", _run_benchmark)
    command.add_argument(
        "dataset",
        choices=(
            "mipnerf360",
            "tanks-3dgs",
            "deep-blending",
            "co3d",
            "tanks",
            "tanks-long",
            "folder",
        ),
        help="The scenes that the 3DGS paper or the VideoLifter paper uses from a data set, or "
        "every sequence in a directory.",
    )
    command.add_argument("root", metavar="ROOT", help="The root directory of the scenes.")
    command.add_argument("--scenes", nargs="+", metavar="NAME", help="Run only these scenes.")
    command.add_argument(
        "--restart",
        "--overwrite",
        action="store_true",
        help="Run finished scenes again, instead of resuming.",
    )
    _add_common_options(
        command,
        "the data set's name + -benchmark",
        "that of the data set's paper; standard for folder",
    )


def _add_common_options(
    command: argparse.ArgumentParser, default_output: str, default_protocol: str
) -> None:
    command.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="DIR",
        help=f"The output directory. (default: {default_output})",
    )
    command.add_argument(
        "--protocol",
        choices=("standard", "published", "3dgs"),
        help=f"The train/test split and the metric variants. (default: {default_protocol})",
    )
    command.add_argument(
        "--reference-poses",
        action="store_true",
        help="Take the cameras of all frames from the reference, instead of estimating them.",
    )
    command.add_argument(
        "--no-lpips",
        dest="lpips",
        action="store_false",
        help="Omit LPIPS, which needs a 553 MB download and is slow on a CPU.",
    )
    command.add_argument(
        "-q", "--quiet", action="store_true", help="Show only warnings and errors."
    )
    settings.add_settings(
        command, [name for name in settings.ALL_SETTINGS if name not in _EXCLUDED_SETTINGS]
    )


def _run_evaluate(arguments: argparse.Namespace) -> None:
    """Score a reconstruction on held-out frames."""
    from videolifter.cli.display import open_progress_display
    from videolifter.evaluation import evaluate
    from videolifter.evaluation.datasets.clips import find_clip
    from videolifter.evaluation.tables import format_scores

    output_directory = (
        arguments.output or f"{find_clip(Path(arguments.input).expanduser()).name}-evaluation"
    )
    with open_progress_display(arguments.quiet) as show_event:
        scores = evaluate(
            arguments.input,
            output_directory,
            show_event,
            protocol=arguments.protocol or "standard",
            reference=arguments.reference,
            reference_poses=arguments.reference_poses,
            lpips=arguments.lpips,
            overwrite=arguments.overwrite,
            **settings.get_settings(arguments),
        )
    print(f"{format_scores(scores)}\nSaved to {output_directory}.")


def _run_benchmark(arguments: argparse.Namespace) -> None:
    """Evaluate every scene of a data set, and print the table."""
    from videolifter.cli.display import open_progress_display
    from videolifter.evaluation import benchmark
    from videolifter.evaluation.tables import format_table

    is_custom_data_set = arguments.dataset == "folder"
    data_set_name = (
        Path(arguments.root).expanduser().resolve().name
        if is_custom_data_set
        else arguments.dataset
    )
    output_directory = arguments.output or f"{data_set_name}-benchmark"
    with open_progress_display(arguments.quiet) as show_event:
        report = benchmark(
            arguments.dataset,
            arguments.root,
            output_directory,
            show_event,
            protocol=arguments.protocol,
            scenes=arguments.scenes,
            reference_poses=arguments.reference_poses,
            lpips=arguments.lpips,
            restart=arguments.restart,
            **settings.get_settings(arguments),
        )
    print(f"{format_table(report)}\n\nSaved to {output_directory}.")
    if failed_scenes := report["failed"]:
        raise VideoLifterError(
            f"{', '.join(failed_scenes)} failed; see above. Run the same command to retry them.",
            "items_failed",
        )
