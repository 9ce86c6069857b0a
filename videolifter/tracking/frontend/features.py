"""SIFT features, which match frames where optical flow fails: across jumps, blur and loops."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import compress

import cv2
import numpy as np

from videolifter.tracking.estimators.robust_pose import estimate_fundamental_matrix
from videolifter.tracking.frontend.clearance import get_clearance
from videolifter.tracking.frontend.overlays import detect_overlay_points

# OpenCV upsamples the image by 2. A smaller image with less blur matches as well and costs less.
_MAX_IMAGE_AREA, _BLUR_SIGMA = 120_000, 1.35
_MAX_FEATURE_COUNT = 1200
_MIN_CLEARANCE, _CLEARANCE_PER_DIAMETER = 3, 1.5
_MAX_DISTANCE_RATIO = 0.85
_MAX_EPIPOLAR_ERROR_PIXELS = 2.0
MIN_MATCH_COUNT = 15

Matches = dict[tuple[int, int], np.ndarray]
"""Maps a pair of keyframe ids, the earlier first, to (M, 2) pairs of keypoint indices."""


@dataclass(frozen=True, eq=False)
class Features:
    """K keypoints with D descriptors: one for each dominant orientation of a keypoint."""

    pixels: np.ndarray
    """(K, 2) keypoints, with the first pixel's centre at (0.5, 0.5)."""
    weights: np.ndarray
    """(K,) localisation precision, relative to that of a tracked corner."""
    keypoint_indices: np.ndarray
    """(D,) the keypoint of each descriptor."""
    descriptors: np.ndarray
    """(D, 128) uint8 RootSIFT, in descending order of response."""

    @classmethod
    def detect_sift(
        cls,
        image: np.ndarray,
        clearance: np.ndarray | None = None,
        max_area: float = _MAX_IMAGE_AREA,
        max_count: int = _MAX_FEATURE_COUNT,
    ) -> Features:
        """Detect up to `max_count` features in the uint8 `image`, reduced to `max_area` pixels.

        Keypoints whose neighbourhood exceeds `clearance` are dropped, if `clearance` is non-empty.
        """
        image_size = np.array(image.shape[::-1])
        reduced_size = (image_size * min(1.0, np.sqrt(max_area / image.size))).round().astype(int)
        image = cv2.resize(image, reduced_size.tolist(), interpolation=cv2.INTER_AREA)
        sift = cv2.SIFT.create(
            max_count, contrastThreshold=0.02, sigma=_BLUR_SIGMA, enable_precise_upscale=True
        )
        keypoints, descriptors = sift.detectAndCompute(image, None)
        scale = image_size / reduced_size
        if keypoints and clearance is not None and clearance.size:
            positions = (np.array([keypoint.pt for keypoint in keypoints]) + 0.5) * scale - 0.5
            radii = (
                _CLEARANCE_PER_DIAMETER
                * scale[0]
                * np.array([keypoint.size for keypoint in keypoints])
            )
            is_clear = get_clearance(clearance, positions) > _MIN_CLEARANCE + radii
            keypoints, descriptors = list(compress(keypoints, is_clear)), descriptors[is_clear]
        if not keypoints:
            return cls(np.zeros((0, 2)), np.zeros(0), np.zeros(0, int), np.zeros((0, 128), "u1"))
        keypoint_table = np.array(
            [
                (*keypoint.pt, keypoint.size, keypoint.angle, -keypoint.response)
                for keypoint in keypoints
            ]
        )
        order = np.lexsort(keypoint_table.T)
        keypoint_table, descriptors = keypoint_table[order], descriptors[order]
        _, unique_rows, keypoint_indices = np.unique(
            keypoint_table[:, :2] @ [1, 1j], return_index=True, return_inverse=True
        )
        root_sift = np.sqrt(descriptors / (descriptors.sum(1, keepdims=True) + 1e-6))
        return cls(
            (keypoint_table[unique_rows, :2] + 0.5) * scale,
            1 / (scale[0] * np.hypot(1.2, keypoint_table[unique_rows, 2] / 4)),
            keypoint_indices,
            np.minimum(root_sift * 512 + 0.5, 255).astype(np.uint8),
        )


def dequantise_descriptors(descriptors: np.ndarray) -> np.ndarray:
    """Return uint8 `descriptors` as float32 unit vectors."""
    return descriptors.astype(np.float32) / 512


def match_features(first_features: Features, second_features: Features) -> np.ndarray:
    """Return (M, 2) keypoint indices of mutual nearest neighbours that pass the ratio test.

    Matches are sorted by ascending distance ratio, and each keypoint occurs at most once.
    """
    if min(len(first_features.keypoint_indices), len(second_features.keypoint_indices)) < 2:
        return np.zeros((0, 2), int)
    similarity = (
        dequantise_descriptors(first_features.descriptors)
        @ dequantise_descriptors(second_features.descriptors).T
    )
    rows, nearest_indices = np.arange(len(similarity)), similarity.argmax(1)
    max_similarity = similarity[rows, nearest_indices]
    is_mutual = max_similarity >= similarity.max(0)[nearest_indices]
    similarity[rows, nearest_indices] = -1
    squared_ratios = np.maximum(1 - max_similarity, 1e-3) / np.maximum(1 - similarity.max(1), 1e-3)
    selected_rows = np.flatnonzero(is_mutual & (squared_ratios < _MAX_DISTANCE_RATIO**2))
    selected_rows = selected_rows[np.argsort(squared_ratios[selected_rows], kind="stable")]
    matches = np.stack(
        [
            first_features.keypoint_indices[selected_rows],
            second_features.keypoint_indices[nearest_indices[selected_rows]],
        ],
        1,
    )
    for column in (0, 1):
        matches = matches[np.sort(np.unique(matches[:, column], return_index=True)[1])]
    return matches


def match_and_verify_features(first_features: Features, second_features: Features) -> np.ndarray:
    """Return the inlier matches of one fundamental matrix; none if below `MIN_MATCH_COUNT`."""
    matches = match_features(first_features, second_features)
    displacements = second_features.pixels[matches[:, 1]] - first_features.pixels[matches[:, 0]]
    is_overlay = detect_overlay_points(
        displacements, _MAX_EPIPOLAR_ERROR_PIXELS, len(first_features.pixels)
    )
    matches = matches[~is_overlay]
    if len(matches) >= MIN_MATCH_COUNT:
        _, inlier_mask = estimate_fundamental_matrix(
            first_features.pixels[matches[:, 0]],
            second_features.pixels[matches[:, 1]],
            _MAX_EPIPOLAR_ERROR_PIXELS,
            is_sorted=True,
        )
        if inlier_mask.sum() >= MIN_MATCH_COUNT:
            return matches[inlier_mask]
    return matches[:0]
