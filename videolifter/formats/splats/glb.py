"""Binary glTF with the extension KHR_gaussian_splatting."""

from __future__ import annotations

import json
import struct
from typing import Any, BinaryIO

import torch

from videolifter.errors import VideoLifterError
from videolifter.formats.splats.packing import compute_base_colours, normalise_quaternions
from videolifter.splatting import Gaussians

_EXTENSION = "KHR_gaussian_splatting"
_FLOAT, _ARRAY_BUFFER, _POINTS = 5126, 34962, 0
_TYPE_BY_WIDTH = {1: "SCALAR", 3: "VEC3", 4: "VEC4"}


def write_glb(file: BinaryIO, gaussians: Gaussians) -> None:
    """Write `gaussians`, which must already be in glTF's axes, with y up."""
    colours = compute_base_colours(gaussians)
    srgb = colours[:, :3]
    # Programs without the extension show points in these colours, which glTF reads as linear.
    colours[:, :3] = torch.where(srgb < 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)
    attributes = {
        "POSITION": gaussians.means,
        "COLOR_0": colours.clamp(max=1),
        f"{_EXTENSION}:ROTATION": normalise_quaternions(gaussians).roll(-1, 1),
        f"{_EXTENSION}:SCALE": gaussians.log_scales.exp(),
        f"{_EXTENSION}:OPACITY": colours[:, 3:],
    }
    for band in range(gaussians.degree + 1):
        for order in range(2 * band + 1):
            name = f"{_EXTENSION}:SH_DEGREE_{band}_COEF_{order}"
            attributes[name] = gaussians.harmonics[:, band**2 + order]

    buffer_views, buffer_bytes = [], 0
    accessors: list[dict[str, Any]] = []
    for view_index, values in enumerate(attributes.values()):
        element_count, accessor_type, view_bytes = (
            len(values),
            _TYPE_BY_WIDTH[values.shape[1]],
            4 * values.numel(),
        )
        accessors.append(
            {
                "bufferView": view_index,
                "componentType": _FLOAT,
                "count": element_count,
                "type": accessor_type,
            }
        )
        buffer_views.append(
            {
                "buffer": 0,
                "byteOffset": buffer_bytes,
                "byteLength": view_bytes,
                "target": _ARRAY_BUFFER,
            }
        )
        buffer_bytes += view_bytes
    accessors[0] |= {
        "min": gaussians.means.amin(0).tolist(),
        "max": gaussians.means.amax(0).tolist(),
    }
    primitive = {
        "mode": _POINTS,
        "attributes": {name: accessor_index for accessor_index, name in enumerate(attributes)},
        "extensions": {_EXTENSION: {"kernel": "ellipse", "colorSpace": "srgb_rec709_display"}},
    }
    document = {
        "asset": {"version": "2.0", "generator": "VideoLifter"},
        "extensionsUsed": [_EXTENSION],
        "scene": 0,
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0}],
        "meshes": [{"primitives": [primitive]}],
        "accessors": accessors,
        "bufferViews": buffer_views,
        "buffers": [{"byteLength": buffer_bytes}],
    }
    json_chunk = json.dumps(document, separators=(",", ":")).encode()
    json_chunk += b" " * (-len(json_chunk) % 4)
    file_bytes = 28 + len(json_chunk) + buffer_bytes
    if file_bytes >= 2**32:
        raise VideoLifterError(
            f"A .glb file is limited to 4 GB, but the scene needs {file_bytes:,} bytes. "
            "Reduce it with --max-gaussians.",
            "limit_exceeded",
        )
    file.write(
        struct.pack("<4sIII4s", b"glTF", 2, file_bytes, len(json_chunk), b"JSON") + json_chunk
    )
    file.write(struct.pack("<I4s", buffer_bytes, b"BIN\0"))
    for values in attributes.values():
        file.write(values.contiguous().numpy().data)
