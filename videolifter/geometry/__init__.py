"""Transforms and cameras as value types. Axes are OpenCV's: x right, y down, z forward."""

from videolifter.geometry.camera import Camera, Intrinsics, format_frame_name
from videolifter.geometry.transforms import Rigid, Similarity, look_at

__all__ = ["Camera", "Intrinsics", "Rigid", "Similarity", "format_frame_name", "look_at"]
