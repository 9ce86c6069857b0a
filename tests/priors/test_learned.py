"""The learned priors' adapters. Tests against an upstream package run if it is installed."""

import argparse
import json
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_model
from torch import nn

from tests.assertions import raises_code
from videolifter.config import Config
from videolifter.geometry import Intrinsics
from videolifter.priors import Window
from videolifter.priors.da3 import DepthAnything3
from videolifter.priors.factory import check_prior
from videolifter.priors.mast3r import Mast3r
from videolifter.priors.vggt import Vggt
from videolifter.synthetic import Room, arc

CPU = torch.device("cpu")
LANDSCAPE, PORTRAIT = Intrinsics.centred(112, 56, focal=100), Intrinsics.centred(56, 112, focal=100)


def create_window(intrinsics):
    cameras = arc(intrinsics, 3, degrees=25)
    images = torch.tensor(np.array([Room().render(camera).colour for camera in cameras]))
    return Window(images.permute(0, 3, 1, 2) / 255, cameras, torch.ones(1, 3), intrinsics)


def assert_poses_match(prediction, cameras, tolerance):
    for pose, camera in zip(prediction.cam_from_world, cameras, strict=True):
        actual = pose @ prediction.cam_from_world[0].compute_inverse()
        expected = camera.cam_from_world @ cameras[0].cam_from_world.compute_inverse()
        assert np.allclose(actual.as_matrix(), expected.as_matrix(), atol=tolerance)
    intrinsics = cameras[0].intrinsics
    assert prediction.focal == pytest.approx(intrinsics.fx / intrinsics.width, rel=tolerance)


def assert_valid_outputs(prior, window, size):
    depth, confidence = prior.estimate(window)
    assert depth.shape == confidence.shape == size
    assert depth.isfinite().all() and depth.min() > 0
    assert 0 <= confidence.min() <= confidence.max() <= 1
    prediction = prior.predict(window.images)
    assert prediction.depth.shape == prediction.confidence.shape == (3, *size)
    assert len(prediction.cam_from_world) == 3


@pytest.fixture(autouse=True)
def reduce_image_size(monkeypatch):
    torch.manual_seed(0)
    for prior in (Mast3r, Vggt, DepthAnything3):
        monkeypatch.setattr(prior, "IMAGE_SIDE", 112)


class GroundTruthPairNetwork(nn.Module):
    """Like MASt3R, outputs both frames' points in the first's coordinates, at a per-pair scale."""

    def __init__(self, window):
        super().__init__()
        self.cameras, self.call_count = window.cameras, 0

    def forward(self, keyframe_input, source_input):
        self.call_count += 1
        height, width = keyframe_input["img"].shape[-2:]
        assert -1 <= keyframe_input["img"].min() < -0.3 and height % 16 == width % 16 == 0
        rng, outputs = np.random.default_rng(self.call_count), []
        for camera, name in zip(
            (self.cameras[0], self.cameras[self.call_count]),
            ("pts3d", "pts3d_in_other_view"),
            strict=True,
        ):
            camera = replace(camera, intrinsics=camera.intrinsics.resized(width, height))
            world_points = camera.unproject(
                camera.intrinsics.compute_pixel_centres(), Room().render(camera).depth
            )
            points = self.cameras[0].cam_from_world.transform_points(world_points) + rng.normal(
                0, 0.003, world_points.shape
            )
            confidence = 5 + torch.rand(1, height, width)
            outputs.append(
                {name: self.call_count * torch.tensor(points[None]).float(), "conf": confidence}
            )
        return outputs


@pytest.mark.parametrize("size", [(112, 64), (64, 112)])
def test_point_maps_recover_depth_and_poses(size):
    window = create_window(Intrinsics.centred(*size, focal=100))
    expected = np.array([Room().render(camera).depth for camera in window.cameras])
    prediction = Mast3r(GroundTruthPairNetwork(window), CPU).predict(window.images)
    assert_poses_match(prediction, window.cameras, 0.03)
    assert np.allclose(prediction.depth, expected, rtol=0.02)
    assert np.allclose(
        Mast3r(GroundTruthPairNetwork(window), CPU).estimate(window).depth, expected[0], rtol=0.01
    )


@pytest.mark.parametrize("prior", [Mast3r, Vggt, DepthAnything3])
def test_missing_package_error_has_install_command(prior, monkeypatch):
    monkeypatch.setitem(sys.modules, prior.MODULE, None)
    with raises_code("dependency_missing") as error_info:
        check_prior(Config(prior=prior.NAME), frame_source=None)
    assert prior.INSTALL_COMMAND in str(error_info.value)
    assert (
        prior.INSTALL_COMMAND.split(" && ")[-1]
        in (Path(__file__).parents[2] / "docs/priors.md").read_text()
    )


class TinyPrior(Vggt):
    MODULE = "json"

    @classmethod
    def _build_network(cls, settings):
        return nn.Linear(settings.get("inputs", 2), 2)


def test_each_checkpoint_format_loads(tmp_path):
    network = nn.Linear(2, 2)
    save_model(network, tmp_path / "model.safetensors")
    torch.save(network.state_dict(), tmp_path / "bare.pt")
    torch.save({"model": network.state_dict(), "args": argparse.Namespace()}, tmp_path / "a.pth")
    for name in ("", "model.safetensors", "bare.pt", "a.pth"):
        assert torch.equal(
            TinyPrior.load_checkpoint(str(tmp_path / name), CPU).network.weight, network.weight
        )


@pytest.mark.parametrize(
    ("contents", "message", "code"),
    [
        (None, "does not exist", "input_not_found"),
        (b"<html>", "is corrupt", "invalid_model"),
        ({"other.weight": torch.ones(2)}, "lacks 100% of the weights", "invalid_model"),
        (nn.Linear(3, 2).state_dict(), "not a checkpoint for the prior vggt", "invalid_model"),
        ({"model": Config()}, "not a checkpoint", "invalid_model"),
    ],
)
def test_invalid_checkpoint_is_rejected(tmp_path, contents, message, code):
    checkpoint_path = tmp_path / "weights.pt"
    if isinstance(contents, bytes):
        checkpoint_path.write_bytes(contents)
    elif contents is not None:
        torch.save(contents, checkpoint_path)
    with raises_code(code, match=message):
        TinyPrior.load_checkpoint(str(checkpoint_path), CPU)


def test_legacy_checkpoint_is_rejected(tmp_path):
    path = tmp_path / "weights.pth"
    torch.save(nn.Linear(2, 2).state_dict(), path, _use_new_zipfile_serialization=False)
    with raises_code("invalid_model", match="can run code"):
        TinyPrior.load_checkpoint(str(path), CPU)


def test_download_error_suggests_local_weights(monkeypatch):
    def fail_download(name, file_name):
        raise FileNotFoundError(name)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail_download)
    for weights, name in [(None, TinyPrior.HUB_NAME), ("owner/Model-1.1", "owner/Model-1.1")]:
        with raises_code("download_failed", match=f"Cannot download {name} .* --weights"):
            TinyPrior.load_checkpoint(weights, CPU)


def create_camera_matrices(window, size):
    """Return the ground-truth poses and calibrations in the format of VGGT and DA3, for `size`."""
    poses = torch.tensor(np.array([camera.cam_from_world.as_matrix() for camera in window.cameras]))
    calibration = torch.tensor([[100, 0, size[1] / 2], [0, 100, size[0] / 2], [0, 0, 1]])
    return poses[None].float(), calibration.expand(1, 3, 3, 3)


@pytest.mark.parametrize("intrinsics", [LANDSCAPE, PORTRAIT])
def test_mast3r_adapter_matches_upstream(tmp_path, intrinsics):
    upstream = pytest.importorskip("mast3r.model", reason="needs MASt3R")
    architecture = {"enc_embed_dim": 64, "enc_depth": 1, "enc_num_heads": 2, "dec_embed_dim": 64}
    architecture |= {"dec_depth": 10, "dec_num_heads": 2, "pos_embed": "RoPE100", "two_confs": True}
    architecture |= {
        "head_type": "catmlp+dpt",
        "output_mode": "pts3d+desc24",
        "img_size": (512, 512),
    }
    network = upstream.AsymmetricMASt3R(**architecture)
    network.downstream_head1.dpt.head[-1].bias.data[2] = 1  # in front of the camera
    network.save_pretrained(tmp_path)
    prior = Mast3r.load_checkpoint(str(tmp_path), CPU)
    assert torch.equal(prior.network.decoder_embed.weight, network.decoder_embed.weight)
    assert_valid_outputs(
        prior, create_window(intrinsics), (64, 112) if intrinsics is LANDSCAPE else (112, 64)
    )


@pytest.mark.parametrize("intrinsics", [LANDSCAPE, PORTRAIT])
def test_vggt_adapter_matches_upstream(tmp_path, monkeypatch, intrinsics):
    upstream = pytest.importorskip("vggt.models.vggt", reason="needs VGGT")
    from vggt.utils.pose_enc import extri_intri_to_pose_encoding

    monkeypatch.setattr(upstream, "Aggregator", partial(upstream.Aggregator, patch_embed="conv"))
    monkeypatch.setattr(upstream, "VGGT", partial(upstream.VGGT, embed_dim=64))
    torch.save(upstream.VGGT().state_dict(), tmp_path / "model.pt")
    prior, window = Vggt.load_checkpoint(str(tmp_path / "model.pt"), CPU), create_window(intrinsics)
    assert_valid_outputs(prior, window, (intrinsics.height, intrinsics.width))

    size = intrinsics.height, max(intrinsics.width, intrinsics.height)
    encoding = extri_intri_to_pose_encoding(*create_camera_matrices(window, size), size)
    prior.network.camera_head.register_forward_hook(lambda *_: [encoding])
    assert_poses_match(prior.predict(window.images), window.cameras, 1e-4)


@pytest.mark.parametrize("intrinsics", [LANDSCAPE, PORTRAIT])
def test_da3_adapter_matches_upstream(tmp_path, capsys, intrinsics):
    pytest.importorskip("depth_anything_3.model.da3", reason="needs Depth Anything 3")
    from depth_anything_3.model.utils.transform import extri_intri_to_pose_encoding

    settings = {"model_name": "da3-small"}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    save_model(DepthAnything3._build_network(settings), tmp_path / "model.safetensors")
    prior, window = DepthAnything3.load_checkpoint(str(tmp_path), CPU), create_window(intrinsics)
    encoder_inputs = []
    prior.network.model.cam_enc.register_forward_pre_hook(
        lambda _, inputs: encoder_inputs.append(inputs)
    )
    assert_valid_outputs(prior, window, size := (intrinsics.height, intrinsics.width))
    assert capsys.readouterr().out == ""

    poses, calibrations = create_camera_matrices(window, size)
    ((actual_poses, actual_calibrations, _),) = encoder_inputs
    relative_poses = poses[0] @ poses[0, 0].inverse()
    relative_poses[:, :3, 3] /= relative_poses[:, :3, 3].norm(dim=1).median()
    assert torch.allclose(actual_poses[0], relative_poses, atol=1e-5) and torch.allclose(
        actual_calibrations, calibrations
    )

    # Its head outputs world_from_cam.
    encoding = extri_intri_to_pose_encoding(poses.inverse(), calibrations, size)
    prior.network.model.cam_dec.register_forward_hook(lambda *_: encoding)
    assert_poses_match(prior.predict(window.images), window.cameras, 1e-4)
