"""The options and console output of the commands that write a result directory."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import videolifter
from videolifter.cli import settings, sharing
from videolifter.progress import Note

if TYPE_CHECKING:
    from videolifter.pipeline.reruns import Continuation
    from videolifter.progress import Event
    from videolifter.scene.result import TrackResult


def add_output_options(command: argparse.ArgumentParser, default: str) -> None:
    command.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="DIR",
        help=f"The output directory. (default: {default})",
    )
    command.add_argument(
        "--overwrite", action="store_true", help="Replace a finished result in that directory."
    )
    command.add_argument(
        "-q", "--quiet", action="store_true", help="Show only warnings and errors."
    )


def add_live_view_options(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--view", action="store_true", help="Show the scene live in the browser, and keep it open."
    )
    sharing.add_viewer_options(command)


def add_relocation_options(command: argparse.ArgumentParser, condition: str = "") -> None:
    """Add the options for a result's moved inputs. `condition` says when they are read."""
    command.add_argument(
        "--input",
        action="append",
        metavar="PATH",
        help=f"The video or directory that the result was made from, if it has moved.{condition}",
    )
    command.add_argument(
        "--masks",
        action="append",
        dest="mask_paths",
        metavar="DIR",
        help=f"The masks of a masked result, if they have moved.{condition}",
    )


def get_input_name(source: str | Path) -> str:
    from videolifter.capture.clip_discovery import get_clip_name

    path = Path(source)
    return get_clip_name(path.resolve() if path.is_dir() else path)


def produce_result(
    arguments: argparse.Namespace,
    compute_result: Callable[..., TrackResult],
    file_names: Collection[str],
    default_directory: str,
    sources: Sequence[str] = (),
    base_directory: Path | None = None,
    continuation: Continuation | None = None,
) -> None:
    """Run `compute_result` on the destination in `arguments`, with progress bars and any viewer.

    `file_names`, `sources`, `base_directory` and `continuation` are as for `open_destination`.
    """
    from videolifter.cli.display import open_progress_display
    from videolifter.formats.result_directory import report_stale_checkpoints
    from videolifter.pipeline.destination import open_destination

    directory = (arguments.output or Path(default_directory)).expanduser()
    with ExitStack() as stack:
        with open_destination(
            directory,
            file_names,
            arguments.command,
            sources,
            settings.get_settings(arguments),
            base_directory=base_directory.expanduser() if base_directory else None,
            overwrite=arguments.overwrite,
            continuation=continuation,
        ) as destination:
            has_viewer = vars(arguments).get("view")
            viewer = stack.enter_context(sharing.open_viewer(arguments)) if has_viewer else None
            with open_progress_display(arguments.quiet) as show_event:
                callback = partial(_broadcast_event, show_event, viewer) if viewer else show_event
                result = destination.update_result(compute_result, callback)
                if viewer and result is None:
                    result = videolifter.load(directory, show_event)
            with open_progress_display(arguments.quiet) as show_event:
                report_stale_checkpoints(directory, show_event)
        if destination.is_up_to_date:
            print(f"{directory} is already done. Pass --overwrite to make it again.", flush=True)
        else:
            print(f"Saved to {directory}: {result}.", flush=True)
        if viewer and result is not None:
            sharing.show_until_interrupted(viewer, result)


def _broadcast_event(
    show_event: Callable[[Event], None], viewer: videolifter.Viewer, event: Event
) -> None:
    show_event(event)
    if not isinstance(event, Note):  # the viewer would issue a warning again
        viewer(event)
