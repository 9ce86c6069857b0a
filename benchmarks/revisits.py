"""Measures whether a loop is closed, with no reference and none of the tracker's own matches.

Points are triangulated from two frames of one visit and projected into a frame of another visit.
An open loop or a doubled surface puts them many pixels from their observations in that frame.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import cv2
import numpy as np

from videolifter.geometry import Camera
from videolifter.scene.reconstruction import SparseReconstruction

SAMPLED_FRAME_COUNT, MAX_FEATURES = 40, 1200
MIN_SEPARATION = 0.3  # as a fraction of the sequence
MIN_MATCHES, MIN_POINTS = 40, 12
MIN_BASELINE, MIN_PARALLAX = 0.08, np.radians(2)


def compute_revisit_errors(
    reconstruction: SparseReconstruction, image_paths: Sequence[Path]
) -> list[float]:
    """Return the median error in pixels of each pair of similar, temporally distant frames."""
    cameras = reconstruction.cameras

    @cache
    def detect_features(frame: int) -> tuple[np.ndarray, np.ndarray | None]:
        image = cv2.imread(str(image_paths[cameras[frame].index]), cv2.IMREAD_GRAYSCALE)
        sift = cv2.SIFT.create(MAX_FEATURES, contrastThreshold=0.015, enable_precise_upscale=True)
        keypoints, descriptors = sift.detectAndCompute(image, None)
        return np.reshape([keypoint.pt for keypoint in keypoints], (-1, 2)) + 0.5, descriptors

    @cache
    def match_frames(frame_a: int, frame_b: int) -> dict[int, int]:
        return match_descriptors(*detect_features(frame_a), *detect_features(frame_b))

    sampled_frames = np.unique(
        np.linspace(0, len(cameras) - 1, SAMPLED_FRAME_COUNT).astype(int)
    ).tolist()
    errors = []
    for frame_a in sampled_frames:
        later_frames = [
            frame_b
            for frame_b in sampled_frames
            if frame_b - frame_a > MIN_SEPARATION * len(cameras)
        ]
        frame_b = max(
            later_frames, key=lambda frame_b: len(match_frames(frame_a, frame_b)), default=None
        )
        if (
            frame_b is None
            or len(match_frames(frame_a, frame_b)) < MIN_MATCHES
            or (neighbour := find_stereo_frame(reconstruction, frame_a)) is None
        ):
            continue
        triplets = [
            (keypoint_a, neighbour_keypoint, match_frames(frame_a, frame_b)[keypoint_a])
            for keypoint_a, neighbour_keypoint in match_frames(frame_a, neighbour).items()
            if keypoint_a in match_frames(frame_a, frame_b)
        ]
        if len(triplets) < MIN_POINTS:
            continue
        pixels_a, neighbour_pixels, revisit_pixels = (
            detect_features(frame)[0][rows]
            for frame, rows in zip((frame_a, neighbour, frame_b), np.array(triplets).T, strict=True)
        )
        points, has_parallax = triangulate_points(
            cameras[frame_a], pixels_a, cameras[neighbour], neighbour_pixels
        )
        if has_parallax.sum() >= MIN_POINTS:
            residuals = (
                cameras[frame_b].project(points[has_parallax])[0] - revisit_pixels[has_parallax]
            )
            errors.append(float(np.median(np.linalg.norm(residuals, axis=1))))
    return errors


def match_descriptors(
    pixels_a: np.ndarray,
    descriptors_a: np.ndarray | None,
    pixels_b: np.ndarray,
    descriptors_b: np.ndarray | None,
) -> dict[int, int]:
    """Return the matches that pass the ratio test and fit one epipolar geometry."""
    if descriptors_a is None or descriptors_b is None or len(descriptors_b) < 2:
        return {}
    distances = (
        np.square(descriptors_a).sum(1)[:, None]
        + np.square(descriptors_b).sum(1)
        - 2 * descriptors_a @ descriptors_b.T
    )
    rows, nearest_indices = np.arange(len(descriptors_a)), distances.argmin(1)
    nearest_distances = distances[rows, nearest_indices]
    distances[rows, nearest_indices] = np.inf
    rows = rows[nearest_distances < 0.75**2 * distances.min(1)]
    if len(set(nearest_indices[rows])) < MIN_POINTS:
        return {}
    _, inlier_mask = cv2.findFundamentalMat(
        pixels_a[rows], pixels_b[nearest_indices[rows]], cv2.USAC_DEFAULT, 1.5
    )
    return (
        {}
        if inlier_mask is None
        else {row: nearest_indices[row] for row in rows[inlier_mask.ravel() > 0]}
    )


def find_stereo_frame(reconstruction: SparseReconstruction, frame_row: int) -> int | None:
    """Return the temporally closest frame with enough baseline for triangulation."""
    centre, radius = reconstruction.cameras[frame_row].centre, len(reconstruction.cameras) // 10
    depth = np.median(
        np.linalg.norm(
            reconstruction.points[reconstruction.observations[frame_row].point_ids] - centre, axis=1
        )
    )
    nearby_frames = range(
        max(0, frame_row - radius), min(len(reconstruction.cameras), frame_row + radius)
    )
    candidates = [
        candidate
        for candidate in nearby_frames
        if np.linalg.norm(reconstruction.cameras[candidate].centre - centre) > MIN_BASELINE * depth
    ]
    return min(candidates, key=lambda candidate: abs(candidate - frame_row), default=None)


def triangulate_points(
    camera_a: Camera, pixels_a: np.ndarray, camera_b: Camera, pixels_b: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return world points, and a mask of those with enough parallax."""
    rays = (
        camera.intrinsics.compute_rays(pixels)[:, :2].T
        for camera, pixels in ((camera_a, pixels_a), (camera_b, pixels_b))
    )
    points = cv2.triangulatePoints(
        *(camera.cam_from_world.as_matrix()[:3] for camera in (camera_a, camera_b)), *rays
    )
    points = (points[:3] / points[3]).T
    directions_a, directions_b = points - camera_a.centre, points - camera_b.centre
    sines = np.linalg.norm(np.cross(directions_a, directions_b), axis=1)
    return points, np.arctan2(sines, (directions_a * directions_b).sum(1)) > MIN_PARALLAX
