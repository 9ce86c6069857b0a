"""The effect of each component of the hierarchical aligner."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from videolifter.config import Config
from videolifter.geometry import Rigid, Similarity
from videolifter.lifting.fragments.builder import Fragment, partition_by_overlap
from videolifter.lifting.hierarchy.alignment import estimate_alignment
from videolifter.lifting.hierarchy.gap_filling import fill_gap, find_largest_gaps
from videolifter.lifting.hierarchy.merging import (
    concatenate_nodes,
    create_leaf,
    merge_nodes,
    optimise_node,
)
from videolifter.lifting.hierarchy.pose_registration import register_views
from videolifter.lifting.hierarchy.visibility import find_duplicates, find_unexplained_pixels
from videolifter.lifting.optimisation.optimiser import Stage, optimise_model
from videolifter.lifting.settings import MethodSettings
from videolifter.priors import PlaneSweep
from videolifter.splatting import GaussianModel, Gaussians

MISALIGNMENT = Similarity(
    1.03, Rotation.from_rotvec([0.01, -0.02, 0.01]).as_matrix(), np.full(3, 0.04)
)


@pytest.fixture
def leaves(training_set, schedule):
    fragments = Fragment(range(6), 3), Fragment(range(6, 12), 8)
    nodes = (create_leaf(training_set, schedule, PlaneSweep(), fragment) for fragment in fragments)
    return [optimise_node(training_set, schedule, node) for node in nodes]


def create_error_function(training_set, view_index):
    """Return a function for the mean reprojection error relative to the view's current pose."""
    points = training_set.get_points(view_index)
    expected = training_set.get_camera(view_index).project(points)[0]

    def compute_error():
        actual = training_set.get_camera(view_index).project(points)[0]
        return np.linalg.norm(actual - expected, axis=1).mean()

    return compute_error


def perturb_pose(views, view_index, seed):
    rotation_vector, translation = np.random.default_rng(seed).normal(0, 0.006, (2, 3))
    perturbation = Rigid(Rotation.from_rotvec(rotation_vector).as_matrix(), 3 * translation)
    views.set_pose(view_index, perturbation @ views.get_pose(view_index))


def test_joint_optimisation_recovers_perturbed_poses(training_set, leaves):
    error_functions = {
        view_index: create_error_function(training_set, view_index) for view_index in (2, 5, 9)
    }
    for view_index in error_functions:
        perturb_pose(training_set.views, view_index, seed=view_index)
    initial_error = np.mean([compute_error() for compute_error in error_functions.values()])
    model, rng = GaussianModel(concatenate_nodes(leaves).gaussians), np.random.default_rng(0)
    optimise_model(model, training_set.views, range(12), Stage(700, 1), rng)
    final_error = np.mean([compute_error() for compute_error in error_functions.values()])
    assert initial_error > 1 and final_error < initial_error / 2


def test_registration_updates_pose_but_not_gaussians(training_set, leaves):
    compute_error, model = (
        create_error_function(training_set, 4),
        GaussianModel(leaves[0].gaussians),
    )
    perturb_pose(training_set.views, 4, seed=1)
    initial_error = compute_error()
    register_views(model, training_set.views, [4], step_count=100)
    assert compute_error() < initial_error / 4
    assert torch.equal(model.get_gaussians().means, leaves[0].gaussians.means)


@pytest.mark.parametrize("without", [None, "alignment"])
def test_merge_corrects_misalignment(training_set, schedule, leaves, without):
    compute_error = create_error_function(training_set, 8)
    training_set.transform_views(leaves[1].views, MISALIGNMENT)
    misaligned_leaf = replace(
        leaves[1], gaussians=leaves[1].gaussians.apply_similarity(MISALIGNMENT)
    )
    assert compute_error() > 2
    settings = MethodSettings.from_config(Config(without=without))
    schedule = replace(schedule, settings=settings, budget=replace(schedule.budget, node_steps=1))
    merge_nodes(training_set, schedule, leaves[0], misaligned_leaf)
    assert (compute_error() < 0.6) == (without is None)


def test_alignment_returns_none_for_aligned_nodes(training_set, leaves):
    reference, incoming = (GaussianModel(leaf.gaussians) for leaf in leaves)
    assert estimate_alignment(reference, incoming, training_set.views, [6, 7, 8], stride=1) is None


def test_duplicate_detection_excludes_new_foreground(training_set, leaves):
    """Use a reference with only the wall behind a sphere, which an alpha test would remove."""
    incoming = leaves[1].gaussians
    is_on_sphere = (incoming.means - torch.tensor([0, -0.98, 0])).norm(dim=1) < 0.45
    centre = torch.tensor(training_set.get_camera(8).centre).float()
    sphere_gaussians = incoming[is_on_sphere]
    wall_gaussians = replace(
        sphere_gaussians,
        means=2 * sphere_gaussians.means - centre,
        log_scales=sphere_gaussians.log_scales + np.log(2),
    )
    reference = GaussianModel(
        Gaussians.concatenate_subsets([incoming[~is_on_sphere], wall_gaussians])
    )
    is_duplicate = find_duplicates(
        reference, GaussianModel(incoming), training_set.views, [8], stride=1
    )
    assert is_on_sphere.sum() > 50
    assert is_duplicate[is_on_sphere].float().mean() < 0.05
    assert is_duplicate[~is_on_sphere].float().mean() > 0.6


def test_gap_filling_covers_regions_outside_keyframes(training_set, schedule, leaves):
    views, leaf = training_set.views, leaves[0]

    def compute_gap_fraction(node):
        return find_unexplained_pixels(GaussianModel(node.gaussians), views, 10, stride=1).mean()

    gaps = find_largest_gaps(views, leaf.gaussians, [-1, 3, 12], schedule.tree_stride)
    gap_nodes = [fill_gap(training_set, schedule, PlaneSweep(), *gap) for gap in gaps.items()]
    initial_fraction = compute_gap_fraction(leaf)
    assert initial_fraction > 0.15
    assert compute_gap_fraction(concatenate_nodes([leaf, *gap_nodes])) < initial_fraction / 2


@pytest.mark.parametrize("max_count", [1, 2, 50])
def test_fragments_partition_all_views(training_set, max_count):
    fragments = partition_by_overlap(training_set, max_count)
    assert len(fragments) <= max_count
    assert [view_index for fragment in fragments for view_index in fragment.views] == list(
        range(12)
    )
    assert all(fragment.keyframe in fragment.views for fragment in fragments)
