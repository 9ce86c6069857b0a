"""Reads metric depth from a directory of sensor depth maps."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from videolifter.capture import FrameSource
from videolifter.capture.core.frame_listing import FrameListing, list_frames
from videolifter.capture.depth_maps import convert_depth_to_float, pair_depth_maps, read_depth_map
from videolifter.capture.pairing.frame_names import parse_name
from videolifter.errors import VideoLifterError
from videolifter.pipeline.inputs.recorded_frames import list_result_frames
from videolifter.progress import NoteCallback
from videolifter.scene.result import TrackResult

_MAX_PLAUSIBLE_METRES = 200  # floats that are typically larger are more likely millimetres
_UNIT_ADVICE = (
    "Pass --metric-depth-unit with the metres per stored unit: 0.001 for millimetres (7-Scenes, "
    "ScanNet, RealSense, ARKit), 0.0002 for TUM RGB-D, 0.00390625 for KITTI, or 1."
)


class MetricDepthDirectory:
    """A directory of depth maps. Frames may lack one, as sensors often have a lower rate."""

    def __init__(
        self, directory: str, unit: float | None, numbered_from: int | None = None
    ) -> None:
        self._directory, self._numbered_from = Path(directory).expanduser(), numbered_from
        self._is_unit_specified = unit is not None
        self.unit = 1.0 if unit is None else unit
        """The metres per stored unit."""

    def check_frames(self, frame_source: FrameSource) -> None:
        """Raise unless a frame between `start` and `end` has a valid depth map."""
        listing = list_frames(frame_source)
        paths = pair_depth_maps(self._directory, listing, self._numbered_from)
        for frame in listing.frames:
            if frame.index in listing.selected_indices and frame.name in paths:
                self._read_metres(paths[frame.name], frame_source.size)
                return
        raise VideoLifterError(
            f"{self._directory} has no depth map for the frames from start to end. Change "
            "the range, or set the scale with --camera-distance.",
            "pairing_failed",
        )

    def read_maps(
        self, result: TrackResult, on_note: NoteCallback | None = None
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Yield camera indices with their maps. An input's `name_prefix` is its subdirectory."""
        for input_index, record in enumerate(result.inputs):
            directory = self._directory / record.name_prefix
            if record.name_prefix and not directory.is_dir():
                continue
            listing = list_result_frames(result, input_index)
            is_first_source = record.source is not None and record.source == result.inputs[0].source
            if input_index == 0 or record.name_prefix or is_first_source:
                paths = pair_depth_maps(directory, listing, self._numbered_from, on_note)
            else:
                paths = _match_shared_directory(directory, listing)
            size = record.lens.width, record.lens.height
            for camera_index, camera in enumerate(result.cameras[record.rows], record.rows.start):
                if path := paths.get(camera.name.removeprefix(record.name_prefix)):
                    yield camera_index, self._read_metres(path, size)

    def _read_metres(self, path: Path, frame_size: tuple[int, int]) -> np.ndarray:
        stored_depth = read_depth_map(path, frame_size)
        depth = convert_depth_to_float(stored_depth)
        valid_depths = depth[depth > 0]
        if self._is_unit_specified or not valid_depths.size:
            return depth * self.unit
        if stored_depth.dtype.itemsize == 1:
            raise VideoLifterError(
                f"{path} has 8 bits, as images of relative depth do. Use 16-bit or float maps. "
                f"If the values are metric: {_UNIT_ADVICE}",
                "invalid_depth",
            )
        if stored_depth.dtype.kind != "f":
            cause = f"integers of about {np.median(valid_depths):.0f}, whose unit it does not state"
        elif (valid_depths > _MAX_PLAUSIBLE_METRES).sum() > 0.9 * valid_depths.size:
            cause = (
                f"floats of about {np.median(valid_depths):.0f}, which may be metres or millimetres"
            )
        elif path.name.endswith(".geometric.png"):
            cause = "CO3D's depth, which has an arbitrary unit"
        else:
            return depth
        raise VideoLifterError(f"{path} holds {cause}. {_UNIT_ADVICE}", "scale_undetermined")


def _match_shared_directory(directory: Path, listing: FrameListing) -> dict[str, Path]:
    """Pair a later input by equal names only, since numbers and order refer to the first."""
    if not listing.has_generated_names:
        with suppress(VideoLifterError):  # the directory may hold no map of this input
            paths = pair_depth_maps(directory, listing, None)
            return {
                name: path
                for name, path in paths.items()
                if parse_name(name).key == parse_name(path.name).key
            }
    return {}
