"""Robust pose estimation, bundle adjustment and pose graph optimisation."""
