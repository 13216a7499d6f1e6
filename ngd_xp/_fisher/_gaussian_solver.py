"""(G + λI)⁻¹ for a Gaussian input: reduce, solve what is left by either method, and lift."""

from collections.abc import Callable

from .._backend import Array, slabs
from .._checks import Pending
from .._linalg import Factor, Outcome
from ._condition import Verdict, judge_loss
from ._inputs import Change, Gaussian
from ._iteration import Iteration
from ._method import Method
from ._reduced import Reduced
from ._reduced_iteration import ReducedIteration
from ._solver import Solver
from ._structure import Structure

ENTRIES_AT_ONCE = 2**22
_MARGIN = 0.1  # by which a further pass aims below the tolerance
_CANCELLED = "mean dwarfs an input's spread, so a variance is lost to rounding. Centre the inputs"


class GaussianSolver(Solver):
    """`times` is the product with G. It, and all rows here, are in the caller's parameters."""

    def __init__(
        self,
        inputs: Gaussian,
        white: Structure,
        times: Callable[[Array], Array],
        reduced: Reduced,
        method: Method,
        vectors: int,
        pending: Pending,
    ) -> None:
        self._reduced, self._inputs, self._times = reduced, inputs, times
        self.backend, self.layout = (
            reduced.backend,
            reduced.layout.with_inputs(white.net.layout.n),
        )
        self._unwhiten = Change(self.backend, self.layout, self.layout, inputs.L_inverse)
        self.structure, self.outside = reduced.structure, reduced.outside
        self._damping, self._method = reduced.floor, method
        self._verdict = Verdict(white, reduced.damping, self.outside, pending)
        self._prepare(vectors)
        self.status.report(self.layout, damping_to="solve or inverse")
        judge_loss(self.backend, reduced.losses)

    def _new_factor(self) -> Factor:
        return self._reduced.factor()

    def _new_iteration(self) -> Iteration:
        return ReducedIteration(self._reduced)

    def _lift(self, Z: Array, free: Array = None) -> Array:
        reduced = self._reduced
        Y, rest = reduced.split(reduced.uncentre(Z))
        return reduced.join(self._unwhiten.weights(reduced.complement.lift(Y, free)), rest)

    def _restrict(self, V: Array) -> tuple[Array, Array]:
        reduced = self._reduced
        weights, rest = reduced.split(V)
        forces, free = reduced.complement.restrict(self._unwhiten.weights(weights, transposed=True))
        return reduced.uncentre.transposed(reduced.join(forces, rest)), free

    def _substitute(self, V: Array) -> Array:
        forces, free = self._restrict(V)
        return self._lift(self.factor().solve(forces), free)

    def _iterate(self, iteration: Iteration, V: Array, steps: int) -> Outcome:
        """A `tol` holds for the caller's own residual too, which may take further passes."""
        backend, xp, tol = self.backend, self.backend.xp, self._method.tol

        def correction(R: Array, goal: float | None, steps: int) -> Outcome:
            forces, free = self._restrict(R)
            outcome = iteration.solve(forces, goal, steps)
            return outcome._replace(x=self._lift(outcome.x, free))

        first = correction(V, tol, steps)
        if tol is None or not self._finished(first):
            return first
        unit = backend.at_least(xp.max(xp.abs(V), axis=-1, keepdims=True), 1e-300)
        size = backend.at_least(xp.linalg.vector_norm(V / unit, axis=-1), 1e-300)
        X, taken, previous = first.x, first.steps, xp.inf
        while True:
            R = V - self._times(X) - self._reduced.damping[:, None, None] * X
            error = xp.linalg.vector_norm(R / unit, axis=-1) / size
            outcome = Outcome(X, taken, error, error <= tol, first.least)
            if self._finished(outcome):
                return outcome
            worst = float(backend.read(xp.max(error)))
            if taken >= steps or not worst < previous / 2:
                return outcome
            more = correction(R, _MARGIN * tol / worst, steps - taken)
            X, taken, previous = X + more.x, taken + more.steps, worst

    def solve(self, V: Array) -> Array:
        return self._by_method(V)

    def colour(self, V: Array) -> Array:
        weights, rest = self._reduced.split(V)
        Y, free = self._reduced.complement.draw(weights)
        return self._lift(self.factor().colour(self._reduced.join(Y, rest)), free)

    def logdet(self) -> Array:
        """Of G + λI."""
        reduced, layout = self._reduced, self.layout
        copies = layout.n - reduced.layout.n
        eliminated = copies * reduced.outside.logdet() + reduced.complement.logdet()
        return self.factor().logdet() + eliminated + layout.m * self._inputs.logdet

    def _checked(self, total: Array, gross: Array) -> Array:
        judge_loss(self.backend, {_CANCELLED: gross / self.backend.at_least(total, 1e-300)})
        return total

    def trace(self) -> Array:
        xp, reduced, complement = self.backend.xp, self._reduced, self._reduced.complement
        Y, rest = reduced.split(reduced.uncentre(self.factor().root.mT))
        free, gross, grams = complement.variances(self._unwhiten)
        Y, gamma = complement.unrotated(Y), complement.axes.squares
        by_axis = xp.sum(complement.by_axis(Y, grams) * Y, axis=(1, 3)) + xp.sum(free, axis=-1)
        total = xp.sum(gamma * by_axis, axis=-1) + xp.sum(rest * rest, axis=(1, 2))
        return self._checked(total, xp.sum(gamma * xp.sum(gross, axis=-1), axis=-1))

    def diagonal(self) -> Array:
        backend, xp, layout = self.backend, self.backend.xp, self.layout
        columns, complement = self.factor().root.mT, self._reduced.complement
        shares, rest = (
            complement.axes.P**2,
            backend.zeros((layout.count, layout.d - layout.sizes["W"])),
        )
        total, gross = (
            self._reduced.join(
                shares @ xp.broadcast_to(x, (layout.count, layout.m, layout.n)), rest
            )
            for x in complement.variances(self._unwhiten)[:2]
        )
        step = max(1, ENTRIES_AT_ONCE // max(1, layout.count * layout.d))
        for some in slabs(columns.shape[1], step):
            total += xp.sum(self._lift(columns[:, some, :]) ** 2, axis=1)
        return self._checked(total, gross)
