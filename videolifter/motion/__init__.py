"""Classifies camera and scene motion in a video from optical flow alone."""

from videolifter.motion.analysis import Motion, analyse_motion

__all__ = ["Motion", "analyse_motion"]
