"""Discovers clips in files, directories and list files."""

from __future__ import annotations

import codecs
import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from videolifter.errors import VideoLifterError, get_read_error_code
from videolifter.support.system_files import is_ignored_name

IMAGE_DIRECTORY = "images"

_VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".mts", ".m2ts")


def is_video(path: Path) -> bool:
    return path.suffix.lower() in _VIDEO_SUFFIXES


def list_entries(directory: Path) -> list[Path]:
    return sorted(path for path in directory.iterdir() if not is_ignored_name(path.name))


def get_clip_name(path: Path) -> str:
    if not os.path.isdir(path):
        return path.stem
    path = Path(os.path.abspath(path))
    return path.parent.name if path.name == IMAGE_DIRECTORY else path.name


def locate_frames(clip: Path) -> Path:
    """Return the video file or the directory of images that every command reads for `clip`.

    That is the `images/` subdirectory, unless `clip` itself has as many images.
    """
    if not os.path.isdir(clip / IMAGE_DIRECTORY):
        return clip
    try:
        direct_count, nested_count = _count_images(clip), _count_images(clip / IMAGE_DIRECTORY)
    except OSError:
        return clip / IMAGE_DIRECTORY
    return clip if direct_count >= max(1, nested_count) else clip / IMAGE_DIRECTORY


def exclude_live_photo_videos(paths: Sequence[Path]) -> list[Path]:
    """Return `paths` without the videos of the Live Photos among them."""
    from videolifter.capture.images.reader import is_image

    video_paths = list(filter(is_video, paths))
    if not video_paths:
        return list(paths)
    from videolifter.capture.live_photos import is_live_photo

    images_by_stem = defaultdict(list)
    for path in filter(is_image, paths):
        images_by_stem[path.parent, path.stem.casefold()].append(path)
    live_photo_paths = {
        path
        for path in video_paths
        if (image_paths := images_by_stem.get((path.parent, path.stem.casefold())))
        and is_live_photo(image_paths, path)
    }
    return [path for path in paths if path not in live_photo_paths]


def list_videos(directory: Path) -> list[Path]:
    """Return the videos directly in `directory`, excluding those of Live Photos."""
    return list(filter(is_video, exclude_live_photo_videos(list_entries(directory))))


def is_clip_directory(directory: Path) -> bool:
    """Return whether `directory` is one sequence of images, not a collection of clips."""
    try:
        frame_directory = locate_frames(directory)
        image_count = _count_images(frame_directory)

        def is_image_sequence(video_count: int) -> bool:
            # Each video may have up to two thumbnails.
            has_image_directory = frame_directory != directory and video_count < 2
            return has_image_directory or image_count >= 2 + 2 * video_count

        # Counting by suffix opens no file, so it is tried first.
        return is_image_sequence(sum(map(is_video, list_entries(directory)))) or is_image_sequence(
            len(list_videos(directory))
        )
    except OSError:
        return True  # opening it as a clip then reports the error


def _count_images(directory: Path) -> int:
    from videolifter.capture.images.reader import is_image

    return sum(map(is_image, list_entries(directory)))


def digest_file_metadata(paths: Iterable[Path]) -> str:
    """Return a digest of the name, size and modification time of each of `paths`."""
    digest = hashlib.sha256()
    for path in paths:
        metadata = path.stat()
        digest.update(ascii((path.name, metadata.st_size, metadata.st_mtime_ns)).encode())
    return digest.hexdigest()[:16]


def is_clip_collection(path: Path) -> bool:
    """Return whether `path` is a list file, or a directory of clips that is not itself a clip."""
    return _is_clip_list(path) or next(_iter_nested_clips(path, set()), None) is not None


def find_clips(inputs: Iterable[str | os.PathLike[str]], output_directory: Path) -> list[Path]:
    """Return the distinct absolute clip paths of `inputs`, excluding `output_directory`.

    Missing paths are included, so that errors name them.
    """
    clips: dict[str, Path] = {}
    for input_path in inputs:
        path = Path(os.path.abspath(os.path.expanduser(input_path)))
        for listed_path in _read_clip_list(path) if _is_clip_list(path) else [path]:
            for clip in list(
                _iter_nested_clips(listed_path, {os.path.realpath(output_directory)})
            ) or [listed_path]:
                clips.setdefault(os.path.realpath(clip), clip)
    return list(clips.values())


def _is_clip_list(path: Path) -> bool:
    return path.suffix.lower() == ".txt" and not os.path.isdir(path)


def _read_clip_list(path: Path) -> list[Path]:
    try:
        text = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise VideoLifterError(
            f"Cannot read {path}: {error.strerror}. Check the path.", get_read_error_code(error)
        ) from error
    if b"\0" in text:
        raise VideoLifterError(
            f"{path} is not a list of clips. Save it as UTF-8, with one path per line.",
            "unsupported_format",
        )
    names = (os.path.expanduser(os.fsdecode(line.strip())) for line in text.splitlines())
    return [Path(os.path.abspath(path.parent / name)) for name in names if name]


def _iter_nested_clips(directory: Path, visited_paths: set[str]) -> Iterator[Path]:
    """Yield the clips at any depth below `directory`, without descending into a clip."""
    if not os.path.isdir(directory) or is_clip_directory(directory):
        return
    from natsort import natsorted  # importing this package must need only NumPy

    visited_paths.add(os.path.realpath(directory))
    for path in natsorted(list_entries(directory), key=lambda path: path.name):
        if not os.path.isdir(path):
            if is_video(path):
                yield path
        elif os.path.realpath(path) not in visited_paths:
            yield from (
                [path] if is_clip_directory(path) else _iter_nested_clips(path, visited_paths)
            )
