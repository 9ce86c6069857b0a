"""Applies the export options to a scene, and writes it as a splat file."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from videolifter.editing.operations import measure_visibility, reduce_sh_degree, transform_gaussians
from videolifter.errors import VideoLifterError
from videolifter.exporting.format_table import SplatFormat
from videolifter.exporting.options import ExportOptions
from videolifter.formats.splats.packing import ViewStatistics
from videolifter.geometry import Camera, Similarity
from videolifter.scene.frame_selection import select_frames
from videolifter.scene.orientation import estimate_up_vector, find_subject, transform_reconstruction
from videolifter.scene.reconstruction import SparseReconstruction
from videolifter.scene.result import Result
from videolifter.splatting import Gaussians

_ROTATION_BY_UP_AXIS = {
    "y": np.diag([1.0, -1.0, -1.0]),
    "z": np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]]),
}
_MAX_PRUNING_VIEWS = 96
_MIN_PACKING_VIEWS, _MAX_PACKING_VIEWS, _MAX_PROJECTIONS = 12, 48, 10_000_000


def write_splat_file(
    path: Path,
    result: Result,
    options: ExportOptions,
    splat_format: SplatFormat,
    writer: Callable[..., None],
) -> None:
    options = replace(
        options,
        up=options.up or splat_format.default_up_axis,
        sh_degree=options.sh_degree if splat_format.has_sh_rest else 0,
    )
    gaussians, reconstruction = apply_export_options(result, options)
    with path.open("wb") as file:
        if splat_format.needs_visibility:
            visibility = measure_packing_visibility(gaussians, reconstruction, result.near_plane)
            writer(file, gaussians, visibility)
        else:
            writer(file, gaussians)


def apply_export_options(
    result: Result, options: ExportOptions
) -> tuple[Gaussians, SparseReconstruction]:
    """Return the Gaussians and cameras after cropping, SH reduction, rotation and pruning."""
    gaussians, reconstruction = (
        _crop_gaussians(result, options),
        result.get_cropped_reconstruction(),
    )
    if options.sh_degree is not None and options.sh_degree < gaussians.degree:
        cameras = _select_packing_cameras(reconstruction, len(gaussians))
        gaussians = reduce_sh_degree(gaussians, cameras, options.sh_degree, result.near_plane)
    if options.up and options.up != "none":
        rotation = _ROTATION_BY_UP_AXIS[options.up] @ _compute_upright_rotation(result)
        new_from_old = Similarity(1, rotation)
        gaussians = transform_gaussians(gaussians, new_from_old)
        reconstruction = transform_reconstruction(reconstruction, new_from_old)
    if options.max_gaussians and options.max_gaussians < len(gaussians):
        cameras = _select_cameras(reconstruction, _MAX_PRUNING_VIEWS)
        weights = measure_visibility(gaussians, cameras, 0, result.near_plane).weights
        gaussians = gaussians[weights.topk(options.max_gaussians).indices.sort().values]
    return gaussians, reconstruction


def measure_packing_visibility(
    gaussians: Gaussians, reconstruction: SparseReconstruction, near_plane: float
) -> ViewStatistics:
    cameras = _select_packing_cameras(reconstruction, len(gaussians))
    return measure_visibility(gaussians, cameras, gaussians.degree, near_plane)


def _crop_gaussians(result: Result, options: ExportOptions) -> Gaussians:
    """Apply the crop options, and drop non-finite Gaussians.

    External editors can write non-finite values, which would corrupt the quantisation ranges.
    """
    gaussians = result.gaussians.to("cpu")
    means = gaussians.means
    *geometry_tensors, opacity_logits, harmonics = gaussians.get_tensors()
    keep_mask = sum(
        (tensor.sum(1) for tensor in geometry_tensors),
        opacity_logits.sigmoid() + harmonics.sum((1, 2)),
    ).isfinite()
    if options.crop_radius is not None:
        subject_position = means.new_tensor(find_subject(result.path)[0])
        keep_mask &= (means - subject_position).norm(dim=1) <= options.crop_radius
    if options.crop_box is not None:
        box_min, box_max = means.new_tensor(options.crop_box).reshape(2, 3).aminmax(dim=0)
        keep_mask &= ((means >= box_min) & (means <= box_max)).all(1)
    if not keep_mask.any():
        raise VideoLifterError(
            f"No Gaussian is left to export with crop_radius={options.crop_radius} and "
            f"crop_box={options.crop_box}. Increase --crop-radius or --crop-box.",
            "invalid_argument",
        )
    return gaussians if keep_mask.all() else gaussians[keep_mask]


def _select_packing_cameras(
    reconstruction: SparseReconstruction, gaussian_count: int
) -> list[Camera]:
    max_count = min(_MAX_PACKING_VIEWS, max(_MIN_PACKING_VIEWS, _MAX_PROJECTIONS // gaussian_count))
    return _select_cameras(reconstruction, max_count)


def _select_cameras(reconstruction: SparseReconstruction, max_count: int) -> list[Camera]:
    return [reconstruction.cameras[row] for row in select_frames(reconstruction, max_count)]


def _compute_upright_rotation(result: Result) -> np.ndarray:
    """Return the rotation that makes −y point up. It is the identity unless poses were imported."""
    if not result.typed_report.settings.has_poses:
        return np.eye(3)
    return Rotation.align_vectors([[0, -1, 0]], [estimate_up_vector(result.path)])[0].as_matrix()
