"""The merge tree's units of work, and their results.

A job reads a fork of the training set and its child nodes, and has no side effects. So its result
does not depend on where or when it runs, and it can be retried or read from a checkpoint.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from videolifter.lifting.hierarchy.merging import Node
from videolifter.lifting.optimisation.schedule import Schedule
from videolifter.lifting.training_set import TrainingSet, ViewState


class NodeResult(NamedTuple):
    node: Node
    view_state: ViewState
    """The state of `node.views`."""

    def to(self, device: torch.device | str) -> NodeResult:
        return self._replace(node=self.node.to(device))


@dataclass(frozen=True, eq=False)
class NodeJob:
    name: str
    """Unique within a tree."""
    create_node: Callable[..., Node]
    """Takes a training set, the schedule and the nodes of `children`."""
    views: Collection[int]
    """The views whose images it reads."""
    children: Sequence[NodeResult] = ()

    def compute_result(self, training_set: TrainingSet, schedule: Schedule) -> NodeResult:
        training_set = training_set.fork_state()
        for child in self.children:
            training_set.set_state(child.node.views, child.view_state)
        child_nodes = (child.node.to(training_set.device) for child in self.children)
        node = self.create_node(training_set, schedule, *child_nodes)
        return NodeResult(node, training_set.get_state(node.views))
