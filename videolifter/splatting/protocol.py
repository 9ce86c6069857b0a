"""The interface that every set of kernels implements."""

from __future__ import annotations

from typing import Protocol

import numpy as np
from torch import Tensor

from videolifter.splatting.model import GaussianModel
from videolifter.splatting.views import Views


class Backend(Protocol):
    """`parameters` is a packed table, `view_record` is one `VIEW`, and images are padded."""

    description: str

    def render_planes(
        self,
        parameters: Tensor,
        gaussian_count: int,
        view_record: np.ndarray,
        image_size: tuple[int, int],
    ) -> Tensor:
        """Return the planes red, green, blue, depth and alpha."""
        ...

    def compute_gradients(
        self,
        parameters: Tensor,
        gaussian_count: int,
        view_record: np.ndarray,
        image_size: tuple[int, int],
        d_image: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Return the gradients of the table and the camera-frame twist (translation first)."""
        ...

    def run_steps(self, model: GaussianModel, views: Views, steps: np.ndarray) -> None:
        """Run an array of `STEP`s, updating `model` and `views.records` in place."""
        ...
