"""Merges segments of unposed frames into a reconstruction, using a prior that predicts poses."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, pairwise

import numpy as np

from videolifter.capture.core.frame_source import FrameSource
from videolifter.capture.frame_subset import FrameSubset
from videolifter.config import Config
from videolifter.errors import VideoLifterError
from videolifter.geometry import Intrinsics, Rigid
from videolifter.pipeline.gap_alignment import align_across_gap
from videolifter.priors.interface import Prior
from videolifter.priors.learned import PosingPrior
from videolifter.progress import Note, Progress, ignore_event
from videolifter.scene.orientation import transform_reconstruction
from videolifter.scene.reconstruction import SparseReconstruction, concatenate_reconstructions
from videolifter.tracking import track_footage
from videolifter.tracking.estimators.bundle_adjustment import Bundle, adjust_bundle
from videolifter.tracking.sfm.diagnosis import describe_gaps

_MIN_SEGMENT_LENGTH = 3


def bridge_gaps(
    frame_source: FrameSource,
    reconstruction: SparseReconstruction,
    prior: Prior,
    config: Config,
    progress: Progress,
) -> SparseReconstruction:
    """Track each unposed segment, and merge it if matches confirm the pose from `prior`."""
    if not isinstance(prior, PosingPrior) or config.poses is not None or not reconstruction.unposed:
        return reconstruction
    unposed_count = len(reconstruction.unposed)
    with progress.time_stage("bridge gaps"):
        intrinsics = reconstruction.cameras[0].intrinsics
        segment_config = replace(config, focal=intrinsics.fx, fov=None)
        segments = [
            _adjust_to_intrinsics(segment, intrinsics)
            for segment in _track_unposed_segments(frame_source, reconstruction, segment_config)
        ]
        attempted_pairs: set[tuple[int, int]] = set()
        while gaps := [
            gap for gap in _find_gaps(reconstruction, segments) if gap[1:] not in attempted_pairs
        ]:
            segment, target_index, source_index = gaps[0]
            attempted_pairs.add((target_index, source_index))
            if transform := align_across_gap(
                frame_source, prior, reconstruction, target_index, segment, source_index
            ):
                reconstruction = _merge_segment(
                    reconstruction, transform_reconstruction(segment, transform)
                )
                segments.remove(segment)
                progress.record_note(
                    Note(
                        f"The prior has joined frames {segment.cameras[0].index} to "
                        f"{segment.cameras[-1].index} to the camera path.",
                        "gap_bridged",
                    )
                )
    if len(reconstruction.unposed) < unposed_count:
        progress.retract_warning("frames_not_posed")
        if reconstruction.unposed:
            progress.record_note(describe_gaps(reconstruction.unposed))
    return reconstruction


def _track_unposed_segments(
    frame_source: FrameSource, reconstruction: SparseReconstruction, config: Config
) -> Iterator[SparseReconstruction]:
    """Yield a separate reconstruction of each trackable unposed run of `reconstruction`."""
    unposed_indices = {frame.index for frame in reconstruction.unposed}
    all_indices = sorted(unposed_indices.union(camera.index for camera in reconstruction.cameras))
    for is_unposed, run in groupby(all_indices, unposed_indices.__contains__):
        if is_unposed and len(indices := list(run)) >= _MIN_SEGMENT_LENGTH:
            try:
                segment = track_footage(
                    FrameSubset(frame_source, indices), config, Progress(ignore_event)
                )
            except VideoLifterError:
                continue
            yield segment
            yield from _track_unposed_segments(frame_source, segment, config)


def _find_gaps(
    target: SparseReconstruction, segments: list[SparseReconstruction]
) -> list[tuple[SparseReconstruction, int, int]]:
    """Return each of `segments` adjacent to `target`, with the two boundary frame indices."""
    reconstruction_by_index = {
        camera.index: reconstruction
        for reconstruction in (target, *segments)
        for camera in reconstruction.cameras
    }
    pairs = [
        directed_pair
        for pair in pairwise(sorted(reconstruction_by_index))
        for directed_pair in (pair, pair[::-1])
    ]
    return [
        (reconstruction_by_index[source_index], target_index, source_index)
        for target_index, source_index in pairs
        if reconstruction_by_index[target_index] is target
        and reconstruction_by_index[source_index] is not target
    ]


def _adjust_to_intrinsics(
    segment: SparseReconstruction, intrinsics: Intrinsics
) -> SparseReconstruction:
    """Refine `segment` with fixed `intrinsics`, since it has estimated its own distortion."""
    observation_counts = [len(observations.point_ids) for observations in segment.observations]
    camera_indices = np.repeat(np.arange(len(segment.cameras)), observation_counts)
    point_indices = np.concatenate(
        [observations.point_ids for observations in segment.observations]
    )
    pixels = np.concatenate([observations.pixels for observations in segment.observations])
    order = np.argsort(point_indices, kind="stable")
    bundle = Bundle(
        intrinsics,
        np.array([camera.cam_from_world.rotation for camera in segment.cameras]),
        np.array([camera.centre for camera in segment.cameras]),
        segment.points,
        camera_indices[order],
        point_indices[order],
        pixels[order],
        np.ones(len(order)),
    )
    bundle = adjust_bundle(bundle, len(segment.cameras) - 1, 5)
    cameras = [
        replace(camera, intrinsics=intrinsics, cam_from_world=Rigid(rotation, -rotation @ centre))
        for camera, rotation, centre in zip(
            segment.cameras, bundle.rotations, bundle.centres, strict=True
        )
    ]
    return replace(segment, cameras=cameras, points=bundle.points)


def _merge_segment(
    reconstruction: SparseReconstruction, segment: SparseReconstruction
) -> SparseReconstruction:
    """Merge `segment` and `reconstruction`, which share coordinates, in time order."""
    merged_reconstruction = concatenate_reconstructions(reconstruction, segment)
    order = np.argsort([camera.index for camera in merged_reconstruction.cameras])
    posed_indices = {camera.index for camera in merged_reconstruction.cameras}
    # The reasons from `segment` take precedence, since they are more specific.
    unposed_by_index = {frame.index: frame for frame in merged_reconstruction.unposed}
    return replace(
        merged_reconstruction,
        cameras=[merged_reconstruction.cameras[i] for i in order],
        observations=[merged_reconstruction.observations[i] for i in order],
        sharpness=merged_reconstruction.sharpness[order],
        unposed=[
            frame for index, frame in sorted(unposed_by_index.items()) if index not in posed_indices
        ],
    )
