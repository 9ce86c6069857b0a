"""Selects an export format, validates the options for it and calls its writer."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from videolifter.errors import VideoLifterError
from videolifter.exporting.format_table import EXPORT_FORMATS, ExportFormat, SplatFormat
from videolifter.exporting.options import ExportOptions
from videolifter.progress import Event, Progress
from videolifter.scene.result import TrackResult, require_scene
from videolifter.support.atomic_files import create_output_directory, create_output_file

_FORMAT_NAME_BY_SUFFIX = {
    export_format.suffix: name
    for name, export_format in EXPORT_FORMATS.items()
    if export_format.suffix
}
_DIRECTORY_FORMAT_NAMES = [
    name for name, export_format in EXPORT_FORMATS.items() if not export_format.suffix
]


def export(
    result: TrackResult,
    output: str | os.PathLike[str],
    progress: Callable[[Event], None] | None = None,
    **options: Any,
) -> None:
    """Write `result` to `output`: a scene or camera file, or a data set of frames and cameras.

    `options` are the fields of `ExportOptions`.
    """
    export_options, output_path = ExportOptions(**options), Path(output).expanduser()
    export_format = _select_format(output_path, export_options)
    writer = resolve_name(f"videolifter.{export_format.writer}")
    with (
        create_output_file(output_path, export_options.overwrite)
        if export_format.suffix
        else create_output_directory(output_path)
    ) as temporary_path:
        if isinstance(export_format, SplatFormat):
            from videolifter.exporting.splat_file import write_splat_file

            write_splat_file(
                temporary_path, require_scene(result), export_options, export_format, writer
            )
        else:
            writer(temporary_path, result, export_options, Progress(progress))


def _select_format(path: Path, options: ExportOptions) -> ExportFormat:
    """Return the format that `options` or the suffix of `path` names, if all `options` apply."""
    format_name = options.format or _FORMAT_NAME_BY_SUFFIX.get(path.suffix.lower())
    if format_name is None:
        raise VideoLifterError(
            f"Cannot infer the format from the name {path.name}. Use one of the suffixes "
            f"{', '.join(_FORMAT_NAME_BY_SUFFIX)}, or pass --format "
            f"{' or '.join(_DIRECTORY_FORMAT_NAMES)}.",
            "invalid_argument",
        )
    export_format = EXPORT_FORMATS[format_name]
    specified_names = {
        field.name for field in fields(options) if getattr(options, field.name) is not None
    }
    if unsupported_names := specified_names - {"format", "overwrite", *export_format.option_names}:
        option = min(unsupported_names).replace("_", "-")
        raise VideoLifterError(
            f"--{option} does not apply to the format {format_name}. Omit it.", "invalid_argument"
        )
    return export_format
