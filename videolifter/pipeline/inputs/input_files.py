"""The paths and content digests of the files that a run reads."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from videolifter.capture.clip_discovery import locate_frames
from videolifter.config import PATH_SETTINGS, Config
from videolifter.errors import VideoLifterError
from videolifter.scene.inputs import InputFiles
from videolifter.support.digests import digest_files, digest_path, digest_text, digest_video

# Lossless formats come first, so `a.png` is preferred to `a.jpg`.
MASK_SUFFIXES = (
    ".png", ".tif", ".tiff", ".bmp", ".pgm", ".ppm", ".webp", ".avif", ".heic", ".heif", ".jpg",
    ".jpeg",
)  # fmt: skip
# A directory of poses is often an entire data set, whose images and databases are not read.
_POSE_SUFFIXES = (".bin", ".txt", ".json")
_MODEL_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".onnx", ".npz", "config.json")


def record_input_files(source: Path | None, config: Config) -> InputFiles:
    paths = find_setting_paths(vars(config))
    digests = {name: digest_setting_path(name, path) for name, path in paths.items()}
    if source is not None:
        digests["source"] = digest_source(source)
    return InputFiles(paths, digests)


def find_setting_paths(settings: Mapping[str, Any]) -> dict[str, Path]:
    """Return the absolute path of each of `settings` that names an existing file or directory."""
    paths = {
        name: os.path.expanduser(settings[name]) for name in PATH_SETTINGS if settings.get(name)
    }
    return {name: Path(path).absolute() for name, path in paths.items() if os.path.exists(path)}


def digest_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `settings` that affect a result, with content digests instead of paths."""
    paths = find_setting_paths(settings)
    digests = {name: digest_setting_path(name, path) for name, path in paths.items()}
    return {name: digests.get(name, value) for name, value in settings.items() if name != "ray"}


def digest_setting_path(name: str, path: Path) -> str:
    """Return the content digest of `path` as the value of the setting `name`."""
    if name == "masks":
        return digest_path(path, MASK_SUFFIXES)
    if name != "poses":
        return digest_path(path)
    from videolifter.pipeline.inputs.data_set_masks import list_mask_files

    return digest_text(digest_path(path, _POSE_SUFFIXES), digest_files(list_mask_files(path)))


def digest_model_directory(directory: Path) -> str:
    """Return the content digest of the weights and configuration directly in `directory`."""
    paths = sorted(path for path in directory.iterdir() if path.name.endswith(_MODEL_SUFFIXES))
    return digest_files(filter(Path.is_file, paths))


def digest_source(path: Path | Iterable[Path]) -> str:
    """Return the content digest of `path`: a video, an image, or frames with their masks."""
    from videolifter.capture.images.reader import list_images
    from videolifter.pipeline.inputs.data_set_masks import list_mask_files

    if not isinstance(path, Path):
        paths = list(filter(Path.is_file, path))
        directories = {image_path.parent for image_path in paths}
        mask_paths = list_mask_files(directories.pop()) if len(directories) == 1 else []
        return digest_files([*paths, *mask_paths])
    if path.is_file():
        return digest_video(path)
    if not path.is_dir():
        raise VideoLifterError(
            f"{path} does not exist, or is not a regular file. Check the path.", "input_not_found"
        )
    return digest_files([*list_images(locate_frames(path)), *list_mask_files(locate_frames(path))])
