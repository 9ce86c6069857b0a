"""The options of `export`. The command line's help is read from the fields' docstrings."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Literal, get_args

from videolifter.errors import VideoLifterError
from videolifter.exporting.format_table import EXPORT_FORMATS, Axis
from videolifter.support.validation import FieldValidation

if TYPE_CHECKING:
    FormatName = str
else:
    FormatName = Literal[*EXPORT_FORMATS]  # the command line's choices


@dataclass(frozen=True)
class ExportOptions(FieldValidation):
    format: FormatName | None = None
    """By default the output's extension. `colmap` and `nerfstudio` write a data set, and
    `realestate` (.txt) a RealEstate10K camera file."""

    crop_radius: float | None = None
    """Keep only the Gaussians within this distance of the subject. The cameras are about 2 from
    it, unless the result is in metres."""

    crop_box: tuple[float, float, float, float, float, float] | None = None
    """Keep only the Gaussians between these corners, in the result's coordinates, where y points
    down."""

    max_gaussians: int | None = None
    """Keep only this many Gaussians: those with the largest weight in the input views."""

    sh_degree: int | None = None
    """Drop the spherical harmonics above this degree. 0 is smallest, and has no reflections."""

    up: Axis | None = None
    """Rotate the scene so that this axis points up. `none` keeps the result's axes, where y points
    down. By default `y` for .spz, and otherwise `none`. SuperSplat needs `none`."""

    input: Sequence[str] | None = None
    """For a data set: the video or directory that the result was made from, if it has moved.
    Specify one path for each moved input."""

    masks: Sequence[str] | None = None
    """For a data set: the directory of masks that the result was made with, if it has moved.
    Specify one path for each moved directory."""

    max_frames: int | None = None
    """For a data set: select at most this many sharp, well-distributed frames."""

    max_size: int | None = None
    """For a data set: the longer side in pixels that frames are reduced to."""

    overwrite: bool = False
    """Replace the output file if it exists."""

    def __post_init__(self) -> None:
        for name in ("input", "masks"):
            if isinstance(path := getattr(self, name), str | os.PathLike):
                object.__setattr__(self, name, [path])
        for name, choices in ("format", FormatName), ("up", Axis):
            if getattr(self, name) is not None:
                self._check_choice(name, get_args(choices))
        self._check_between("crop_radius", 0, math.inf)
        self._check_between("max_gaussians", 1, math.inf, Integral)
        self._check_between("sh_degree", 0, 3, Integral)
        self._check_between("max_frames", 2, math.inf, Integral)
        self._check_between("max_size", 64, math.inf, Integral)
        if self.crop_box is not None and len(self.crop_box) != 6:
            raise VideoLifterError(
                f"crop_box={self.crop_box} must be six numbers: x, y and z of two opposite "
                "corners.",
                "invalid_argument",
            )
