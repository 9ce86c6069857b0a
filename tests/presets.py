"""Reduced preset budgets, for tests that train a scene."""

from contextlib import contextmanager
from dataclasses import replace

import pytest

from videolifter.lifting.optimisation.budgets import CPU_BUDGETS


@contextmanager
def shorten_presets(presets, budget_tables=(CPU_BUDGETS,), **budget_fields):
    """Override `budget_fields` of `presets` in each of `budget_tables`, inside the block."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        for budgets in budget_tables:
            for preset in presets:
                monkeypatch.setitem(budgets, preset, replace(budgets[preset], **budget_fields))
        yield
