"""Depth Anything 3 (Lin et al., 2025), which is conditioned on the cameras if they are known."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from videolifter.geometry import Camera, Rigid
from videolifter.priors.learned import LearnedPrior, Prediction, normalise_confidence

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_SINGLE_IMAGE_MODELS = ("da3mono", "da3metric")


class DepthAnything3(LearnedPrior):
    NAME = "da3"
    # Not its `api`, which imports exporters whose libraries need NumPy 1.
    MODULE = "depth_anything_3.model.da3"
    INSTALL_COMMAND = (
        "pip install addict einops omegaconf && "
        "pip install --no-deps git+https://github.com/ByteDance-Seed/Depth-Anything-3"
    )
    HUB_NAME = "depth-anything/DA3-BASE"
    IMAGE_SIDE, PATCH_SIZE = 504, 14

    @classmethod
    def _build_network(cls, settings: dict[str, Any]) -> nn.Module:
        from depth_anything_3.cfg import create_object, load_config
        from depth_anything_3.registry import MODEL_REGISTRY
        from depth_anything_3.utils.logger import LOG_LEVELS, logger

        model_name = str(settings.get("model_name"))
        if model_name not in MODEL_REGISTRY or model_name.startswith(_SINGLE_IMAGE_MODELS):
            raise ValueError(
                "its directory needs a config.json whose model_name is a multi-view model, "
                f"not {model_name!r}"
            )
        logger.level = LOG_LEVELS["ERROR"]  # upstream logs every forward pass
        return nn.ModuleDict({"model": create_object(load_config(MODEL_REGISTRY[model_name]))})

    def _predict_geometry(self, images: Tensor) -> Prediction:
        output = self._run_network(images)
        return Prediction(
            output["depth"][0].float(),
            normalise_confidence(output["depth_conf"][0]),
            [Rigid.from_matrix(pose) for pose in output["extrinsics"][0].float().cpu().numpy()],
            output["intrinsics"][0, :, 0, 0].median().item() / images.shape[-1],
        )

    def _estimate_keyframe_depth(
        self, images: Tensor, cameras: list[Camera]
    ) -> tuple[Tensor, Tensor]:
        # The network expects the first camera at the origin, and a median camera distance of 1.
        world_from_keyframe = cameras[0].cam_from_world.compute_inverse()
        poses = np.stack(
            [(camera.cam_from_world @ world_from_keyframe).as_matrix() for camera in cameras]
        )
        distances = np.sort(np.linalg.norm(poses[:, :3, 3], axis=1))
        poses[:, :3, 3] /= distances[(len(poses) - 1) // 2] or distances[-1] or 1
        intrinsics = cameras[0].intrinsics.resized(images.shape[-1], images.shape[-2])
        calibration = [
            [intrinsics.fx, 0, intrinsics.cx],
            [0, intrinsics.fy, intrinsics.cy],
            [0, 0, 1],
        ]
        calibrations = [calibration] * len(poses)
        output = self._run_network(
            images, images.new_tensor(poses)[None], images.new_tensor(calibrations)[None]
        )
        return output["depth"][0, 0].float(), normalise_confidence(output["depth_conf"][0, 0])

    def _run_network(self, images: Tensor, *cameras: Tensor) -> Any:
        mean, std = torch.tensor([_IMAGENET_MEAN, _IMAGENET_STD]).to(images)[..., None, None]
        with self._create_autocast():
            return self.network.get_submodule("model")(((images - mean) / std)[None], *cameras)
