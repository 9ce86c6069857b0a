from dataclasses import replace

import pytest

from tests.lifting.helpers import create_training_set
from videolifter.lifting.optimisation.budgets import CPU_BUDGETS
from videolifter.lifting.optimisation.schedule import Schedule
from videolifter.lifting.settings import MethodSettings


@pytest.fixture
def training_set():
    """Return twelve views of the synthetic room, with ground-truth poses."""
    return create_training_set()


@pytest.fixture
def budget():
    return replace(
        CPU_BUDGETS["fast"], seed_count=2500, step_count=400, max_gaussians=25_000, max_density=1
    )


@pytest.fixture
def schedule(training_set, budget):
    budget = replace(budget, node_steps=90)
    view_count = training_set.frame_count
    return Schedule(MethodSettings(), budget, 160 * 120, view_count, 2, max_gaussians=10**6)
