"""Downweights blurred frames, so that they do not blur what their neighbours show sharply."""

from __future__ import annotations

import numpy as np

from videolifter.splatting import Views

SHARPNESS_RANGE, WEIGHT_RANGE = (0.45, 0.8), (0.5, 1.0)
"""The weight as a function of relative sharpness. The loss is about quadratic in it."""


def downweight_blurred_frames(views: Views, relative_sharpness: np.ndarray) -> None:
    """Scale the frames' loss weights. Adam still fits what only a blurred frame shows."""
    factors = np.interp(relative_sharpness, SHARPNESS_RANGE, WEIGHT_RANGE)
    # A sharpness of 0 was not measured.
    for view_index in np.flatnonzero((factors < 1) & (relative_sharpness > 0)).tolist():
        weights = views.get_image(view_index)[3]
        weights.copy_((weights * factors[view_index]).round())
