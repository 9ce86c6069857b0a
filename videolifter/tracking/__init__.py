"""The tracking stage: estimates the intrinsics, a pose for each frame and sparse 3D points.

Each subpackage imports only those before it: estimators, frontend, loops, sfm, relocalisation.
"""

from videolifter.tracking.pipeline import (
    Tracker,
    register_footage,
    track_footage,
    triangulate_from_cameras,
)
from videolifter.tracking.relocalisation.reference_views import ReferenceView

__all__ = [
    "ReferenceView",
    "Tracker",
    "register_footage",
    "track_footage",
    "triangulate_from_cameras",
]
