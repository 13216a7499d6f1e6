"""The estimators' optimizer: the default one, set to reach the statistical error soonest."""

from dataclasses import dataclass
from typing import Any, ClassVar

from .._backend import Array
from .._checks import fits
from .._network import Layout
from ._damped import DampedNaturalGradient
from ._evidence import FIRST_DECAY, Search
from ._newton import Effort, Newton, Step

_ROUGH = Effort(tol=0.1, steps=20, probes=1)
_LEAST_SHARE = 0.01  # of the ridge, that is added to λ: it keeps the free biases' diagonal positive


def _factor_is_cheaper(layout: Layout, rows: int) -> bool:
    """Both costs are in multiplications of a large product, and were fitted on one CPU thread."""
    n, m, p, d = layout.n, layout.m, layout.p, layout.d
    size = min(d, rows * p)
    forming = rows * min(p, 4) * d * (d + 150) if size == d else size * size * d
    products = _ROUGH.steps * (1 + _ROUGH.probes) * (5e6 + rows * m * (8 * (n + p) + 100))
    return forming + 2.5 * size**3 < 1.5e8 + products and fits((layout.count, d, size))


@dataclass(frozen=True)
class QuickDamped(DampedNaturalGradient):
    """It steps by the cheapest form of the data's matrix, and takes γ from that same solve.

    That γ counts λ as a penalty, and so is a little low, which the greater caution makes up for.
    """

    first_decay: float = FIRST_DECAY

    _search: ClassVar[Search] = Search(caution=6.0, rise=3.0)

    def init(self, net: Any) -> Any:
        state = super().init(net)
        return state._replace(decay=0 * state.decay + self.first_decay)

    def _by_data(
        self, newton: Newton, gradient: Array, damping: Array, ridge: Array, count: bool
    ) -> Step:
        layout = newton.net.layout
        damping = damping + _LEAST_SHARE * ridge[:, layout.span("a").start]
        if _factor_is_cheaper(layout, newton.objective.rows):
            return newton.by_factor(gradient, damping, ridge, count)
        return newton.by_iteration(gradient, damping, ridge, count, _ROUGH)
