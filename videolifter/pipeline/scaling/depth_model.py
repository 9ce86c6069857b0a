"""Metric depth from a network, through `transformers`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from videolifter.config import Device
from videolifter.errors import VideoLifterError
from videolifter.pipeline.inputs.input_files import digest_model_directory
from videolifter.support.digests import digest_files
from videolifter.support.optional_dependencies import (
    CONFIG_FILE,
    download_weights,
    require_packages,
)

DEFAULT_MODEL = "Intel/zoedepth-nyu-kitti"
"""MIT-licensed, with one set of weights for indoor and outdoor scenes."""

_METRIC_MODEL_TYPES = ("zoedepth", "glpn")


def digest_depth_model(name: str) -> str:
    """Return the digest of a model's weights and configuration. A hub model is downloaded."""
    if (directory := Path(name).expanduser()).is_dir():
        return digest_model_directory(directory)
    weights_path = _download_model(name)
    return digest_files([weights_path.with_name(CONFIG_FILE), weights_path])


def _download_model(name: str) -> Path:
    hub_name = DEFAULT_MODEL if name == "default" else name
    if hub_name.count("/") != 1 or hub_name.startswith(("/", ".", "~")):
        raise VideoLifterError(
            f"{name} is neither a directory nor a hub name such as {DEFAULT_MODEL}. "
            "Set metric_model to a directory, a hub name or `default`.",
            "invalid_model",
        )
    return download_weights(hub_name, "Or set metric_model to a local model directory.")


class MetricDepthModel:
    def __init__(self, name: str, device: Device) -> None:
        """Download and validate the model. Its weights are loaded at the first prediction."""
        require_packages("metric", "A metric depth model", "transformers")
        from transformers import AutoConfig, AutoImageProcessor

        from videolifter.splatting import select_device

        self._model_path = DEFAULT_MODEL if name == "default" else name
        self._device = select_device(device)
        self.name = self._model_path
        """The hub name, or only the last component of a path, since results are shared."""
        if (directory := Path(self._model_path).expanduser()).is_dir():
            self._model_path, self.name = str(directory), directory.resolve().name
        else:
            _download_model(name)
        with self._guard_loading():
            config = AutoConfig.from_pretrained(self._model_path, trust_remote_code=False)
            self._processor = AutoImageProcessor.from_pretrained(
                self._model_path, trust_remote_code=False
            )
        estimation_type = getattr(config, "depth_estimation_type", None)
        if config.model_type not in _METRIC_MODEL_TYPES and estimation_type != "metric":
            raise VideoLifterError(
                f"{self.name} is not known to predict metric depth. Choose a ZoeDepth, GLPN or "
                "metric Depth Anything model, or save its maps and pass --metric-depth.",
                "invalid_model",
            )
        # Padding only improves a map's border, and cropping it would need torchvision.
        self._processor.do_pad = False
        self._network: Any = None

    def predict_depth(self, pixels: np.ndarray) -> np.ndarray:
        """Return depth in metres at the network's resolution, for an (H, W, 3) uint8 image."""
        import torch
        from transformers import AutoModelForDepthEstimation

        if self._network is None:
            with self._guard_loading():
                self._network = AutoModelForDepthEstimation.from_pretrained(
                    self._model_path,
                    trust_remote_code=False,
                    use_safetensors=True,
                    dtype=torch.float32,
                ).to(self._device)
        with torch.inference_mode():
            batch = self._processor(images=pixels, return_tensors="pt").to(self._device)
            return self._network(**batch).predicted_depth[0].cpu().numpy()

    @contextmanager
    def _guard_loading(self) -> Iterator[None]:
        """Silence the output of `transformers`, and convert its errors to `invalid_model`."""
        from safetensors import SafetensorError
        from transformers.utils import logging

        verbosity, had_progress_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            yield
        except (OSError, ValueError, ImportError, SafetensorError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise VideoLifterError(
                f"Cannot load {self.name} as a depth model ({cause}). "
                "Set metric_model to a different model.",
                "invalid_model",
            ) from error
        finally:
            logging.set_verbosity(verbosity)
            if had_progress_bars:
                logging.enable_progress_bar()
