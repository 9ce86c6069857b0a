"""Resolves the ambiguity between the views' exposure gains and the Gaussians' colours."""

from __future__ import annotations

import numpy as np

from videolifter.splatting import Gaussians, Views


def normalise_exposure(views: Views, gaussians: Gaussians) -> Gaussians:
    """Move the median gain of `views` into the colours. Training constrains only their product."""
    median_gain = np.median(views.gains, 0)
    views.divide_gains(median_gain)
    return gaussians.apply_gain(gaussians.means.new_tensor(median_gain))
