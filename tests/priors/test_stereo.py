"""The default prior, compared with the ray tracer's depth."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.lifting.helpers import create_training_set
from videolifter.lifting.fragments.builder import create_stereo_window
from videolifter.priors import PlaneSweep
from videolifter.priors.sky import find_sky
from videolifter.priors.sparse import SparsePoints
from videolifter.support.image_ops import resize_images
from videolifter.synthetic import Room


@pytest.fixture(scope="module")
def window():
    return create_stereo_window(create_training_set((240, 180), frame_count=9, arc_degrees=24), 4)


def compute_depth_errors(prior, window):
    expected = Room().render(window.cameras[0]).depth
    depth, confidence = (
        resize_images(values, *expected.shape).numpy() for values in prior.estimate(window)
    )
    return np.abs(depth / expected - 1), confidence


def test_stereo_is_more_accurate_than_sparse_points(window):
    errors, confidence = compute_depth_errors(PlaneSweep(), window)
    sparse_errors, _ = compute_depth_errors(SparsePoints(), window)
    assert np.median(errors) < 0.01
    assert (errors > 0.05).mean() < 0.4 * (sparse_errors > 0.05).mean()
    assert errors[confidence > 0.8].mean() < 0.5 * errors[confidence < 0.3].mean()


def test_stereo_is_invariant_to_exposure(window):
    gains = torch.tensor([1, 0.6, 0.8, 0.7, 0.9])[:, None, None, None]
    errors, _ = compute_depth_errors(PlaneSweep(), replace(window, images=gains * window.images))
    assert np.median(errors) < 0.01


def test_textureless_frames_have_finite_low_confidence_depth(window):
    depth, confidence = PlaneSweep().estimate(replace(window, images=0 * window.images + 0.2))
    assert depth.isfinite().all() and depth.min() > 0 and confidence.median() < 0.1


def test_sky_detection_rejects_small_bright_regions():
    textured_image = 0.6 * torch.rand(3, 60, 80, generator=torch.Generator().manual_seed(0))
    sky_image, lamp_image, is_tracked = (
        textured_image.clone(),
        textured_image.clone(),
        torch.zeros(60, 80, dtype=bool),
    )
    sky_image[:, :25] = torch.tensor([[[0.55]], [[0.7]], [[0.95]]])
    lamp_image[:, :8, 30:40] = 1
    is_sky = find_sky(sky_image, is_tracked)
    assert is_sky[:22].all() and not is_sky[30:].any()
    assert not find_sky(lamp_image, is_tracked).any()
