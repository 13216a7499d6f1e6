"""Run the built-in online optimizers on NumPy arrays in compiled loops.

The loops and the optimizers' own `update` share one state, so either can go on from the other.
"""

import functools
import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._activations import BUILTINS, require_slope
from .._backend import NUMPY, spec
from .._backend._loops import online_kernels
from .._network import Data, Layout, Parts, Perceptron, resting_curvature
from .._tables import TRAINED_RANGE, coefficient_tables
from ..optim import AdaptiveNaturalGradient, GradientDescent, NaturalGradient
from ..optim._adaptive import AdaptiveState
from ..optim._natural import NaturalState
from ..optim._schedules import rates

Floats = NDArray[np.float64]

_BLAS_WORK = 2**19  # from this many rows times parameters on, a minibatch is quicker as products
_LARGEST_CORE = 500  # about where conjugate gradients take over
_MOST_RANK = 64  # of an update of the running inverse
_NETWORK_SECONDS = 0.05  # Python sees Ctrl-C only between calls, so one network takes no longer
_SLICE_SECONDS, _LEAST_SLICE = 1.0, 64  # for the whole batch: the progress bar moves so often
_COPIED_ENTRIES = 2**24
_OCTAVES, _TERMS = 21, 10  # of one unit's polynomials; they reach a norm of 2.6e5


class Reached(NamedTuple):
    net: Perceptron
    before: Perceptron  # ahead of the last update
    state: Any
    losses: Floats
    made: int


def _plain(x: Any) -> Floats:
    return np.require(x, np.float64, ("C", "A", "W"))


class Loop(ABC):
    """One optimizer's loop for one kind of network and minibatch."""

    def __init__(self, optimizer: Any, net: Perceptron, loss: int, size: int) -> None:
        layout = net.layout
        self.optimizer, self.layout, self.loss, self.size = optimizer, layout, loss, size
        self.whole = Layout(layout.batch, layout.n, layout.m, layout.outputs, Parts._fields)
        require_slope(net.activation)
        self.activation = str(net.activation)
        self.seconds = size * (5e-8 + 3e-8 * layout.m + 5e-10 * self.whole.d)  # for an update

    @abstractmethod
    def _run(self, net: Perceptron, state: Any, lesson: Any, batch: Any) -> Any:
        """Call the kernel, and return the next state."""

    def slice(self, state: Any) -> int:
        """How many updates to make in the next call."""
        count = max(_LEAST_SLICE, _SLICE_SECONDS / (self.seconds * self.layout.count))
        copied = _COPIED_ENTRIES / (self.size * self.layout.n * self.layout.count)
        return max(1, int(min(count, copied, _NETWORK_SECONDS / self.seconds)))

    def _theta(self, net: Perceptron) -> Floats:
        return _plain(self.whole.join(NUMPY, net.parts))

    def _network(self, like: Perceptron, theta: Floats) -> Perceptron:
        return like.with_parts(Parts(**self.whole.split(NUMPY, theta)), like.dtype)

    def advance(
        self, net: Perceptron, state: Any, made: int, data: Data, order: NDArray[np.intp]
    ) -> Reached | None:
        """Use the rows in `order`, up to the first update that any network's loop declines."""
        kernels, count = online_kernels(), math.ceil(order.shape[1] / self.size)
        if not all(part.dtype == np.float64 and part.flags.carray for part in (data.x, data.z)):
            data, order = data.take(order), np.arange(order.shape[1])[None, :]  # copy only these
        weights = data.x[:, :0, 0] if data.weights is None else data.weights[..., 0]
        table = (*map(_plain, (data.x, data.z, weights)), np.array(order, order="C"))
        lesson = kernels.Lesson(
            activation=BUILTINS[self.activation].kind,
            loss=self.loss,
            m=self.layout.m,
            starts=self.layout.starts,
            size=self.size,
            rates=rates("rate", self.optimizer.rate, made, count),
            cap=getattr(self.optimizer, "cap", None) or math.inf,
            limit=float(np.finfo(net.dtype).max),
        )
        while count:
            theta, networks = self._theta(net), self.layout.count
            losses, counts = np.zeros(networks), np.zeros(networks, np.intp)
            batch = kernels.Batch(
                *table, self.layout.d, theta, np.empty_like(theta), losses, counts
            )
            after = self._run(net, state, lesson._replace(rates=lesson.rates[:count]), batch)
            if counts.min() == count:
                nets = (self._network(net, each) for each in (theta, batch.before))
                return Reached(next(nets), next(nets), after, losses, count)
            count = int(counts.min())
        return None


class _Descent(Loop):
    def _run(self, net: Perceptron, state: Any, lesson: Any, batch: Any) -> Any:
        online_kernels().run("descent", self.seconds, lesson, batch)
        return (state or 0) + len(lesson.rates)


@functools.cache
def _polynomials(activation: str) -> Floats:
    """d₁ and d₂ at b = 0 on each panel of `natural.one_unit`, highest power first."""
    stretch, panels = online_kernels().STRETCH, online_kernels().PANELS
    t = np.polynomial.chebyshev.chebpts1(_TERMS)
    place = 1 + (np.arange(panels)[:, None] + (t + 1) / 2) / panels
    s = (2.0 ** np.arange(_OCTAVES)[:, None, None] * place - 1).reshape(-1, 1) / stretch
    units = coefficient_tables(activation, NUMPY, s, 0 * s, np.ones((len(s), 1, 1))).units
    values = units[:, 0, [spec.GG, spec.GGZZ]].reshape(_OCTAVES, panels, _TERMS, 2)
    return np.linalg.solve(np.vander(t), values)


class _Natural(Loop):
    def __init__(self, optimizer: Any, net: Perceptron, loss: int, size: int) -> None:
        super().__init__(optimizer, net, loss, size)
        layout, m = self.layout, self.layout.m
        self.core = core = layout.with_inputs(min(layout.n, m))
        lone = m == 1 and layout.trained == ("W",) and loss != spec.SOFTMAX
        self.lone = lone and not net.parts.b.any()
        self.seconds *= 2
        if not self.lone:
            # The integrals of sharp units take a hundred times longer than others, and a run may
            # come to them at any time. A tenth of that worst case bounds a call at half a second.
            refresh = 1e-4 * m * m + 1e-10 * core.d**3 + 2e-9 * m * m * layout.n
            self.seconds += 2e-10 * m * core.n * layout.n + 1e-9 * core.d**2
            self.seconds += refresh / optimizer.refresh

    def slice(self, state: Any) -> int:
        count, refresh = super().slice(state), self.optimizer.refresh
        return count if count < refresh else count - (state.made + count) % refresh

    def _run(self, net: Perceptron, state: Any, lesson: Any, batch: Any) -> Any:
        kernels, optimizer, p = online_kernels(), self.optimizer, self.layout.p
        metric = kernels.Metric(
            edges=BUILTINS[self.activation].edges,
            precision=np.full(p, resting_curvature(self.loss, p)),
            damping=np.full(1, optimizer.damping),
            starts=self.core.starts,
            order=self.core.d,
            reach=TRAINED_RANGE,
            refresh=min(optimizer.refresh, 2**62),
            age=state.made % optimizer.refresh,
        )
        anchors = self._theta(net if state.anchor is None else net.with_flat(state.anchor))
        rule, *extra = ("unit", _polynomials(self.activation)) if self.lone else ("network",)
        kernels.run(rule, self.seconds, lesson, batch, metric, anchors, *extra)
        anchor = self.layout.join(NUMPY, self._network(net, anchors).parts)
        return NaturalState(state.made + len(lesson.rates), anchor)


class _Adaptive(Loop):
    def __init__(self, optimizer: Any, net: Perceptron, loss: int, size: int) -> None:
        super().__init__(optimizer, net, loss, size)
        self.seconds += 5e-10 * self.layout.d**2 * (1 + size * (self.layout.p + 1))

    def _run(self, net: Perceptron, state: Any, lesson: Any, batch: Any) -> Any:
        kernels, optimizer, count, d = online_kernels(), self.optimizer, len(lesson.rates), batch.d
        epsilons, M = optimizer._epsilons(state.made, count), np.array(state.inverse, order="C")
        memory = kernels.Memory(epsilons, optimizer.damping, optimizer.first_order, state.cursor)
        kernels.run("running", self.seconds, lesson, batch, memory, M)
        last = min(self.size, batch.orders.shape[1] - (count - 1) * self.size)
        damped = (count - 1) * optimizer._damped(self.size, d) + optimizer._damped(last, d)
        return AdaptiveState(state.made + count, M, (state.cursor + damped) % d)


def loop_for(optimizer: Any, net: Any, loss: int, size: int) -> Loop | None:
    """The compiled loop, if there is one and it is the quicker. A subclass has none."""
    if not isinstance(net, Perceptron) or net.backend is not NUMPY:
        return None
    layout, kind = net.layout, type(optimizer)
    large = size > 1 and size * layout.n * layout.m > _BLAS_WORK
    if not isinstance(net.activation, str) or not layout.count or large:
        return None
    if kind is GradientDescent:
        return _Descent(optimizer, net, loss, size)
    core = layout.with_inputs(min(layout.n, layout.m))
    if kind is NaturalGradient and max(core.d, layout.m**2 // 4) <= _LARGEST_CORE:
        return _Natural(optimizer, net, loss, size)
    if kind is AdaptiveNaturalGradient and size * (layout.p + 1) <= _MOST_RANK:
        return _Adaptive(optimizer, net, loss, size)
    return None
