"""The hierarchical aligner: merges fragments pairwise, using visibility masks."""
