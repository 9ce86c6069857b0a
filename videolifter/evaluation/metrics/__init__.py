"""Image and trajectory metrics."""
