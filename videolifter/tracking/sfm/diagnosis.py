"""Detects degenerate input, and explains why frames have no pose and how to record them again."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

import cv2
import numpy as np

from videolifter.errors import VideoLifterError
from videolifter.progress import Note
from videolifter.scene.reconstruction import UnposedFrame
from videolifter.tracking.estimators.bundle_adjustment import Bundle, adjust_bundle
from videolifter.tracking.frontend.feature_database import FeatureDatabase, get_shared_corners
from videolifter.tracking.sfm.sparse_map import (
    MAX_ERROR_PIXELS,
    MIN_TRIANGULATION_ANGLE,
    NO_SUBMAP,
    SparseMap,
    compute_triangulation_angles,
)

_MIN_FRAME_COUNT = 3
_MIN_CORNER_COUNT = 20
_MIN_PARALLAX_TO_NOISE_RATIO = 50
_MIN_ROTATION_ANGLE = np.radians(0.5)
_WARNING_FOCAL_RATIO, _MAX_FOCAL_RATIO = 1.03, 1.1
_MIN_INLIER_RATIO = 0.2
_MAX_LISTED_RANGES = 5

_PARALLAX_HINT = "Move the camera around or past the subject, to record it from several sides."
_STATIC_CAMERA_MESSAGE = (
    f"The camera is nearly static, so no depth can be triangulated. {_PARALLAX_HINT}"
)
_PURE_ROTATION_MESSAGE = (
    "The camera only rotates, or its baseline is too short for the scene depth, so there is no "
    f"parallax to triangulate from. {_PARALLAX_HINT}"
)
_ZOOM_MESSAGE = (
    "The focal length changes during the input, but all frames must share one focal length. "
    "Record again without zooming, moving closer instead, or trim the input to one zoom setting."
)
_NO_TEXTURE_MESSAGE = (
    f"There is nothing to track: fewer than {_MIN_FRAME_COUNT} frames have at least "
    f"{_MIN_CORNER_COUNT} corners, so the input is blank, dark or blurred. Record in good light, "
    "with textured surfaces in view."
)
_NO_OVERLAP_MESSAGE = (
    "Too few frames overlap to estimate the camera motion. Move slowly and steadily, so that "
    "consecutive frames overlap by more than half."
)


def check_database(database: FeatureDatabase) -> None:
    """Raise if `database` has too few frames, or too few frames with corners."""
    frame_count = len(database.frames)
    if frame_count < _MIN_FRAME_COUNT:
        raise VideoLifterError(
            f"The input has only {frame_count} frames, and triangulation needs at least "
            f"{_MIN_FRAME_COUNT} from different positions. {_PARALLAX_HINT}",
            "too_few_frames",
        )
    textured_count = sum(len(frame.corner_ids) >= _MIN_CORNER_COUNT for frame in database.frames)
    if textured_count < _MIN_FRAME_COUNT:
        raise VideoLifterError(_NO_TEXTURE_MESSAGE, "too_little_texture")


def check_parallax(sparse_map: SparseMap, database: FeatureDatabase, submap_id: int) -> None:
    """Raise if `submap_id` has too little parallax, naming the degenerate camera motion."""
    motion = _ImageMotion(database)
    if motion.scale_ratio > _MAX_FOCAL_RATIO and motion.is_planar:
        raise VideoLifterError(_ZOOM_MESSAGE, "lens_zooms")
    if submap_id == NO_SUBMAP or not _has_parallax(sparse_map.sample_bundle(submap_id, 20_000)):
        if motion.is_disconnected:
            raise VideoLifterError(_NO_OVERLAP_MESSAGE, "too_little_overlap")
        message = (
            _PURE_ROTATION_MESSAGE if motion.translation_range > 0.05 else _STATIC_CAMERA_MESSAGE
        )
        raise VideoLifterError(message, "too_little_parallax")
    if len(sparse_map.get_frame_ids(submap_id)) < min(_MIN_FRAME_COUNT, len(database.features)):
        raise VideoLifterError(_NO_OVERLAP_MESSAGE, "too_little_overlap")


def check_zoom(sparse_map: SparseMap, submap_id: int) -> list[Note]:
    """Raise, or return a note, if per-frame focal lengths fit `submap_id` much better."""
    frame_count = len(sparse_map.get_frame_ids(submap_id))
    shared_focal_bundle = adjust_bundle(
        sparse_map.sample_bundle(submap_id, 100 * frame_count + 3000), frame_count, 1
    )
    per_frame_focal_bundle = adjust_bundle(
        replace(shared_focal_bundle, focal_scales=np.ones(frame_count)),
        frame_count,
        5,
        tolerance=0.02,
    )
    assert per_frame_focal_bundle.focal_scales is not None
    min_scale, max_scale = np.quantile(per_frame_focal_bundle.focal_scales, [0.05, 0.95])
    shared_error, per_frame_error = (
        bundle.compute_errors().clip(0, MAX_ERROR_PIXELS).mean()
        for bundle in (shared_focal_bundle, per_frame_focal_bundle)
    )
    if per_frame_error < 0.75 * shared_error:
        if max_scale > _MAX_FOCAL_RATIO * min_scale:
            raise VideoLifterError(_ZOOM_MESSAGE, "lens_zooms")
        if max_scale > _WARNING_FOCAL_RATIO * min_scale:
            return [
                Note(
                    f"The focal length varies by {max_scale / min_scale - 1:.0%}, which blurs the "
                    "scene. Lock zoom and focus when recording.",
                    "focal_length_varies",
                )
            ]
    return []


def check_focal_observability(sparse_map: SparseMap, submap_id: int) -> list[Note]:
    """Return a note under pure translation, which fits any focal length by scaling the depths."""
    optical_axes = sparse_map.rotations[sparse_map.get_frame_ids(submap_id), 2]
    if np.linalg.norm(optical_axes - optical_axes.mean(0), axis=1).max() > _MIN_ROTATION_ANGLE:
        return []
    return [
        Note(
            "The camera never rotates, so its focal length cannot be measured and the scene may "
            "be stretched in depth. Pass --focal or --fov if you know it.",
            "focal_length_guessed",
        )
    ]


def check_input_poses(sparse_map: SparseMap) -> None:
    """Raise if most observations of `sparse_map` are outliers under the specified poses."""
    tracks = sparse_map.tracks
    is_registered = sparse_map.submap_ids[tracks.frame_ids] != NO_SUBMAP
    # Two views can fit wrong poses by chance, so longer tracks are used if there are enough.
    track_lengths = np.bincount(tracks.track_ids[is_registered], minlength=tracks.track_count)[
        tracks.track_ids
    ]
    min_length = 3 if (track_lengths > 2).sum() > 10 * _MIN_CORNER_COUNT else 2
    is_tested = is_registered & (track_lengths >= min_length)
    if (
        sparse_map.is_triangulated.sum() < _MIN_CORNER_COUNT
        or sparse_map.is_inlier[is_tested].mean() < _MIN_INLIER_RATIO
    ):
        raise VideoLifterError(
            "The specified poses do not fit the input frames, or have no parallax. Check that they "
            "belong to these frames and that the intrinsics are correct, or omit --poses to "
            "estimate them.",
            "invalid_poses",
        )


def explain_unposed_frames(
    database: FeatureDatabase, unmerged_submap_ids: np.ndarray
) -> dict[int, str]:
    """Return, for every frame id of `database`, the most likely reason for a missing pose."""
    keyframe_ids = np.array(list(database.features))
    frame_ids = np.arange(len(database.frames))
    previous_keyframe_ids = keyframe_ids[np.searchsorted(keyframe_ids, frame_ids, "right") - 1]
    median_sharpness = np.median([frame.sharpness for frame in database.frames])
    reasons = {}
    for frame_id, is_unmerged in enumerate(unmerged_submap_ids[previous_keyframe_ids] != NO_SUBMAP):
        frame = database.frames[frame_id]
        if is_unmerged:
            reasons[frame_id] = "in a segment that has too little overlap with the other frames"
        elif len(frame.corner_ids) < _MIN_CORNER_COUNT:
            reasons[frame_id] = "too little detail to track"
        elif frame.sharpness < 0.6 * median_sharpness:
            reasons[frame_id] = "too blurred to track"
        else:
            reasons[frame_id] = "too few of its features fit the rest of the scene"
    return reasons


def describe_gaps(unposed_frames: list[UnposedFrame]) -> Note:
    """Return a note that lists the longest ranges of `unposed_frames`."""
    starts = [
        i
        for i, (previous_frame, next_frame) in enumerate(pairwise(unposed_frames), 1)
        if next_frame.index > previous_frame.index + 1
    ]
    gaps = [unposed_frames[start:end] for start, end in pairwise([0, *starts, len(unposed_frames)])]
    longest_gaps = sorted(gaps, key=len, reverse=True)[:_MAX_LISTED_RANGES]
    # For image directories and arrays, the timestamps equal the indices.
    has_timestamps = any(frame.timestamp != frame.index for frame in unposed_frames)
    descriptions = []
    for gap in sorted(longest_gaps, key=lambda gap: gap[0].index):
        first_frame, last_frame = gap[0], gap[-1]
        label, time_range = f"frame {first_frame.index}", f"{first_frame.timestamp:.1f}"
        if len(gap) > 1:
            label = f"frames {first_frame.index} to {last_frame.index}"
            time_range += f" to {last_frame.timestamp:.1f}"
        if has_timestamps:
            label += f", {time_range} s"
        descriptions.append(f"{label} ({gap[len(gap) // 2].reason})")
    if len(gaps) > len(longest_gaps):
        descriptions.append(f"{len(gaps) - len(longest_gaps)} more")
    return Note(
        f"Frames without a pose are excluded: {'; '.join(descriptions)}.", "frames_not_posed"
    )


def _has_parallax(bundle: Bundle) -> bool:
    """Return whether the upper triangulation angles of `bundle` are well above its noise."""
    if len(bundle.point_indices) < 2 * _MIN_CORNER_COUNT:
        return False
    rays = bundle.points[bundle.point_indices] - bundle.centres[bundle.camera_indices]
    angles = compute_triangulation_angles(rays, bundle.point_indices)[bundle.point_indices]
    angle_75, angle_95 = np.quantile(angles, [0.75, 0.95])
    noise = np.median(bundle.compute_errors() / bundle.weights) / bundle.intrinsics.fx
    min_angle = max(MIN_TRIANGULATION_ANGLE, _MIN_PARALLAX_TO_NOISE_RATIO * noise)
    # A short translation within a long pan is sufficient, if its parallax is three times as large.
    return bool(max(angle_75, angle_95 / 3) > min_angle)


class _ImageMotion:
    """Statistics of the global image motion, from 2D similarities between keyframes."""

    def __init__(self, database: FeatureDatabase) -> None:
        longer_side, centre = max(database.size), np.array(database.size) / 2
        translations, log_scales, errors = [np.zeros(2)], [0.0], []
        for first_id, second_id in pairwise(database.features):
            first_points, second_points = (
                (pixels - centre) / longer_side
                for pixels in get_shared_corners(
                    database.frames[first_id], database.frames[second_id]
                )
            )
            if len(first_points) < _MIN_CORNER_COUNT:
                continue
            similarity, _ = cv2.estimateAffinePartial2D(
                first_points, second_points, method=cv2.LMEDS
            )
            if similarity is not None:
                residuals = first_points @ similarity[:, :2].T + similarity[:, 2] - second_points
                translations.append(similarity[:, 2])
                log_scales.append(np.log(np.hypot(*similarity[0, :2]) + 1e-9))
                errors.append(np.quantile(np.linalg.norm(residuals, axis=1), 0.75) * longer_side)
        self.is_disconnected = 2 * len(errors) < len(database.features) - 1
        """Whether most consecutive keyframes share too few corners."""
        self.translation_range = float(np.ptp(np.cumsum(translations, 0), axis=0).max())
        """The range of the accumulated image translation, in units of the longer side."""
        self.scale_ratio = float(np.exp(np.ptp(np.cumsum(log_scales))))
        self.is_planar = bool(errors) and np.quantile(errors, 0.9) < 0.7
        """Whether one similarity explains the motion at all depths."""
