"""Runs a command, and converts any exception to one message and an exit status."""

from __future__ import annotations

import io
import mmap
import os
import sys
from collections.abc import Sequence
from contextlib import suppress

from videolifter.cli.commands import build_parser
from videolifter.errors import describe_unexpected_error, explain_error
from videolifter.support.signals import raise_on_termination

_EXIT_FAILED, _EXIT_INTERRUPTED, _EXIT_BROKEN_PIPE = 1, 130, 141
_RESERVE_BYTES = 2**24


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _run_command(argv)
    finally:
        _discard_unwritable_output()


def _run_command(argv: Sequence[str] | None) -> int:
    arguments = build_parser().parse_args(argv)
    # A path may hold characters that the terminal's encoding lacks.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # `_RESERVE_BYTES` are unmapped on failure, so that an out-of-memory error can be printed.
        with raise_on_termination(KeyboardInterrupt), mmap.mmap(-1, _RESERVE_BYTES):
            arguments.run_command(arguments)
            print(end="", flush=True)  # a buffered write fails only now
    except (Exception, KeyboardInterrupt) as error:
        if arguments.traceback:
            raise
        message, exit_status = _describe_failure(error)
        with suppress(OSError):  # after SIGHUP there is no terminal
            print(f"videolifter: {message}", file=sys.stderr)
        return exit_status
    return 0


def _describe_failure(error: BaseException) -> tuple[str, int]:
    """Return the message and the exit status for `error`."""
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted.", _EXIT_INTERRUPTED
    if isinstance(error, BrokenPipeError):
        return "Stopped, because the reader of the output closed the pipe.", _EXIT_BROKEN_PIPE
    if explained_error := explain_error(error):
        return str(explained_error), _EXIT_FAILED
    advice = "Run again with --traceback for the details to report."
    return f"{describe_unexpected_error(error)} {advice}", _EXIT_FAILED


def _discard_unwritable_output() -> None:
    """Redirect unwritable streams, or the flush at exit prints an error and exits with 120."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
