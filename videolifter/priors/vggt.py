"""VGGT (Wang et al., 2025): depth and cameras for a whole window in one pass."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from videolifter.geometry import Rigid
from videolifter.priors.learned import LearnedPrior, Prediction, normalise_confidence


class Vggt(LearnedPrior):
    NAME = "vggt"
    MODULE = "vggt.models.vggt"
    INSTALL_COMMAND = (
        "pip install einops && pip install --no-deps git+https://github.com/facebookresearch/vggt"
    )
    HUB_NAME = "facebook/VGGT-1B"
    IMAGE_SIDE, PATCH_SIZE = 518, 14

    @classmethod
    def _build_network(cls, settings: dict[str, Any]) -> nn.Module:
        from vggt.models.vggt import VGGT

        network = VGGT()
        network.point_head = network.track_head = None  # upstream recommends the depth head
        return network

    def _predict_geometry(self, images: Tensor) -> Prediction:
        from vggt.utils.pose_enc import pose_encoding_to_extri_intri

        # VGGT was not trained on portrait frames; upstream pads them to a square with white.
        height, width = images.shape[-2:]
        margin = max(0, height - width) // 2
        padded_images = F.pad(images, (margin, margin), value=1.0)
        with self._create_autocast():
            output = self.network(padded_images[None])
        poses, calibrations = pose_encoding_to_extri_intri(
            output["pose_enc"].float(), padded_images.shape[-2:]
        )
        columns = slice(margin, margin + width)
        return Prediction(
            output["depth"][0, :, :, columns, 0].float(),
            normalise_confidence(output["depth_conf"][0, :, :, columns]),
            [Rigid.from_matrix(pose) for pose in poses[0].cpu().numpy()],
            calibrations[0, :, 0, 0].median().item() / width,
        )
