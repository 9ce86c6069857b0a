"""Checks of the settings, packages and weights that run before any reconstruction."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from videolifter.config import Config
from videolifter.errors import VideoLifterError
from videolifter.evaluation.protocols import EvaluationProtocol
from videolifter.pipeline.run import split_settings
from videolifter.support.optional_dependencies import download_weights, require_packages


def get_custom_prior(settings: Mapping[str, Any]) -> object | None:
    return split_settings(dict(settings))[1]


def check_settings(settings: Mapping[str, Any], protocol: EvaluationProtocol) -> Config:
    if settings.get("poses") is not None:
        raise VideoLifterError(
            "The setting poses is not allowed, since it would include the withheld frames. Pass "
            "the poses as reference instead, and set reference_poses to train with them.",
            "invalid_argument",
        )
    for name in ("focal", "fov"):
        if protocol.uses_reference_poses and settings.get(name) is not None:
            raise VideoLifterError(
                f"{name} and reference_poses each set the intrinsics. Set only one.",
                "invalid_argument",
            )
    return split_settings(dict(settings))[0]


def check_dependencies(lpips: bool) -> None:
    """Raise if a package or the weights that scoring needs are missing."""
    require_packages("evaluation", "Evaluation", "evo", "matplotlib", "torchmetrics")
    if lpips:
        from videolifter.evaluation.metrics.perceptual import (
            check_lpips_weights,
        )  # torch is slow to import

        check_lpips_weights(download_vgg_weights())


def download_vgg_weights() -> Path:
    """Return the path of torchvision's ImageNet weights, which LPIPS was calibrated on."""
    return download_weights("timm/vgg16.tv_in1k", "Or pass --no-lpips to skip LPIPS.")
