"""Frame sources for video files, image directories and arrays."""

from videolifter.capture.core.frame_source import Frame, FrameSource, compute_reduced_size
from videolifter.capture.sources import FrameInput, open_frame_source

__all__ = ["Frame", "FrameInput", "FrameSource", "compute_reduced_size", "open_frame_source"]
