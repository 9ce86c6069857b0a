"""Compares renderings of a trained scene with a chunk's training images."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from videolifter.lifting.chunks.overlap import sample_evenly
from videolifter.lifting.training_set import TrainingSet
from videolifter.splatting import GaussianModel, Gaussians, render_view

_MAX_SAMPLED_PIXELS = 30_000
_MIN_GAIN, _MAX_GAIN = 0.1, 10.0


class ImageProbe:
    """Copies a sample of the pixels of `max_view_count` views, as training alters their weights."""

    def __init__(self, training_set: TrainingSet, max_view_count: int) -> None:
        self._training_set = training_set
        pixel_count = math.prod(training_set.image_size)
        self._stride = math.ceil(math.sqrt(pixel_count / _MAX_SAMPLED_PIXELS))
        view_indices = sample_evenly(np.arange(training_set.frame_count), max_view_count)
        self._images = {
            view_index: training_set.views.get_foreground(view_index, self._stride).clone()
            for view_index in view_indices.tolist()
        }

    def estimate_gains(self, gaussians: Gaussians) -> np.ndarray:
        """Return the (V, 3) least-squares exposure gains of the sampled views."""
        return np.array([gain.tolist() for gain, _ in self._compare_views(gaussians)])

    def measure_error(self, gaussians: Gaussians) -> float:
        """Return the mean absolute error at the views' current poses, after fitting gains."""
        return float(np.mean([error for _, error in self._compare_views(gaussians)]))

    def _compare_views(self, gaussians: Gaussians) -> Iterator[tuple[Tensor, float]]:
        model = GaussianModel(gaussians.to(self._training_set.device))
        for view_index, image in self._images.items():
            rendering = render_view(model, self._training_set.views, view_index, self._stride)
            actual = rendering.colour.permute(2, 0, 1)
            expected, weights = (image / 255).split(3)
            # The constant makes the gain 1 in a view that is fully masked or renders nothing.
            cross_sum = (weights * actual * expected).sum((1, 2)) + 1e-3
            square_sum = (weights * actual * actual).sum((1, 2)) + 1e-3
            gain = (cross_sum / square_sum).clamp(_MIN_GAIN, _MAX_GAIN)
            residuals = (gain[:, None, None] * actual).clamp(0, 1) - expected
            yield gain, float((weights * residuals.abs()).mean())
