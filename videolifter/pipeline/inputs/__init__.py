"""A run's input files: their masks, digests and stored poses, and reopening them later."""
