"""The `videolifter` command: arguments, progress bars and error messages."""

from videolifter.cli.main import main

__all__ = ["main"]
