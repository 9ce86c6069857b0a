"""The export formats. To add one, write its writer and add a row to `EXPORT_FORMATS`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Axis = Literal["y", "z", "none"]

_FIXED_AXES_OPTIONS = ("crop_radius", "crop_box", "max_gaussians", "sh_degree")
_SPLAT_OPTIONS = (*_FIXED_AXES_OPTIONS, "up")
_DATA_SET_OPTIONS = ("input", "masks", "max_frames", "max_size")


@dataclass(frozen=True)
class ExportFormat:
    """A format whose writer is called as `writer(path, result, options, progress)`."""

    suffix: str | None
    """The file extension that selects the format, or None if the output is a directory."""
    writer: str
    """`module:function` in this package. It is imported on use, because most need torch."""
    option_names: tuple[str, ...] = ()
    """The fields of `ExportOptions` that apply, besides `format` and `overwrite`."""


@dataclass(frozen=True)
class SplatFormat(ExportFormat):
    """A format whose writer is called as `writer(file, gaussians)`, with the options applied."""

    option_names: tuple[str, ...] = _SPLAT_OPTIONS
    default_up_axis: Axis = "none"
    """The axis that the format's specification requires to point up."""
    has_sh_rest: bool = True
    """Whether the format stores SH bands above the DC term."""
    needs_visibility: bool = False
    """Whether the writer takes a `Visibility` as a third argument, to allocate its bits."""


EXPORT_FORMATS: dict[str, ExportFormat] = {
    "ply": SplatFormat(".ply", "formats.splats.ply:write_ply"),
    "spz": SplatFormat(
        ".spz", "formats.splats.spz:write_spz", default_up_axis="y", needs_visibility=True
    ),
    "splat": SplatFormat(".splat", "formats.splats.splat:write_splat", has_sh_rest=False),
    "sog": SplatFormat(".sog", "formats.splats.sog:write_sog", needs_visibility=True),
    "glb": SplatFormat(
        ".glb", "formats.splats.glb:write_glb", _FIXED_AXES_OPTIONS, default_up_axis="y"
    ),
    "html": ExportFormat(".html", "exporting.web_page:write_web_page", _FIXED_AXES_OPTIONS),
    "colmap": ExportFormat(None, "exporting.data_set:write_colmap_data_set", _DATA_SET_OPTIONS),
    "nerfstudio": ExportFormat(
        None, "exporting.data_set:write_nerfstudio_data_set", _DATA_SET_OPTIONS
    ),
    "realestate": ExportFormat(".txt", "exporting.cameras:write_camera_file"),
}
