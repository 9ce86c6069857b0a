"""Output files and directories that are created atomically, and replaced only on request."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from videolifter.errors import VideoLifterError
from videolifter.support.directory_commit import recover_commit, write_directory_atomically
from videolifter.support.staging import (
    CHECKPOINT_DIRECTORY_NAME,
    explain_write_errors,
    is_empty_directory,
    write_atomically,
)


@contextmanager
def create_output_file(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a temporary path with the same file name, which becomes `path` after the block."""
    if path.is_dir():
        raise VideoLifterError(
            f"{path} is a directory. Specify a file path as the output.", "output_exists"
        )
    if os.path.lexists(path) and not overwrite:
        raise VideoLifterError(
            f"{path} exists. Specify a different output path, or pass --overwrite.", "output_exists"
        )
    with explain_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            yield temporary_path


@contextmanager
def create_output_directory(path: Path) -> Iterator[Path]:
    """Yield an empty temporary directory, whose files move to `path` after the block."""
    with explain_write_errors(path):
        if _is_unused_directory(path):
            recover_commit(path)
        if os.path.lexists(path) and not _is_unused_directory(path):
            raise VideoLifterError(
                f"{path} is not empty. Specify a new or empty output directory.", "output_exists"
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_directory_atomically(path) as temporary_path:
            yield temporary_path


def _is_unused_directory(path: Path) -> bool:
    """Return whether `path` is a directory with neither files nor checkpoints."""
    return (
        path.is_dir()
        and is_empty_directory(path)
        and not (path / CHECKPOINT_DIRECTORY_NAME).exists()
    )


def write_image(path: Path, pixels: np.ndarray, **options: Any) -> None:
    """Write `pixels` to `path` in the format of its suffix, with Pillow's `options`.

    It is encoded in memory, because Pillow ignores a short write to a file descriptor.
    """
    buffer = io.BytesIO()
    buffer.name = path.name  # Pillow takes the format from it
    Image.fromarray(pixels).save(buffer, **options)
    path.write_bytes(buffer.getbuffer())
