"""Trilinear sampling of many textures at once."""

from __future__ import annotations

import numpy as np

from videolifter.synthetic.textures import resample_image

_LEVEL_COUNT = 6


class TextureAtlas:
    """Every mipmap level of every texture in one array, four bytes to a texel."""

    def __init__(self, textures: list[np.ndarray]) -> None:
        """Build the mipmaps of `textures`, which are (3, rows, columns) colours from 0 to 1."""
        levels = []
        for texture in textures:
            for _ in range(_LEVEL_COUNT):
                _, row_count, column_count = texture.shape
                texels = np.zeros((row_count, column_count, 4), np.uint8)
                texels[..., :3] = np.moveaxis(texture.clip(0, 1) * 255 + 0.5, 0, 2)
                levels.append(texels.view(np.uint32)[..., 0])
                texture = resample_image(texture, max(2, row_count // 2), max(2, column_count // 2))
        self._texels = np.concatenate([level.ravel() for level in levels])
        self._row_counts, self._column_counts = np.array(
            [level.shape for level in levels], np.float32
        ).T
        self._level_offsets = np.cumsum([0] + [level.size for level in levels], dtype=np.int32)

    def sample_trilinear(
        self, texture_indices: np.ndarray, u: np.ndarray, v: np.ndarray, footprint: np.ndarray
    ) -> np.ndarray:
        """Return (N, 3) colours from 0 to 255, averaged over `footprint` texels around (u, v)."""
        level = np.log2(footprint).clip(0, _LEVEL_COUNT - 1.001)
        finer_level = np.floor(level)
        finer_level_indices = texture_indices * _LEVEL_COUNT + finer_level.astype(np.intp)
        colours = self._sample_bilinear(finer_level_indices, u, v, 1 - (level - finer_level))
        colours += self._sample_bilinear(finer_level_indices + 1, u, v, level - finer_level)
        return colours.T

    def _sample_bilinear(
        self, level_indices: np.ndarray, u: np.ndarray, v: np.ndarray, weight: np.ndarray
    ) -> np.ndarray:
        row_count, column_count = (
            self._row_counts.take(level_indices),
            self._column_counts.take(level_indices),
        )
        x = np.minimum(np.maximum(u * column_count - 0.5, 0), column_count - 1.001)
        y = np.minimum(np.maximum(v * row_count - 0.5, 0), row_count - 1.001)
        left, top = np.floor(x), np.floor(y)
        x, y = x - left, y - top
        top_indices = self._level_offsets.take(level_indices) + (top * column_count + left).astype(
            np.intp
        )
        bottom_indices = top_indices + column_count.astype(np.intp)
        colours = np.zeros((3, len(level_indices)), np.float32)
        for left_indices, row_weight in (
            (top_indices, (1 - y) * weight),
            (bottom_indices, y * weight),
        ):
            for texel_indices, texel_weight in (
                (left_indices, (1 - x) * row_weight),
                (left_indices + 1, x * row_weight),
            ):
                channels = self._texels.take(texel_indices).view(np.uint8).reshape(-1, 4).T
                for channel in range(3):
                    colours[channel] += channels[channel] * texel_weight
        return colours
