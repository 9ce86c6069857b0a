"""Two trajectories from any source, paired frame by frame by the rule of `capture.pairing`."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from natsort import natsorted

from videolifter.capture.core.frame_listing import FrameLabel, FrameListing
from videolifter.capture.pairing.rule import (
    Pairing,
    PairingMethod,
    match_identical_frames,
    match_without_checks,
    pair_entries,
)
from videolifter.capture.pairing.timestamps import are_aligned_with_frames
from videolifter.errors import VideoLifterError
from videolifter.evaluation.references import resample_poses
from videolifter.formats.cameras.discovery import find_result_directory, read_cameras
from videolifter.formats.cameras.pose_table import POSE_FORMATS, read_pose_table
from videolifter.formats.cameras.realestate import is_realestate
from videolifter.formats.report import REPORT_FILE
from videolifter.geometry import Rigid
from videolifter.pipeline.inputs.recorded_frames import list_frame_labels, list_result_frames
from videolifter.pipeline.storage import load
from videolifter.progress import Event, NoteCallback
from videolifter.scene.result import TrackResult


@dataclass(frozen=True, eq=False)
class Trajectory:
    """The entries of a camera path, in time order."""

    cam_from_world: list[Rigid | None]
    """None for a frame that has no pose."""
    names: list[str] | None = None
    timestamps: np.ndarray | None = None
    listing: FrameListing | None = None
    """For a video or a result: its frames, one for each entry."""
    is_per_frame: bool = False
    """Whether each timestamp is that of a frame, as opposed to a sample at any rate."""
    unposed_rows: frozenset[int] = frozenset()
    """The frames that tracking failed on, as opposed to those that were trimmed or withheld."""

    def __len__(self) -> int:
        return len(self.cam_from_world)

    @classmethod
    def from_listing(
        cls, listing: FrameListing, poses: dict[int, Rigid], unposed_indices: Collection[int]
    ) -> Trajectory:
        frames = listing.frames
        names, timestamps = (
            [frame.name for frame in frames],
            np.array([frame.timestamp for frame in frames]),
        )
        unposed_rows = frozenset(
            row for row, frame in enumerate(frames) if frame.index in unposed_indices
        )
        return cls(
            [poses.get(frame.index) for frame in frames],
            names,
            timestamps,
            listing,
            True,
            unposed_rows,
        )

    @classmethod
    def from_result(cls, result: TrackResult) -> Trajectory:
        if len(result.inputs) == 1:
            listing = list_result_frames(result, 0)
        else:
            frames = list_frame_labels(result)
            listing = FrameListing(frames, range(frames[0].index, frames[-1].index + 1))
        poses = {camera.index: camera.cam_from_world for camera in result.cameras}
        return cls.from_listing(listing, poses, {frame.index for frame in result.unposed})

    @classmethod
    def from_file(cls, path: Path, callback: Callable[[Event], None] | None = None) -> Trajectory:
        if not path.exists():
            raise VideoLifterError(f"{path} does not exist. Check the path.", "input_not_found")
        if (path / REPORT_FILE).is_file():
            return cls.from_result(load(path, callback))
        if directory := find_result_directory(path):
            return cls.from_result(load(directory, callback))
        if path.is_dir() or path.suffix.lower() == ".json":
            cameras = natsorted(read_cameras(path, (2, 2))[0], key=lambda camera: camera.name)
            if not cameras:
                raise VideoLifterError(f"{path} holds no poses. {POSE_FORMATS}", "invalid_poses")
            return cls(
                [camera.cam_from_world for camera in cameras], [camera.name for camera in cameras]
            )
        poses, timestamps = read_pose_table(path)
        if timestamps is None or not np.ptp(
            timestamps
        ):  # hand-written paths often have all timestamps 0
            return cls(list(poses))
        if is_realestate(path):  # CameraCtrl reverses some paths, so keep the file order
            return cls(list(poses), timestamps=timestamps, is_per_frame=True)
        sorted_rows = np.argsort(timestamps, kind="stable")
        return cls([poses[row] for row in sorted_rows], timestamps=timestamps[sorted_rows])


@dataclass(frozen=True, eq=False)
class TrajectoryPairing:
    rows: dict[int, int]
    """The reference's row by the estimate's row."""
    method: PairingMethod
    resampled_reference: dict[int, Rigid]
    """By the estimate's row, where the reference was sampled between the estimate's frames."""


def pair_trajectories(
    estimate: Trajectory,
    reference: Trajectory,
    method: PairingMethod | None,
    numbered_from: int | None,
    on_note: NoteCallback,
) -> TrajectoryPairing:
    """Pair `estimate` with `reference` by `method`. If it is None, reject an ambiguous pairing."""
    # The trajectory with more metadata supplies the frames, and the other the entries.
    is_swapped = _rank_metadata(reference) > _rank_metadata(estimate)
    frame_trajectory, entry_trajectory = (
        (reference, estimate) if is_swapped else (estimate, reference)
    )
    listing = frame_trajectory.listing or _build_listing(frame_trajectory)
    if method:
        pairing = _pair_by_method(method, frame_trajectory, listing, entry_trajectory)
        if not pairing.rows:
            raise VideoLifterError(
                f"The two paths share no {method}s. Specify a different --pair-by.",
                "pairing_failed",
            )
    else:
        description = "the estimated poses" if is_swapped else "the reference poses"
        try:
            pairing = _pair_automatically(
                frame_trajectory, listing, entry_trajectory, description, numbered_from, on_note
            )
        except VideoLifterError as error:
            raise VideoLifterError(
                f"{error} Or specify --pair-by name, time or order (from both first entries).",
                error.code,
            ) from None
    if is_swapped:
        return TrajectoryPairing(
            dict(
                sorted(
                    (estimate_row, reference_row)
                    for reference_row, estimate_row in pairing.rows.items()
                )
            ),
            pairing.method,
            {},
        )
    poses = [pose for pose in reference.cam_from_world if pose]
    timestamps = None if reference.is_per_frame else reference.timestamps
    return TrajectoryPairing(
        pairing.rows, pairing.method, resample_poses(poses, timestamps, pairing)
    )


def list_pose_pairs(
    estimate: Trajectory, reference: Trajectory, pairing: TrajectoryPairing
) -> list[tuple[Rigid | None, Rigid]]:
    """Return the estimated and the reference pose of every frame that the scores cover.

    An unposed frame of `estimate` has None. A pose file does not list unposed frames, so they are
    the unpaired entries of `reference`, unless `reference` has an independent sampling rate.
    """
    pose_pairs = {}
    for row, reference_row in pairing.rows.items():
        actual = estimate.cam_from_world[row]
        expected = pairing.resampled_reference.get(row) or reference.cam_from_world[reference_row]
        if expected and (actual or row in estimate.unposed_rows):
            pose_pairs[row, reference_row] = actual, expected
    has_independent_rate = (
        pairing.method == "time"
        and estimate.timestamps is not None
        and reference.timestamps is not None
        and not reference.is_per_frame
        and not are_aligned_with_frames(estimate.timestamps, reference.timestamps)
    )
    if estimate.listing or has_independent_rate:
        return [pose_pairs[key] for key in sorted(pose_pairs)]
    pairs_by_reference_row = {
        reference_row: pair for (_, reference_row), pair in pose_pairs.items()
    }
    return [
        pairs_by_reference_row.get(row, (None, expected))
        for row, expected in enumerate(reference.cam_from_world)
        if expected
    ]


def _rank_metadata(trajectory: Trajectory) -> tuple[bool, bool]:
    return trajectory.listing is not None, trajectory.names is not None


def _build_listing(trajectory: Trajectory) -> FrameListing:
    timestamps = (
        np.arange(len(trajectory)) if trajectory.timestamps is None else trajectory.timestamps
    )
    is_indexed = not (timestamps % 1).any() and timestamps.max() < 10 * len(timestamps) + 10_000
    names = trajectory.names or [""] * len(trajectory)
    frames = [
        FrameLabel(int(timestamp) if is_indexed else row, name, float(timestamp))
        for row, (name, timestamp) in enumerate(zip(names, timestamps, strict=True))
    ]
    indices = [frame.index for frame in frames]
    return FrameListing(frames, range(min(indices), max(indices) + 1))


def _pair_by_method(
    method: PairingMethod,
    frame_trajectory: Trajectory,
    listing: FrameListing,
    entry_trajectory: Trajectory,
) -> Pairing:
    if method == "order":
        positions = (
            position
            for position, frame in enumerate(listing.frames)
            if frame.index in listing.selected_indices
        )
        return Pairing(dict(zip(positions, range(len(entry_trajectory)), strict=False)), method)
    if method == "name" and frame_trajectory.names and entry_trajectory.names:
        return match_without_checks(listing, entry_trajectory.names)
    if (
        method == "time"
        and entry_trajectory.timestamps is not None
        and (frame_trajectory.names or frame_trajectory.timestamps is not None)
    ):
        return match_without_checks(listing, entry_trajectory.timestamps)
    return Pairing({}, method)


def _pair_automatically(
    frame_trajectory: Trajectory,
    listing: FrameListing,
    entry_trajectory: Trajectory,
    description: str,
    numbered_from: int | None,
    on_note: NoteCallback,
) -> Pairing:
    if entry_trajectory.listing and (
        rows := match_identical_frames(listing, entry_trajectory.listing)
    ):
        return Pairing(rows, "name")
    names, timestamps = entry_trajectory.names, entry_trajectory.timestamps
    if (
        entry_trajectory.listing
        and entry_trajectory.listing.has_generated_names
        and listing.has_generated_names
    ):
        names = None  # two videos share only timestamps
    if frame_trajectory.names is None and frame_trajectory.timestamps is None:
        timestamps = None
    is_per_frame = frame_trajectory.is_per_frame or entry_trajectory.is_per_frame
    if (
        not is_per_frame
        and _pair_by_method(
            "name" if names else "time", frame_trajectory, listing, entry_trajectory
        ).rows
    ):
        # Each file may lack other frames, so equal counts do not imply one entry per frame.
        listing = replace(listing, is_complete=False)
    pairing = pair_entries(
        listing,
        description,
        len(entry_trajectory),
        names=names,
        timestamps=timestamps,
        numbered_from=numbered_from,
        record_note=on_note,
    )
    if (
        entry_trajectory.is_per_frame
        and timestamps is not None
        and pairing.frame_times is not None
        and not are_aligned_with_frames(timestamps, pairing.frame_times)
        and not are_aligned_with_frames(pairing.frame_times, timestamps)
    ):
        raise VideoLifterError(
            f"Cannot pair {description} with the frames: there are {len(entry_trajectory)} for "
            f"{len(listing.frames)} frames, at another frame rate. Provide one pose per frame.",
            "pairing_failed",
        )
    return pairing
