"""The frame source for a video file, with the orientation, crop and colours of playback."""

from __future__ import annotations

import math
import struct
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, cast

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from videolifter.capture.core import limits
from videolifter.capture.core.frame_listing import FrameLabel, FrameListing
from videolifter.capture.core.frame_ops import resample_frame, split_alpha
from videolifter.capture.core.frame_source import (
    FULL_TIME_RANGE,
    Frame,
    TimeRange,
    has_same_aspect_ratio,
)
from videolifter.capture.video.colour import convert_to_srgb, extract_alpha, has_alpha
from videolifter.capture.video.container import (
    TruncatedVideoError,
    UnreadableVideoError,
    check_not_truncated,
    count_packets,
    get_duration,
    get_frame_period,
    has_exact_timestamps,
    list_packet_timestamps,
    open_video,
)
from videolifter.capture.video.filters import deinterlace_frames
from videolifter.errors import VideoLifterError
from videolifter.geometry import format_frame_name
from videolifter.progress import Note, NoteCallback


@dataclass(frozen=True)
class _Orientation:
    """The 90° rotations and reflections that a display matrix specifies."""

    is_transposed: bool = False
    x_step: int = 1
    y_step: int = 1

    @classmethod
    def from_frame(cls, frame: av.VideoFrame) -> _Orientation:
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return cls()
        (m00, m01), (m10, m11) = (
            np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2].tolist()
        )
        is_transposed = abs(m01) > abs(m00)
        x, y = (m10, m01) if is_transposed else (m00, m11)
        return cls(is_transposed, -1 if x < 0 else 1, -1 if y < 0 else 1)

    def transform_size(self, size: tuple[int, int]) -> tuple[int, int]:
        return (size[1], size[0]) if self.is_transposed else size

    def transform_pixels(self, pixels: np.ndarray) -> np.ndarray:
        pixels = pixels.swapaxes(0, 1) if self.is_transposed else pixels
        return np.ascontiguousarray(pixels[:: self.y_step, :: self.x_step])


class _TimedFrame(NamedTuple):
    frame_index: int
    timestamp: float
    frame: av.VideoFrame
    pixel_aspect: float


class VideoFrameSource:
    def __init__(self, path: Path, record_note: NoteCallback, time_range: TimeRange) -> None:
        self._path, self._time_range = path.absolute(), time_range
        self._record_note, self._has_reported_corruption = record_note, False
        with open_video(self._path) as (container, stream):
            self._period, self._duration_seconds = (
                get_frame_period(stream),
                get_duration(container, stream),
            )
            self.count: int | None = (
                stream.frames or round(self._duration_seconds / self._period) or None
            )
            if time_range != FULL_TIME_RANGE and self._duration_seconds:
                seconds = min(time_range.end, self._duration_seconds) - time_range.start
                self.count = max(1, round(seconds / self._period))
            # A count from the duration and a nominal frame rate may be wrong in either direction.
            if self.count is None or self.count > limits.MAX_FRAMES // 4:
                self.count = count_packets(self._path, time_range, limits.MAX_FRAMES + 1)
                limits.check_max_frame_count(self.count, path)
            # FFmpeg estimates its duration from the last packets, so truncation reduces it.
            self._is_transport_stream = container.format.name == "mpegts"
            codec = stream.codec_context
            if codec.width:
                limits.check_size((codec.width, codec.height), path)
            first_frames = list(
                islice(filter(None, _decode_packets(container.demux(stream), stream)), 2)
            )
            if not first_frames:
                raise UnreadableVideoError.from_path(path)
            limits.check_frame_count(len(first_frames), path)
            self._pixel_aspect = float(stream.sample_aspect_ratio or 1)
            crop_data = codec.coded_side_data.get("frame_cropping", bytes(16))
        self._start_seconds, first_frame = first_frames[0].time, first_frames[0]
        self._orientation = _Orientation.from_frame(first_frame)
        self._header_size, self._crop = _get_size(first_frame), struct.unpack("<4I", crop_data)
        if time_range != FULL_TIME_RANGE:
            source_name = (
                f"{path} ({self._duration_seconds:.1f} s long)" if self._duration_seconds else path
            )
            first_frames = [
                timed_frame.frame for timed_frame in islice(self._iter_timed_frames(time_range), 2)
            ]
            limits.check_frame_count(
                len(first_frames), time_range.describe_source(source_name, "{:g} s")
            )
        self._coded_size = _get_size(first_frames[0])
        width, height = _get_size(self._apply_crop(first_frames[0]))
        # Non-square pixels are corrected by upsampling, so that no detail is lost.
        self._stored_size = (
            round(width * max(self._pixel_aspect, 1)),
            round(height / min(self._pixel_aspect, 1)),
        )
        self.size = self._orientation.transform_size(self._stored_size)
        limits.check_size(self.size, path)

    def iter_frames(
        self, size: tuple[int, int] | None = None, indices: Collection[int] | None = None
    ) -> Iterator[Frame]:
        requested_indices = None if indices is None else set(indices)
        last_index = math.inf if requested_indices is None else max(requested_indices, default=-1)
        scaler = VideoReformatter()
        for frame_count, (index, timestamp, frame) in enumerate(self._read_progressive_frames(), 1):
            limits.check_max_frame_count(frame_count, self._path)
            if requested_indices is None or index in requested_indices:
                pixels, alpha = self._convert_frame(self._apply_crop(frame), size, scaler)
                converted_frame = Frame(index, format_frame_name(index), timestamp, pixels, alpha)
                yield resample_frame(converted_frame, size)
            if index >= last_index:
                return

    def list_frames(self) -> FrameListing:
        return self._listing

    @cached_property
    def _listing(self) -> FrameListing:
        packet_timestamps = list_packet_timestamps(self._path)
        if (
            packet_timestamps
            and self._start_seconds is not None
            and math.isclose(packet_timestamps[0], self._start_seconds)
        ):
            timestamps = [timestamp - packet_timestamps[0] for timestamp in packet_timestamps]
        else:
            timestamps = [
                timed_frame.timestamp for timed_frame in self._iter_timed_frames(FULL_TIME_RANGE)
            ]
        labels = [
            FrameLabel(i, format_frame_name(i), timestamp) for i, timestamp in enumerate(timestamps)
        ]
        indices = [label.index for label in labels if label.timestamp in self._time_range]
        return FrameListing(labels, range(indices[0], indices[-1] + 1))

    def _convert_frame(
        self, frame: av.VideoFrame, size: tuple[int, int] | None, scaler: VideoReformatter
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return upright pixels and alpha of `frame`: at `size` if opaque, else at full size."""
        transform_pixels = self._orientation.transform_pixels
        if not has_alpha(frame):
            stored_size = self._orientation.transform_size(size or self.size)
            return transform_pixels(convert_to_srgb(frame, stored_size, self._path, scaler)), None
        # Reducing before premultiplying would blend transparent pixels' colours into the edges.
        pixels = convert_to_srgb(frame, self._stored_size, self._path, scaler)
        return split_alpha(
            transform_pixels(np.dstack([pixels, extract_alpha(frame, self._stored_size)]))
        )

    def _apply_crop(self, frame: av.VideoFrame) -> av.VideoFrame:
        """Apply the container's crop to `frame`, if it has the stream's initial size."""
        top, bottom, left, right = self._crop
        is_valid = top + bottom < frame.height and left + right < frame.width
        if any(self._crop) and is_valid and _get_size(frame) == self._header_size:
            frame.crop_top, frame.crop_bottom, frame.crop_left, frame.crop_right = self._crop
            frame.apply_cropping(unaligned=True)
        return frame

    def _check_aspect_ratio(
        self, frame: av.VideoFrame, pixel_aspect: float, timestamp: float
    ) -> None:
        """Raise if `frame` has another aspect ratio, which implies another camera, not a resize."""
        if _get_size(frame) == self._coded_size:
            return
        width = round(frame.width * pixel_aspect)
        if not has_same_aspect_ratio((width, frame.height), self._stored_size):
            sizes = map(
                self._orientation.transform_size, (self._stored_size, (width, frame.height))
            )
            old_size, new_size = ("{}x{}".format(*size) for size in sizes)
            seconds = f"{math.floor(timestamp * 1000) / 1000:.3f}"
            raise VideoLifterError(
                f"{self._path} changes from {old_size} to {new_size} pixels at {seconds} s. "
                f"All frames must have one aspect ratio. Select a range with "
                f"--end {seconds} or --start {seconds}.",
                "size_mismatch",
            )

    def _read_progressive_frames(self) -> Iterator[tuple[int, float, av.VideoFrame]]:
        """Yield the index, timestamp and deinterlaced frame. The filter delays its output."""
        pending_positions: deque[tuple[int, float]] = deque()

        def queue_frames() -> Iterator[av.VideoFrame]:
            for index, timestamp, frame, pixel_aspect in self._iter_timed_frames(self._time_range):
                self._check_aspect_ratio(frame, pixel_aspect, timestamp)
                pending_positions.append((index, timestamp))
                yield frame

        for frame in deinterlace_frames(queue_frames()):
            yield *pending_positions.popleft(), frame

    def _iter_timed_frames(self, time_range: TimeRange) -> Iterator[_TimedFrame]:
        """Yield the decoded frames in `time_range`."""
        timestamp, start_seconds, has_corrupt_frames = (
            -self._period,
            self._start_seconds or 0.0,
            False,
        )
        with open_video(self._path) as (container, stream):
            stream.codec_context.thread_type = "AUTO"
            index, packets = 0, container.demux(stream)
            if time_range.start and has_exact_timestamps(container):
                index, packets = _skip_to_keyframe(packets, start_seconds + time_range.start)
            for frame in _decode_packets(packets, stream):
                has_corrupt_frames |= frame is None or frame.is_corrupt
                if frame is None:
                    continue
                if frame.time is not None and frame.time - start_seconds > timestamp:
                    timestamp = frame.time - start_seconds
                else:  # raw streams have no timestamps, and concatenated recordings reset them
                    timestamp += self._period
                if timestamp in time_range:
                    pixel_aspect = stream.codec_context.sample_aspect_ratio or self._pixel_aspect
                    yield _TimedFrame(index, timestamp, frame, float(pixel_aspect))
                elif timestamp > time_range.start:
                    break
                index += 1
        if time_range == self._time_range and not self._has_reported_corruption:
            self._has_reported_corruption = True
            self._report_corruption(timestamp + self._period, has_corrupt_frames)

    def _report_corruption(self, end_seconds: float, has_corrupt_frames: bool) -> None:
        try:
            if (
                has_corrupt_frames
                or self._is_transport_stream
                or min(self._duration_seconds, self._time_range.end) > end_seconds + self._period
            ):
                check_not_truncated(self._path, self._time_range.end)
        except TruncatedVideoError as error:
            self._record_note(Note(f"{error} Using the decodable frames.", "video_damaged"))
        else:
            if has_corrupt_frames:
                self._record_note(
                    Note(
                        f"{self._path.name} has corrupt frames. Using the decodable frames.",
                        "video_damaged",
                    )
                )


def _get_size(frame: av.VideoFrame) -> tuple[int, int]:
    return frame.width, frame.height


def _skip_to_keyframe(
    packets: Iterator[av.Packet], target_seconds: float
) -> tuple[int, Iterator[av.Packet]]:
    """Return the frame count and remaining `packets` at the last keyframe by `target_seconds`.

    Counting packets is hundreds of times faster than decoding them.
    """
    skipped_count = 0
    buffered_packets: list[av.Packet] = []
    with suppress(av.InvalidDataError, av.EOFError):
        for packet in packets:
            is_after_target = (
                packet.pts is None or packet.pts * (packet.time_base or 0) > target_seconds
            )
            if packet.is_keyframe and not is_after_target and not packet.is_discard:
                skipped_count += sum(
                    not buffered_packet.is_discard for buffered_packet in buffered_packets
                )
                buffered_packets = []
            # Some frames are shown before the keyframe that they follow in the file.
            if (
                skipped_count
                and buffered_packets
                and not is_after_target
                and (packet.pts or 0) < (buffered_packets[0].pts or 0)
            ):
                skipped_count += not packet.is_discard
                continue
            buffered_packets.append(packet)
            if is_after_target:
                break
    return skipped_count, chain(buffered_packets, packets)


def _select_decoder(stream: av.VideoStream) -> av.VideoStream | av.VideoCodecContext:
    """Return the decoder of `stream`, or libvpx for WebM with alpha, which only it decodes."""
    tags = {tag_name.lower(): value for tag_name, value in stream.metadata.items()}
    decoder_name = {"vp8": "libvpx", "vp9": "libvpx-vp9"}.get(stream.codec_context.name)
    if tags.get("alpha_mode") != "1" or decoder_name is None:
        return stream
    return cast(av.VideoCodecContext, av.CodecContext.create(decoder_name, "r"))


def _decode_packets(
    packets: Iterator[av.Packet], stream: av.VideoStream
) -> Iterator[av.VideoFrame | None]:
    """Yield every decodable frame of `packets`, and None for each decoding error."""
    decoder = _select_decoder(stream)
    try:
        for packet in packets:
            try:
                yield from [None] if packet.is_corrupt else decoder.decode(packet)
            except av.InvalidDataError:
                yield None
    except (av.InvalidDataError, av.EOFError):  # the container is truncated
        yield None
