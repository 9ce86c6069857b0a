"""Creates the configured prior. One that cannot run raises an error; there is no fallback."""

from __future__ import annotations

from pathlib import Path

import torch

from videolifter.capture import FrameSource
from videolifter.config import Config
from videolifter.priors.da3 import DepthAnything3
from videolifter.priors.depth_files import DepthFiles
from videolifter.priors.interface import Prior
from videolifter.priors.learned import LearnedPrior
from videolifter.priors.mast3r import Mast3r
from videolifter.priors.plane_sweep import PlaneSweep
from videolifter.priors.sparse import SparsePoints
from videolifter.priors.vggt import Vggt
from videolifter.progress import NoteCallback

_LEARNED_PRIOR_CLASSES: dict[str, type[LearnedPrior]] = {
    "mast3r": Mast3r,
    "vggt": Vggt,
    "da3": DepthAnything3,
}


def check_prior(config: Config, frame_source: FrameSource) -> None:
    """Raise for a missing package, checkpoint or directory, without loading a network."""
    if config.prior in _LEARNED_PRIOR_CLASSES:
        locate_weights(config)
    elif config.depth is not None:
        DepthFiles(config.depth, config.numbered_from).check_maps(frame_source)


def prepare_prior(prior: Prior, frame_source: FrameSource, on_note: NoteCallback) -> None:
    """Pair the files of a prior that reads depth maps with the frames of `frame_source`."""
    if isinstance(prior, DepthFiles):
        prior.pair_frames(frame_source, on_note)


def locate_weights(config: Config) -> Path | None:
    """Return the checkpoint file of a learned prior, or None for any other prior."""
    prior_class = _LEARNED_PRIOR_CLASSES.get(config.prior)
    return None if prior_class is None else prior_class.locate_checkpoint(config.weights)


def create_prior(config: Config, device: torch.device) -> Prior:
    if config.prior in _LEARNED_PRIOR_CLASSES:
        return _LEARNED_PRIOR_CLASSES[config.prior].load_checkpoint(config.weights, device)
    if config.depth is not None:
        return DepthFiles(config.depth, config.numbered_from)
    return SparsePoints() if config.prior == "sparse" else PlaneSweep()
