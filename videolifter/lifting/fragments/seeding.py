"""Initialises Gaussians from an image and its depth: surface discs, smaller in detailed regions."""

from __future__ import annotations

import statistics

import torch
import torch.nn.functional as F
from torch import Tensor

from videolifter.geometry import Camera
from videolifter.priors import DepthMap
from videolifter.splatting import Gaussians, Views
from videolifter.splatting.gaussians import SH_C0, convert_matrices_to_quats
from videolifter.support.image_ops import compute_pixel_rays, resize_images

CELL_SIZES = (2, 4, 8, 16, 32)
"""The side length in pixels of a cell at each quadtree level."""
DISC_RADIUS = 0.7
"""A disc's standard deviation, as a fraction of its cell size."""
DISC_THICKNESS = 0.3
"""Its standard deviation along the normal, as a fraction of the radius."""
MAX_TILT = 5.0
DETAIL_VIEWS = 7


def seed_gaussians(
    image: Tensor, mask: Tensor, depth_map: DepthMap, camera: Camera, target_count: int
) -> Gaussians:
    """Return about `target_count` Gaussians for a (3, H, W) `image`, minus those outside `mask`."""
    intrinsics = camera.intrinsics
    inverse_depth = resize_images(1 / depth_map.depth, intrinsics.height, intrinsics.width)
    confidence = resize_images(depth_map.confidence, intrinsics.height, intrinsics.width)
    rays = compute_pixel_rays(intrinsics, image.device)
    gradients = torch.stack(torch.gradient(inverse_depth)[::-1])
    # Log depth is a fourth channel, so that no large disc spans a depth discontinuity.
    features = torch.cat([image, 0.5 * inverse_depth.log()[None]])
    maps = torch.cat([features, features.square().sum(0, True), rays[:2], gradients])
    maps = torch.cat([maps, torch.stack([inverse_depth, confidence, mask])])
    pyramid = _build_pyramid(maps)
    cell_errors = _compute_cell_errors(pyramid, len(features))
    leaf_masks = _build_quadtree(cell_errors, target_count)
    leaf_values = [
        level_maps[:, is_leaf] for level_maps, is_leaf in zip(pyramid, leaf_masks, strict=True)
    ]
    cells = torch.cat(leaf_values, 1).T
    leaf_counts = torch.stack([is_leaf.sum() for is_leaf in leaf_masks])
    cell_sizes = cells.new_tensor(CELL_SIZES).repeat_interleave(leaf_counts)
    keep_mask = cells[:, -1] > 0.25
    colours, _, rays, gradients, scalar_channels = cells[keep_mask].tensor_split([3, 5, 7, 9], 1)
    inverse_depth, confidence = scalar_channels[:, 0], scalar_channels[:, 1]
    return _create_discs(
        colours, rays, gradients, inverse_depth, confidence, cell_sizes[keep_mask], camera
    )


def count_detail_seeds(views: Views, max_cell_error: float) -> int:
    """Return a typical view's number of quadtree cells of at most `max_cell_error` each."""
    counts = []
    for view_index in range(len(views))[:: len(views) // DETAIL_VIEWS + 1]:
        colours, weights = (views.get_foreground(view_index) / 255).split(3)
        pyramid = _build_pyramid(torch.cat([colours, colours.square().sum(0, True), weights]))
        errors = _compute_cell_errors(pyramid, channel_count=3)
        split_count = sum(
            int((error * level_maps[-1] > max_cell_error).sum())
            for error, level_maps in zip(errors[1:], pyramid[1:], strict=True)
        )
        counts.append(errors[-1].numel() + 3 * split_count)
    return statistics.median_high(counts)


def _build_pyramid(maps: Tensor) -> list[Tensor]:
    """Return the means of (C, H, W) `maps` over the cells of each of `CELL_SIZES`."""
    pyramid = []
    for _ in CELL_SIZES:
        maps = F.avg_pool2d(maps, 2, ceil_mode=True)
        pyramid.append(maps)
    return pyramid


def _compute_cell_errors(pyramid: list[Tensor], channel_count: int) -> list[Tensor]:
    """Return each cell's squared error. The channel after the features has their squared norm."""
    return [
        (level_maps[channel_count] - level_maps[:channel_count].square().sum(0)) * cell_size**2
        for level_maps, cell_size in zip(pyramid, CELL_SIZES, strict=True)
    ]


def _build_quadtree(errors: list[Tensor], target_count: int) -> list[Tensor]:
    """Return a leaf mask for each level, after splitting the cells with the largest `errors`."""
    splittable_errors = torch.cat([error.flatten() for error in errors[1:]])
    split_count = min(max((target_count - errors[-1].numel()) // 3, 1), len(splittable_errors))
    threshold = splittable_errors.topk(split_count, sorted=False).values.min().clamp(min=1e-3)
    leaf_masks, is_node = [], torch.ones_like(errors[-1], dtype=torch.bool)
    for error, finer_error in zip(errors[:0:-1], errors[-2::-1], strict=True):
        is_split = is_node & (error > threshold)
        leaf_masks.append(is_node & ~is_split)
        is_child = is_split.repeat_interleave(2, 0).repeat_interleave(2, 1)
        is_node = is_child[: finer_error.shape[0], : finer_error.shape[1]]
    return [is_node, *leaf_masks[::-1]]


def _create_discs(
    colours: Tensor,
    rays: Tensor,
    inverse_depth_gradients: Tensor,
    inverse_depth: Tensor,
    confidence: Tensor,
    cell_sizes: Tensor,
    camera: Camera,
) -> Gaussians:
    focal_length, world_from_cam = camera.intrinsics.fx, camera.cam_from_world.compute_inverse()
    rotation = colours.new_tensor(world_from_cam.rotation)
    rays = F.pad(rays, (0, 1), value=1.0)
    # A steep gradient is more likely a discontinuity than a surface, and the gradient of a
    # low-confidence depth is unreliable.
    tilt = inverse_depth_gradients * (focal_length / inverse_depth)[:, None]
    tilt = tilt * (tilt.norm(dim=1, keepdim=True) < MAX_TILT) * (0.5 + 0.5 * confidence[:, None])
    tangent_x, tangent_y = (
        torch.eye(3).to(rays)[axis] - rays * tilt[:, axis, None] for axis in (0, 1)
    )
    normals = F.normalize(torch.linalg.cross(tangent_x, tangent_y) @ rotation.T, dim=1)
    tangent_x, tangent_y = tangent_x @ rotation.T, tangent_y @ rotation.T
    disc_axis_x = F.normalize(tangent_x, dim=1)
    disc_axis_y = torch.linalg.cross(normals, disc_axis_x)
    extents = [
        tangent_x.norm(dim=1),
        (tangent_y * disc_axis_y).sum(1),
        torch.full_like(cell_sizes, DISC_THICKNESS),
    ]
    radii = DISC_RADIUS * cell_sizes / (inverse_depth * focal_length)
    return Gaussians(
        means=(rays / inverse_depth[:, None]) @ rotation.T
        + colours.new_tensor(world_from_cam.translation),
        log_scales=(torch.stack(extents, 1) * radii[:, None]).log(),
        quats_wxyz=convert_matrices_to_quats(torch.stack([disc_axis_x, disc_axis_y, normals], 2)),
        opacity_logits=confidence,
        harmonics=((colours - 0.5) / SH_C0)[:, None],
    )
