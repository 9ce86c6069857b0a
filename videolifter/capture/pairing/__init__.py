"""Pairs masks, depth maps, poses and references with frames."""
