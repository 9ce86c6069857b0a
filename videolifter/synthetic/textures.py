"""Procedural textures. None repeats, so that every location in the room is distinguishable."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

TextureGenerator = Callable[[np.random.Generator, int, int], np.ndarray]
"""Returns (3, rows, columns) float32 colours from 0 to 1."""

_PALETTE = np.array(
    [[38, 70, 83], [42, 157, 143], [233, 196, 106], [244, 162, 97], [221, 96, 70],
     [241, 234, 218], [69, 123, 157], [138, 177, 125], [120, 60, 82]], np.float32,
) / 255  # fmt: skip


def resample_image(image: np.ndarray, row_count: int, column_count: int) -> np.ndarray:
    """Resample the last two axes with a triangle filter."""

    def compute_weights(target_size: int, source_size: int) -> np.ndarray:
        offsets = (
            (np.arange(target_size)[:, None] + 0.5) * source_size / target_size
            - np.arange(source_size)
            - 0.5
        )
        weights = np.maximum(1 - np.abs(offsets) / max(1, source_size / target_size), 0)
        return (weights / weights.sum(1, keepdims=True)).astype(np.float32)

    return (
        compute_weights(row_count, image.shape[-2])
        @ image
        @ compute_weights(column_count, image.shape[-1]).T
    )


def _generate_noise(
    rng: np.random.Generator, row_count: int, column_count: int, feature_size: tuple[int, int]
) -> np.ndarray:
    """Return smooth noise of about unit amplitude, with a minimum (y, x) `feature_size`."""
    noise = np.zeros((1, 1), np.float32)
    for octave in (8, 4, 2, 1):
        shape = (
            row_count // (feature_size[0] * octave) + 2,
            column_count // (feature_size[1] * octave) + 2,
        )
        noise = resample_image(noise, *shape) + 0.6 * rng.standard_normal(shape, np.float32)
    return resample_image(noise, row_count, column_count)


def _sample_colours(rng: np.random.Generator, colour_count: int) -> np.ndarray:
    shades = rng.uniform(0.85, 1.05, (colour_count, 1)).astype(np.float32)
    return (rng.choice(_PALETTE, colour_count) * shades).T


def _draw_shapes(rng: np.random.Generator, image: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Draw a disc, square or triangle of each of `radii` into `image`."""
    _, row_count, column_count = image.shape
    for radius, colour in zip(radii, _sample_colours(rng, len(radii)).T, strict=True):
        row, column, angle = rng.random(3) * (row_count, column_count, 2 * np.pi)
        top, left = max(0, int(row - 2 * radius)), max(0, int(column - 2 * radius))
        patch = image[:, top : int(row + 2 * radius) + 2, left : int(column + 2 * radius) + 2]
        y = np.arange(top, top + patch.shape[1], dtype=np.float32)[:, None] - np.float32(row)
        x = np.arange(left, left + patch.shape[2], dtype=np.float32) - np.float32(column)
        side_count = rng.choice((0, 3, 4))
        normal_angles = (angle + 2 * np.pi * np.arange(side_count) / max(side_count, 1)).astype(
            np.float32
        )[:, None, None]
        distances = (
            (np.cos(normal_angles) * x + np.sin(normal_angles) * y).max(0) * 1.25
            if side_count
            else np.hypot(x, y)
        )
        patch += (colour[:, None, None] - patch) * np.clip(float(radius) + 0.5 - distances, 0, 1)
    return image


def generate_plaster(rng: np.random.Generator, row_count: int, column_count: int) -> np.ndarray:
    return _PALETTE[5, :, None, None] * (
        0.92 + 0.04 * _generate_noise(rng, row_count, column_count, (4, 4))
    )


def generate_terrazzo(rng: np.random.Generator, row_count: int, column_count: int) -> np.ndarray:
    radii = 2.5 / rng.uniform(0.2, 1, row_count * column_count // 330)
    return _draw_shapes(rng, generate_plaster(rng, row_count, column_count), np.sort(radii)[::-1])


def generate_mural(rng: np.random.Generator, row_count: int, column_count: int) -> np.ndarray:
    radii = 3.5 / np.sqrt(rng.uniform(0.002, 1, row_count * column_count // 260 + 2))
    image = _draw_shapes(rng, generate_plaster(rng, row_count, column_count), np.sort(radii)[::-1])
    return image * (0.95 + 0.04 * _generate_noise(rng, row_count, column_count, (2, 2)))


def generate_bricks(rng: np.random.Generator, row_count: int, column_count: int) -> np.ndarray:
    """Return rows of glazed bricks of random length."""
    brick_height = 14
    course_count = row_count // brick_height + 1
    is_joint = np.zeros((course_count, column_count), bool)
    joint_columns = rng.integers(12, 40, (course_count, column_count // 12 + 1)).cumsum(1) - 12
    is_joint[
        np.nonzero(joint_columns < column_count)[0], joint_columns[joint_columns < column_count]
    ] = True
    brick_indices = is_joint.cumsum().reshape(is_joint.shape)
    colours = _sample_colours(rng, int(brick_indices[-1, -1]) + 1)[:, brick_indices]
    colours[:, is_joint | np.roll(is_joint, 1, 1)] = 0.8
    image = np.repeat(colours, brick_height, 1)[:, :row_count]
    image[:, np.arange(row_count) % brick_height < 2] = 0.8
    return image * (0.92 + 0.06 * _generate_noise(rng, row_count, column_count, (2, 2)))


def generate_wood(rng: np.random.Generator, row_count: int, column_count: int) -> np.ndarray:
    plank_width = 24
    plank_shades = np.repeat(rng.uniform(0.7, 1.1, row_count // plank_width + 1), plank_width)[
        :row_count
    ].astype(np.float32)
    plank_shades[::plank_width] = 0.35
    rings = np.sin(7 * _generate_noise(rng, row_count, column_count, (9, 36)))
    shade = plank_shades[:, None] * (
        1 + 0.1 * rings + 0.09 * _generate_noise(rng, row_count, column_count, (2, 4))
    )
    return np.array([0.74, 0.52, 0.32], np.float32)[:, None, None] * shade
