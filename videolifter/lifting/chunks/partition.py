"""Partitions a long camera path into chunks that each cover about the area of a short video."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice, pairwise

import numpy as np

from videolifter.errors import VideoLifterError
from videolifter.lifting.view_overlap import MAX_POINTS, transform_to_cameras
from videolifter.scene.frame_selection import select_frames
from videolifter.scene.reconstruction import SparseReconstruction

MIN_POINTS_PER_VIEW = 10
MAX_ORIGIN_DISTANCE = 3000
"""In viewing distances. Beyond it, the resolution of float32 is coarser than a pixel."""
COVERAGE_KEYFRAMES_PER_CHUNK = 8
"""A chunk's area, in coverage keyframes: frames whose points are mostly new."""
_MAX_SINGLE_CHUNK_FACTOR, _MAX_LAST_CHUNK_FACTOR = 2.2, 1.5
"""The factors by which a chunk may be oversized, to avoid partitioning or a short last chunk."""
_MAX_DISTANCE_RATIO = 2.0


@dataclass(frozen=True, eq=False)
class Chunk:
    frames: range
    """Its frame indices. The chunks' ranges are contiguous."""
    points: dict[int, np.ndarray]
    """The points that each training frame observes, by its row in the reconstruction."""
    coverage_keyframe_count: int
    """Its number of coverage keyframes."""


def partition_into_chunks(
    reconstruction: SparseReconstruction, max_views: int, max_chunks: float
) -> list[Chunk]:
    """Return at most `max_chunks` chunks. An area that is revisited within a chunk counts once."""
    chunk_size, max_chunks = COVERAGE_KEYFRAMES_PER_CHUNK, max(1, max_chunks)
    while len(chunk_sizes := _find_chunk_starts(reconstruction, chunk_size)) > max_chunks:
        chunk_size = int(chunk_size * max(1.2, len(chunk_sizes) / max_chunks))
    cameras, chunks = reconstruction.cameras, []
    row_bounds = [*chunk_sizes, len(cameras)]
    frame_bounds = [0, *(cameras[row].index for row in row_bounds[1:-1]), cameras[-1].index + 1]
    for (start_row, stop_row), frames in zip(
        pairwise(row_bounds), pairwise(frame_bounds), strict=True
    ):
        subset = replace(
            reconstruction,
            cameras=cameras[start_row:stop_row],
            observations=reconstruction.observations[start_row:stop_row],
            sharpness=reconstruction.sharpness[start_row:stop_row],
        )
        training_rows = [start_row + row for row in select_frames(subset, max_views)]
        points = _collect_points(reconstruction, training_rows)
        chunks.append(Chunk(range(*frames), points, chunk_sizes[start_row]))
    return chunks


def _find_chunk_starts(reconstruction: SparseReconstruction, chunk_size: int) -> dict[int, int]:
    """Return each chunk's number of coverage keyframes, by its first row."""
    sizes_by_start_row: dict[int, int] = {}
    start_row, max_size = 0, int(_MAX_SINGLE_CHUNK_FACTOR * chunk_size)
    while True:
        keyframes = list(islice(_find_coverage_keyframes(reconstruction, start_row), max_size + 1))
        if len(keyframes) <= max_size:
            return sizes_by_start_row | {start_row: max(1, len(keyframes))}
        sizes_by_start_row[start_row] = chunk_size
        start_row, max_size = keyframes[chunk_size], int(_MAX_LAST_CHUNK_FACTOR * chunk_size)


def _find_coverage_keyframes(reconstruction: SparseReconstruction, start_row: int) -> Iterator[int]:
    """Yield the rows whose points are mostly not in an earlier keyframe at a similar distance."""
    cameras = reconstruction.cameras
    intrinsics, keyframe_poses = cameras[0].intrinsics.compute_pinhole_cover(), np.zeros((0, 3, 4))
    for row in range(start_row, len(cameras)):
        camera, point_ids = cameras[row], reconstruction.observations[row].point_ids
        if len(point_ids) >= MIN_POINTS_PER_VIEW:
            points = reconstruction.points[point_ids[:: len(point_ids) // MAX_POINTS + 1]]
            camera_points, in_frustum = transform_to_cameras(points, intrinsics, keyframe_poses)
            max_distances = _MAX_DISTANCE_RATIO * np.linalg.norm(points - camera.centre, axis=1)
            is_covered = in_frustum & (np.linalg.norm(camera_points, axis=-1) < max_distances)
            if is_covered.any(0).mean() <= 0.5:
                pose = camera.cam_from_world.as_matrix()[:3]
                keyframe_poses = np.append(keyframe_poses, [pose], 0)
                yield row


def _collect_points(reconstruction: SparseReconstruction, rows: list[int]) -> dict[int, np.ndarray]:
    """Return the points of those `rows` that have `MIN_POINTS_PER_VIEW`."""
    points_by_row = {}
    for row in rows:
        camera = reconstruction.cameras[row]
        points = reconstruction.points[reconstruction.observations[row].point_ids]
        if len(points) < MIN_POINTS_PER_VIEW:  # an imported or interpolated pose may have no tracks
            pixels, depths = camera.project(reconstruction.points)
            size = camera.intrinsics.width, camera.intrinsics.height
            points = reconstruction.points[((pixels > 0) & (pixels < size)).all(1) & (depths > 0)]
        if len(points) < MIN_POINTS_PER_VIEW:
            continue
        viewing_distance = np.median(np.linalg.norm(points - camera.centre, axis=1))
        if np.linalg.norm(camera.centre) > MAX_ORIGIN_DISTANCE * viewing_distance:
            raise VideoLifterError(
                "The poses are too far from their origin for a splat file's float32 precision "
                f"({camera.name} is over {MAX_ORIGIN_DISTANCE} viewing distances from it), as map "
                "coordinates are. "
                "Move the origin into the scene, or omit poses.",
                "invalid_poses",
            )
        points_by_row[row] = points
    if len(points_by_row) < 2:
        raise VideoLifterError(
            f"Too few points were tracked: training needs 2 frames with {MIN_POINTS_PER_VIEW} "
            f"points each, and has {len(points_by_row)}. Capture a scene with more texture.",
            "too_little_texture",
        )
    return points_by_row
