"""Renders a video of the synthetic room, reconstructs it, and scores the camera path."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from videolifter.api import lift
from videolifter.formats.video import write_video
from videolifter.geometry import Intrinsics
from videolifter.pipeline.storage import RESULT_FILES
from videolifter.progress import Event, Progress
from videolifter.scene.result import Result
from videolifter.synthetic import Room, arc, position_error

VIDEO_FILE = "demo.mp4"
DEMO_FILES = (VIDEO_FILE, *RESULT_FILES)

_CAMERAS = arc(Intrinsics.centred(480, 320, focal=420), count=72, degrees=80)
_FRAME_RATE = 24


@dataclass(frozen=True, eq=False, repr=False)
class DemoResult(Result):
    """A result that is saved with its source video."""

    video: bytes

    @property
    def embedded_source(self) -> tuple[str, bytes]:
        return VIDEO_FILE, self.video

    def __str__(self) -> str:
        error_millimetres = 1000 * position_error(self.cameras, _CAMERAS)
        return f"{super().__str__()}, {error_millimetres:.1f} mm RMS from the true path"


def run_demo(progress: Callable[[Event], None] | None = None, **settings: Any) -> DemoResult:
    intrinsics = _CAMERAS[0].intrinsics
    with tempfile.TemporaryDirectory(prefix="videolifter-") as directory:
        video_path = Path(directory) / VIDEO_FILE
        write_video(
            video_path,
            _render_frames(Progress(progress)),
            (intrinsics.width, intrinsics.height),
            _FRAME_RATE,
        )
        result = lift(video_path, progress, **settings)
        field_values: dict[str, Any] = {
            field.name: getattr(result, field.name) for field in fields(result)
        }
        field_values["source"] = None
        return DemoResult(**field_values, video=video_path.read_bytes())


def _render_frames(progress: Progress) -> Iterator[np.ndarray]:
    with progress.time_stage("filming", len(_CAMERAS)) as advance:
        room = Room()
        for camera in _CAMERAS:
            yield room.render(camera).colour
            advance(1)
