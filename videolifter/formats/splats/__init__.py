"""Gaussian splat file formats."""
