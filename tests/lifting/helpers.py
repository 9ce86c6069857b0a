"""Synthetic training sets with ground-truth poses, and a metric on their views."""

import torch
import torch.nn.functional as F

from videolifter.geometry import Intrinsics
from videolifter.lifting.training_set import TrainingSet
from videolifter.splatting import render_view
from videolifter.synthetic import Room, arc


def create_training_set(size=(160, 120), frame_count=12, arc_degrees=44):
    intrinsics, room = Intrinsics.centred(*size, focal=0.9 * size[0]), Room()
    cameras, images, points = arc(intrinsics, frame_count, arc_degrees), [], []
    spacing = size[1] // 12
    pixels = intrinsics.compute_pixel_centres()[::spacing, ::spacing]
    for camera in cameras:
        colour, depth = room.render(camera)
        images.append(F.pad(torch.tensor(colour), (0, 1), value=255).permute(2, 0, 1))
        points.append(camera.unproject(pixels, depth[::spacing, ::spacing]).reshape(-1, 3))
    return TrainingSet(cameras, images, points, torch.device("cpu"))


def compute_training_psnr(model, training_set):
    views, errors = training_set.views, []
    for view_index, gain in enumerate(views.gains):
        colour = render_view(model, views, view_index).colour * torch.tensor(gain)
        errors.append(F.mse_loss(colour.permute(2, 0, 1), views.get_image(view_index)[:3] / 255))
    return float(-10 * torch.stack(errors).mean().log10())
