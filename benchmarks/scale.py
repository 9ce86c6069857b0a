"""Measures the error in a path's length for each method of setting the scale.

    python -m benchmarks.scale                                  # a generated room, noisy depth
    python -m benchmarks.scale DIR REFERENCE.tum [--model]      # a saved result, known distances

The reference is in metres, with frame indices for timestamps.
"""

from __future__ import annotations

import argparse
import tempfile
import time
from itertools import combinations
from pathlib import Path

import numpy as np

from videolifter import Intrinsics, TrackResult, load, track
from videolifter.pipeline.scaling import scale
from videolifter.pipeline.scaling.fitting import fit_distance_scale
from videolifter.synthetic import Room, arc

RELATIVE_DEPTH_NOISE, OUTLIER_FRACTION, SEED_COUNT = 0.05, 0.2, 5
PATH_SAMPLE_STRIDE = 10  # frames between samples of a path, so that jitter adds no length


def measure_path_length(centres: np.ndarray) -> float:
    knots = np.vstack([centres[::PATH_SAMPLE_STRIDE], centres[-1]])
    return float(np.linalg.norm(np.diff(knots, axis=0), axis=1).sum())


def compute_length_error(result: TrackResult, true_centres: np.ndarray) -> float:
    return (
        measure_path_length(np.array([camera.centre for camera in result.cameras]))
        / measure_path_length(true_centres)
        - 1
    )


def benchmark_noisy_depth() -> None:
    cameras = arc(Intrinsics.centred(320, 240, focal=280), 40, degrees=60)
    views = [Room().render(camera) for camera in cameras]
    track_result, true_centres = (
        track([view.colour for view in views]),
        np.array([camera.centre for camera in cameras]),
    )
    outlier_models = {
        "a tenth to ten times the depth": lambda rng, depth: (
            depth * 10 ** rng.uniform(-1, 1, depth.shape)
        ),
        "all too far": lambda rng, depth: depth * rng.uniform(2, 10, depth.shape),
    }
    for outlier_model_name, corrupt_depth in outlier_models.items():
        errors = []
        for rng in map(np.random.default_rng, range(SEED_COUNT)):
            with tempfile.TemporaryDirectory() as directory:
                for camera, view in zip(track_result.cameras, views, strict=True):
                    depth = view.depth * rng.normal(1, RELATIVE_DEPTH_NOISE, view.depth.shape)
                    is_outlier = rng.random(depth.shape) < OUTLIER_FRACTION
                    np.save(
                        f"{directory}/{camera.name}",
                        np.where(is_outlier, corrupt_depth(rng, depth), depth),
                    )
                errors.append(
                    compute_length_error(scale(track_result, metric_depth=directory), true_centres)
                )
        print(f"outliers {outlier_model_name}: {min(errors):+.2%} to {max(errors):+.2%}")


def benchmark_known_distances(result: TrackResult, true_centres: np.ndarray) -> None:
    indices, length_ratio = (
        [camera.index for camera in result.cameras],
        1 + compute_length_error(result, true_centres),
    )
    rows = np.unique(np.linspace(0, len(indices) - 1, 51).astype(int)).tolist()
    row_gaps, errors = [], []
    for row_a, row_b in combinations(rows, 2):
        known_distance = (
            indices[row_a],
            indices[row_b],
            float(np.linalg.norm(true_centres[row_a] - true_centres[row_b])),
        )
        row_gaps.append(row_b - row_a)
        errors.append(
            abs(
                length_ratio * fit_distance_scale(result.path, known_distance, lambda text: None)
                - 1
            )
        )
    for fraction in 1, 0.5, 0.2, 0:
        selected_errors = np.array(errors)[np.array(row_gaps) >= fraction * max(row_gaps)]
        print(
            f"{len(selected_errors)} pairs at least {fraction:.0%} of the clip apart: "
            f"median {np.median(selected_errors):.2%}, worst {selected_errors.max():.2%}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("result", type=Path, nargs="?")
    parser.add_argument("reference", type=Path, nargs="?")
    parser.add_argument("--model", nargs="?", const="default")
    arguments = parser.parse_args()
    if arguments.reference is None:
        return benchmark_noisy_depth()
    result = load(arguments.result)
    centres_by_index = {row[0]: row[1:4] for row in np.loadtxt(arguments.reference)}
    true_centres = np.array([centres_by_index[camera.index] for camera in result.cameras])
    if arguments.model is None:
        return benchmark_known_distances(result, true_centres)
    start_time = time.process_time()
    result = scale(result, metric_model=arguments.model)
    error = compute_length_error(result, true_centres)
    print(f"{error:+.1%} in {time.process_time() - start_time:.0f} CPU s")
    print(result.report["scale"])


if __name__ == "__main__":
    main()
