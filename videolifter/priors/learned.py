"""The base class of the networks that infer depth and cameras from a few images."""

from __future__ import annotations

import argparse
import io
import json
import pickle
import warnings
import zipfile
from abc import ABC, abstractmethod
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from videolifter.errors import VideoLifterError
from videolifter.geometry import Camera, Rigid
from videolifter.priors.interface import DepthMap, Window
from videolifter.support.image_ops import fill_holes, resize_images
from videolifter.support.optional_dependencies import (
    CONFIG_FILE,
    WEIGHTS_FILE,
    download_weights,
    require_packages,
)

_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".safetensors")
_MAX_MISSING_FRACTION = 0.01  # published checkpoints omit a few unused weights


class Prediction(NamedTuple):
    """The geometry of F frames, in one arbitrary world frame and unit of length."""

    depth: Tensor
    """(F, h, w) along each camera's z axis. It covers the whole frame, at any resolution."""
    confidence: Tensor
    """(F, h, w) from 0 to 1."""
    cam_from_world: list[Rigid]
    focal: float
    """In units of the frame's width."""


@runtime_checkable
class PosingPrior(Protocol):
    """A prior that needs no cameras, and so can estimate poses across a tracking gap."""

    def predict(self, images: Tensor) -> Prediction:
        """Predict the geometry of (F, 3, H, W) CPU `images` in [0, 1]."""
        ...


class LearnedPrior(ABC):
    NAME: ClassVar[str]
    MODULE: ClassVar[str]
    """The upstream module that defines the network."""
    INSTALL_COMMAND: ClassVar[str]
    HUB_NAME: ClassVar[str]
    IMAGE_SIDE: ClassVar[int]
    """The longer side of the images that the network was trained on."""
    PATCH_SIZE: ClassVar[int]

    def __init__(self, network: nn.Module, device: torch.device) -> None:
        self.network, self.device = network.eval().to(device), device

    @classmethod
    def locate_checkpoint(cls, weights: str | None) -> Path:
        """Return the checkpoint file, after checking that the upstream package imports."""
        try:
            # These packages print advice on optional kernels, and warnings that users cannot fix.
            with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
                import_module(cls.MODULE)
        except ImportError as error:
            raise VideoLifterError(
                f"The prior {cls.NAME} needs its upstream package ({error}). Install it with: "
                f"{cls.INSTALL_COMMAND}",
                "dependency_missing",
            ) from error
        require_packages("hub", f"The prior {cls.NAME}", "safetensors")
        weights_name = weights or cls.HUB_NAME
        path = Path(weights_name).expanduser()
        if weights is None or _is_hub_name(path):
            return download_weights(weights_name, "Or pass a local copy as --weights.")
        checkpoint_path = path / WEIGHTS_FILE if path.is_dir() else path
        if not checkpoint_path.is_file():
            raise VideoLifterError(
                f"{checkpoint_path} does not exist. --weights takes a checkpoint, a directory "
                f"containing {WEIGHTS_FILE}, or a Hugging Face name such as {cls.HUB_NAME}.",
                "input_not_found",
            )
        return checkpoint_path

    @classmethod
    def load_checkpoint(cls, weights: str | None, device: torch.device) -> LearnedPrior:
        from safetensors import SafetensorError

        checkpoint_path = cls.locate_checkpoint(weights)
        try:
            state_dict = _read_state_dict(checkpoint_path)
            config_path = checkpoint_path.with_name(CONFIG_FILE)
            has_settings = checkpoint_path.name == WEIGHTS_FILE and config_path.is_file()
            network = cls._build_network(
                json.loads(config_path.read_bytes()) if has_settings else {}
            )
            _load_weights(network, state_dict)
        except (
            SafetensorError, pickle.UnpicklingError, EOFError, RuntimeError, TypeError, ValueError
        ) as error:  # fmt: skip
            cause = str(error).strip().partition("\n")[0].partition(". ")[0]
            raise VideoLifterError(
                f"{checkpoint_path} is corrupt, or is not a checkpoint for the prior {cls.NAME} "
                f"({cause}). Omit --weights to use {cls.HUB_NAME}.",
                "invalid_model",
            ) from error
        return cls(network, device)

    def estimate(self, window: Window) -> DepthMap:
        with torch.no_grad():
            depth, confidence = self._estimate_keyframe_depth(
                self._resize_images(window.images), window.cameras
            )
        is_valid = depth.isfinite() & (depth > 0)
        if not is_valid.any():
            raise VideoLifterError(
                f"The prior {self.NAME} returned no valid depth for {window.cameras[0].name}. "
                "Check --weights, or select another --prior.",
                "invalid_depth",
            )
        return complete_depth_map(1 / depth, confidence, is_valid, window.images.device)

    def predict(self, images: Tensor) -> Prediction:
        with torch.no_grad():
            return self._predict_geometry(self._resize_images(images))

    @classmethod
    @abstractmethod
    def _build_network(cls, settings: dict[str, Any]) -> nn.Module:
        """Return the network without weights, from the checkpoint's configuration if it has one."""

    @abstractmethod
    def _predict_geometry(self, images: Tensor) -> Prediction: ...

    def _estimate_keyframe_depth(
        self, images: Tensor, cameras: list[Camera]
    ) -> tuple[Tensor, Tensor]:
        """Return the first frame's depth and confidence."""
        prediction = self._predict_geometry(images)
        return prediction.depth[0], prediction.confidence[0]

    def _resize_images(self, images: Tensor) -> Tensor:
        """Resize to a multiple of `PATCH_SIZE` without cropping, so the depth covers the frame."""
        patches_per_pixel = self.IMAGE_SIDE / self.PATCH_SIZE / max(images.shape[-2:])
        height, width = (
            max(1, round(side_length * patches_per_pixel)) for side_length in images.shape[-2:]
        )
        return resize_images(
            images.to(self.device), height * self.PATCH_SIZE, width * self.PATCH_SIZE
        )

    def _create_autocast(self) -> torch.autocast:
        """Return a context that uses bfloat16 on GPUs that support it, as upstream does."""
        has_bfloat16 = (
            self.device.type == "cuda" and torch.cuda.get_device_capability(self.device)[0] >= 8
        )
        return torch.autocast(self.device.type, torch.bfloat16, enabled=has_bfloat16)


def normalise_confidence(confidence: Tensor) -> Tensor:
    """Return sigmoid(x), given the 1 + exp(x) that all three networks output."""
    return 1 - 1 / confidence.float()


def complete_depth_map(
    inverse_depth: Tensor, confidence: Tensor, is_valid: Tensor, device: torch.device
) -> DepthMap:
    """Return the depth map of `inverse_depth`, interpolated where `is_valid` is false."""
    filled_inverse_depth = fill_holes(inverse_depth.where(is_valid, 0), is_valid.float())
    return DepthMap(
        (1 / filled_inverse_depth).to(device), confidence.where(is_valid, 0).nan_to_num().to(device)
    )


def _is_hub_name(path: Path) -> bool:
    is_file_path = path.suffix in _CHECKPOINT_SUFFIXES or path.is_absolute() or ".." in path.parts
    return len(path.parts) == 2 and not is_file_path and not path.exists()


def _read_state_dict(checkpoint_path: Path) -> dict[str, Tensor]:
    """Read tensors only, so that a checkpoint cannot execute code."""
    if checkpoint_path.suffix == ".safetensors":
        from safetensors.torch import load_file

        return load_file(checkpoint_path)
    if not zipfile.is_zipfile(checkpoint_path):
        raise ValueError("not a ZIP archive, and the format before torch 1.6 can run code")
    with torch.serialization.safe_globals([argparse.Namespace]):  # MASt3R's training options
        checkpoint = torch.load(checkpoint_path, map_location="cpu", weights_only=True, mmap=True)
    if not isinstance(checkpoint, dict):
        raise ValueError(f"the file contains a {type(checkpoint).__name__}, not a state dict")
    return checkpoint.get("model", checkpoint)


def _load_weights(network: nn.Module, state_dict: dict[str, Tensor]) -> None:
    """Load `state_dict` or raise. Upstream loaders silently leave missing weights random."""
    parameters = dict(network.named_parameters(remove_duplicate=False))
    loaded_ids = {id(weights) for name, weights in parameters.items() if name in state_dict}
    element_counts = {id(weights): weights.numel() for weights in parameters.values()}
    loaded_count = sum(element_counts[key] for key in loaded_ids)
    missing_fraction = 1 - loaded_count / sum(element_counts.values())
    if missing_fraction > _MAX_MISSING_FRACTION:
        raise ValueError(f"the state dict lacks {missing_fraction:.0%} of the weights")
    network.load_state_dict(state_dict, strict=False)
