"""A video file's header and packets, and whether the file is truncated."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

import av
from av.container import InputContainer

from videolifter.capture.core.frame_source import TimeRange
from videolifter.capture.core.read_errors import build_read_error
from videolifter.errors import VideoLifterError

# Only self-contained formats: a playlist would open other files and URLs.
_OPEN_OPTIONS = {
    "protocol_whitelist": "file",
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,mxf,flv,asf,ogg,dv,gif,ivf,yuv4mpegpipe,"
    "h264,hevc",
}
_TS_PACKET_SIZES = (188, 192, 204)
_MAX_GROUP_PACKETS = 1000  # bounds memory for a stream without keyframes
_DEFAULT_FRAME_RATE = 30
_DURATION_TOLERANCE_SECONDS = 0.5


class TruncatedVideoError(VideoLifterError):
    """The file ends before the duration in its header."""


class UnreadableVideoError(VideoLifterError):
    @classmethod
    def from_path(cls, path: Path) -> UnreadableVideoError:
        return cls(
            f"{path} is not a video that can be read, or its recording never finished. "
            "Specify an MP4, MOV, MKV, WebM or AVI file that plays, or a directory of frames.",
            "input_damaged",
        )


@contextmanager
def open_video(path: Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """Yield the container and its main video stream. FFmpeg's errors become `VideoLifterError`."""
    try:
        with av.open(f"file:{path}", container_options=_OPEN_OPTIONS) as container:
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
                raise VideoLifterError(
                    f"{path} has no video track that can be decoded. "
                    "Check that it plays, and export it as H.264 or HEVC.",
                    "unsupported_format",
                )
            yield container, stream
    except OSError as error:
        raise build_read_error(path, error) from error
    except MemoryError:  # FFmpeg's is an `FFmpegError` too
        raise
    except av.FFmpegError as error:
        raise UnreadableVideoError.from_path(path) from error


def get_frame_period(stream: av.VideoStream) -> float:
    return 1 / float(stream.average_rate or stream.guessed_rate or _DEFAULT_FRAME_RATE)


def get_duration(container: InputContainer, stream: av.VideoStream) -> float:
    """Return the duration in seconds that the header declares for `stream`, or 0 if none."""
    if container.format.name == "avi":  # FFmpeg shortens its duration to fit the file
        return stream.frames * get_frame_period(stream)
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    return (container.duration or 0) / av.time_base


def count_packets(path: Path, time_range: TimeRange, max_count: int) -> int:
    """Return the number of video packets in `time_range`, or `max_count` if there are more."""
    packet_count = 0
    with open_video(path) as (container, stream):
        period = get_frame_period(stream)
        start_pts = stream.start_time or 0
        for index, packet in enumerate(_demux_packets(container, stream)):
            if packet.pts is None:
                seconds = index * period
            else:
                seconds = float((packet.pts - start_pts) * (packet.time_base or 0))
            packet_count += seconds in time_range and not packet.is_discard
            if packet_count >= max_count or seconds > time_range.end:
                break
    return packet_count


def list_packet_timestamps(path: Path) -> list[float] | None:
    """Return the sorted presentation timestamps in `path`, or None if its packets lack them."""
    timestamps = []
    with open_video(path) as (container, stream):
        if not has_exact_timestamps(container):
            return None
        for packet in _demux_packets(container, stream):
            if packet.pts is None or packet.time_base is None or packet.is_corrupt:
                return None
            if not packet.is_discard:
                timestamps.append(float(packet.pts * packet.time_base))
    return sorted(timestamps) if len(set(timestamps)) == len(timestamps) else None


def has_exact_timestamps(container: InputContainer) -> bool:
    """Return whether each video packet in `container` is one frame and has a timestamp."""
    return container.format.name.startswith(("mov", "matroska"))


def check_not_truncated(path: Path, end: float | None = None) -> None:
    """Raise `TruncatedVideoError` if the packets stop before `end` and the declared duration."""
    with open_video(path) as (container, stream):
        declared_seconds, period = get_duration(container, stream), get_frame_period(stream)
        # ASF gives each stream the duration of the longest, and Matroska declares only that.
        has_own_duration = stream.duration and container.format.name != "asf"
        streams = [stream] if has_own_duration else list(container.streams)
        start_seconds = float((stream.start_time or 0) * (stream.time_base or 0))
        end_seconds, is_last_packet_partial = start_seconds, False
        for packet in _demux_packets(container, *streams):
            is_last_packet_partial = packet.is_corrupt
            timestamp = packet.dts if packet.pts is None else packet.pts
            if timestamp is not None and packet.time_base and not packet.is_corrupt:
                duration = float((packet.duration or 0) * packet.time_base) or period
                end_seconds = max(end_seconds, float(timestamp * packet.time_base) + duration)
        # Matroska declares the end time, other containers the time from the first frame.
        if not container.format.name.startswith("matroska"):
            end_seconds -= start_seconds
        if container.format.name == "mpegts":  # MPEG-TS has fixed-size packets, no duration
            is_last_packet_partial |= all(path.stat().st_size % size for size in _TS_PACKET_SIZES)
            is_last_packet_partial = is_last_packet_partial or _is_last_frame_corrupt(path)
    if end_seconds >= (math.inf if end is None else end):
        return
    if is_last_packet_partial or declared_seconds - end_seconds > _DURATION_TOLERANCE_SECONDS:
        duration_suffix = f" of {declared_seconds:.1f} s" if declared_seconds > end_seconds else ""
        raise TruncatedVideoError(
            f"{path.name} is truncated: its frames end at {end_seconds:.1f} s{duration_suffix}. "
            "Copy it again from the recording device.",
            "input_damaged",
        )


def _is_last_frame_corrupt(path: Path) -> bool:
    """Return whether the last frame fails to decode, since MPEG-TS stores no frame lengths."""
    with open_video(path) as (container, stream):
        # Two groups of pictures, because frames of an open group refer to the one before.
        groups: deque[list[av.Packet]] = deque([[]], maxlen=2)
        for packet in _demux_packets(container, stream):
            if packet.is_keyframe or len(groups[-1]) == _MAX_GROUP_PACKETS:
                groups.append([])
            groups[-1].append(packet)
        packets = list(chain(*groups))
        if not packets or not packets[0].is_keyframe:
            return False
        stream.codec_context.thread_count = 1
        if stream.codec_context.name == "hevc":  # the HEVC decoder never sets `is_corrupt`
            stream.codec_context.options["err_detect"] = "explode"
        for packet in packets[:-1]:
            with suppress(av.InvalidDataError):
                stream.decode(packet)
        try:
            frames = [*stream.decode(packets[-1]), *stream.decode(None)]
        except av.InvalidDataError:
            return True
        return any(frame.is_corrupt and frame.pts == packets[-1].pts for frame in frames)


def _demux_packets(container: InputContainer, *streams: av.stream.Stream) -> Iterator[av.Packet]:
    with suppress(av.InvalidDataError, av.EOFError):  # the container ends early
        yield from (packet for packet in container.demux(*streams) if packet.size)
