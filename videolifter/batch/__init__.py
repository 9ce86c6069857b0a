"""Resumable batch tracking of multiple clips."""

CLIP_TIMEOUT_SECONDS = 3600
