"""Writes widely compatible H.264 video."""

from __future__ import annotations

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, Interpolation

_MAX_LOOKAHEAD_PIXELS = 4096 * 2304


def write_video(
    path: Path, frames: Iterable[np.ndarray], size: tuple[int, int], frame_rate: float
) -> None:
    """Encode (H, W, 3) uint8 `frames` to `path`. Both dimensions of `size` must be even."""
    # With its index first, a file plays while it is still being downloaded.
    options = {} if path.suffix.lower() == ".mkv" else {"movflags": "faststart"}
    with av.open(f"file:{path}", "w", container_options=options) as container:
        exact_rate = Fraction(frame_rate).limit_denominator(1001)
        codec_options = {"crf": "16", "preset": "veryfast"}
        if size[0] * size[1] > _MAX_LOOKAHEAD_PIXELS:
            codec_options["tune"] = "zerolatency"  # the lookahead would hold gigabytes of frames
        stream = container.add_stream("libx264", exact_rate, codec_options)
        codec = stream.codec_context
        codec.width, codec.height = size
        codec.colorspace, codec.color_range = Colorspace.ITU709, ColorRange.MPEG
        codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(
                format="yuv420p",
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
                interpolation=Interpolation.BICUBIC | Interpolation.ACCURATE_RND,
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
