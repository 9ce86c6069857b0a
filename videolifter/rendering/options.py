"""The options of `film`. The command line's help is read from the fields' docstrings."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from numbers import Integral
from typing import get_args

from videolifter.config import Device
from videolifter.errors import VideoLifterError
from videolifter.support.validation import FieldValidation

_MAX_SECONDS, _MAX_SIZE_PIXELS = 3600, 8192
_MAX_PIXEL_COUNT = 8192 * 4320  # 8K, the largest frame of any H.264 level
_MAX_FRAME_COUNT = 108_000  # an hour at 30 fps; every frame's camera is held in memory


@dataclass(frozen=True)
class RenderOptions(FieldValidation):
    path: str = "capture"
    """`capture` follows the smoothed input path and `orbit` circles the subject. Any other value
    names a camera file: RealEstate10K, TUM, KITTI, `transforms.json` or a COLMAP model."""

    path_start: int | None = None
    """For a camera file from another clip: move it so that it starts at this frame's camera."""

    path_scale: float | None = None
    """Multiply a camera file's translation from its first camera by this."""

    save_cameras: str | None = None
    """Also write the exact camera of each rendered frame to this RealEstate10K file."""

    depth: bool = False
    """Render depth instead of colour."""

    size: tuple[int, int] | None = None
    """Width and height in pixels. By default the cameras' own, up to 1280 on the longer side."""

    seconds: float | None = None
    """The duration. By default it depends on the path; a camera file gives one frame per camera."""

    fps: float = 30
    """Frames per second."""

    device: Device = "auto"
    """The rendering device; `auto` selects an NVIDIA GPU if there is one."""

    overwrite: bool = False
    """Replace the output file if it exists."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", os.fspath(self.path))
        self._check_between("path_start", 0, math.inf, Integral)
        self._check_between("path_scale", 0, math.inf)
        self._check_choice("device", get_args(Device))
        self._check_between("seconds", 0.1, _MAX_SECONDS)
        self._check_between("fps", 1, 240)
        if self.size is not None and not (
            len(self.size) == 2
            and all(
                isinstance(dimension, Integral) and 16 <= dimension <= _MAX_SIZE_PIXELS
                for dimension in self.size
            )
        ):
            raise VideoLifterError(
                f"size must be a width and a height from 16 to {_MAX_SIZE_PIXELS}, "
                f"not {self.size}.",
                "invalid_argument",
            )
        if self.size is not None and math.prod(map(int, self.size)) > _MAX_PIXEL_COUNT:
            raise VideoLifterError(
                f"size={self.size[0]}x{self.size[1]} exceeds the limit of {_MAX_PIXEL_COUNT:,} "
                "pixels (8192x4320). Reduce size.",
                "limit_exceeded",
            )
        if self.seconds is not None and self.seconds * self.fps > _MAX_FRAME_COUNT:
            raise VideoLifterError(
                f"seconds={self.seconds:g} at fps={self.fps:g} exceeds the limit of "
                f"{_MAX_FRAME_COUNT:,} frames. Reduce seconds or fps.",
                "limit_exceeded",
            )
