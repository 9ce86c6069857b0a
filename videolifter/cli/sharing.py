"""The commands `view`, `export` and `render`."""

from __future__ import annotations

import argparse
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import videolifter
from videolifter.cli import settings
from videolifter.cli.settings import Command
from videolifter.exporting.options import ExportOptions
from videolifter.rendering.options import RenderOptions

if TYPE_CHECKING:
    from videolifter import TrackResult, Viewer


def add_commands(add_command: Callable[[str, Command], argparse.ArgumentParser]) -> None:
    commands = (
        add_command("view", _run_view),
        add_command("export", _run_export),
        add_command("render", _run_render),
    )
    for command in commands:
        command.add_argument(
            "result", metavar="DIR", help="The directory that a result was saved to."
        )
        command.add_argument(
            "-q", "--quiet", action="store_true", help="Show only warnings and errors."
        )
    view_parser, export_parser, render_parser = commands

    add_viewer_options(view_parser)

    export_parser.add_argument(
        "output",
        type=Path,
        metavar="OUTPUT",
        help="A .ply, .spz, .sog, .splat or .glb file; an .html page that works offline and can be "
        "sent to anyone; a .txt RealEstate10K camera file; or a new directory for a data set.",
    )
    settings.add_options(export_parser, ExportOptions)

    render_parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("tour.mp4"),
        help="An .mp4, .mov or .mkv video, or a new directory for one image per frame. "
        "(default: tour.mp4)",
    )
    settings.add_options(render_parser, RenderOptions)


def add_viewer_options(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--port",
        type=int,
        default=0,
        metavar="N",
        help="The viewer's port, bound to the loopback interface. (default: any free port)",
    )
    command.add_argument(
        "--no-browser", action="store_true", help="Print the viewer's address without opening it."
    )


@contextmanager
def open_viewer(arguments: argparse.Namespace) -> Iterator[Viewer]:
    from videolifter.cli.display import open_progress_display
    from videolifter.viewer.browser import open_in_browser

    with open_progress_display(arguments.quiet) as show_event:
        viewer = videolifter.Viewer(arguments.port, show_event)
    with viewer:
        print(f"The viewer is at {viewer.url}", flush=True)
        with nullcontext() if arguments.no_browser else open_in_browser(viewer.url):
            yield viewer


def show_until_interrupted(viewer: Viewer, result: TrackResult) -> None:
    viewer.show(result)
    with suppress(KeyboardInterrupt):
        print("Press Ctrl-C to close the viewer.", flush=True)
        threading.Event().wait()


def _run_view(arguments: argparse.Namespace) -> None:
    """View a result in the browser."""
    from videolifter.cli.display import open_progress_display

    with open_progress_display(arguments.quiet) as show_event:
        result = videolifter.load(arguments.result, show_event)
    with open_viewer(arguments) as viewer:
        show_until_interrupted(viewer, result)


def _run_export(arguments: argparse.Namespace) -> None:
    """Export a result to another file format, or as a web page."""
    from videolifter.cli.display import open_progress_display

    options = settings.get_options(arguments, ExportOptions)
    with open_progress_display(arguments.quiet) as show_event:
        result = videolifter.load(arguments.result, show_event)
        videolifter.export(result, arguments.output, show_event, **options)
    path = arguments.output.expanduser()
    byte_count = sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
    size_text = f"{byte_count / 1e6:.1f} MB" if byte_count >= 1e5 else f"{byte_count / 1e3:.1f} kB"
    print(f"Saved to {path}: {size_text}.")


def _run_render(arguments: argparse.Namespace) -> None:
    """Render a fly-through of a result."""
    from videolifter.cli.display import open_progress_display

    options = settings.get_options(arguments, RenderOptions)
    with open_progress_display(arguments.quiet) as show_event:
        result = videolifter.load(arguments.result, show_event)
        frame_count = videolifter.film(result, arguments.output, show_event, **options)
    print(f"Saved to {arguments.output}: {frame_count} frames.")
