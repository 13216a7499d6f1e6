"""From a network and its tables to the Fisher matrix: one System for each law of the inputs."""

from .._operators import Estimate, Fisher, FisherInverse
from ._build import cramer_rao_bound, fisher
from .white import Entries, White, check_solvable, survey

__all__ = [
    "Entries",
    "Estimate",
    "Fisher",
    "FisherInverse",
    "White",
    "check_solvable",
    "cramer_rao_bound",
    "fisher",
    "survey",
]
