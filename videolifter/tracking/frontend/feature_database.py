"""The 2D measurements that are kept after the frames' pixels are discarded."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from videolifter.tracking.frontend.features import Features, Matches

SEQUENTIAL_MATCH_WINDOW = 3
"""The number of preceding keyframes that each keyframe is matched with."""


@dataclass(eq=False)
class FrameFeatures:
    """The metadata and tracked corners of one frame."""

    index: int
    name: str
    timestamp: float
    sharpness: float
    corner_ids: np.ndarray
    corner_pixels: np.ndarray
    corner_weights: np.ndarray


@dataclass(frozen=True, eq=False)
class FeatureDatabase:
    """A frame id is an index into `frames`. Pixel coordinates refer to an image of `size`."""

    size: tuple[int, int]
    frames: list[FrameFeatures]
    features: dict[int, Features]
    """SIFT features by keyframe id, in time order."""
    thumbnails: dict[int, np.ndarray]
    """By keyframe id, for point colours. A fourth channel, if any, is `Frame.mask`."""
    sequential_matches: Matches
    """Between consecutive keyframes. They need no loop verification, since video is continuous."""


def get_shared_corners(
    first_frame: FrameFeatures, second_frame: FrameFeatures
) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixels, in `first_frame` and in `second_frame`, of their shared corners."""
    _, first_rows, second_rows = np.intersect1d(
        first_frame.corner_ids, second_frame.corner_ids, True, return_indices=True
    )
    return first_frame.corner_pixels[first_rows], second_frame.corner_pixels[second_rows]
