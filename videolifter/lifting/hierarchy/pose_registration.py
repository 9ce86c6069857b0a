"""The paper's alignment: fits each camera separately to the reference node."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from videolifter.lifting.hierarchy.visibility import OPAQUE_ALPHA
from videolifter.lifting.optimisation.optimiser import Stage, optimise_model
from videolifter.splatting import GaussianModel, Views, render_view


def register_views(
    reference: GaussianModel, views: Views, view_indices: Sequence[int], step_count: int
) -> None:
    """Optimise each of `view_indices` against the fixed `reference`, where that is opaque."""
    stage = Stage(step_count, 1, optimises_gaussians=False)
    for view_index in view_indices:
        image = views.get_foreground(view_index).clone()
        image[3] *= render_view(reference, views, view_index).alpha > OPAQUE_ALPHA
        masked_views = Views(
            views.intrinsics, views.records[[view_index]], [image], reference.device
        )
        optimise_model(reference, masked_views, [0], stage, np.random.default_rng(view_index))
        views.records[view_index] = masked_views.records[0]
