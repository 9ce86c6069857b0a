"""The scene and its ray tracer. Lighting is baked into the textures, so it is view-independent."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from videolifter.geometry import Camera, Intrinsics
from videolifter.synthetic import textures
from videolifter.synthetic.atlas import TextureAtlas
from videolifter.synthetic.solids import (
    FACE_AXES,
    Box,
    Ellipsoid,
    compute_face_coordinates,
    create_face_grid,
)


class _TexturedSolid(NamedTuple):
    solid: Box
    texture_generators: tuple[textures.TextureGenerator, ...]
    """One for each face."""
    texels_per_metre: float = 130.0


_WALLS = _TexturedSolid(
    Box((0, -2, 0), (4.5, 2, 4.5)),
    (
        textures.generate_bricks,
        textures.generate_mural,
        textures.generate_plaster,
        textures.generate_terrazzo,
        textures.generate_mural,
        textures.generate_bricks,
    ),
    85.0,
)
_OBJECTS = (
    _WALLS,
    _TexturedSolid(Box((0, -0.3, 0), (0.5, 0.3, 0.4), 25), (textures.generate_wood,) * 6),
    _TexturedSolid(Ellipsoid((0, -0.98, 0), (0.38, 0.38, 0.38)), (textures.generate_mural,) * 6),
    _TexturedSolid(
        Box((-1.15, -0.65, 0.55), (0.2, 0.65, 0.2), -20), (textures.generate_bricks,) * 6
    ),
    _TexturedSolid(
        Ellipsoid((-1.15, -1.48, 0.55), (0.18, 0.18, 0.18)), (textures.generate_wood,) * 6
    ),
    _TexturedSolid(Box((1.15, -0.25, 0.5), (0.3, 0.25, 0.3), 50), (textures.generate_mural,) * 6),
    _TexturedSolid(
        Box((1.15, -0.66, 0.5), (0.16, 0.16, 0.16), 15), (textures.generate_bricks,) * 6
    ),
    _TexturedSolid(
        Ellipsoid((0.8, -0.22, -0.8), (0.22, 0.22, 0.22)), (textures.generate_bricks,) * 6
    ),
    _TexturedSolid(
        Box((-0.8, -0.16, -0.8), (0.2, 0.16, 0.16), -35), (textures.generate_mural,) * 6
    ),
    _TexturedSolid(
        Ellipsoid((0.1, -0.42, 1.35), (0.27, 0.42, 0.27)), (textures.generate_terrazzo,) * 6
    ),
)
_LIGHT_POSITION, _LIGHT_RADIUS, _LIGHT_SAMPLE_COUNT = np.array([1.8, -3.4, -1.8]), 0.45, 12
_TEXELS_PER_LIGHT_SAMPLE = 6
_FOOTPRINT_SCALE = 0.6  # below 1, because mipmaps and bilinear sampling add blur
_EDGE_OFFSETS = (
    np.array([[1, -3], [-1, 3], [5, 1], [-3, -5], [-5, 5], [-7, -1], [3, 7], [7, -7]]) / 16
)
_RAY_BATCH_SIZE = 2**15  # keeps the temporaries in cache


class RoomView(NamedTuple):
    colour: np.ndarray
    """(H, W, 3) uint8."""
    depth: np.ndarray
    """(H, W) float32, along the camera's z axis, at each pixel's centre."""


class Room:
    """A closed room, 9 m square and 4 m high, with objects within 1.7 m of its centre.

    `seed` determines the textures. Cameras must be inside the room.
    """

    def __init__(self, seed: int = 0) -> None:
        self._atlas = _create_atlas(seed)

    def render(self, camera: Camera) -> RoomView:
        intrinsics = camera.intrinsics
        shape = intrinsics.height, intrinsics.width
        colour, depth, faces = self._trace_rays(camera, _get_pixel_rays(intrinsics))

        # Textures are filtered when sampled, so only the silhouettes need supersampling.
        faces, is_edge = faces.reshape(shape), np.zeros(shape, bool)
        for face_ids, edge_mask in ((faces, is_edge), (faces.T, is_edge.T)):
            is_boundary = face_ids[1:] != face_ids[:-1]
            edge_mask[1:] |= is_boundary
            edge_mask[:-1] |= is_boundary
        if is_edge.any():
            pixels = np.argwhere(is_edge)[:, None, ::-1] + 0.5 + _EDGE_OFFSETS
            samples = self._trace_rays(camera, _convert_to_planar(intrinsics.compute_rays(pixels)))[
                0
            ]
            colour[is_edge.ravel()] = samples.reshape(len(pixels), -1, 3).mean(1)
        colour = np.rint(colour).astype(np.uint8, order="C")
        return RoomView(colour.reshape(*shape, 3), depth.reshape(shape))

    def _trace_rays(self, camera: Camera, rays: np.ndarray) -> list[np.ndarray]:
        """Return the colour, depth and face that each ray in the camera's frame intersects."""
        origin = camera.centre.astype(np.float32)[:, None]
        rays = camera.cam_from_world.rotation.T.astype(np.float32) @ rays
        batches = [
            self._shade_rays(origin, rays[:, start : start + _RAY_BATCH_SIZE], camera.intrinsics.fx)
            for start in range(0, rays.shape[1], _RAY_BATCH_SIZE)
        ]
        return [np.concatenate(batch) for batch in zip(*batches, strict=True)]

    def _shade_rays(
        self, origin: np.ndarray, rays: np.ndarray, focal: float
    ) -> tuple[np.ndarray, ...]:
        depth, object_indices = _find_first_hits(origin, rays)
        local_points, footprint = np.empty_like(rays), np.empty_like(depth)
        for object_index, (solid, _, texels_per_metre) in enumerate(_OBJECTS):
            ray_indices = np.flatnonzero(object_indices == object_index)
            object_rays, object_depth = rays.take(ray_indices, 1), depth.take(ray_indices)
            local_points[:, ray_indices] = points = solid.transform_to_local(
                origin + object_rays * object_depth
            )
            incidence_cosines = np.abs((solid.compute_normals(points) * object_rays).sum(0)) + 1e-3
            footprint[ray_indices] = (
                object_depth
                * (_FOOTPRINT_SCALE * texels_per_metre / focal)
                / np.sqrt(incidence_cosines)
            )
        face, u, v = compute_face_coordinates(local_points)
        face += 6 * object_indices
        return self._atlas.sample_trilinear(face, u, v, footprint), depth, face


def _convert_to_planar(vectors: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(vectors.reshape(-1, 3).T, np.float32)


@lru_cache(maxsize=4)
def _get_pixel_rays(intrinsics: Intrinsics) -> np.ndarray:
    return _convert_to_planar(intrinsics.compute_rays(intrinsics.compute_pixel_centres()))


def _find_first_hits(origin: np.ndarray, rays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each ray's first intersection, in multiples of the ray, and the object's index."""
    nearest_distances, object_indices = (
        _WALLS.solid.intersect_rays(origin, rays),
        np.zeros(rays.shape[1], np.intp),
    )
    squared_lengths = np.square(rays).sum(0)
    for object_index, (solid, _, _) in enumerate(_OBJECTS[1:], 1):
        # Only rays that intersect the solid's bounding sphere are tested.
        centre_offset = np.array(solid.centre, np.float32) - origin[:, 0]
        squared_tangent_length = float(
            centre_offset @ centre_offset - np.square(solid.half_size).sum()
        )
        candidate_indices = np.flatnonzero(
            np.square(centre_offset @ rays) >= squared_tangent_length * squared_lengths
        )
        distances = solid.intersect_rays(origin, rays.take(candidate_indices, 1))
        is_nearer = distances < nearest_distances.take(candidate_indices)
        (
            nearest_distances[candidate_indices[is_nearer]],
            object_indices[candidate_indices[is_nearer]],
        ) = (
            distances[is_nearer],
            object_index,
        )
    return nearest_distances, object_indices


def _compute_lighting(points: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Return ambient light plus that of a disc area light, which casts soft shadows."""
    sample_indices = np.arange(_LIGHT_SAMPLE_COUNT) + 0.5
    disc_offsets = (
        _LIGHT_RADIUS
        * np.sqrt(sample_indices / _LIGHT_SAMPLE_COUNT)
        * np.exp(2.39996j * sample_indices)
    )
    direct_light = np.zeros(points.shape[1], np.float32)
    for offset in disc_offsets:
        light_position = (_LIGHT_POSITION + np.array([offset.real, 0, offset.imag])).astype(
            np.float32
        )[:, None]
        rays = points - light_position
        cosines = np.maximum(-(rays * normals).sum(0) / np.linalg.norm(rays, axis=0), 0)
        direct_light += cosines * (_find_first_hits(light_position, rays)[0] > 0.999)
    ambient_light = 0.33 + 0.06 * normals[0] - 0.05 * normals[1]
    return (ambient_light + 0.75 * direct_light / _LIGHT_SAMPLE_COUNT) ** (1 / 2.2)


@lru_cache(maxsize=2)
def _create_atlas(seed: int) -> TextureAtlas:
    rng = np.random.default_rng(seed)
    albedos, grid_shapes, surfaces = [], [], []
    for solid, texture_generators, texels_per_metre in _OBJECTS:
        for face, generate_texture in enumerate(texture_generators):
            extent = 2 * np.array(solid.half_size)[FACE_AXES[face // 2]]
            column_count, row_count = (extent * texels_per_metre).astype(int).tolist()
            albedos.append(generate_texture(rng, row_count, column_count))
            grid_shapes.append(
                (row_count // _TEXELS_PER_LIGHT_SAMPLE, column_count // _TEXELS_PER_LIGHT_SAMPLE)
            )
            points, normals = solid.map_to_surface(create_face_grid(face, *grid_shapes[-1]))
            surfaces.append((points, -normals if solid is _WALLS.solid else normals))
    light = _compute_lighting(*np.concatenate(surfaces, axis=2))
    light_maps = np.split(light, np.cumsum(np.prod(grid_shapes, 1))[:-1])
    return TextureAtlas(
        [
            albedo * textures.resample_image(light.reshape(grid_shape), *albedo.shape[1:])
            for albedo, light, grid_shape in zip(albedos, light_maps, grid_shapes, strict=True)
        ]
    )
