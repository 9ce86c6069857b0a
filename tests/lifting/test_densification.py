import numpy as np
import pytest
import torch

from videolifter.lifting.fragments.builder import build_fragment
from videolifter.lifting.optimisation import optimiser
from videolifter.lifting.optimisation.densification import (
    TURNOVER_FRACTION,
    compute_split_scores,
    densify_gaussians,
    select_top_gaussians,
)
from videolifter.lifting.optimisation.growth import Growth, has_stalled
from videolifter.lifting.optimisation.optimiser import Stage, optimise_model
from videolifter.priors import PlaneSweep
from videolifter.splatting import GaussianModel, render_view
from videolifter.splatting.ordering import compute_morton_order


@pytest.fixture
def trained_model(training_set):
    model, rng = (
        GaussianModel(build_fragment(training_set, 5, PlaneSweep(), 2500)),
        np.random.default_rng(0),
    )
    optimise_model(model, training_set.views, range(3, 8), Stage(50, 1), rng)
    return model


@pytest.mark.parametrize("count_factor", [0.85, 1.3])
def test_densification_reaches_target_and_preserves_rendering(
    training_set, trained_model, count_factor
):
    target_count = int(count_factor * trained_model.count)
    expected = render_view(trained_model, training_set.views, 5).colour
    densify_gaussians(trained_model, target_count)
    actual = render_view(trained_model, training_set.views, 5).colour
    assert trained_model.count == target_count
    assert (expected - actual).abs().mean() < 0.025


def test_only_scores_above_threshold_are_split(trained_model):
    indices = select_top_gaussians(trained_model, 10**6, TURNOVER_FRACTION)
    threshold = float(compute_split_scores(trained_model, indices).topk(100).values.min())
    densify_gaussians(trained_model, 10**6, threshold)
    assert trained_model.count == len(indices) + 100


def test_densification_leaves_frozen_gaussians_unchanged(trained_model):
    frozen_mask = torch.arange(trained_model.count) % 3 == 0
    trained_model.freeze_gaussians(frozen_mask)
    expected = trained_model.get_gaussians()[frozen_mask]
    densify_gaussians(trained_model, 2000)
    actual = trained_model.get_gaussians()[trained_model.get_frozen_mask()]
    assert trained_model.trainable_count == 2000
    assert all(map(torch.equal, actual.get_tensors(), expected.get_tensors()))


@pytest.mark.parametrize(
    ("losses", "expected"),
    [([], False), ([3, 4], False), ([3, 4, 2], False), ([4, 3, 5], False), ([4, 3, 5, 3.5], True)],
)
def test_growth_stalls_after_two_rounds_without_improvement(losses, expected):
    assert has_stalled(losses) == expected


def test_rising_validation_loss_stops_growth(training_set, trained_model, monkeypatch):
    monkeypatch.setattr(optimiser, "measure_validation_loss", lambda *_: len(counts))
    counts, views = [], training_set.views
    stage = Stage(60, 2, (0, 0.5), Growth(4 * trained_model.count, validation_views=(5,)))
    monkeypatch.setattr(optimiser, "DENSIFICATION_INTERVAL", 8)
    validation_record = views.records[5].copy()
    optimise_model(
        trained_model, views, range(3, 8), stage, np.random.default_rng(0),
        lambda _: counts.append(trained_model.count),
    )  # fmt: skip
    assert counts[0] < counts[1] < counts[2] and len(counts) > 4 and max(counts) == counts[2]
    assert views.records[5] == validation_record


def test_morton_order_improves_locality():
    means = torch.randn(4000, 3, generator=torch.Generator().manual_seed(0))
    order = compute_morton_order(means)
    assert sorted(order.tolist()) == list(range(4000))
    assert (
        means[order].diff(dim=0).norm(dim=1).median() < 0.2 * means.diff(dim=0).norm(dim=1).mean()
    )
    assert not len(compute_morton_order(means[:0]))
