"""Finds the scenes of a data set under a root directory, at any depth of its archive."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from natsort import natsorted

from videolifter.capture.clip_discovery import (
    IMAGE_DIRECTORY,
    is_clip_directory,
    is_video,
    list_entries,
)
from videolifter.errors import VideoLifterError
from videolifter.evaluation.datasets.clips import Clip, contains_poses, find_clip
from videolifter.evaluation.datasets.co3d import ANNOTATIONS_FILE, read_annotated_clip
from videolifter.evaluation.datasets.published import PUBLISHED_DATASETS

DATASET_NAMES = (*PUBLISHED_DATASETS, "folder")

_MAX_SEARCH_DEPTH = 3
_LONG_VIDEO_FRAME_RATE = 5.0
_MODEL_DIRECTORY = "sparse/0"
_LAYOUT_BY_DATASET = {
    "mipnerf360": f"SCENE/{_MODEL_DIRECTORY}/ with images_4/ (outdoors) or images_2/ (indoors)",
    "tanks-3dgs": f"SCENE/{_MODEL_DIRECTORY}/ with {IMAGE_DIRECTORY}/",
    "deep-blending": f"SCENE/{_MODEL_DIRECTORY}/ with {IMAGE_DIRECTORY}/",
    "co3d": f"CATEGORY/SEQUENCE/{IMAGE_DIRECTORY}/",
    "tanks": f"SCENE/{IMAGE_DIRECTORY}/",
    "tanks-long": f"SCENE.mp4 or SCENE/{IMAGE_DIRECTORY}/",
    "folder": f"NAME/{IMAGE_DIRECTORY}/, NAME/*.jpg or NAME.mp4",
}


def find_scenes(dataset: str, root: Path) -> dict[str, Callable[[], Clip]]:
    """Return each scene's loader by name. A loader raises if its scene is missing or corrupt."""
    if dataset not in DATASET_NAMES:
        raise VideoLifterError(
            f"The data set must be one of {', '.join(DATASET_NAMES)}, not {dataset!r}.",
            "invalid_argument",
        )
    if not root.is_dir():
        raise VideoLifterError(
            f"{root} is not a directory. Specify the directory that contains the scenes.",
            "input_not_found",
        )
    if dataset == "folder":
        scene_paths = _find_custom_scenes(root)
        scene_names = list(scene_paths)
    else:
        scene_paths = _find_published_scenes(dataset, root)
        scene_names = list(PUBLISHED_DATASETS[dataset].frame_counts)
    if not scene_paths:
        example_text = f", with names such as {scene_names[0]}" if scene_names else ""
        raise VideoLifterError(
            f"{root} contains no scenes. Expected {_LAYOUT_BY_DATASET[dataset]}{example_text}.",
            "input_not_found",
        )
    return {name: partial(_load_clip, dataset, name, scene_paths.get(name)) for name in scene_names}


def _load_clip(dataset: str, name: str, path: Path | None) -> Clip:
    if path is None:
        raise VideoLifterError(
            f"The scene {name} was not found. Expected {_LAYOUT_BY_DATASET[dataset]}.",
            "input_not_found",
        )
    if dataset != "folder" and (image_set := PUBLISHED_DATASETS[dataset].image_sets.get(name)):
        # Images that are downscaled here would score higher than the data set's JPEG copies.
        if not (image_directory := path / image_set.directory_name).is_dir():
            raise VideoLifterError(
                f"{image_directory} does not exist. 3DGS scores {name} on those images, so extract "
                "them from the data set's archive.",
                "input_not_found",
            )
        return Clip(name, image_directory, path / _MODEL_DIRECTORY)
    clip = find_clip(path, name)
    if dataset == "tanks-long" and path.is_file():
        return replace(
            clip,
            frame_rate=_LONG_VIDEO_FRAME_RATE,
            max_frames=PUBLISHED_DATASETS[dataset].frame_counts[name],
        )
    if clip.reference is None and path.is_dir() and (path.parent / ANNOTATIONS_FILE).is_file():
        return read_annotated_clip(name, path)
    return clip


def _find_published_scenes(dataset: str, root: Path) -> dict[str, Path]:
    names_by_casefold = {name.casefold(): name for name in PUBLISHED_DATASETS[dataset].frame_counts}
    is_scene = _has_model if PUBLISHED_DATASETS[dataset].image_sets else _is_scene_directory
    candidates = (
        [root]
        if is_scene(root)
        else list(_iter_scene_candidates(root, _MAX_SEARCH_DEPTH, is_scene))
    )
    # `root` may contain both the short clips and their source videos.
    video_paths = [path for path in candidates if path.is_file() and dataset == "tanks-long"]
    scene_paths: dict[str, Path] = {}
    for path in video_paths + [path for path in candidates if path.is_dir()]:
        if name := names_by_casefold.get(
            path.resolve().name.casefold() if path is root else path.stem.casefold()
        ):
            scene_paths.setdefault(name, path)
    return scene_paths


def _find_custom_scenes(root: Path) -> dict[str, Path]:
    """Find videos and frame directories directly in `root`, and `images/` at any depth."""
    if _is_scene_directory(root) or (
        is_clip_directory(root) and not any(map(Path.is_dir, list_entries(root)))
    ):
        return {root.resolve().name: root}
    candidates = [
        path
        for path in _iter_scene_candidates(root, _MAX_SEARCH_DEPTH, _is_scene_directory)
        if path.is_dir() or path.parent == root
    ]
    candidates += [
        path
        for path in list_entries(root)
        if path.is_dir() and not _is_scene_directory(path) and is_clip_directory(path)
    ]
    paths_by_full_name = {path.relative_to(root).as_posix(): path for path in candidates}
    short_names = {
        name: path.stem if path.is_file() else name for name, path in paths_by_full_name.items()
    }
    name_counts = Counter(short_names.values())
    paths_by_name = {
        short_names[name] if name_counts[short_names[name]] == 1 else name: path
        for name, path in paths_by_full_name.items()
    }
    return {name: paths_by_name[name] for name in natsorted(paths_by_name)}


def _iter_scene_candidates(
    directory: Path, max_depth: int, is_scene: Callable[[Path], bool]
) -> Iterator[Path]:
    """Yield videos, and directories that satisfy `is_scene`."""
    for path in list_entries(directory):
        if is_scene(path) or (is_video(path) and path.is_file()):
            yield path
        elif max_depth > 1 and path.is_dir():
            yield from _iter_scene_candidates(path, max_depth - 1, is_scene)


def _has_model(path: Path) -> bool:
    return contains_poses(path / _MODEL_DIRECTORY)


def _is_scene_directory(path: Path) -> bool:
    return (path / IMAGE_DIRECTORY).is_dir()
