"""The near plane. Training, rendering and evaluation share it, so they clip identically."""

from __future__ import annotations

NEAR_PLANE_FRACTION = 0.01
"""The near plane's depth, as a fraction of the viewing distance."""


def compute_near_plane(viewing_distance: float) -> float:
    """Return the depth below which nothing is rendered, in the unit of `viewing_distance`."""
    return NEAR_PLANE_FRACTION * viewing_distance
