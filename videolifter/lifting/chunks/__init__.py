"""Large scenes, trained one chunk at a time."""
