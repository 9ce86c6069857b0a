"""Writes the viewer and an embedded SPZ scene as one HTML file."""

from __future__ import annotations

import io
from pathlib import Path

from videolifter.exporting.options import ExportOptions
from videolifter.exporting.splat_file import apply_export_options, measure_packing_visibility
from videolifter.formats.splats.spz import write_spz
from videolifter.progress import Progress
from videolifter.scene.result import TrackResult, require_scene
from videolifter.viewer.libraries import load_libraries
from videolifter.viewer.page import describe_cameras, render_viewer_page


def write_web_page(
    path: Path, result: TrackResult, options: ExportOptions, progress: Progress
) -> None:
    scene = require_scene(result)
    libraries = load_libraries(progress.record_note)
    gaussians, reconstruction = apply_export_options(scene, options)
    visibility = measure_packing_visibility(gaussians, reconstruction, scene.near_plane)
    write_spz(spz_file := io.BytesIO(), gaussians, visibility)
    description = describe_cameras(reconstruction, scene.input_boundaries)
    path.write_bytes(render_viewer_page(libraries, description, spz_file.getvalue()))
