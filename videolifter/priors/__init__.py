"""Dense depth for a keyframe: the interface, and the default that needs no weights.

`factory` creates the configured prior. `pipeline.gap_bridging` uses a learned prior's poses.
"""

from videolifter.priors.interface import DepthMap, Prior, Window
from videolifter.priors.learned import PosingPrior, Prediction
from videolifter.priors.plane_sweep import PlaneSweep

__all__ = ["DepthMap", "PlaneSweep", "PosingPrior", "Prediction", "Prior", "Window"]
