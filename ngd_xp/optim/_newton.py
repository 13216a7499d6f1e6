"""One damped step of the default optimizer, by the sample-free matrix or by the data's own."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._backend import Array
from .._checks import fits
from .._inputs import emphasised
from .._linalg import ConjugateGradients, Factor
from .._network import Evaluation, Perceptron, forward
from .._objective import Table
from ._ridge import Ridge

_LEAST_CURVATURE = 1e-30
# The data's matrix is formed if that takes few flops, or no more than an iteration would.
_FEW_FLOPS, _SMALL = 4e9, 1000
_TRACE = 1e-3


class Effort(NamedTuple):
    """Where conjugate gradients stop, and how many random probes estimate γ."""

    tol: float
    steps: int
    probes: int


_FULL = Effort(0.05, 40, 2)


class Step(NamedTuple):
    change: Array  # (B, d), to be subtracted
    # (B,), if asked for: how many parameters the data determine, about Tr H(H + ridge)⁻¹
    determined: Array = None


class Newton:
    """Solves (H + diag(ridge) + λI)δ = gradient at one network, for any λ.

    Here H is either matrix. The objective keeps each, so that it serves again after a refusal.
    """

    def __init__(self, net: Any, objective: Any, answer: Evaluation) -> None:
        self.net, self.objective, self.backend = net, objective, net.backend
        self.answer = answer

    def _sample_free(
        self, damping: Array, ridge: Array, vectors: int
    ) -> tuple[Callable[[Array], Array], Array]:
        """A product with roughly that inverse and, given `ridge`, its matrix's diagonal."""
        backend, xp, gain = self.backend, self.backend.xp, 1.0 + 0 * damping
        metric = self.objective.metric(self.net)
        if self.answer.curvature is not None:
            gain = backend.at_least(backend.cast(self.answer.curvature), _LEAST_CURVATURE)
        if ridge is None:
            solve = metric.rough_inverse(damping / gain, vectors)
            return lambda V: backend.cast(solve(V)) / gain[:, None, None], None
        # Only a multiple of I keeps the structure. Scaling makes up the diagonal for the rest.
        even = xp.min(xp.where(ridge > 0, ridge, xp.max(ridge, axis=-1, keepdims=True)), axis=-1)
        solve = metric.rough_inverse((damping + even) / gain, vectors)
        sizes = gain[:, None] * metric.sizes() + (damping + even)[:, None]
        wanted = sizes + backend.at_least(ridge - even[:, None], 0.0)
        scale = xp.sqrt(sizes / wanted / gain[:, None])[:, None, :]
        return lambda V: backend.cast(solve(V * scale)) * scale, wanted

    def _with_probes(self, solve: Callable[[Array], Array], gradient: Array, count: int) -> Step:
        xp, V = self.backend.xp, gradient[:, None, :]
        if not count:
            return Step(solve(V)[:, 0, :])
        V = xp.concat([V, self.objective.tangent(self.net).probes(count)], axis=1)
        X = solve(V)
        return Step(X[:, 0, :], xp.sum(V[:, 1:, :] * X[:, 1:, :], axis=(1, 2)) / count)

    def by_fisher(self, gradient: Array, damping: Array, ridge: Array, count: bool) -> Step:
        probes = _FULL.probes * count
        return self._with_probes(self._sample_free(damping, ridge, 1 + probes)[0], gradient, probes)

    def by_data(self, gradient: Array, damping: Array, ridge: Array, count: bool) -> Step:
        layout, d = self.net.layout, self.net.layout.d
        flops = (self.objective.rows * layout.p + 3 * d) * d * d
        if not ((flops <= _FEW_FLOPS or layout.p * d <= _SMALL) and fits((layout.count, d, d))):
            return self.by_iteration(gradient, damping, ridge, count)
        change = self.by_factor(gradient, damping, ridge, False).change
        if not count:
            return Step(change)
        # λ belongs to the search, and not to the model. A trace of it keeps the factor sound.
        model = Ridge(self.objective.tangent(self.net), ridge + _TRACE * damping[:, None])
        return Step(change, model.determined())

    def by_factor(self, gradient: Array, damping: Array, ridge: Array, count: bool) -> Step:
        matrix = Ridge(self.objective.tangent(self.net), ridge + damping[:, None])
        change = matrix.solve(gradient[:, None, :])[:, 0, :]
        return Step(change, matrix.determined() if count else None)

    def by_iteration(
        self, gradient: Array, damping: Array, ridge: Array, count: bool, effort: Effort = _FULL
    ) -> Step:
        backend, tangent = self.backend, self.objective.tangent(self.net)
        diagonal, probes = ridge + damping[:, None], effort.probes * count
        precondition, sizes = self._sample_free(damping, ridge, effort.steps * (1 + probes))
        iteration = ConjugateGradients(
            backend,
            lambda V: tangent.times(V) + diagonal[:, None, :] * V,
            precondition,
            backend.unit_scale(sizes),
            1.0 + 0 * damping,
        )
        # Every iterate points downhill, and the loss judges it.
        return self._with_probes(
            lambda V: iteration.solve(V, effort.tol, effort.steps, strict=True).x, gradient, probes
        )


def refitted(net: Perceptron, table: Table, damping: Array, ridge: Array) -> Perceptron:
    """`net` after a damped Newton step in a and c alone, in which squared error is quadratic.

    That brings a step back to the floor of a curved valley. The same pass evaluates the result.
    """
    backend, xp, layout, parts = net.backend, net.backend.xp, net.layout, net.parts
    data = table.data
    slope, hidden, output = forward(parts, net.activation, backend, data.x, data.fixed, slopes=True)
    constant = xp.full_like(output[..., :1], float("c" in layout.trained))
    units, rest = (
        backend.cast(emphasised(backend, each, data.weights)).mT
        for each in (hidden, xp.concat([constant, output - data.z], axis=-1))
    )
    cross = backend.inner(rest, units)
    # The means of (φ, 1, error) times (φ, 1).
    moments = xp.concat(
        [
            xp.concat([backend.inner(units, units), cross[:, :1, :].mT], axis=-1),
            xp.concat([cross, backend.inner(rest, rest[:, :1, :])], axis=-1),
        ],
        axis=1,
    )
    moments, size = moments / data.rows, layout.m + 1
    readout = backend.cast(xp.concat([parts.a, parts.c[:, None, :]], axis=1)).mT
    pull = 0 * damping if ridge is None else ridge[:, layout.span("a").start]
    pull = pull[:, None, None] * backend.put([1.0] * layout.m + [0.0])
    H, gradient = (
        moments[:, :size, :] + pull * backend.eye(size),
        moments[:, size:, :] + pull * readout,
    )
    readout = readout - Factor.of(backend, H, xp.linalg.diagonal(H), damping).solve(gradient)
    net = net.with_parts(parts._replace(a=readout[..., :-1].mT, c=readout[..., -1]), net.dtype)
    net = net.with_flat(net.flat)  # laid out as a resumed run will have it, to round alike
    known = {"slope": slope, "hidden": hidden}
    table.remember(net, data.evaluate(net.parts, net.activation, layout, units=known))
    return net
