"""Depth maps from a sensor or from another model, one file for each frame."""

from __future__ import annotations

from pathlib import Path, PurePosixPath

import cv2
import numpy as np
import torch

from videolifter.capture import FrameSource
from videolifter.capture.core.frame_listing import list_frames
from videolifter.capture.core.frame_source import get_masks
from videolifter.capture.depth_maps import convert_depth_to_float, pair_depth_maps, read_depth_map
from videolifter.capture.masks.masked_source import MaskSet
from videolifter.errors import VideoLifterError
from videolifter.geometry import Intrinsics
from videolifter.geometry.undistortion import UndistortionMap
from videolifter.priors.interface import DepthMap, Window
from videolifter.priors.learned import complete_depth_map
from videolifter.progress import NoteCallback

_MAX_DEPTH_RATIO = 100
"""The maximum factor between a depth and the median depth of the tracked points."""
_OFFSET_MODEL_PENALTY = 1.5
_HALF_CONFIDENCE_ERROR = 0.1


class DepthFiles:
    """The files may hold depth or disparity, in any unit and with any offset.

    The encoding is determined by fitting each map to the keyframe's tracked points.
    """

    def __init__(self, directory: str, numbered_from: int | None = None) -> None:
        self._directory, self._numbered_from = Path(directory).expanduser(), numbered_from
        self._paths: dict[str, Path] = {}
        self._crop: tuple[tuple[int, int], tuple[int, int, int, int]] | None = None
        self._masks: MaskSet | None = None

    def pair_frames(self, frame_source: FrameSource, on_note: NoteCallback | None = None) -> None:
        listing = list_frames(frame_source)
        self._paths = pair_depth_maps(self._directory, listing, self._numbered_from, on_note)
        self._crop, self._masks = listing.crop, get_masks(frame_source)

    def check_maps(self, frame_source: FrameSource) -> None:
        """Raise unless the maps pair with the frames, and the first frame's map is valid."""
        self.pair_frames(frame_source)
        self._read_map(next(frame_source.iter_frames((2, 2))).name, frame_source.size)

    def _read_map(self, frame_name: str, frame_size: tuple[int, int]) -> np.ndarray:
        """Return the map of the cropped frame, with NaN for holes and masked pixels."""
        if frame_name not in self._paths:
            raise VideoLifterError(
                f"{self._directory} has no depth map for {frame_name}, and any frame may become a "
                f"keyframe. Add {PurePosixPath(frame_name).with_suffix('.png')} or .npy.",
                "pairing_failed",
            )
        input_size = frame_size if self._crop is None else self._crop[0]
        values = convert_depth_to_float(read_depth_map(self._paths[frame_name], input_size))
        if self._masks is not None:
            is_masked = (self._masks.read_keep_mask(frame_name) == 0).astype(np.float32)
            coverage = cv2.resize(is_masked, values.shape[::-1], interpolation=cv2.INTER_AREA)
            values[coverage > 0] = np.nan
        if self._crop is None:
            return values
        left, top, width, height = self._crop[1]
        corners = np.divide([(left, top), (left + width, top + height)], input_size)
        (x0, y0), (x1, y1) = (corners * values.shape[::-1]).round().astype(int)
        return values[y0:y1, x0:x1]

    def estimate(self, window: Window) -> DepthMap:
        keyframe = window.cameras[0]
        pinhole = keyframe.intrinsics
        values = self._read_map(keyframe.name, (window.lens.width, window.lens.height))
        values = _undistort_map(values, window.lens, pinhole)
        anchors = window.anchors.double().cpu().numpy()
        unit_pixels = anchors[:, :2] / (pinhole.width, pinhole.height)
        columns, rows = (unit_pixels.clip(0, 1 - 1e-9) * values.shape[::-1]).astype(int).T
        inverse_depth, is_valid, error = _fit_map(values, values[rows, columns], anchors[:, 2])
        confidence = torch.full(values.shape, 1 / (1 + (error / _HALF_CONFIDENCE_ERROR) ** 2))
        return complete_depth_map(
            torch.from_numpy(inverse_depth).float(),
            confidence,
            torch.from_numpy(is_valid),
            window.images.device,
        )


def _undistort_map(values: np.ndarray, intrinsics: Intrinsics, pinhole: Intrinsics) -> np.ndarray:
    """Resample by nearest neighbour, which blends no hole or background into a foreground."""
    downscale = max(1.0, intrinsics.width / values.shape[1])
    target_intrinsics = pinhole.resized(
        round(pinhole.width / downscale), round(pinhole.height / downscale)
    )
    pixels = UndistortionMap(
        intrinsics.resized(*values.shape[::-1]), target_intrinsics
    ).source_pixels
    indices = pixels.clip(0, np.subtract(values.shape[::-1], 1)).astype(int)
    return values[indices[..., 1], indices[..., 0]]


def _fit_map(
    values: np.ndarray, anchor_values: np.ndarray, depths: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return inverse depths, their validity mask, and their relative error at the anchors."""
    is_measured = np.isfinite(anchor_values) & (anchor_values != 0)
    if is_measured.sum() < 3:
        # Without measurements, the tracked points' median depth is the best estimate.
        return np.full(values.shape, 1 / np.median(depths)), np.ones(values.shape, bool), np.inf
    samples, depths = anchor_values[is_measured].astype(np.float64), depths[is_measured]
    # Each model is a slope, an offset, and the exponent that converts its output to depth.
    models = [
        (float(np.median(depths / samples)), 0.0, 1),
        (*_fit_line(samples, depths), 1),
        (*_fit_line(samples, 1 / depths), -1),
    ]
    errors = np.array([
        np.quantile(np.abs((slope * samples + offset) / depths**exponent - 1), 0.7)
        if slope > 0 else np.inf
        for slope, offset, exponent in models
    ])  # fmt: skip
    best_index = int(
        (errors * (1, _OFFSET_MODEL_PENALTY, _OFFSET_MODEL_PENALTY) + (0, 1e-3, 1e-3)).argmin()
    )
    slope, offset, exponent = models[best_index]
    fitted_values, median_depth = slope * values + offset, float(np.median(depths))
    if exponent < 0:  # a disparity of zero is the sky, not a hole
        is_valid, inverse_depth = np.isfinite(fitted_values), fitted_values
    else:
        is_valid = (fitted_values > 0) & (values != 0)
        inverse_depth = 1 / np.where(is_valid, fitted_values, 1)
    inverse_depth_limits = 1 / (_MAX_DEPTH_RATIO * median_depth), _MAX_DEPTH_RATIO / median_depth
    return inverse_depth.clip(*inverse_depth_limits), is_valid, float(errors[best_index])


def _fit_line(x: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """Return the slope and offset that minimise the absolute relative error, by IRLS."""
    design_matrix = np.column_stack([x, np.ones_like(x)]) / y[:, None]
    weights = np.ones_like(x)
    for _ in range(12):
        coefficients = np.linalg.lstsq(design_matrix * weights[:, None], weights)[0]
        weights = (np.abs(design_matrix @ coefficients - 1) + 1e-3) ** -0.5
    return float(coefficients[0]), float(coefficients[1])
