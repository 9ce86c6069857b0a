"""Decoded frames as sRGB. Matrices, primaries and transfer functions have ITU-T H.273 codes."""

from __future__ import annotations

import av
import numpy as np
from av.video.reformatter import ColorRange, Interpolation, VideoReformatter

from videolifter.capture.video.filters import build_graph
from videolifter.capture.video.tone_mapping import HLG, PQ, apply_tone_mapping
from videolifter.errors import VideoLifterError

_BT709, _BT601, _YCGCO, _BT2020 = 1, 5, 8, 9
_UNSPECIFIED_MATRICES = (0, 2, 3)
_SUPPORTED_MATRICES = (_BT709, 4, _BT601, 6, 7, _YCGCO, _BT2020)
# BT.601's primaries are close to sRGB's, and phones put that tag on HD video, so they are absent.
_CONVERTED_PRIMARIES = (4, 8, 9, 10, 11, 12)
_LINEAR, _SRGB = 8, 13
_SCALING = Interpolation.AREA | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


def convert_to_srgb(
    frame: av.VideoFrame,
    size: tuple[int, int],
    source_name: object,
    scaler: VideoReformatter | None = None,
) -> np.ndarray:
    """Return `frame` resampled to `size`, as (H, W, 3) uint8. Its colour tags are overwritten."""
    primaries, transfer = frame.color_primaries, frame.color_trc
    is_hdr = transfer in (PQ, HLG)
    matrix = _BT709 if frame.format.is_rgb else _select_matrix(frame, source_name)
    frame.colorspace = _BT709 if matrix == _YCGCO else matrix
    input_primaries = primaries if primaries in _CONVERTED_PRIMARIES and not is_hdr else _BT709
    # Players show the other SDR transfer functions as if they were sRGB.
    input_transfer = _LINEAR if transfer == _LINEAR else _SRGB
    width, height = size
    if matrix == _YCGCO or (input_primaries, input_transfer) != (_BT709, _SRGB):
        frame = _apply_colorspace_filter(frame, size, matrix, input_primaries, input_transfer)
        size = frame.width, frame.height
    # swscale corrupts packed `rgb48le` from 4:2:0 when the height is unchanged.
    pixel_format = "gbrp16le" if is_hdr else "rgb24"
    pixels = (
        (scaler or VideoReformatter())
        .reformat(
            frame,
            *size,
            pixel_format,
            interpolation=_SCALING,
            src_color_range=frame.color_range,
            threads=1,
        )
        .to_ndarray()[:height, :width]
    )
    return apply_tone_mapping(pixels, transfer, primaries) if is_hdr else pixels


def extract_alpha(frame: av.VideoFrame, size: tuple[int, int]) -> np.ndarray:
    """Return the alpha channel of `frame` resampled to `size`, as (H, W) uint8."""
    return frame.reformat(*size, "rgba", interpolation=_SCALING, threads=1).to_ndarray()[..., 3]


def has_alpha(frame: av.VideoFrame) -> bool:
    return frame.format.has_palette or any(
        component.is_alpha for component in frame.format.components
    )


def _select_matrix(frame: av.VideoFrame, source_name: object) -> int:
    if frame.colorspace in _SUPPORTED_MATRICES:
        return frame.colorspace
    if frame.colorspace not in _UNSPECIFIED_MATRICES:
        raise VideoLifterError(
            f"{source_name} has colour matrix {frame.colorspace} of ITU-T H.273, which is not "
            "supported. Export it with the BT.709 or the BT.2020 non-constant luminance matrix.",
            "unsupported_format",
        )
    if frame.color_trc in (PQ, HLG) or frame.color_primaries == _BT2020:
        return _BT2020
    shorter_side, longer_side = sorted((frame.width, frame.height))
    return _BT709 if longer_side >= 1280 or shorter_side > 576 else _BT601


def _apply_colorspace_filter(
    frame: av.VideoFrame, size: tuple[int, int], matrix: int, primaries: int, transfer: int
) -> av.VideoFrame:
    """Return `frame` with BT.709's matrix and primaries, at `size` padded to even sides.

    swscale lacks YCgCo, and takes seconds to prepare a conversion of primaries.
    """
    is_full_range = frame.color_range == ColorRange.JPEG and not frame.format.is_rgb
    frame = frame.reformat(
        *size,
        "yuv444p12le",
        interpolation=_SCALING,
        src_color_range=frame.color_range,
        dst_color_range=ColorRange.JPEG if is_full_range else ColorRange.MPEG,
        threads=1,
    )
    graph = build_graph(
        frame,
        "pad=ceil(iw/2)*2:ceil(ih/2)*2",
        f"colorspace=ispace={matrix}:iprimaries={primaries}:itrc={transfer}"
        f":irange={'pc' if is_full_range else 'tv'}"
        f":space={_BT709}:primaries={_BT709}:trc={_SRGB}:range=tv",
    )
    graph.vpush(frame)
    return graph.vpull()
