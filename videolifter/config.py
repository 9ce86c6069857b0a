"""The user settings. They are saved with each result."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from numbers import Integral
from typing import Literal, get_args

from videolifter.errors import VideoLifterError
from videolifter.support.validation import FieldValidation

Preset = Literal["fast", "default", "best", "paper"]
Device = Literal["auto", "cpu", "cuda"]
Rasterizer = Literal["native", "gsplat"]
PriorName = Literal["stereo", "sparse", "depth", "mast3r", "vggt", "da3"]
Ablation = Literal["tree", "masks", "alignment", "poses"]

LEARNED_PRIORS = ("mast3r", "vggt", "da3")
PATH_SETTINGS = ("poses", "masks", "weights", "depth", "metric_depth", "metric_model")
SCALE_SOURCES = ("camera_distance", "metric_depth", "metric_model")
SCALE_SETTINGS = (*SCALE_SOURCES, "metric_depth_unit")
REFINEMENT_SETTINGS = (
    "preset", "time_limit", "max_gaussians", "gaussian_count", "step_count", "max_size", "device",
    "rasterizer", "without", "seed",
)  # fmt: skip
MIN_GAUSSIANS = 1000


@dataclass(frozen=True)
class Config(FieldValidation):
    preset: Preset = "default"
    """The trade-off between run time and quality."""

    time_limit: float | None = None
    """The total run time in seconds. If the preset would take longer, its schedule is shortened."""

    max_gaussians: int | None = None
    """The maximum number of Gaussians in the scene."""

    gaussian_count: int | None = None
    """The number of Gaussians to densify or prune the scene to. By default the preset chooses."""

    step_count: int | None = None
    """The number of steps of global refinement. By default the preset chooses."""

    max_size: int | None = None
    """The longer side in pixels that frames are reduced to. By default the preset chooses."""

    masks: str | None = None
    """A directory with a mask for each frame, named like it. Black or transparent is hidden."""

    numbered_from: int | None = None
    """The number, 0 or 1, of the first frame in masks, depth maps and poses, if it is ambiguous."""

    start: float | None = None
    """The start of the input range: seconds for a video, or a frame index for images."""

    end: float | None = None
    """The end of the input range, in the same unit as `start`."""

    device: Device = "auto"
    """The device that optimises the scene; `auto` selects an NVIDIA GPU if one is available."""

    rasterizer: Rasterizer = "native"
    """The kernels that render the Gaussians. `gsplat` needs a GPU and the extra of that name."""

    ray: str | None = None
    """The address of a Ray cluster to distribute the work on, or `local` to start one."""

    focal: float | None = None
    """The focal length in input pixels, if known. Otherwise it is estimated."""

    fov: float | None = None
    """The field of view across the frame's longer side in degrees, if known."""

    poses: str | None = None
    """A COLMAP model or `transforms.json` to take the cameras from, instead of tracking."""

    prior: PriorName = "stereo"
    """The source of each fragment's dense depth. `stereo` needs no download."""

    weights: str | None = None
    """A local checkpoint or a hub name for a learned prior, instead of its default."""

    depth: str | None = None
    """A directory with a depth map for each frame, named like it, for the prior `depth`."""

    camera_distance: tuple[int, int, float] | None = None
    """Scales to metres, from the Euclidean distance between the cameras of two frames."""

    metric_depth: str | None = None
    """Scales to metres, from a directory of measured depth maps, named like the frames."""

    metric_depth_unit: float | None = None
    """The metres per unit in those maps. Integers need it; floats default to 1."""

    metric_model: str | None = None
    """Scales to approximate metres with a depth network: `default`, a hub name or a directory."""

    without: Ablation | None = None
    """Disables one component of the method, for an ablation study."""

    seed: int = 0
    """The seed of all random number generators."""

    def __post_init__(self) -> None:
        self._check_choice("preset", get_args(Preset))
        self._check_choice("device", get_args(Device))
        self._check_choice("rasterizer", get_args(Rasterizer))
        self._check_choice("prior", get_args(PriorName))
        if self.without is not None:
            self._check_choice("without", get_args(Ablation))
        if (self.device, self.rasterizer) == ("cpu", "gsplat"):
            raise VideoLifterError(
                "gsplat runs only on a GPU. Omit device=cpu or rasterizer=gsplat.",
                "invalid_argument",
            )
        if (self.prior == "depth") != (self.depth is not None):
            raise VideoLifterError(
                "prior=depth and the setting depth require each other. Set both or neither.",
                "invalid_argument",
            )
        if self.weights is not None and self.prior not in LEARNED_PRIORS:
            raise VideoLifterError(
                f"weights are for the priors {', '.join(LEARNED_PRIORS)}, not prior={self.prior}.",
                "invalid_argument",
            )
        self._check_budget_settings()
        self._check_between("max_size", 64, math.inf, Integral)
        self._check_between("numbered_from", 0, 1, Integral)
        self._check_between("start", 0, math.inf)
        self._check_between("end", 0, math.inf)
        if self.end is not None and self.end <= (self.start or 0):
            raise VideoLifterError(
                f"end must come after start, but end={self.end} and start={self.start or 0}.",
                "invalid_argument",
            )
        self._check_between("focal", 1, math.inf)
        self._check_between("fov", 1, 170)
        self._check_between("seed", 0, 2**31 - 1, Integral)
        specified_names = [
            name for name in ("focal", "fov", "poses") if getattr(self, name) is not None
        ]
        if len(specified_names) > 1:
            raise VideoLifterError(
                f"{' and '.join(specified_names)} each set the intrinsics. Set only one.",
                "invalid_argument",
            )
        self._check_scale_settings()
        for name in PATH_SETTINGS:
            if (path := getattr(self, name)) is not None:
                object.__setattr__(self, name, os.fspath(path))

    def _check_budget_settings(self) -> None:
        self._check_between("time_limit", 1, math.inf)
        self._check_between("max_gaussians", MIN_GAUSSIANS, math.inf, Integral)
        self._check_between("gaussian_count", MIN_GAUSSIANS, math.inf, Integral)
        self._check_between("step_count", 1, math.inf, Integral)
        for name in ("time_limit", "gaussian_count", "step_count"):
            if self.preset == "paper" and getattr(self, name) is not None:
                raise VideoLifterError(
                    f"preset=paper is a fixed schedule, and takes no {name.replace('_', ' ')}. "
                    f"Omit {name}.",
                    "invalid_argument",
                )
        if (self.gaussian_count or 0) > (self.max_gaussians or math.inf):
            raise VideoLifterError(
                f"gaussian_count={self.gaussian_count} exceeds max_gaussians={self.max_gaussians}. "
                "Set only one.",
                "invalid_argument",
            )

    def _check_scale_settings(self) -> None:
        specified_names = [name for name in SCALE_SOURCES if getattr(self, name) is not None]
        if len(specified_names) > 1:
            raise VideoLifterError(
                f"{' and '.join(specified_names)} each set the scale. Set only one.",
                "invalid_argument",
            )
        if self.metric_depth_unit is not None and self.metric_depth is None:
            raise VideoLifterError(
                "metric_depth_unit requires metric_depth. Set both or neither.", "invalid_argument"
            )
        self._check_between("metric_depth_unit", 1e-9, math.inf)
        if self.camera_distance is None:
            return
        try:
            first_index, second_index, distance_metres = map(float, self.camera_distance)
            are_indices = (
                first_index.is_integer()
                and second_index.is_integer()
                and min(first_index, second_index) >= 0
            )
            is_valid = (
                are_indices and first_index != second_index and 0 < distance_metres < math.inf
            )
        except (TypeError, ValueError):
            is_valid = False
        if not is_valid:
            raise VideoLifterError(
                "camera_distance must be the indices of two different frames and the metres "
                f"between their cameras, not {self.camera_distance!r}.",
                "invalid_argument",
            )
        object.__setattr__(
            self, "camera_distance", (int(first_index), int(second_index), distance_metres)
        )
