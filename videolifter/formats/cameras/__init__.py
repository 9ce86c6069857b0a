"""Camera and trajectory file formats."""
