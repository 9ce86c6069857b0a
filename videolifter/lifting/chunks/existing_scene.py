"""A finished scene that new inputs are added to. Its original frames are not needed."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from videolifter.capture.core.frame_source import compute_reduced_size
from videolifter.geometry import Camera
from videolifter.geometry.clipping import compute_near_plane
from videolifter.lifting.chunks.occlusion_maps import OcclusionMaps
from videolifter.lifting.chunks.overlap import sample_evenly
from videolifter.lifting.hierarchy.visibility import COVERED_ALPHA
from videolifter.scene.reconstruction import SparseReconstruction
from videolifter.splatting import GaussianModel, Gaussians, render_record, view_records
from videolifter.tracking import ReferenceView

_MAX_IMAGE_SIDE = 720
_MIN_REFERENCE_VIEWS, _GAUSSIANS_PER_REFERENCE_VIEW = 100, 4000


@dataclass(frozen=True, eq=False)
class ExistingScene:
    gaussians: Gaussians
    reconstruction: SparseReconstruction
    """Its cameras may have different intrinsics."""
    training_frames: Collection[int]
    pixel_count: int
    """The number of pixels in each of its training images."""

    def render_reference_views(self, device: torch.device) -> Iterator[ReferenceView]:
        """Yield renderings of the scene with depth, for relocalising the new frames."""
        model, views = GaussianModel(self.gaussians.to(device)), list(self._iterate_views())
        max_count = _MIN_REFERENCE_VIEWS + len(self.gaussians) // _GAUSSIANS_PER_REFERENCE_VIEW
        for view_index in sample_evenly(np.arange(len(views)), max_count):
            camera, record = views[view_index]
            rendering = render_record(model, record, camera.intrinsics)
            pixels = (255 * rendering.colour).round().clamp(0, 255).byte().contiguous()
            depth = rendering.surface_depth * (rendering.alpha > COVERED_ALPHA)
            yield ReferenceView(camera, pixels.cpu().numpy(), depth.cpu().numpy())

    def render_occlusion_maps(self, device: torch.device) -> OcclusionMaps:
        cameras, records = zip(*self._iterate_views(), strict=True)
        sizes = np.array(
            [(camera.intrinsics.width, camera.intrinsics.height) for camera in cameras]
        )
        return OcclusionMaps.from_model(
            GaussianModel(self.gaussians.to(device)), np.stack(records), sizes
        )

    def _iterate_views(self) -> Iterator[tuple[Camera, np.ndarray]]:
        """Yield a downscaled pinhole camera and its view record for each training frame."""
        reconstruction, training_frames = self.reconstruction, set(self.training_frames)
        for camera, observations in zip(
            reconstruction.cameras, reconstruction.observations, strict=True
        ):
            if camera.index in training_frames:
                point_ids = observations.point_ids
                points = reconstruction.points[point_ids if len(point_ids) else ...]
                distance = np.median(np.linalg.norm(points - camera.centre, axis=1))
                pinhole = camera.intrinsics.compute_pinhole_cover()
                size = compute_reduced_size((pinhole.width, pinhole.height), _MAX_IMAGE_SIDE)
                pinhole, near_plane = pinhole.resized(*size), compute_near_plane(distance)
                record = view_records.create_record(pinhole, camera.cam_from_world, near_plane)
                yield replace(camera, intrinsics=pinhole), record
