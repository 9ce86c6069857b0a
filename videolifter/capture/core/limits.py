"""Limits on the frame size and frame count. The upper limits are well above typical use."""

from videolifter.errors import VideoLifterError

MIN_SIDE = 16
MAX_PIXELS = 80_000_000
MAX_FRAMES = 200_000


def check_size(size: tuple[int, int], source_name: object) -> None:
    width, height = size
    if min(size) < MIN_SIDE:
        raise VideoLifterError(
            f"{source_name} is only {width}x{height} pixels. "
            f"The width and height must be at least {MIN_SIDE}.",
            "limit_exceeded",
        )
    if width * height > MAX_PIXELS:
        raise VideoLifterError(
            f"{source_name} is {width}x{height} pixels, over the limit of {MAX_PIXELS // 10**6} "
            "megapixels. Downscale it first.",
            "limit_exceeded",
        )


def check_same_size(
    size: tuple[int, int], expected_size: tuple[int, int], source_name: object
) -> None:
    if size != expected_size:
        raise VideoLifterError(
            f"{source_name} is {size[0]}x{size[1]}, but other frames are "
            f"{expected_size[0]}x{expected_size[1]}. All frames must come from one camera at one "
            "size. Remove the frames of other sizes.",
            "size_mismatch",
        )


def check_max_frame_count(frame_count: int, source_name: object) -> None:
    if frame_count > MAX_FRAMES:
        raise VideoLifterError(
            f"{source_name} has more than the limit of {MAX_FRAMES:,} frames. "
            "Select a range with --start and --end.",
            "limit_exceeded",
        )


def check_frame_count(frame_count: int, source_name: object) -> None:
    if frame_count < 2:
        raise VideoLifterError(
            f"{source_name} has {'only a single frame' if frame_count else 'no frames'}. "
            "Specify a video or a directory of frames from a camera that moves around the scene.",
            "too_few_frames",
        )
    check_max_frame_count(frame_count, source_name)
