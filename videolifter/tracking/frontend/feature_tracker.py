"""The online front end: tracks corners, selects keyframes, and detects and matches features."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection
from concurrent.futures import Executor, Future
from dataclasses import dataclass

import cv2
import numpy as np

from videolifter.capture.core.frame_source import Frame
from videolifter.tracking.estimators.grouped_statistics import compute_upper_median
from videolifter.tracking.frontend.corners import (
    MAX_STATIC_PIXELS,
    Corners,
    CornerSearch,
    estimate_homography,
)
from videolifter.tracking.frontend.feature_database import (
    SEQUENTIAL_MATCH_WINDOW,
    FeatureDatabase,
    FrameFeatures,
    get_shared_corners,
)
from videolifter.tracking.frontend.features import Features, Matches, match_and_verify_features
from videolifter.tracking.frontend.preprocessing import PreprocessedImage, compute_working_size

_MIN_KEYFRAME_TRACKED_FRACTION = 0.6
_MIN_CORNER_COUNT = 100
# The median motion that triggers a keyframe, as a fraction of the longer image side.
_KEYFRAME_MOTION, _OVERDUE_KEYFRAME_MOTION = 0.08, 0.01
_TARGET_KEYFRAME_COUNT = 40
# A step that tracks a smaller fraction of the corners is a jump.
_MIN_TRACKED_FRACTION = 0.4
# After consecutive jumps, flow below this fraction is retried only if feature matching fails too.
_MIN_RETRY_FRACTION = 0.2
_MAX_PENDING_DETECTIONS = 8
_LOOKAHEAD_FRAMES = 2
_THUMBNAIL_SIZE = (128, 128)


def create_thumbnail(pixels: np.ndarray) -> np.ndarray:
    return cv2.resize(pixels, _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)


@dataclass(frozen=True, eq=False)
class FeatureTrackerState:
    """The measurements from frame `start_id` onwards, and the state at the latest frame."""

    start_id: int
    frames: list[FrameFeatures]
    features: dict[int, Features]
    thumbnails: dict[int, np.ndarray]
    matches: Matches
    corners: Corners
    latest_thumbnail: np.ndarray
    consecutive_jump_count: int


class FeatureTracker:
    def __init__(
        self,
        input_size: tuple[int, int],
        executor: Executor,
        eligible_indices: Collection[int] | None = None,
    ) -> None:
        """Create a tracker. Except at jumps, only frames in `eligible_indices` become keyframes."""
        self.size = compute_working_size(input_size)
        self.reduced_size = self.size if self.size < tuple(input_size) else None
        """The size that frames can be decoded at without loss, or None if they are not larger."""
        self.expected_frame_count: int | None = None
        self._executor, self._eligible_indices = executor, eligible_indices
        self._queue: deque[tuple[Frame, PreprocessedImage]] = deque()
        self.frames: list[FrameFeatures] = []
        self._features: dict[int, Future[Features]] = {}
        self._matches: dict[tuple[int, int], Future[np.ndarray]] = {}
        self._thumbnails: dict[int, np.ndarray] = {}
        self._keyframe_ids: list[int] = []
        self._consecutive_jump_count = 0
        self._corners: Corners
        self._latest_pixels: np.ndarray

    def add_frame(self, frame: Frame, image: PreprocessedImage) -> None:
        """Queue the next `frame` and its `image` at `size`, both from `preprocess_frame`."""
        # In a wide-baseline sequence every step needs features, so their detection starts early.
        if self._consecutive_jump_count > 1:
            self._request_features(len(self.frames) + len(self._queue), image)
        self._queue.append((frame, image))
        if len(self._queue) > _LOOKAHEAD_FRAMES:
            self._process_frame(*self._queue.popleft())

    def flush_queue(self) -> None:
        """Process the frames that `add_frame` has queued."""
        while self._queue:
            self._process_frame(*self._queue.popleft())

    def build_database(self) -> FeatureDatabase:
        """Return all measurements. The latest frame is a keyframe in the result only."""
        self.flush_queue()
        detections = {frame_id: self._features[frame_id] for frame_id in self._keyframe_ids}
        match_futures, thumbnails = dict(self._matches), dict(self._thumbnails)
        if self.frames and self._is_new_view():
            latest_id = len(self.frames) - 1
            detections[latest_id] = self._submit_detection(self._corners.image)
            thumbnails[latest_id] = create_thumbnail(self._latest_pixels)
            for earlier_id in self._keyframe_ids[-SEQUENTIAL_MATCH_WINDOW:]:
                match_futures[earlier_id, latest_id] = self._submit_matching(
                    detections[earlier_id], detections[latest_id]
                )
        features = {frame_id: future.result() for frame_id, future in detections.items()}
        sequential_matches = {
            pair: matches
            for pair, future in match_futures.items()
            if pair[1] in features and len(matches := future.result())
        }
        return FeatureDatabase(
            self.size, list(self.frames), features, thumbnails, sequential_matches
        )

    def get_state(self, start_id: int) -> FeatureTrackerState:
        """Return the state, without the measurements of the frames before `start_id`."""
        keyframe_ids = [frame_id for frame_id in self._keyframe_ids if frame_id >= start_id]
        return FeatureTrackerState(
            start_id,
            self.frames[start_id:],
            {frame_id: self._features[frame_id].result() for frame_id in keyframe_ids},
            {frame_id: self._thumbnails[frame_id] for frame_id in keyframe_ids},
            {
                pair: future.result()
                for pair, future in self._matches.items()
                if pair[1] >= start_id
            },
            self._corners,
            create_thumbnail(self._latest_pixels),
            self._consecutive_jump_count,
        )

    def set_state(self, state: FeatureTrackerState) -> None:
        """Continue from `state`. The frames before `state.start_id` must be present already."""
        self.frames[state.start_id :] = state.frames
        for frame_id, features in state.features.items():
            self._features[frame_id] = _create_completed_future(features)
        for pair, matches in state.matches.items():
            self._matches[pair] = _create_completed_future(matches)
        self._thumbnails.update(state.thumbnails)
        self._keyframe_ids = list(self._thumbnails)
        self._corners, self._latest_pixels = state.corners, state.latest_thumbnail
        self._consecutive_jump_count = state.consecutive_jump_count

    def _process_frame(self, frame: Frame, image: PreprocessedImage) -> None:
        if self.frames:
            self._corners.apply_search(self._search_corners(image))
        else:
            self._corners = Corners.create_empty(image)
        corners = self._corners
        self._latest_pixels = (
            frame.pixels if frame.mask is None else np.dstack([frame.pixels, frame.mask])
        )
        self.frames.append(
            FrameFeatures(
                frame.index, frame.name, frame.timestamp, image.sharpness,
                corners.ids, corners.pixels, corners.weights,
            )
        )  # fmt: skip
        if len(self.frames) - 1 in self._features or self._needs_keyframe():
            self._insert_keyframe()

    def _search_corners(self, image: PreprocessedImage) -> CornerSearch:
        min_retry_fraction = _MIN_RETRY_FRACTION if self._consecutive_jump_count > 1 else 0
        search = self._track_corners(image, min_retry_fraction)
        if search.tracked_fraction >= _MIN_TRACKED_FRACTION:
            self._consecutive_jump_count = 0
            return search
        # Both frames of a jump become keyframes, and their feature matches initialise the flow.
        next_id = len(self.frames)
        self._consecutive_jump_count += 1
        self._request_features(next_id, image)
        if self._insert_keyframe():
            search = self._track_corners(image)
        previous_features, next_features = (
            self._features[frame_id].result() for frame_id in (self._keyframe_ids[-1], next_id)
        )
        # Matched on this thread, since the executor would drain its queue first and then be idle.
        matches = match_and_verify_features(previous_features, next_features)
        self._matches[self._keyframe_ids[-1], next_id] = _create_completed_future(matches)
        homography = estimate_homography(
            previous_features.pixels[matches[:, 0]] - 0.5, next_features.pixels[matches[:, 1]] - 0.5
        )
        guided_search = CornerSearch(self._corners, image)
        if homography is not None:
            guided_search.track_by_flow(homography)
            guided_search.track_by_neighbours(homography)
        tracked_fraction = max(search.tracked_fraction, guided_search.tracked_fraction)
        if self._consecutive_jump_count > 2 and tracked_fraction < _MIN_RETRY_FRACTION:
            self._retry_untracked_corners(search)
        return max(search, guided_search, key=lambda candidate: candidate.tracked_fraction)

    def _track_corners(
        self, image: PreprocessedImage, min_retry_fraction: float = 0
    ) -> CornerSearch:
        search = CornerSearch(self._corners, image)
        search.track_by_flow()
        if min_retry_fraction <= search.tracked_fraction < 0.95:
            self._retry_untracked_corners(search)
        return search

    @staticmethod
    def _retry_untracked_corners(search: CornerSearch) -> None:
        """Repeat `search` for its untracked corners, using the motion of the tracked ones."""
        if (homography := search.estimate_motion()) is not None:
            search.track_by_neighbours(homography)
            if search.tracked_fraction < 0.6:
                search.track_by_flow(homography)

    def _needs_keyframe(self) -> bool:
        if not self._keyframe_ids:
            return True
        if (
            self._eligible_indices is not None
            and self.frames[-1].index not in self._eligible_indices
        ):
            return False
        keyframe = self.frames[self._keyframe_ids[-1]]
        keyframe_pixels, latest_pixels = get_shared_corners(keyframe, self.frames[-1])
        # Corners detected in noise are lost even without motion, and the most precise ones under
        # slight blur. So both the unweighted and the weighted tracked fraction must be low.
        is_tracked = np.isin(keyframe.corner_ids, self._corners.ids)
        precisions = np.square(keyframe.corner_weights)
        if len(latest_pixels) <= _MIN_CORNER_COUNT:
            return True
        tracked_fraction = max(is_tracked.mean(), np.average(is_tracked, weights=precisions))
        if tracked_fraction < _MIN_KEYFRAME_TRACKED_FRACTION:
            return True
        median_motion = compute_upper_median(
            np.linalg.norm(latest_pixels - keyframe_pixels, axis=1)
        )
        # A short clip gets denser keyframes, which cost little and which its calibration needs.
        # The length of a stream is estimated as twice its current length.
        frame_count = self.expected_frame_count or 2 * len(self.frames)
        max_interval = max(2, frame_count / _TARGET_KEYFRAME_COUNT)
        is_overdue = len(self.frames) - 1 - self._keyframe_ids[-1] >= max_interval
        motion_threshold = _OVERDUE_KEYFRAME_MOTION if is_overdue else _KEYFRAME_MOTION
        return bool(median_motion > motion_threshold * max(self.size))

    def _is_new_view(self) -> bool:
        """Return whether the latest frame is neither the latest keyframe nor a duplicate of it."""
        if not self._keyframe_ids or self._keyframe_ids[-1] == len(self.frames) - 1:
            return not self._keyframe_ids
        # Frame rate conversion duplicates frames, and a duplicate adds only redundant observations.
        keyframe = self.frames[self._keyframe_ids[-1]]
        keyframe_pixels, latest_pixels = get_shared_corners(keyframe, self.frames[-1])
        is_static = np.linalg.norm(latest_pixels - keyframe_pixels, axis=1) < MAX_STATIC_PIXELS
        return bool(is_static.sum() <= 0.8 * len(keyframe.corner_ids))

    def _insert_keyframe(self) -> bool:
        """Make the latest frame a keyframe if it is a new view, and return whether it is one."""
        frame_id = len(self.frames) - 1
        if not self._is_new_view():
            return False
        self._keyframe_ids.append(frame_id)
        self._thumbnails[frame_id] = create_thumbnail(self._latest_pixels)
        self._request_features(frame_id, self._corners.image)
        for earlier_id in self._keyframe_ids[-SEQUENTIAL_MATCH_WINDOW - 1 : -1]:
            if (earlier_id, frame_id) not in self._matches:
                features = self._features[earlier_id], self._features[frame_id]
                self._matches[earlier_id, frame_id] = self._submit_matching(*features)
        if len(self._keyframe_ids) > _MAX_PENDING_DETECTIONS:
            # Backpressure: this bounds the memory of the queued images.
            self._features[self._keyframe_ids[-_MAX_PENDING_DETECTIONS]].result()
        self._corners.detect_new_corners()
        keyframe = self.frames[frame_id]
        keyframe.corner_ids, keyframe.corner_pixels = self._corners.ids, self._corners.pixels
        keyframe.corner_weights = self._corners.weights
        return True

    def _request_features(self, frame_id: int, image: PreprocessedImage) -> None:
        if frame_id not in self._features:
            self._features[frame_id] = self._submit_detection(image)

    def _submit_detection(self, image: PreprocessedImage) -> Future[Features]:
        return self._executor.submit(Features.detect_sift, image.normalised, image.clearance)

    def _submit_matching(
        self, first_detection: Future[Features], second_detection: Future[Features]
    ) -> Future[np.ndarray]:
        # The executor starts jobs in FIFO order, so this blocks only on jobs that are running.
        return self._executor.submit(
            lambda: match_and_verify_features(first_detection.result(), second_detection.result())
        )


def _create_completed_future[Value](value: Value) -> Future[Value]:
    future: Future[Value] = Future()
    future.set_result(value)
    return future
