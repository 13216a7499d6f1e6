"""Coordinates over a network or a density, and their Fisher metric."""

from ._dense import factor_dense
from ._metric import Metric, within_range
from ._point import Point, widened
from ._reparametrized import Angles, Reparametrized, network_of

__all__ = [
    "Angles",
    "Metric",
    "Point",
    "Reparametrized",
    "factor_dense",
    "network_of",
    "widened",
    "within_range",
]
