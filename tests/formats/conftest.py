from dataclasses import replace

import numpy as np
import pytest
import torch

from videolifter import Gaussians, Result
from videolifter.scene.reconstruction import Observations, SparseReconstruction, UnposedFrame


@pytest.fixture
def result(small_cameras):
    """Return a result with frame 2 unposed, no points in the last view, and 1 unobserved point."""
    rng = np.random.default_rng(0)
    intrinsics = replace(small_cameras[0].intrinsics, fy=91, cx=47, k1=-0.05, k2=0.01)
    cameras = [
        replace(camera, intrinsics=intrinsics, timestamp=camera.index / 30)
        for camera in small_cameras
    ]
    unposed_camera = cameras.pop(2)
    points = rng.normal((0, -0.6, 0), 0.3, (20, 3))
    observed_point_ids = [rng.permutation(19)[:count] for count in (19, 12, 15, 9, 0)]
    reconstruction = SparseReconstruction(
        cameras,
        [
            Observations(ids, camera.project(points[ids])[0])
            for camera, ids in zip(cameras, observed_point_ids, strict=True)
        ],
        rng.random(5),
        points,
        rng.integers(0, 256, (20, 3), np.uint8),
        [UnposedFrame(2, unposed_camera.name, unposed_camera.timestamp, "too blurred")],
    )
    fields = (
        points,
        rng.normal(-2, 0.3, (20, 3)),
        rng.normal(size=(20, 4)),
        rng.normal(size=20),
        rng.normal(size=(20, 16, 3)),
    )
    gaussians = Gaussians(*(torch.tensor(field, dtype=torch.float32) for field in fields))
    return Result(reconstruction, {"seconds": {"tracking": 1.5}, "frames_used": [0, 3]}, gaussians)
