"""The results of `lift` and `track`."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from videolifter.capture.bars import CropBox
from videolifter.errors import VideoLifterError
from videolifter.geometry import Camera, Intrinsics
from videolifter.scene.inputs import InputFiles, ResultInput, build_inputs
from videolifter.scene.orientation import estimate_near_plane
from videolifter.scene.reconstruction import Observations, SparseReconstruction, UnposedFrame
from videolifter.scene.report import Report

# Modules that need torch are imported where they are used, so that tracking starts quickly.
if TYPE_CHECKING:
    from videolifter.splatting import Gaussians


@dataclass(frozen=True, eq=False, repr=False)
class TrackResult:
    """A camera path and the sparse points that it was estimated from."""

    path: SparseReconstruction
    report: dict[str, Any]
    """The run's configuration, seconds per stage and notes, serialised as in `report.json`."""
    source: Path | None = field(default=None, kw_only=True)
    """The video or directory of the first input, or None if it had no single path."""
    later_sources: tuple[Path | None, ...] = field(default=(), kw_only=True)
    """The same for each input that the result was extended with."""
    thumbnails: dict[int, bytes] = field(default_factory=dict, kw_only=True)
    """JPEG thumbnails of a few frames, by frame index."""
    input_files: tuple[InputFiles, ...] = field(default=(), kw_only=True)
    """For each input, the paths of its masks and other files, and their content digests."""
    exposure_gains: dict[int, tuple[float, float, float]] = field(
        default_factory=dict, kw_only=True
    )
    """The RGB gain of each training frame, by frame index: frame = gain × render."""
    checkpoint_ids: tuple[str, ...] = field(default=(), kw_only=True)
    """The names of the run's own checkpoint directories, which `save` deletes."""

    @property
    def cameras(self) -> list[Camera]:
        """One for each posed frame, in time order."""
        return self.path.cameras

    @property
    def unposed(self) -> list[UnposedFrame]:
        """The frames that have no camera, each with the reason."""
        return self.path.unposed

    @property
    def typed_report(self) -> Report:
        """The parsed form of `report`."""
        return Report.from_dict(self.report)

    @cached_property
    def inputs(self) -> list[ResultInput]:
        """One, unless the result was extended. Each has its own intrinsics."""
        records, sources = self.typed_report.input_records, [self.source, *self.later_sources]
        return build_inputs(self.cameras, records, sources, self.input_files)

    @property
    def input_boundaries(self) -> list[int]:
        """The indices in `cameras` at which another input begins."""
        return [record.rows.start for record in self.inputs[1:]]

    @property
    def metric(self) -> bool:
        """Whether the unit of length was set to a metre."""
        return self.typed_report.scale is not None

    @property
    def picture(self) -> CropBox:
        """The first input's crop box: the frame without any bars or blurred fill."""
        return self.inputs[0].picture

    @property
    def embedded_source(self) -> tuple[str, bytes] | None:
        """The file name and content of an input video that is saved inside the result."""
        return None

    def get_cropped_reconstruction(self) -> SparseReconstruction:
        """Return the reconstruction in the pixel coordinates of each input's crop box."""
        cameras, observations = [], []
        for input_record in self.inputs:
            rows = input_record.rows
            input_reconstruction = replace(
                self.path, cameras=self.cameras[rows], observations=self.path.observations[rows]
            )
            input_reconstruction = shift_principal_point(
                input_reconstruction, input_record.cropped_intrinsics
            )
            cameras += input_reconstruction.cameras
            observations += input_reconstruction.observations
        return replace(self.path, cameras=cameras, observations=observations)

    def replace_report(self, **changes: Any) -> Self:
        """Return a copy in which `changes` replace those fields of `typed_report`."""
        return replace(self, report=replace(self.typed_report, **changes).to_dict())

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = True) -> None:
        """Write to `folder`, a new or empty directory. `overwrite` replaces an earlier result."""
        from videolifter.pipeline.storage import save_result  # the one import from a later layer

        save_result(self, folder, overwrite=overwrite)

    def __str__(self) -> str:
        return (
            f"{len(self.cameras)} of {len(self.cameras) + len(self.unposed)} frames posed"
            + (f" from {len(self.inputs)} inputs" if self.input_boundaries else "")
            + (", in metres" if self.metric else "")
        )

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self}>"


@dataclass(frozen=True, eq=False, repr=False)
class Result(TrackResult):
    """A Gaussian splat scene and its camera path, in the same coordinates."""

    gaussians: Gaussians

    @cached_property
    def near_plane(self) -> float:
        """The depth of the near clipping plane."""
        return estimate_near_plane(self.path)

    def render(self, camera: Camera) -> np.ndarray:
        """Return an (H, W, 3) uint8 image on the pixel grid of `camera`, distortion included."""
        from videolifter.splatting import render_image

        intrinsics, input_record = camera.intrinsics, self._find_input(camera)
        if input_record is None or input_record.picture[:2] == (0, 0):
            return render_image(self.gaussians, camera, self.near_plane)
        # Distortion is not calibrated outside the crop box, so the bars stay black.
        width, height = intrinsics.width, intrinsics.height
        scale = np.tile([width / input_record.lens.width, height / input_record.lens.height], 2)
        crop_box = CropBox(*(scale * input_record.picture).astype(int).tolist())
        image = np.zeros((height, width, 3), np.uint8)
        cropped_camera = replace(camera, intrinsics=crop_box.crop_intrinsics(intrinsics))
        image[crop_box.slices] = render_image(self.gaussians, cropped_camera, self.near_plane)
        return image

    def _find_input(self, camera: Camera) -> ResultInput | None:
        """Return the input with the intrinsics of `camera` at any size. Its index breaks ties."""
        image_size = camera.intrinsics.width, camera.intrinsics.height
        matching_inputs = [
            candidate
            for candidate in self.inputs
            if candidate.lens.resized(*image_size) == camera.intrinsics
        ]
        preceding_inputs = [
            candidate
            for candidate in matching_inputs
            if self.cameras[candidate.rows.start].index <= camera.index
        ]
        return next(reversed(preceding_inputs or matching_inputs), None)

    def __str__(self) -> str:
        return f"{len(self.gaussians):,} Gaussians, {super().__str__()}"


def require_scene(result: TrackResult) -> Result:
    """Return `result`, or raise if it has no Gaussians."""
    if not isinstance(result, Result):
        raise VideoLifterError(
            "The result has cameras but no scene (no Gaussians). Create one with "
            "`videolifter reconstruct`.",
            "scene_missing",
        )
    return result


def shift_principal_point(
    reconstruction: SparseReconstruction, intrinsics: Intrinsics
) -> SparseReconstruction:
    """Return `reconstruction` for the cropped or padded frames that `intrinsics` describes."""
    original_intrinsics = reconstruction.cameras[0].intrinsics
    if intrinsics == original_intrinsics:
        return reconstruction
    pixel_offset = intrinsics.cx - original_intrinsics.cx, intrinsics.cy - original_intrinsics.cy
    return replace(
        reconstruction,
        cameras=[replace(camera, intrinsics=intrinsics) for camera in reconstruction.cameras],
        observations=[
            Observations(frame_observations.point_ids, frame_observations.pixels + pixel_offset)
            for frame_observations in reconstruction.observations
        ],
    )
