"""One sequence to evaluate, and its supported directory layouts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from videolifter.capture import Frame
from videolifter.capture.clip_discovery import IMAGE_DIRECTORY, locate_frames
from videolifter.geometry import Rigid
from videolifter.pipeline.inputs.input_files import digest_setting_path, digest_source
from videolifter.support.digests import digest_text

_REFERENCE_PATHS = ("reference.tum", "sparse/0", "poses_bounds.npy")


@dataclass(frozen=True, eq=False)
class Clip:
    name: str
    source: Any
    """Any input of `lift`."""
    reference: Path | Mapping[int, Rigid] | None = None
    """A file, or `cam_from_world` by frame index."""
    frame_rate: float | None = None
    """The frames per second to sample from a video; all frames by default."""
    max_frames: int | None = None
    """The maximum number of sampled frames."""

    def digest_frames(self) -> str:
        return digest_source(getattr(self.source, "paths", self.source))

    def digest_reference(self) -> str:
        if isinstance(self.reference, Path):
            return digest_setting_path("poses", self.reference)
        poses = self.reference or {}
        return digest_text(
            *(f"{index} {pose.as_matrix().tolist()}" for index, pose in poses.items())
        )

    def subsample_frames(self, frames: Iterable[Frame]) -> Iterator[Frame]:
        """Yield the frame nearest to each multiple of 1 / `frame_rate`."""
        if self.frame_rate is None:
            yield from frames
            return
        next_sample_index, previous_timestamp = 0, 0.0
        for frame in frames:
            sample_position = (
                frame.timestamp + (frame.timestamp - previous_timestamp) / 2
            ) * self.frame_rate
            previous_timestamp = frame.timestamp
            if sample_position >= next_sample_index:
                next_sample_index = int(sample_position) + 1
                yield frame


def find_clip(path: Path, name: str | None = None) -> Clip:
    """Return the clip of a video and `NAME.tum`, a frame directory, or `images/` and its poses."""
    if not path.is_dir():
        source, default_name, reference_paths = path, path.stem, [path.parent / f"{path.stem}.tum"]
    else:
        scene_directory = (
            path.resolve().parent if path.resolve().name == IMAGE_DIRECTORY else path.resolve()
        )
        source, default_name = locate_frames(path), scene_directory.name
        reference_paths = [scene_directory / relative_path for relative_path in _REFERENCE_PATHS]
    return Clip(name or default_name, source, next(filter(contains_poses, reference_paths), None))


def contains_poses(path: Path) -> bool:
    """Return whether `path` has poses. The paper's code also creates an empty `sparse/0`."""
    return path.is_file() or any(
        (path / f"images.{extension}").is_file() for extension in ("bin", "txt")
    )
