"""Tracks uniformly distributed points over segments of a fraction of a second.

The tracker's corners are unsuitable: they cluster in textured regions, and it rejects points that
are static while the others move, which motion analysis needs.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from videolifter.capture import Frame
from videolifter.tracking.frontend.features import Features, match_and_verify_features
from videolifter.tracking.frontend.optical_flow import PyramidalFlow, verify_flow
from videolifter.tracking.frontend.patches import PATCH_RADIUS, Patches, create_translation_warps
from videolifter.tracking.frontend.preprocessing import PreprocessedImage

MIN_POINTS = 12

_MIN_LONGER_SIDE, _MIN_SIDE = 256, 32
GRID_CELL_COUNT = 700
_MAX_STEPS = 12
_MIN_SURVIVAL_RATE = 0.55
_MIN_FIRST_SURVIVAL_RATE = 0.3
_MIN_CORNER_RESPONSE = 4e-4
_MAX_UNCERTAINTY = 2.5
_MAX_ROUND_TRIP_PIXELS = 1.5
_WINDOW_SIZE = 12


@dataclass(frozen=True, eq=False)
class PointTracks:
    frames: list[Frame]
    points: np.ndarray
    """(F, N, 2) from the image centre, as fractions of the longer side. NaN once lost."""
    coverage: float
    """The fraction of the first frame that has trackable texture."""

    @property
    def is_tracked(self) -> bool:
        """False across a shot boundary, or for frames without texture."""
        return bool(self.points.size)

    @property
    def size(self) -> np.ndarray:
        return np.array(self.frames[0].pixels.shape[1::-1])


def track_segments(frames: Iterable[Frame]) -> Iterator[PointTracks]:
    """Yield segments of `frames`, each of which begins with the previous one's last frame."""
    segment = None
    for frame in frames:
        image = _prepare_image(frame)
        if segment is None:
            segment = _Segment(frame, image)
        elif not segment.add_frame(frame, image):
            yield segment.build_tracks()
            segment = _Segment(segment.frames[-1], segment.image)
            segment.add_frame(frame, image)
    if segment and len(segment.frames) > 1:
        yield segment.build_tracks()


class _Segment:
    def __init__(self, frame: Frame, image: PreprocessedImage) -> None:
        self.frames, self.image, self._has_ended = [frame], image, False
        corners, self._coverage = _detect_grid_corners(image.normalised)
        warps = create_translation_warps(corners)
        patches = Patches.from_image(image.blurred, warps)
        is_corner = patches.are_corners()
        self._warps, self._patches = warps[is_corner], patches[is_corner]
        self._points = [corners[is_corner]]

    def add_frame(self, frame: Frame, image: PreprocessedImage) -> bool:
        """Append `frame`, or return False if the segment has ended. Its second is always added."""
        if self._has_ended:
            return False
        warps = self._track_patches(image)
        points = warps[..., 2]
        tracked_count = np.isfinite(points[:, 0]).sum()
        survival_rate = tracked_count / max(len(points), 1) if tracked_count >= MIN_POINTS else 0
        if len(self.frames) > 1 and survival_rate < _MIN_SURVIVAL_RATE:
            return False
        static_count = (np.linalg.norm(points - self._points[0], axis=1) < 0.5).sum()
        is_static = static_count >= max(MIN_POINTS, tracked_count / 2)
        if survival_rate < _MIN_FIRST_SURVIVAL_RATE and not is_static:
            source_points, target_points = _match_wide_baseline(
                self.image.normalised, image.normalised
            )
            if len(source_points) > tracked_count:
                self._points, points = [source_points], target_points
        self._has_ended = bool(survival_rate < _MIN_SURVIVAL_RATE) or len(self.frames) == _MAX_STEPS
        self.frames.append(frame)
        self._points.append(points)
        self.image, self._warps = image, warps
        return True

    def build_tracks(self) -> PointTracks:
        points = np.array(self._points, np.float64)
        is_tracked = np.isfinite(points[1, :, 0])
        is_tracked &= is_tracked.sum() >= MIN_POINTS
        image_size = np.array(self.image.normalised.shape[::-1])
        centred_points = (points[:, is_tracked] + 0.5 - image_size / 2) / image_size.max()
        return PointTracks(self.frames, centred_points, self._coverage)

    def _track_patches(self, image: PreprocessedImage) -> np.ndarray:
        """Return each patch's warp in `image`, or NaN. Patch alignment verifies the flow."""
        warps = np.full_like(self._warps, np.nan)
        rows = np.flatnonzero(np.isfinite(self._warps[:, 0, 0]))
        # Coarse pyramid levels bias static points near fast motion, so the retry omits them.
        for max_level in (4, 0):
            if not len(rows):
                break
            predicted_warps, patches = self._warps[rows], self._patches[rows]
            start_positions = predicted_warps[..., 2].copy()
            flow = PyramidalFlow(_WINDOW_SIZE, max_level)
            predicted_warps[..., 2], _ = flow.track_points(
                self.image.normalised, image.normalised, start_positions
            )
            aligned_warps, _, is_valid = verify_flow(
                patches, image.blurred, predicted_warps, _MAX_UNCERTAINTY
            )
            end_positions = np.nan_to_num(aligned_warps[..., 2])
            round_trip_errors, _ = flow.measure_round_trip_errors(
                self.image.normalised, image.normalised, start_positions, end_positions
            )
            is_valid &= round_trip_errors < _MAX_ROUND_TRIP_PIXELS
            warps[rows[is_valid]], rows = aligned_warps[is_valid], rows[~is_valid]
        return warps


def _prepare_image(frame: Frame) -> PreprocessedImage:
    """Preprocess `frame`, upscaled if small so that a patch covers a small fraction of it."""
    image_size = np.array(frame.pixels.shape[1::-1])
    image_size = (image_size * max(1, _MIN_LONGER_SIDE / image_size.max())).round().clip(_MIN_SIDE)
    return PreprocessedImage.from_pixels(frame.pixels, (int(image_size[0]), int(image_size[1])))


def _detect_grid_corners(image: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the strongest corner of each cell of `image`, and the fraction of cells with one.

    With one point per cell, a fraction of the points is the same fraction of the area.
    """
    cell_size, margin = max(5, round(np.sqrt(image.size / GRID_CELL_COUNT))), PATCH_RADIUS + 1
    response = cv2.cornerMinEigenVal(cv2.GaussianBlur(image, (0, 0), 1), 5)
    response = response[margin:-margin, margin:-margin]
    row_count, column_count = np.array(response.shape) // cell_size
    blocks = response[: row_count * cell_size, : column_count * cell_size].reshape(
        row_count, cell_size, column_count, cell_size
    )
    cells = blocks.swapaxes(1, 2).reshape(row_count, column_count, cell_size * cell_size)
    row, column = np.nonzero(cells.max(2) > _MIN_CORNER_RESPONSE)
    y, x = np.divmod(cells[row, column].argmax(1), cell_size)
    corners = np.column_stack([column * cell_size + x, row * cell_size + y]) + margin
    return corners.astype(np.float32), len(corners) / max(1, row_count * column_count)


def _match_wide_baseline(
    source_image: np.ndarray, target_image: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return matched SIFT positions in both images, for a displacement too large for flow."""
    source_features, target_features = (
        Features.detect_sift(source_image),
        Features.detect_sift(target_image),
    )
    matches = match_and_verify_features(source_features, target_features)
    return source_features.pixels[matches[:, 0]] - 0.5, target_features.pixels[matches[:, 1]] - 0.5
