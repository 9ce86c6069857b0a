import math
from pathlib import Path

import numpy as np
import pytest

from tests.assertions import raises_code
from videolifter import Config


@pytest.mark.parametrize(
    "settings",
    [
        {"preset": "quick"}, {"device": "gpu"}, {"focal": 0}, {"focal": math.inf}, {"focal": "500"},
        {"fov": 180}, {"fov": math.nan}, {"seed": -1}, {"seed": 0.5}, {"seed": None},
        {"focal": 500, "fov": 60}, {"fov": 60, "poses": "sparse"},
        {"camera_distance": (1, 1, 2)}, {"camera_distance": (0, 1.5, 2)}, {"camera_distance": 3},
        {"camera_distance": (0, 1, 0)}, {"metric_depth": "a", "metric_model": "default"},
        {"metric_depth_unit": 1}, {"gaussian_count": 999}, {"step_count": 0}, {"step_count": 1.5},
        {"gaussian_count": 2000, "max_gaussians": 1000}, {"step_count": 10, "preset": "paper"},
        {"gaussian_count": 2000, "preset": "paper"},
    ],
    ids=str,
)  # fmt: skip
def test_error_names_invalid_setting(settings):
    with raises_code("invalid_argument", match=next(iter(settings))):
        Config(**settings)


def test_accepts_paths_and_numpy_scalars():
    assert Config(poses=Path("sparse")).poses == "sparse"
    assert Config(focal=np.float32(500), seed=np.int64(3)) == Config(focal=500, seed=3)
