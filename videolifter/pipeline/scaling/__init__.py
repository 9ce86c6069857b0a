"""Scales a result to metres, from a known distance or from metric depth."""

from videolifter.pipeline.scaling.metres import (
    apply_scale_settings,
    check_scale_after_tracking,
    check_scale_before_tracking,
    scale,
)

__all__ = [
    "apply_scale_settings",
    "check_scale_after_tracking",
    "check_scale_before_tracking",
    "scale",
]
