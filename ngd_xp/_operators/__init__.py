"""Symmetric matrices on a network's parameters: the public operators, the solvers, the verdict."""

from .._linalg import DOUBTFUL, SINGULAR
from ._information import Fisher, FisherInverse, Information
from ._method import Method
from ._operator import Operator, export
from ._solver import Core, Iteration, Solver
from ._split import Split
from ._system import Covariance, Index, System, in_memory, row_slabs
from ._verdict import judge, judge_losses, judged_factor

__all__ = [
    "DOUBTFUL",
    "SINGULAR",
    "Core",
    "Covariance",
    "Fisher",
    "FisherInverse",
    "Index",
    "Information",
    "Iteration",
    "Method",
    "Operator",
    "Solver",
    "Split",
    "System",
    "export",
    "in_memory",
    "judge",
    "judge_losses",
    "judged_factor",
    "row_slabs",
]
