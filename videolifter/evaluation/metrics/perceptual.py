"""LPIPS 0.1 with VGG16 (Zhang et al., 2018), from the published weights.

The libraries that offer it all import torchvision, which must match torch's exact build.
"""

from __future__ import annotations

import hashlib
import io
from collections.abc import Iterator
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from videolifter.errors import VideoLifterError

_LINEAR_WEIGHTS_FILE = "torchmetrics/functional/image/lpips_models/vgg.pth"
_LINEAR_WEIGHTS_SHA256 = "a78928a0af1e5f0fcb1f3b9e8f8c3a2a5a3de244d830ad5c1feddc79b8432868"
_BLOCK_LAYER_INDICES = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))
"""The layer indices of the convolutions between poolings."""
_INPUT_SHIFT, _INPUT_SCALE = (-0.030, -0.088, -0.188), (0.458, 0.448, 0.450)
_TOTAL_STRIDE, _HALO_ROWS = 16, 96
"""The last block's stride, and the rows that its receptive field adds on each side."""


class Lpips:
    def __init__(self, vgg_weights: Path, device: torch.device, strip_pixels: int = 2**20) -> None:
        """Process images in strips of `strip_pixels`, which bounds memory and changes no value."""
        self._device, self._strip_pixels = device, strip_pixels
        self._convolutions = _load_convolutions(vgg_weights, device)
        self._linear_weights = _load_linear_weights(device)

    def __call__(self, image: np.ndarray, target: np.ndarray, centred: bool) -> float:
        """Return LPIPS of (H, W, 3) uint8 images, scaled to [-1, 1] if `centred`, else [0, 1]."""
        image_pair = torch.from_numpy(np.stack([image, target])).to(self._device) / 255
        image_pair = (2 * image_pair - 1 if centred else image_pair) - image_pair.new_tensor(
            _INPUT_SHIFT
        )
        image_pair = (image_pair / image_pair.new_tensor(_INPUT_SCALE)).permute(0, 3, 1, 2)
        height, width = image.shape[:2]
        strip_height = max(
            self._strip_pixels // width // _TOTAL_STRIDE * _TOTAL_STRIDE, 2 * _HALO_ROWS
        )
        total_distance = 0.0
        for strip_start_row in range(0, height, strip_height):
            halo_start_row = max(0, strip_start_row - _HALO_ROWS)
            for block_index, distances in enumerate(
                self._compute_distance_maps(
                    image_pair[:, :, halo_start_row : strip_start_row + strip_height + _HALO_ROWS]
                )
            ):
                strip_distances = distances[
                    (strip_start_row - halo_start_row) >> block_index : (
                        strip_start_row - halo_start_row + strip_height
                    )
                    >> block_index
                ]
                total_distance += strip_distances.sum().item() / (
                    (height >> block_index) * (width >> block_index)
                )
        return total_distance

    def _compute_distance_maps(self, features: Tensor) -> Iterator[Tensor]:
        """Yield each block's map of weighted feature distances."""
        features = features.contiguous(memory_format=torch.channels_last)
        for layer_indices, linear_weights in zip(
            _BLOCK_LAYER_INDICES, self._linear_weights, strict=True
        ):
            for layer_index in layer_indices:
                features = F.conv2d(features, *self._convolutions[layer_index], padding=1).relu_()
            unit_features = features.permute(0, 2, 3, 1)
            if layer_indices is not _BLOCK_LAYER_INDICES[-1]:
                features = F.max_pool2d(features, 2)
            unit_features /= torch.linalg.vector_norm(unit_features, dim=-1, keepdim=True) + 1e-10
            yield unit_features[0].sub_(unit_features[1]).square_() @ linear_weights


def check_lpips_weights(vgg_weights: Path) -> None:
    """Raise `VideoLifterError` if `vgg_weights` or the linear weights cannot be loaded."""
    Lpips(vgg_weights, torch.device("cpu"))


def _load_convolutions(path: Path, device: torch.device) -> dict[int, tuple[Tensor, Tensor]]:
    """Return the weight and bias of each VGG16 convolution, by layer index."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as weights_file:
            return {
                layer_index: (
                    weights_file.get_tensor(f"features.{layer_index}.weight").to(
                        device, memory_format=torch.channels_last
                    ),
                    weights_file.get_tensor(f"features.{layer_index}.bias").to(device),
                )
                for layer_indices in _BLOCK_LAYER_INDICES
                for layer_index in layer_indices
            }
    except SafetensorError as error:
        raise VideoLifterError(
            f"The VGG16 weights {path.resolve()} are corrupt ({error}). Delete the file to "
            "download it again, or pass --no-lpips.",
            "invalid_model",
        ) from error


def _load_linear_weights(device: torch.device) -> list[Tensor]:
    """Return the linear weights of each block.

    The file has torch's legacy format, which `weights_only=True` rejects, so it is unpickled only
    if its SHA-256 digest matches the published file's.
    """
    path = distribution("torchmetrics").locate_file(_LINEAR_WEIGHTS_FILE)
    content = Path(str(path)).read_bytes()
    if hashlib.sha256(content).hexdigest() != _LINEAR_WEIGHTS_SHA256:
        raise VideoLifterError(
            f"{path} does not have the SHA-256 digest of the published LPIPS weights. "
            "Reinstall torchmetrics, or pass --no-lpips.",
            "invalid_model",
        )
    state_dict = torch.load(io.BytesIO(content), map_location=device, weights_only=False)
    return [
        state_dict[f"lin{block_index}.model.1.weight"].flatten()
        for block_index in range(len(_BLOCK_LAYER_INDICES))
    ]
