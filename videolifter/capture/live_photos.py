"""Distinguishes the short video of a Live Photo from a video that has a thumbnail."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

from videolifter.capture.images.reader import open_image
from videolifter.capture.video.container import get_duration, open_video
from videolifter.errors import VideoLifterError

_MAX_DURATION_SECONDS = 5.0  # a Live Photo lasts about 3


def is_live_photo(image_paths: Sequence[Path], video_path: Path) -> bool:
    """Return whether `video_path` forms a Live Photo with one of the same-stem `image_paths`."""
    try:
        with open_video(video_path) as (container, stream):
            duration_seconds = get_duration(container, stream)
            video_area = stream.codec_context.width * stream.codec_context.height
        image_area = max(map(_read_pixel_count, image_paths))
    except VideoLifterError:
        return False
    # A poster frame has at most the video's size. Data sets put those beside short MP4 files.
    is_quicktime = video_path.suffix.lower() == ".mov"
    is_larger = image_area >= video_area if is_quicktime else image_area > video_area
    return duration_seconds <= _MAX_DURATION_SECONDS and is_larger


def _read_pixel_count(path: Path) -> int:
    with open_image(path) as image:
        return math.prod(image.size)
