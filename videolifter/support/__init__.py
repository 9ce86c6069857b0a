"""Checkpoints, atomic files, worker processes and other utilities independent of scenes."""
