"""Reference trajectories in the formats that data sets use, paired with the frames."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from videolifter.capture.core.frame_listing import FrameListing
from videolifter.capture.pairing.rule import Pairing, pair_entries
from videolifter.capture.pairing.timestamps import are_aligned_with_frames
from videolifter.errors import VideoLifterError
from videolifter.evaluation.metrics.interpolation import interpolate_poses
from videolifter.formats.cameras.pose_table import POSE_FORMATS, read_pose_table
from videolifter.geometry import Rigid
from videolifter.pipeline.inputs.pose_import import pair_cameras
from videolifter.progress import NoteCallback

_MAX_INTERPOLATED_GAP = 2.5  # times the median interval between timestamps


def has_intrinsics(path: Path) -> bool:
    """Return whether `path` is a COLMAP model or a transforms.json, which also name images."""
    return path.is_dir() or path.suffix.lower() == ".json"


def read_reference(
    path: Path,
    listing: FrameListing,
    frame_size: tuple[int, int],
    on_note: NoteCallback,
    numbered_from: int | None = None,
) -> dict[int, Rigid]:
    """Return `cam_from_world` by frame index, for the frames that the file describes."""
    if not path.exists():
        raise VideoLifterError(f"{path} does not exist. {POSE_FORMATS}", "input_not_found")
    if has_intrinsics(path):
        cameras, _ = pair_cameras(path, listing, frame_size, on_note, numbered_from=numbered_from)
        return {camera.index: camera.cam_from_world for camera in cameras}
    poses, timestamps = read_pose_table(path)
    pairing = pair_entries(
        listing, f"the poses of {path}", len(poses),
        timestamps=timestamps, numbered_from=numbered_from, record_note=on_note,
    )  # fmt: skip
    resampled_poses = resample_poses(poses, timestamps, pairing)
    return {
        listing.frames[position].index: resampled_poses.get(position, poses[row])
        for position, row in pairing.rows.items()
    }


def resample_poses(
    poses: Sequence[Rigid], timestamps: np.ndarray | None, pairing: Pairing
) -> dict[int, Rigid]:
    """Return poses at the frame times, by position, where `timestamps` fall between frames."""
    frame_times = pairing.frame_times
    if (
        timestamps is None
        or frame_times is None
        or are_aligned_with_frames(timestamps, frame_times)
    ):
        return {}
    sorted_rows, positions = np.argsort(timestamps), np.array(list(pairing.rows))
    sorted_times = timestamps[sorted_rows]
    intervals = np.diff(sorted_times)
    enclosing_intervals = intervals[np.searchsorted(sorted_times[1:-1], frame_times[positions])]
    positions = positions[enclosing_intervals < _MAX_INTERPOLATED_GAP * np.median(intervals)]
    interpolated_poses = interpolate_poses(
        [poses[row] for row in sorted_rows], sorted_times, frame_times[positions]
    )
    return dict(zip(positions.tolist(), interpolated_poses, strict=True))
