"""MASt3R (Leroy et al., 2024), the paper's prior: 3D points for the pixels of a pair of frames."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from videolifter.geometry import Camera, Intrinsics, Rigid
from videolifter.priors.learned import LearnedPrior, Prediction, normalise_confidence
from videolifter.tracking.estimators.robust_pose import estimate_absolute_pose

_RELEASED_ARCHITECTURE = {
    "pos_embed": "RoPE100", "img_size": (512, 512), "head_type": "catmlp+dpt",
    "output_mode": "pts3d+desc24", "two_confs": True, "depth_mode": ("exp", -math.inf, math.inf),
    "conf_mode": ("exp", 1, math.inf), "desc_conf_mode": ("exp", 0, math.inf),
    "enc_embed_dim": 1024, "enc_depth": 24, "enc_num_heads": 16,
    "dec_embed_dim": 768, "dec_depth": 12, "dec_num_heads": 12,
}  # fmt: skip
_ANY_ORIENTATION_OPTIONS = {"landscape_only": False, "patch_embed_cls": "PatchEmbedDust3R"}
_KEYFRAME_PAIR_COUNT = 2
"""The number of image pairs for a keyframe's depth. Each costs one forward pass."""
_POSE_STRIDE, _POSE_INLIER_PIXELS = 4, 5.0


class _PointMap(NamedTuple):
    """The network's output for one frame of a pair."""

    points: Tensor
    """(H, W, 3) in the coordinates of the pair's first camera."""
    confidence: Tensor
    """(H, W) from 1 upwards."""


class Mast3r(LearnedPrior):
    NAME = "mast3r"
    MODULE = "mast3r.model"
    INSTALL_COMMAND = (
        "pip install einops && git clone --recursive https://github.com/naver/mast3r && "
        "export PYTHONPATH=$PWD/mast3r"
    )
    HUB_NAME = "naver/MASt3R_ViTLarge_BaseDecoder_512_catmlpdpt_metric"
    IMAGE_SIDE, PATCH_SIZE = 512, 16

    @classmethod
    def _build_network(cls, settings: dict[str, Any]) -> nn.Module:
        from mast3r.model import AsymmetricMASt3R

        architecture = {
            name: settings.get(name, value) for name, value in _RELEASED_ARCHITECTURE.items()
        }
        return AsymmetricMASt3R(**architecture, **_ANY_ORIENTATION_OPTIONS)

    def _estimate_keyframe_depth(
        self, images: Tensor, cameras: list[Camera]
    ) -> tuple[Tensor, Tensor]:
        # The window's last frames are the farthest from the keyframe.
        keyframe_map, _ = self._predict_pairs(images[0], images[1:][-_KEYFRAME_PAIR_COUNT:])
        return keyframe_map.points[..., 2], normalise_confidence(keyframe_map.confidence)

    def _predict_geometry(self, images: Tensor) -> Prediction:
        keyframe_map, source_maps = self._predict_pairs(images[0], images[1:])
        intrinsics = _fit_intrinsics(keyframe_map)
        poses = [Rigid(), *(_fit_pose(source_map, intrinsics) for source_map in source_maps)]
        depths = [
            point_map.points @ images.new_tensor(pose.rotation[2]) + pose.translation[2]
            for point_map, pose in zip([keyframe_map, *source_maps], poses, strict=True)
        ]
        confidence = normalise_confidence(
            torch.stack([point_map.confidence for point_map in [keyframe_map, *source_maps]])
        )
        return Prediction(torch.stack(depths), confidence, poses, intrinsics.fx / intrinsics.width)

    def _predict_pairs(
        self, keyframe_image: Tensor, source_images: Tensor
    ) -> tuple[_PointMap, list[_PointMap]]:
        """Pair `keyframe_image` with each of `source_images`, at the scale of the first pair."""
        keyframe_maps: list[_PointMap] = []
        source_maps = []
        for source_image in source_images:
            views = (
                {"img": 2 * image[None] - 1, "instance": [0]}
                for image in (keyframe_image, source_image)
            )
            keyframe_output, source_output = self.network(*views)
            points = keyframe_output["pts3d"][0]
            scale = (
                (keyframe_maps[0].points.norm(dim=-1) / points.norm(dim=-1)).nanmedian()
                if keyframe_maps
                else 1
            )
            keyframe_maps.append(_PointMap(scale * points, keyframe_output["conf"][0]))
            source_maps.append(
                _PointMap(scale * source_output["pts3d_in_other_view"][0], source_output["conf"][0])
            )
        points, weights = (torch.stack(maps) for maps in zip(*keyframe_maps, strict=True))
        mean_points = (points * weights[..., None]).sum(0) / weights.sum(0)[..., None]
        return _PointMap(mean_points, weights.mean(0)), source_maps


def _sample_confident_points(
    point_map: _PointMap, intrinsics: Intrinsics
) -> tuple[np.ndarray, np.ndarray]:
    """Return the more confident half of a grid of points, and their pixels."""
    grid = np.s_[::_POSE_STRIDE, ::_POSE_STRIDE]
    points, confidence = (values[grid].double().cpu().numpy() for values in point_map)
    keep_mask = confidence >= np.median(confidence)
    return points[keep_mask], intrinsics.compute_pixel_centres()[grid][keep_mask]


def _fit_intrinsics(keyframe_map: _PointMap) -> Intrinsics:
    height, width = keyframe_map.confidence.shape
    points, pixels = _sample_confident_points(keyframe_map, Intrinsics.centred(width, height, 1))
    radii = np.linalg.norm(pixels - (width / 2, height / 2), axis=1)
    focal_length = np.median(radii * np.abs(points[:, 2]) / np.linalg.norm(points[:, :2], axis=1))
    return Intrinsics.centred(width, height, float(focal_length))


def _fit_pose(point_map: _PointMap, intrinsics: Intrinsics) -> Rigid:
    """Return the pose that projects the points to their own pixels, or the identity on failure."""
    points, pixels = _sample_confident_points(point_map, intrinsics)
    threshold = _POSE_INLIER_PIXELS / intrinsics.fx
    return estimate_absolute_pose(intrinsics.compute_rays(pixels), points, threshold, seed=0).pose
