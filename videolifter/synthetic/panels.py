"""Textured parallelograms, rendered back to front, which is much faster than ray tracing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from videolifter.geometry import Camera

_LEVEL_COUNT = 5
_SUPERSAMPLING = 2
# For (u, v, 1) on a panel, each row's product is non-negative. The tolerance closes cracks.
_EDGE_HALF_PLANES = np.array([[1, 0, 1e-6], [-1, 0, 1 + 1e-6], [0, 1, 1e-6], [0, -1, 1 + 1e-6]])


class Panel(NamedTuple):
    basis: np.ndarray
    """(3, 3), whose columns are the top edge, the left edge and the corner that they share."""
    mipmaps: tuple[np.ndarray, ...]
    """(rows, columns, 3) uint8, each half the size of the one before."""

    @classmethod
    def from_colours(cls, basis: np.ndarray, colours: np.ndarray) -> Panel:
        """Create a panel from (3, rows, columns) `colours` from 0 to 1."""
        levels = [np.moveaxis(colours.clip(0, 1) * 255 + 0.5, 0, 2).astype(np.uint8, order="C")]
        while len(levels) < _LEVEL_COUNT:
            size = [max(2, length // 2) for length in levels[-1].shape[1::-1]]
            levels.append(cv2.resize(levels[-1], size, interpolation=cv2.INTER_AREA))
        return cls(basis, tuple(levels))


def render_panels(panels: Sequence[Panel], camera: Camera) -> np.ndarray:
    """Return (H, W, 3) uint8. Later panels occlude earlier ones, and back faces are culled."""
    size = camera.intrinsics.width, camera.intrinsics.height
    intrinsics = camera.intrinsics.resized(size[0] * _SUPERSAMPLING, size[1] * _SUPERSAMPLING)
    if intrinsics.k1 or intrinsics.k2:
        raise ValueError(f"Panels need k1 = k2 = 0, got k1={intrinsics.k1} and k2={intrinsics.k2}.")
    camera_bases = camera.cam_from_world.rotation @ np.array([panel.basis for panel in panels])
    camera_bases[:, :, 2] += camera.cam_from_world.translation
    front_facing_indices = np.flatnonzero(np.linalg.det(camera_bases) > 1e-9)
    # OpenCV has the first pixel's centre at (0, 0).
    intrinsics_matrix = np.array(
        [
            [intrinsics.fx, 0, intrinsics.cx - 0.5],
            [0, intrinsics.fy, intrinsics.cy - 0.5],
            [0, 0, 1],
        ]
    )
    panel_from_pixel = np.linalg.inv(intrinsics_matrix @ camera_bases[front_facing_indices])
    starts, stops = _compute_spans(panel_from_pixel, intrinsics.width, intrinsics.height)

    image = np.zeros((intrinsics.height, intrinsics.width, 3), np.uint8)
    for panel_index, homography, start, stop in zip(
        front_facing_indices.tolist(), panel_from_pixel, starts, stops, strict=True
    ):
        if not len(rows := np.flatnonzero(start < stop)):
            continue
        top, bottom, left, right = rows[0], rows[-1] + 1, start[rows].min(), stop[rows].max()
        columns = np.arange(left, right, dtype=np.int16)
        is_covered = (columns >= start[top:bottom, None]) & (columns < stop[top:bottom, None])
        mipmaps, image_from_patch = (
            panels[panel_index].mipmaps,
            [[1, 0, left], [0, 1, top], [0, 0, 1]],
        )
        finer_level, coarser_weight = divmod(
            _compute_mipmap_level(camera_bases[panel_index], mipmaps[0], intrinsics.fx), 1
        )
        patch = _warp_texture(
            mipmaps[int(finer_level)], homography @ image_from_patch, is_covered.shape
        )
        if coarser_weight:
            coarser_patch = _warp_texture(
                mipmaps[int(finer_level) + 1], homography @ image_from_patch, is_covered.shape
            )
            patch = cv2.addWeighted(patch, 1 - coarser_weight, coarser_patch, coarser_weight, 0)
        cv2.copyTo(patch, is_covered.view(np.uint8), image[top:bottom, left:right])
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def _compute_spans(
    panel_from_pixel: np.ndarray, width: int, height: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and stop of the covered columns, for each panel and row.

    The four edges' half-planes also exclude points behind the camera, so no clipping is needed.
    """
    x_coefficient, y_coefficient, constant = np.moveaxis(
        _EDGE_HALF_PLANES @ panel_from_pixel, 2, 0
    )[..., None]
    x_coefficient = np.where(np.abs(x_coefficient) < 1e-12, 1e-12, x_coefficient)
    edge_columns = -(y_coefficient * np.arange(height) + constant) / x_coefficient
    start = np.ceil(np.where(x_coefficient > 0, edge_columns, 0).max(1))
    stop = np.ceil(np.where(x_coefficient < 0, edge_columns, width).min(1))
    return start.clip(0, width).astype(np.int16), stop.clip(0, width).astype(np.int16)


def _compute_mipmap_level(basis: np.ndarray, texture: np.ndarray, focal: float) -> float:
    """Return the mipmap level that has one texel per pixel at the panel's centre."""
    distance = np.linalg.norm(basis @ (0.5, 0.5, 1))
    pixel_area = focal**2 * np.linalg.det(basis) / distance**3
    return min(max(0.5 * float(np.log2(texture[..., 0].size / pixel_area)), 0), _LEVEL_COUNT - 1)


def _warp_texture(
    texture: np.ndarray, panel_from_pixel: np.ndarray, shape: Sequence[int]
) -> np.ndarray:
    row_count, column_count, _ = texture.shape
    texel_from_panel = np.array([[column_count, 0, -0.5], [0, row_count, -0.5], [0, 0, 1]])
    return cv2.warpPerspective(
        texture, texel_from_panel @ panel_from_pixel, shape[::-1],
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, borderMode=cv2.BORDER_REPLICATE,
    )  # fmt: skip
