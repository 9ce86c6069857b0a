"""The input and output types of a depth prior."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from videolifter.geometry import Camera, Intrinsics


@dataclass(frozen=True, eq=False)
class Window:
    """A keyframe, which comes first, and a few overlapping frames from other viewpoints."""

    images: Tensor
    """(F, 3, H, W) undistorted, in [0, 1]."""
    cameras: list[Camera]
    """Pinholes of the images' size, with each frame's index and name."""
    anchors: Tensor
    """(M, 3) the keyframe's tracked points, as pixel x, pixel y and depth."""
    lens: Intrinsics
    """The intrinsics of the frames before undistortion, at the same scale."""
    max_depth_pixels: float = math.inf
    """A depth map with more pixels would not improve the seeds."""


class DepthMap(NamedTuple):
    """Covers the whole keyframe, at any resolution."""

    depth: Tensor
    """(h, w) positive and finite everywhere, in any unit: it is later scaled to the anchors."""
    confidence: Tensor
    """(h, w) from 0 (interpolated) to 1 (measured)."""


class Prior(Protocol):
    """If its optional `thread_safe` attribute is true, windows are estimated in parallel."""

    def estimate(self, window: Window) -> DepthMap: ...
