"""The presets' budgets. `schedule` adapts them to the content of an input."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from videolifter.config import Preset

BYTES_PER_PIXEL = 4


@dataclass(frozen=True, kw_only=True)
class PresetBudget:
    max_image_side: int
    max_views: int
    max_image_gigabytes: float
    max_fragments: int
    step_count: int
    """The steps of global refinement in which a typical Gaussian is visible."""
    min_split_score: float
    """Densification stops where the detail that a Gaussian misses falls below this score."""
    max_density: float
    """The maximum number of visible Gaussians per pixel."""
    max_gaussians: int
    """For one chunk. It bounds the memory."""
    min_gaussians: int = 0
    """Up to this count, growth ignores the score and the density. A small scene costs little."""
    seed_count: int = 4000
    """The minimum number of Gaussians that a fragment starts with."""
    min_seed_error: float = math.inf
    """Detailed images get one seed for each cell of a quadtree with this squared colour error."""
    node_steps: int = 10
    """The optimisation steps of a node, per fragment in it."""
    registration_steps: int = 0
    fragment_length: int | None = None
    """The paper's fixed views per fragment. With it, `step_count` is the total, on every pixel."""

    def compute_max_views(self, pixel_count: int) -> int:
        """Return the number of training views allowed for images of `pixel_count` pixels."""
        max_views_in_memory = int(self.max_image_gigabytes * 1e9 / (BYTES_PER_PIXEL * pixel_count))
        return max(2, min(self.max_views, max_views_in_memory))


_PAPER = PresetBudget(
    max_image_side=1600, max_views=44, max_image_gigabytes=2.5, max_fragments=11,
    step_count=1200, min_split_score=0, max_density=math.inf, max_gaussians=200_000,
    seed_count=20_000, node_steps=200, registration_steps=200, fragment_length=4,
)  # fmt: skip
_FAST = PresetBudget(
    max_image_side=960, max_views=250, max_image_gigabytes=0.5, max_fragments=48,
    step_count=600, min_split_score=0.7, max_density=0.16, max_gaussians=330_000,
    min_gaussians=25_000, seed_count=3000, min_seed_error=3.0, node_steps=5,
)  # fmt: skip
_DEFAULT = PresetBudget(
    max_image_side=1300, max_views=500, max_image_gigabytes=1.1, max_fragments=96,
    step_count=1100, min_split_score=0.33, max_density=0.22, max_gaussians=800_000,
    min_gaussians=50_000, min_seed_error=2.0, node_steps=8,
)  # fmt: skip
_BEST = PresetBudget(
    max_image_side=3840, max_views=1000, max_image_gigabytes=1.8, max_fragments=192,
    step_count=3300, min_split_score=0.2, max_density=0.75, max_gaussians=2_200_000,
    min_gaussians=100_000, seed_count=8000, min_seed_error=0.6,
)  # fmt: skip
CPU_BUDGETS: dict[Preset, PresetBudget] = {
    "fast": _FAST,
    "default": _DEFAULT,
    "best": _BEST,
    "paper": _PAPER,
}
GPU_BUDGETS: dict[Preset, PresetBudget] = {
    "fast": _DEFAULT,
    "default": replace(_BEST, max_image_side=1920, max_image_gigabytes=2.5),
    "best": replace(
        _BEST, max_views=2000, max_image_gigabytes=8, max_fragments=384,
        step_count=10_000, min_split_score=0.15, max_density=1.5, max_gaussians=6_000_000,
    ),
    "paper": _PAPER,
}  # fmt: skip
