"""Fragments, the merge tree and global refinement together, on ground-truth poses."""

import itertools
import time
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch

from tests.assertions import get_note_text
from tests.lifting.helpers import compute_training_psnr, create_training_set
from videolifter.config import Config
from videolifter.lifting import pipeline
from videolifter.lifting.chunks.gaussian_store import GaussianStore
from videolifter.lifting.hierarchy import executor
from videolifter.lifting.optimisation import global_refinement
from videolifter.lifting.optimisation.budgets import CPU_BUDGETS
from videolifter.lifting.optimisation.deadline import Deadline
from videolifter.lifting.pipeline import ChunkTrainer
from videolifter.lifting.settings import BudgetSettings, MethodSettings
from videolifter.priors import PlaneSweep
from videolifter.progress import Advance, Progress
from videolifter.splatting import GaussianModel, render_view, view_records
from videolifter.support.image_ops import apply_box_blur


def train_chunk(training_set, budget, progress=None, **options):
    config, progress = Config(**options), progress or Progress()
    settings, deadline = MethodSettings.from_config(config), Deadline(config.time_limit, progress)
    limits = asdict(BudgetSettings.from_config(config))
    trainer = ChunkTrainer(PlaneSweep(), budget, settings, progress, deadline, **limits)
    lifted_chunk = trainer.lift_chunk(training_set)
    return lifted_chunk.gaussians, lifted_chunk.counts


def test_training_reaches_psnr_and_completes_progress(training_set, budget):
    events = []
    gaussians, counts = train_chunk(training_set, budget, Progress(events.append))
    assert counts["fragments"] > 1 and gaussians.degree == 3
    assert compute_training_psnr(GaussianModel(gaussians), training_set) > 26
    for stage in ("merge fragments", "polish"):
        fractions = [
            event.done for event in events if isinstance(event, Advance) and event.stage == stage
        ]
        assert fractions == sorted(fractions) and fractions[-1] == pytest.approx(1, abs=0.25)


def test_concurrent_merging_matches_serial(training_set, budget, monkeypatch):
    budget = replace(budget, step_count=40, fragment_length=3)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        concurrent_gaussians, _ = train_chunk(training_set, budget)
    finally:
        torch.set_num_threads(thread_count)
    monkeypatch.setattr(executor, "MAX_WORKERS", 1)
    serial_set = create_training_set()
    serial_gaussians, _ = train_chunk(serial_set, budget)
    expected = compute_training_psnr(GaussianModel(serial_gaussians), serial_set)
    actual = compute_training_psnr(GaussianModel(concurrent_gaussians), training_set)
    assert actual == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("without", [None, "tree", "masks", "poses"])
def test_ablations_respect_max_gaussians(training_set, budget, without):
    initial_translations = view_records.get_translations(training_set.views.records)
    budget = replace(budget, step_count=150)
    gaussians, _ = train_chunk(training_set, budget, max_gaussians=1500, without=without)
    assert 1200 < len(gaussians) <= 1500
    assert compute_training_psnr(GaussianModel(gaussians), training_set) > 20
    translations = view_records.get_translations(training_set.views.records)
    assert np.array_equal(initial_translations, translations) == (without == "poses")


@pytest.mark.parametrize("gaussian_count", [1000, 12_000])
def test_requested_counts_override_preset(training_set, budget, gaussian_count):
    budget = replace(budget, max_gaussians=4000)
    gaussians, counts = train_chunk(
        training_set, budget, gaussian_count=gaussian_count, step_count=150
    )
    assert len(gaussians) == gaussian_count and counts["planned_steps"] == 150


def blur_views(training_set, view_indices, radius):
    for view_index in view_indices:
        colours = training_set.views.get_image(view_index)[:3]
        colours.copy_(apply_box_blur(apply_box_blur(colours.float(), radius), radius).round())
    return training_set


def test_blurred_input_gets_fewer_gaussians(training_set, budget):
    budget = replace(budget, step_count=200, min_split_score=0.2, min_gaussians=0)
    sharp_gaussians, _ = train_chunk(training_set, budget)
    blurred_gaussians, _ = train_chunk(blur_views(create_training_set(), range(12), 2), budget)
    assert len(blurred_gaussians) < 0.7 * len(sharp_gaussians)


def test_downweighting_blurred_frames_improves_psnr(budget):
    def compute_sharp_psnr(blurred_sharpness):
        training_set = blur_views(create_training_set(), range(1, 12, 3), 2)
        training_set.relative_sharpness[1::3] = blurred_sharpness
        gaussians, _ = train_chunk(training_set, replace(budget, step_count=200))
        return compute_training_psnr(GaussianModel(gaussians), create_training_set())

    assert compute_sharp_psnr(0.2) > compute_sharp_psnr(1) + 0.3


def test_free_memory_caps_gaussians_with_warning(training_set, budget, monkeypatch):
    monkeypatch.setattr(pipeline, "estimate_max_gaussians", lambda *_: 1500)
    monkeypatch.setattr(pipeline, "MIN_MEMORY_LIMIT", 1000)
    progress = Progress(lambda event: None)
    gaussians, _ = train_chunk(training_set, replace(budget, step_count=60), progress)
    assert len(gaussians) <= 1500 and "1,500" in get_note_text(progress.notes, "memory_limited")


def test_refinement_keeps_gaussians_despite_low_memory(training_set, budget, monkeypatch):
    budget = replace(budget, step_count=60, max_gaussians=4000)
    gaussians, _ = train_chunk(training_set, budget)
    monkeypatch.setattr(pipeline, "estimate_max_gaussians", lambda *_: 0)
    monkeypatch.setattr(pipeline, "MIN_MEMORY_LIMIT", 1000)
    progress = Progress(lambda event: None)
    budget = replace(budget, max_gaussians=2000, min_gaussians=0, min_split_score=100)
    trainer = ChunkTrainer(
        PlaneSweep(), budget, MethodSettings(), progress, Deadline(None, progress)
    )
    refined_chunk = trainer.refine_chunk(training_set, gaussians, GaussianStore())
    assert len(refined_chunk.gaussians) == len(gaussians) > 2000


def test_paper_preset_uses_fixed_length_fragments(training_set):
    budget = replace(
        CPU_BUDGETS["paper"], seed_count=2000, step_count=60, node_steps=30, registration_steps=10
    )
    gaussians, counts = train_chunk(training_set, budget)
    assert counts["fragments"] == 3
    assert compute_training_psnr(GaussianModel(gaussians), training_set) > 24


def test_time_limit_shortens_schedule(training_set, monkeypatch):
    # Each call advances `perf_counter` by 0.1 s, so the test is independent of machine load.
    call_counter = itertools.count()
    monkeypatch.setattr(time, "perf_counter", lambda: next(call_counter) / 10)
    progress = Progress()
    gaussians, counts = train_chunk(training_set, CPU_BUDGETS["best"], progress, time_limit=8)
    assert time.perf_counter() - progress.start_time < 8
    assert counts["planned_steps"] < 2000 and not progress.notes
    assert compute_training_psnr(GaussianModel(gaussians), training_set) > 22


def test_expired_time_limit_emits_note(training_set, budget):
    progress = Progress()
    progress.start_time -= 10
    gaussians, _ = train_chunk(training_set, budget, progress, time_limit=5)
    assert "5 s" in get_note_text(progress.notes[:1], "time_limit_exceeded")
    assert compute_training_psnr(GaussianModel(gaussians), training_set) > 16


@pytest.mark.parametrize("masked_views", [slice(6), slice(4, 8), slice(6, 12)])
def test_training_tolerates_fully_masked_fragments(training_set, budget, masked_views):
    views = training_set.views
    views.images[masked_views, 3] = 0
    gaussians, _ = train_chunk(training_set, replace(budget, step_count=100, fragment_length=2))
    assert all(tensor.isfinite().all() for tensor in gaussians.get_tensors())
    unmasked_view = masked_views.stop % 12
    colour = render_view(GaussianModel(gaussians), views, unmasked_view).colour.permute(2, 0, 1)
    assert (colour - views.get_image(unmasked_view)[:3] / 255).abs().mean() < 0.06


def add_moving_occluder(training_set):
    colour = torch.tensor([[[20]], [[230]], [[30]]])
    for view_index in range(training_set.frame_count):
        left = 10 + 11 * view_index
        training_set.views.get_image(view_index)[:3, 40:100, left : left + 26] = colour
    return training_set


def test_downweighting_transients_improves_psnr(budget, monkeypatch):
    def compute_static_scene_psnr():
        gaussians, _ = train_chunk(add_moving_occluder(create_training_set()), budget)
        return compute_training_psnr(GaussianModel(gaussians), create_training_set())

    downweighted_psnr = compute_static_scene_psnr()
    monkeypatch.setattr(global_refinement, "downweight_transients", lambda *_: None)
    assert downweighted_psnr > compute_static_scene_psnr() + 0.5
