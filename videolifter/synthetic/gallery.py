"""An unbounded gallery that winds along z, and a camera path through it.

It is a sequence of segments, each generated from its index when it becomes visible. So all
locations are distinguishable, all frame ranges are equally difficult, and a frame's cost does not
depend on the path's length.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from videolifter.geometry import Camera, Intrinsics, Rigid
from videolifter.synthetic import textures
from videolifter.synthetic.panels import Panel, render_panels
from videolifter.synthetic.paths import create_cameras, look_at

_SEGMENT_LENGTH, _HEIGHT, _HALF_WIDTH = 2.0, 3.2, 2.3
_AMPLITUDE, _WAVELENGTH = 3.3, 30.0  # above _HALF_WIDTH, so that walls bound every view
_SEGMENTS_BEHIND, _SEGMENTS_AHEAD = 3, 16
_TEXELS_PER_METRE = 80
_Z_STEP = _WAVELENGTH / 500  # along z in a frame; the path length is 2 m per 30 frames
_YAW_OFFSET = np.radians(32)
_LIGHT_DIRECTION = np.array([0.08, -0.1, -0.05])
_TEXTURE_GENERATORS = (
    textures.generate_mural,
    textures.generate_wood,
    textures.generate_terrazzo,
    textures.generate_bricks,
    textures.generate_mural,
)


class _Segment(NamedTuple):
    boundary_panels: list[Panel]
    blocks: list[list[Panel]]
    """One on either side of the path, so that neither occludes the other."""


class Gallery:
    """About 4.6 m wide and 3.2 m high, with pillars and crates along its uneven walls.

    `seed` determines their shapes and textures. Cameras must be near the `walk`, facing along it.
    """

    def __init__(self, seed: int = 0) -> None:
        self._seed = seed

    def render(self, camera: Camera) -> np.ndarray:
        """Return the (H, W, 3) uint8 image of `camera`."""
        x, _, z = camera.centre
        current_segment = int(z // _SEGMENT_LENGTH)
        panels = []
        # Planes separate the segments, so this order is exactly back to front.
        for segment_index in (
            *range(current_segment + _SEGMENTS_AHEAD, current_segment, -1),
            *range(current_segment - _SEGMENTS_BEHIND, current_segment + 1),
        ):
            boundary_panels, blocks = _create_segment(self._seed, segment_index)
            panels += boundary_panels
            for block in (
                blocks
                if x > _compute_centre_x((segment_index + 0.5) * _SEGMENT_LENGTH)
                else blocks[::-1]
            ):
                panels += block
        return render_panels(panels, camera)


def walk(lens: Intrinsics, count: int) -> list[Camera]:
    """Return hand-held cameras that face ahead and right. `count` only truncates the path."""
    return create_cameras(lens, map(_compute_pose, range(count)))


def _compute_centre_x(z: float) -> float:
    return _AMPLITUDE * np.sin(2 * np.pi * z / _WAVELENGTH)


def _compute_pose(frame_index: int) -> Rigid:
    z = frame_index * _Z_STEP
    jitter = np.sin(
        frame_index * np.array([0.171, 0.342, 0.047, 0.131, 0.059, 0.233]) + np.arange(6)
    )
    eye = np.array([0.9 * _compute_centre_x(z) + 0.03 * jitter[0], -1.55 + 0.02 * jitter[1], z])
    heading = np.arctan((_compute_centre_x(z + 2) - _compute_centre_x(z - 1)) / 3)
    yaw = 0.7 * heading + _YAW_OFFSET + 0.06 * jitter[2] + 0.015 * jitter[3]
    pitch = 0.12 + 0.04 * jitter[4] + 0.008 * jitter[5]
    return look_at(eye, eye + np.array([np.sin(yaw), pitch, np.cos(yaw)]))


def _create_rng(seed: int, segment_index: int, stream_index: int) -> np.random.Generator:
    return np.random.default_rng([seed, segment_index % 2**32, stream_index])


def _compute_wall_bases(seed: int, segment_index: int) -> np.ndarray:
    """Return the (2, 3) base points of the left and the right wall at the start of a segment."""
    z = segment_index * _SEGMENT_LENGTH
    offsets = (_HALF_WIDTH + _create_rng(seed, segment_index, 0).uniform(-0.25, 0.25, 2)) * (-1, 1)
    return np.array([[_compute_centre_x(z) + offset, 0, z] for offset in offsets])


@lru_cache(maxsize=2 * (_SEGMENTS_BEHIND + _SEGMENTS_AHEAD))
def _create_segment(seed: int, segment_index: int) -> _Segment:
    rng = _create_rng(seed, segment_index, 1)
    (left, right), (next_left, next_right) = (
        _compute_wall_bases(seed, segment_index),
        _compute_wall_bases(seed, segment_index + 1),
    )
    # The floor and ceiling extend under the walls, which are rendered after them.
    corner = np.array([min(left[0], next_left[0]), 0, left[2]])
    top_edge = (max(right[0], next_right[0]) - corner[0], 0, 0)
    boundary_panels = [
        _create_panel(
            rng,
            textures.generate_terrazzo,
            top_edge,
            (0, 0, -_SEGMENT_LENGTH),
            corner + np.array([0, 0, _SEGMENT_LENGTH]),
        ),
        _create_panel(
            rng, textures.generate_wood, top_edge, (0, 0, _SEGMENT_LENGTH), corner - (0, _HEIGHT, 0)
        ),
        _create_vertical_panel(
            rng, _get_texture_generator(segment_index), left, next_left, _HEIGHT
        ),
        _create_vertical_panel(
            rng, _get_texture_generator(segment_index + 2), next_right, right, _HEIGHT
        ),
    ]
    blocks = [
        list(
            _create_block(
                rng, (base + next_base) / 2 + (inward_sign * rng.uniform(0.75, 0.95), 0, 0)
            )
        )
        for base, next_base, inward_sign in ((left, next_left, 1), (right, next_right, -1))
        if rng.random() < 0.75
    ]
    return _Segment(boundary_panels, blocks)


def _create_block(rng: np.random.Generator, base: np.ndarray) -> Iterator[Panel]:
    """Yield the panels of a crate or a pillar with a random yaw."""
    generate_texture, is_pillar = (
        _get_texture_generator(int(rng.integers(len(_TEXTURE_GENERATORS)))),
        rng.random() < 0.3,
    )
    height = _HEIGHT if is_pillar else rng.uniform(0.4, 1.3)
    yaw, half_sizes = rng.uniform(0, np.pi), rng.uniform(0.12, 0.2 if is_pillar else 0.36, 2)
    half_edge_x = half_sizes[0] * np.array([np.cos(yaw), 0, np.sin(yaw)])
    half_edge_z = half_sizes[1] * np.array([-np.sin(yaw), 0, np.cos(yaw)])
    corners = [
        base - half_edge_x - half_edge_z,
        base + half_edge_x - half_edge_z,
        base + half_edge_x + half_edge_z,
        base - half_edge_x + half_edge_z,
    ]
    for face_index in range(4):
        yield _create_vertical_panel(
            rng, generate_texture, corners[face_index - 1], corners[face_index], height
        )
    yield _create_panel(
        rng, generate_texture, 2 * half_edge_x, -2 * half_edge_z, corners[3] - (0, height, 0)
    )


def _get_texture_generator(index: int) -> textures.TextureGenerator:
    """Cycle through the generators, since a range with more wood by chance would be easier."""
    return _TEXTURE_GENERATORS[index % len(_TEXTURE_GENERATORS)]


def _create_vertical_panel(
    rng: np.random.Generator,
    generate_texture: textures.TextureGenerator,
    left: np.ndarray,
    right: np.ndarray,
    height: float,
) -> Panel:
    return _create_panel(rng, generate_texture, right - left, (0, height, 0), left - (0, height, 0))


def _create_panel(
    rng: np.random.Generator, generate_texture: textures.TextureGenerator, *basis_vectors: ArrayLike
) -> Panel:
    top_edge, left_edge, _ = vectors = np.array(basis_vectors, np.float64)
    row_count, column_count = (
        int(np.linalg.norm(edge) * _TEXELS_PER_METRE) for edge in (left_edge, top_edge)
    )
    normal = np.cross(left_edge, top_edge)
    shade = 0.85 + float(_LIGHT_DIRECTION @ normal / np.linalg.norm(normal))
    return Panel.from_colours(vectors.T, generate_texture(rng, row_count, column_count) * shade)
