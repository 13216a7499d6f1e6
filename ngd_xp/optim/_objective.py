"""What passes between an optimizer and the training loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from .._backend import Array, spec
from .._linalg import square_root
from .._models import network_of
from .._network import Data, Evaluation, Perceptron, Tangent

# A Perceptron, or anything else with its `parameters`, `dtype`, `with_flat`, `_backend` and the
# batch of its `_layout`, and with the `_information` of a Reparametrized.
Model: TypeAlias = Any

Function = Callable[[Model], tuple[Array, Array]]


@runtime_checkable
class Optimizer(Protocol):
    """What `train` needs of an optimizer."""

    def init(self, net: Perceptron) -> Any:
        """The state before the first update."""

    def update(self, net: Perceptron, state: Any, objective: Function) -> tuple[Perceptron, Any]:
        """The network and the state after one update."""


def flat(net: Model) -> Array:
    """Its parameters, (B, d)."""
    if isinstance(net, Perceptron):
        return net.layout.join(net.backend, net.parts)
    theta = net.parameters
    return net.backend.xp.reshape(theta, (net.layout.count, theta.shape[-1]))


def moved(net: Model, direction: Array, rate: float, cap: float | None = None) -> Model:
    """θ − rate·direction, with the step shortened to the length `cap`."""
    backend, theta = net.backend, flat(net)
    step = rate * direction
    if cap is not None:
        xp, step = backend.xp, backend.cast(step)
        unit = backend.at_least(xp.max(xp.abs(step), axis=-1, keepdims=True), cap)  # no overflow
        length = xp.sqrt(backend.vecdot(step / unit, step / unit))[:, None]
        step = step / unit * xp.minimum(unit, cap / backend.at_least(length, 1e-300))
    return net.with_flat(theta - backend.cast(step, theta.dtype))


class Objective(ABC):
    """The mean loss on some examples, with the last answer kept.

    A user's optimizer only calls it. The built-in ones also use its methods.
    """

    loss = spec.SQUARED
    _net: Model = None
    _answer: Evaluation

    @abstractmethod
    def _evaluate(self, net: Model, slopes: bool) -> Evaluation: ...

    def evaluate(self, net: Model, *, slopes: bool = True) -> Evaluation:
        if net is not self._net or (slopes and self._answer.gradient is None):
            self.remember(net, self._evaluate(net, slopes))
        return self._answer

    def remember(self, net: Model, answer: Evaluation) -> None:
        self._net, self._answer = net, answer

    def __call__(self, net: Model) -> tuple[Array, Array]:
        answer, layout, backend = self.evaluate(net), net.layout, net.backend
        return layout.unflatten(backend, answer.loss), layout.unflatten(backend, answer.gradient)


class _Given(Objective):
    def __init__(self, function: Function) -> None:
        self._function = function

    def _evaluate(self, net: Model, slopes: bool) -> Evaluation:
        (loss, gradient), xp, layout = self._function(net), net.backend.xp, net.layout
        if getattr(loss, "size", None) == layout.count or getattr(loss, "shape", 0) == layout.batch:
            loss = xp.reshape(loss, (layout.count,))  # the online rules take any, or None
        elif isinstance(loss, float | int):
            loss = net.backend.zeros((layout.count,)) + loss
        if not hasattr(gradient, "shape"):
            gradient = net.backend.put(gradient, net.dtype)
        d = flat(net).shape[-1]
        gradient = xp.reshape(xp.broadcast_to(gradient, (*layout.batch, d)), (layout.count, d))
        return Evaluation(loss, None, gradient)


def as_objective(function: Function) -> Objective:
    """A function from a user's own loop is taken to be a squared error."""
    return function if isinstance(function, Objective) else _Given(function)


class Examples(Objective):
    """An objective that can be cut into minibatches."""

    rows: int
    dtype: Any

    @abstractmethod
    def take(self, rows: NDArray[np.intp]) -> "Examples":
        """The rows (1 or B, k): the same for all networks, or each one's own."""

    @abstractmethod
    def scores(self, net: Model) -> Array:
        """Float64 rows, (B, at most d, d), whose Gram matrix is these examples' Fisher matrix."""


class Table(Examples):
    """Inputs and targets, for a Perceptron or a Reparametrized."""

    def __init__(self, data: Data, penalty: Array = None) -> None:
        self.penalty = penalty  # (1 or B, d): each parameter's factor in a decay of the weights
        self.data, self.rows, self.loss = data, data.rows, data.loss
        self.dtype = data.x.dtype

    def take(self, rows: NDArray[np.intp]) -> "Table":
        return Table(self.data.take(rows))

    def _evaluate(self, net: Model, slopes: bool) -> Evaluation:
        inner = network_of(net)
        answer = self.data.evaluate(inner.parts, inner.activation, inner.layout, slopes=slopes)
        if inner is net or not slopes:
            return answer
        return answer._replace(gradient=net._pull_back(answer.gradient[:, None, :])[:, 0, :])

    def scores(self, net: Model) -> Array:
        inner, data, backend, xp = network_of(net), self.data, net.backend, net.backend.xp
        weights = [] if data.weights is None else [data.weights]

        def columns(x: Array, z: Array, weights: Array = None) -> Iterator[Array]:
            some = Data(backend, x, z, data.loss, weights=weights)
            tangent = Tangent(some, inner.parts, inner.activation, inner.layout)
            for rows in tangent.slabs():
                each = tangent.columns(rows) * (some.rows / self.rows) ** 0.5
                yield each if inner is net else net._pull_back(each.mT).mT

        def gram(*arrays: Array) -> tuple[Array]:
            return (sum(backend.inner(each, each) for each in columns(*arrays)),)

        if self.rows * inner.layout.p <= flat(net).shape[-1]:
            arrays = map(backend.gather, (data.x, data.z, *weights))
            return xp.concat(list(columns(*arrays)), axis=-1).mT
        (matrix,) = backend.total(gram, 1, data.x, data.z, *weights)
        finite = xp.all(xp.isfinite(matrix), axis=(1, 2), keepdims=True)
        matrix = xp.where(finite, matrix, xp.zeros_like(matrix))  # an eigensolver would raise
        return square_root(backend, matrix, xp.linalg.diagonal(matrix)) / backend.cast(finite)
