"""Coordinates over a network or a density, and their Fisher metric."""

from .._fisher import check_solvable
from ._metric import DenseMetric, Metric, Product, metric_of, within_range
from ._point import Point, widened
from ._reparametrized import Angles, Reparametrized, network_of, pull_back

__all__ = [
    "Angles",
    "DenseMetric",
    "Metric",
    "Point",
    "Product",
    "Reparametrized",
    "check_solvable",
    "metric_of",
    "network_of",
    "pull_back",
    "widened",
    "within_range",
]
