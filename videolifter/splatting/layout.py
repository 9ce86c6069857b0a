"""The kernels' memory layouts. `cuda/maths/layout.h` defines and explains them."""

from __future__ import annotations

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from videolifter.splatting.gaussians import Gaussians

GROUP = 16
SH_ROW = 11
FROZEN_ROW, FIRST_MOMENT_ROW = 2, 3
MOMENT_ROWS = FIRST_MOMENT_ROW + 2 * (SH_ROW + 3)
STATS_ROWS = 4
IMAGE_PADDING = 32
ALL_PLANES = 5
TARGET_PLANES = 4
DILATION = 0.3
"""Square pixels that viewers add to each footprint."""

VIEW = np.dtype(
    [
        ("rotation", "f4", (3, 3)),
        ("translation", "f4", 3),
        ("pinhole", "f4", 4),
        ("near_plane", "f4"),
        ("dilation", "f4"),
        ("gain", "f4", 3),
        ("gain_prior", "f4", 3),
        ("pose_basis", "f4", (6, 6)),
        ("pose_delta", "f4", 6),
        ("corrections", "f4", 2),
        ("moments", "f4", (9, 2)),
        ("loss", "f4"),
        ("is_replay", "i4"),
    ]
)

MODEL = np.dtype([("tables", "u8", 3), ("count", "i4"), ("degree", "i4")])

STEP = np.dtype(
    [
        ("view", "i4"),
        ("stride", "i4"),
        ("phase", "i4", 2),
        ("updates_gaussians", "i4"),
        ("mean_rate", "f4"),
        ("relative_mean_rate", "f4"),
        ("scale_rate", "f4"),
        ("quat_rate", "f4"),
        ("opacity_rate", "f4"),
        ("colour_rate", "f4"),
        ("sh_rate", "f4"),
        ("pose_rate", "f4"),
        ("gain_rate", "f4"),
        ("track_weight", "f4"),
        ("gain_weight", "f4"),
        ("ssim_weight", "f4"),
        ("overdraw_weight", "f4"),
        ("background_colour", "f4"),
        ("min_weight", "f4"),
        ("min_size", "f4"),
        ("tail_fraction", "f4"),
        ("saturation_transmittance", "f4"),
    ]
)


def pad_size(size: int) -> int:
    return size + -size % IMAGE_PADDING


def pad_image(planes: Tensor) -> Tensor:
    """Return (..., H, W) `planes` as a contiguous, zero-padded tensor."""
    height, width = planes.shape[-2:]
    return F.pad(planes, (0, pad_size(width) - width, 0, pad_size(height) - height)).contiguous()


def convert_to_table(columns: Tensor) -> Tensor:
    """Convert (N, rows) `columns` to a (groups, rows, GROUP) table."""
    if len(columns) % GROUP:
        columns = F.pad(columns, (0, 0, 0, -len(columns) % GROUP))
    return columns.unflatten(0, (len(columns) // GROUP, GROUP)).mT.contiguous()


def convert_from_table(table: Tensor, gaussian_count: int) -> Tensor:
    return table.mT.flatten(0, 1)[:gaussian_count]


def gather_columns(table: Tensor, indices: Tensor) -> Tensor:
    """Return the table of the Gaussians at `indices`, without a temporary copy of either table."""
    indices = F.pad(indices, (0, -len(indices) % GROUP)).view(-1, 1, GROUP)
    shape = len(indices), table.shape[1], GROUP
    if not len(indices):
        return table.new_zeros(shape)
    # Element (group, row, offset) of this view is `row` rows after the table's element `offset`.
    group_stride = table.stride(0)
    offset_count = (len(table) - 1) * group_stride + GROUP
    rows = table.as_strided((*shape[:2], offset_count), (0, GROUP, 1))
    return rows.gather(2, (indices // GROUP * group_stride + indices % GROUP).expand(shape))


def pack_gaussians(gaussians: Gaussians) -> Tensor:
    """Return the parameter table. Packing and unpacking are differentiable."""
    *vectors, opacity_logits, harmonics = gaussians.get_tensors()
    return convert_to_table(
        torch.cat([*vectors, opacity_logits[:, None], harmonics.flatten(1)], 1).float()
    )


def unpack_gaussians(table: Tensor, gaussian_count: int) -> Gaussians:
    means, log_scales, quats, opacity, harmonics = convert_from_table(
        table, gaussian_count
    ).tensor_split([3, 6, 10, SH_ROW], 1)
    return Gaussians(means, log_scales, quats, opacity[:, 0], harmonics.unflatten(1, (-1, 3)))


def create_step_records(step_count: int) -> np.ndarray:
    """Return `STEP`s on every pixel of view 0, with all rates, weights and flags zero."""
    records = np.zeros(step_count, STEP)
    records["stride"] = 1
    return records


def create_model_record(
    gaussian_count: int, parameters: Tensor, *training_tables: Tensor
) -> np.ndarray:
    """Return one `MODEL`, which points to the parameters and any moments and statistics."""
    record = np.zeros((), MODEL)
    for table_index, table in enumerate((parameters, *training_tables)):
        record["tables"][table_index] = table.data_ptr()
    record["count"] = gaussian_count
    record["degree"] = math.isqrt((parameters.shape[1] - SH_ROW) // 3) - 1
    return record
