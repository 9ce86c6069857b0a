"""The inputs of a result. An extended result has several."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from videolifter.capture.bars import CropBox
from videolifter.geometry import Camera, Intrinsics
from videolifter.scene.report import InputRecord, StoredSettings


@dataclass(frozen=True)
class InputFiles:
    """Private data of one input. It is saved in the project file and in no other."""

    paths: dict[str, Path] = field(default_factory=dict)
    """The absolute path of each setting that named a file or directory, such as `masks`."""
    digests: dict[str, str] = field(default_factory=dict)
    """The content digest of each of `paths`, and that of the frames under `source`."""


@dataclass(frozen=True)
class ResultInput:
    """One video, image directory or array sequence, and its range in the result."""

    source: Path | None
    rows: slice
    """Its range in the result's cameras."""
    lens: Intrinsics
    """The intrinsics of the uncropped frames, bars included."""
    picture: CropBox
    """The crop box: the frame without any bars or blurred fill."""
    config: dict[str, Any]
    index_offset: int
    """The offset from the input's own frame indices to the result's."""
    name_prefix: str
    """The prefix of the input's frame names in the result, if they collided with earlier ones."""
    files: InputFiles
    """Empty for a result that was loaded without its project file."""

    @property
    def cropped_intrinsics(self) -> Intrinsics:
        """The intrinsics of the cropped frames."""
        return self.picture.crop_intrinsics(self.lens)

    @property
    def settings(self) -> StoredSettings:
        return StoredSettings.from_config(self.config)


def build_inputs(
    cameras: Sequence[Camera],
    records: Sequence[InputRecord],
    sources: Sequence[Path | None],
    files: Sequence[InputFiles],
) -> list[ResultInput]:
    """Return an `ResultInput` for each of `records`. `sources` and `files` may be shorter."""
    starts = [
        bisect_left(cameras, record.first_index, key=lambda camera: camera.index)
        for record in records
    ]
    stops = [*starts[1:], len(cameras)]
    inputs = []
    for index, (record, start, stop) in enumerate(zip(records, starts, stops, strict=True)):
        intrinsics = cameras[start].intrinsics
        inputs.append(
            ResultInput(
                sources[index] if index < len(sources) else None,
                slice(start, stop),
                intrinsics,
                CropBox(*(record.picture or (0, 0, intrinsics.width, intrinsics.height))),
                record.config or {},
                record.index_offset,
                record.name_prefix,
                files[index] if index < len(files) else InputFiles(),
            )
        )
    return inputs
