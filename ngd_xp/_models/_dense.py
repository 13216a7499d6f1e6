"""The earlier form of `DenseMetric.factor`."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from .._backend import Array, Backend
from .._linalg import Factor
from .._operators import judged_factor
from ._metric import DenseMetric, metric_of


def factor_dense(
    backend: Backend,
    matrices: Array,
    damping: Array,
    locate: Callable[[int], str],
    *,
    sizes: Array = None,
    remedy: str = "",
) -> Factor:
    sizes = backend.xp.linalg.diagonal(matrices) if sizes is None else sizes
    factor, status = judged_factor(backend, matrices, sizes, damping)
    status.report(SimpleNamespace(locate=locate), remedy=remedy)
    return factor


class Metric:
    """The earlier form of `metric_of`."""

    def __init__(self, net: Any, loss: int, curvature: float = 1.0) -> None:
        self._layout = net.layout
        if hasattr(net, "_information"):
            metric: Any = DenseMetric(net.backend, *net._information(1.0))
        else:
            metric = metric_of(net, curvature**-0.5, loss)
        self._metric, self.sizes, self.rough_inverse = metric, metric.sizes, metric.rough_inverse

    def inverse(self, damping: Array, vectors: int) -> Callable[[Array], Array]:
        solve, status = self._metric.inverse(damping, vectors)
        status.report(self._layout, damping_to="NaturalGradient")
        return solve
