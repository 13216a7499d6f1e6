"""Symmetric matrices on a network's parameters: the public operators, the solvers, the verdict."""

from ._verdict import DOUBTFUL, SINGULAR, judge, judged_factor

__all__ = ["DOUBTFUL", "SINGULAR", "judge", "judged_factor"]
