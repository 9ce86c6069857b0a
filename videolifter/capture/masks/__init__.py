"""Masks: decoding, and applying them at the frame source."""
