"""Scores reconstructions on withheld frames, for one clip or for a data set."""

from videolifter.evaluation.single_run import evaluate
from videolifter.evaluation.suite import benchmark

__all__ = ["benchmark", "evaluate"]
