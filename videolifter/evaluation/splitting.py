"""Splits the frames of a clip into training and withheld frames."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from itertools import islice
from operator import attrgetter

from videolifter.capture import Frame, FrameSource
from videolifter.capture.core.frame_source import TimeRange
from videolifter.errors import VideoLifterError
from videolifter.evaluation.datasets.clips import Clip
from videolifter.evaluation.protocols import EvaluationProtocol
from videolifter.progress import Progress


def split_frames(
    frame_source: FrameSource,
    clip: Clip,
    protocol: EvaluationProtocol,
    time_range: TimeRange,
    progress: Progress,
    eligible_indices: Container[int] | None = None,
) -> tuple[list[Frame], list[Frame]]:
    """Return the training and the withheld frames in `time_range`, with placeholder pixels.

    Frames outside `eligible_indices`, if specified, are in neither list.
    """
    with progress.time_stage("split frames", frame_source.count) as advance:
        frames_in_range = (
            frame
            for frame in _read_metadata(frame_source, advance)
            if frame.timestamp in time_range
            and (eligible_indices is None or frame.index in eligible_indices)
        )
        frames = list(islice(clip.subsample_frames(frames_in_range), clip.max_frames))
    withheld_positions = protocol.select_withheld_positions(clip.name, len(frames))
    if not 0 < len(withheld_positions) < len(frames):
        raise VideoLifterError(
            f"The input has only {len(frames)} frames, too few to split into training and withheld "
            f"frames under the {protocol.name} protocol. Use a longer input.",
            "too_few_frames",
        )
    # Names sort by code point, whereas `frames` are in natural order.
    ordered_frames = sorted(frames, key=attrgetter("name")) if protocol.splits_by_name else frames
    withheld_indices = {ordered_frames[position].index for position in withheld_positions}
    return (
        [frame for frame in frames if frame.index not in withheld_indices],
        [frame for frame in frames if frame.index in withheld_indices],
    )


def _read_metadata(frame_source: FrameSource, advance: Callable[[float], None]) -> Iterator[Frame]:
    """Yield every frame at 2x2 pixels, for its index, name and timestamp."""
    for frame in frame_source.iter_frames((2, 2)):
        advance(1)
        yield frame
