"""The message for an input file that the operating system cannot read."""

from __future__ import annotations

from pathlib import Path

from videolifter.errors import VideoLifterError, explain_os_error


def build_read_error(path: Path, error: OSError) -> VideoLifterError:
    if isinstance(error, FileNotFoundError):
        return VideoLifterError(
            f"{path} no longer exists: it was deleted, moved or renamed. Restore it and run again.",
            "input_not_found",
        )
    return VideoLifterError(
        f"{path} cannot be read: {error.strerror}. {explain_os_error(error)}", "os_error"
    )
