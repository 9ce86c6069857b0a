"""Data set layouts and published scores."""
