"""Drives the feature tracker over a frame source in one pass, with checkpoints."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from videolifter.capture.core.frame_source import Frame, FrameSource
from videolifter.capture.core.limits import MAX_FRAMES
from videolifter.progress import Progress
from videolifter.support.checkpoints import CheckpointStore
from videolifter.tracking.checkpoints import FeatureCheckpoints
from videolifter.tracking.frontend.feature_tracker import FeatureTracker
from videolifter.tracking.frontend.preprocessing import PreprocessedImage, preprocess_frame

_PREFETCH_FRAME_COUNT = 3


def extract_features(
    tracker: FeatureTracker,
    frame_source: FrameSource,
    progress: Progress,
    checkpoints: CheckpointStore,
) -> None:
    """Restore `tracker` from `checkpoints`, then add the remaining frames of `frame_source`."""
    feature_checkpoints = FeatureCheckpoints(checkpoints, tracker)
    tracker.expected_frame_count = frame_source.count
    with progress.time_stage("follow features", frame_source.count) as advance_progress:
        is_complete = feature_checkpoints.restore_tracker()
        advance_progress(len(tracker.frames))
        if is_complete:
            return
        remaining_indices = None
        if tracker.frames:
            start_index = tracker.frames[-1].index + 1
            remaining_indices = range(start_index, start_index + MAX_FRAMES)
        frames = frame_source.iter_frames(tracker.reduced_size, remaining_indices)
        for frame, image in _prefetch_frames(frames, tracker.size):
            tracker.add_frame(frame, image)
            if checkpoints.is_due():
                feature_checkpoints.append_entry(is_complete=False)
            advance_progress(1)
        tracker.flush_queue()
        feature_checkpoints.append_entry(is_complete=True)


def _prefetch_frames(
    frames: Iterator[Frame], working_size: tuple[int, int]
) -> Iterator[tuple[Frame, PreprocessedImage]]:
    """Decode `frames` and preprocess them at `working_size` on a background thread."""

    def read_frame() -> tuple[Frame, PreprocessedImage] | None:
        frame = next(frames, None)
        return None if frame is None else preprocess_frame(frame, working_size)

    with ThreadPoolExecutor(1) as executor:
        futures = deque(executor.submit(read_frame) for _ in range(_PREFETCH_FRAME_COUNT))
        while (prefetched_frame := futures.popleft().result()) is not None:
            futures.append(executor.submit(read_frame))
            yield prefetched_frame
