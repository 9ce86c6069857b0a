"""`report.html`: a self-contained page that summarises a run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from videolifter.capture.thumbnails import decode_jpeg, encode_jpeg
from videolifter.formats.report_advice import (
    find_problem_ranges,
    find_weak_frames,
    list_capture_advice,
)
from videolifter.scene.orientation import orient_upright
from videolifter.scene.reconstruction import SparseReconstruction
from videolifter.scene.result import Result, TrackResult
from videolifter.support.templates import render_template

_TOP_VIEW_SIZE = 600
_MAX_POINT_COUNT, _MAX_ARROW_COUNT, _MAX_BAR_COUNT = 3000, 40, 600


def render_report_page(result: TrackResult) -> bytes:
    reconstruction = result.get_cropped_reconstruction()
    cameras = {camera.index: camera for camera in reconstruction.cameras}
    views, scene = [], None
    if isinstance(result, Result) and result.thumbnails:
        from videolifter.splatting import PackedScene  # torch is slow to import

        scene = PackedScene(result.gaussians, result.near_plane)
    for index, thumbnail in result.thumbnails.items():
        camera, rendering = cameras.get(index), None
        if camera and scene:
            intrinsics = camera.intrinsics.resized(*decode_jpeg(thumbnail).shape[1::-1])
            rendering = encode_jpeg(scene.render_image(replace(camera, intrinsics=intrinsics)))
        caption = camera.name if camera else f"frame {index}, not posed"
        views.append({"index": index, "caption": caption, "frame": thumbnail, "render": rendering})
    return render_template(
        "formats/report.html",
        summary=str(result),
        report=result.typed_report,
        has_scene=isinstance(result, Result),
        views=views,
        top_view=_build_top_view(orient_upright(reconstruction), result.input_boundaries),
        timeline=_build_timeline(reconstruction),
        problem_ranges=find_problem_ranges(reconstruction),
        advice=list_capture_advice(reconstruction, result.input_boundaries),
    )


def _build_top_view(
    reconstruction: SparseReconstruction, input_boundaries: Sequence[int]
) -> dict[str, Any]:
    """Return the top view in SVG units, with world x to the right and world z up the page."""
    cameras, axis_flip = reconstruction.cameras, np.array([1, -1])
    centres = np.array([camera.centre for camera in cameras])[:, ::2] * axis_flip
    headings = np.array([camera.cam_from_world.rotation[2] for camera in cameras])[:, ::2]
    stride = -(-len(reconstruction.points) // _MAX_POINT_COUNT)
    points, colours = (
        reconstruction.points[::stride, ::2] * axis_flip,
        reconstruction.colours[::stride],
    )
    corners = np.vstack([centres, np.quantile(points, [0.1, 0.9], axis=0)])
    midpoint, extent = (corners.min(0) + corners.max(0)) / 2, 1.15 * np.ptp(corners, axis=0).max()

    def convert_to_svg(positions: np.ndarray) -> np.ndarray:
        return (_TOP_VIEW_SIZE * ((positions - midpoint) / extent + 0.5)).round(1)

    polyline = convert_to_svg(centres)
    arrows = np.hstack([polyline, (polyline + 16 * headings * axis_flip).round(1)])
    return {
        "size": _TOP_VIEW_SIZE,
        "lines": [segment.tolist() for segment in np.split(polyline, input_boundaries)],
        "weak": polyline[find_weak_frames(reconstruction)].tolist(),
        "arrows": arrows[:: -(-len(arrows) // _MAX_ARROW_COUNT)].tolist(),
        "points": [
            (*xy, bytes(colour).hex())
            for xy, colour in zip(convert_to_svg(points), colours, strict=True)
        ],
    }


def _build_timeline(reconstruction: SparseReconstruction) -> dict[str, Any]:
    """Return one bar per frame, or per group of frames with the minimum of the group."""
    frames = {frame.index: (0, "lost") for frame in reconstruction.unposed}
    for camera, observations, is_weak in zip(
        reconstruction.cameras,
        reconstruction.observations,
        find_weak_frames(reconstruction),
        strict=True,
    ):
        frames[camera.index] = len(observations.point_ids), "weak" if is_weak else "tracked"
    sorted_frames = [frames[index] for index in sorted(frames)]
    group_size = -(-len(frames) // _MAX_BAR_COUNT)
    bars = [
        min(sorted_frames[i : i + group_size]) for i in range(0, len(sorted_frames), group_size)
    ]
    return {
        "bars": bars,
        "max_count": max(1, max(bars)[0]),
        "first_index": min(frames),
        "last_index": max(frames),
    }
