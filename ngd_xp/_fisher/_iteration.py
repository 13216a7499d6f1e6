"""The damped core solved by conjugate gradients, with what a verdict on its condition needs."""

import numpy as np

from .._backend import Array, spec
from .._linalg import ConjugateGradients, Factor, Outcome, greatest_eigenvalue, probe
from .._operators import SINGULAR
from ._entries import Entries
from ._preconditioner import Preconditioner

_TOLERANCE = 1e-15
# A random vector's share along a null direction is about 1/√d, which is far above this.
_PROBE_TOLERANCE = 1e-8


class Iteration:
    """It stands in for the core's `Factor`, in O(m²r) a step."""

    def __init__(self, core: Entries, damping: Array) -> None:
        backend = self.backend = core.backend
        xp, layout = backend.xp, core.layout
        self._model = Preconditioner(core, damping)
        self._core, self._damping = core, damping[:, None, None]
        self.scale = backend.unit_scale(core.sizes + damping[:, None])
        # No eigenvalue exceeds the sum of the greatest ones of the diagonal blocks.
        along = xp.linalg.diagonal(core.K) * core.moment(spec.GGZZ)
        along = along * backend.unit_scale(core.across + damping[:, None]) ** 2
        self._norm = xp.sum(along, axis=-1) + layout.m * (layout.p + 2) + layout.p

    def _times(self, V: Array) -> Array:
        product = self._core.times(V)
        product += self._damping * V
        return product

    def _precondition(self, V: Array) -> Array:
        return self._model(V)

    def _run(self, V: Array, tol: float, steps: int, *, strict: bool, flat: float = 0) -> Outcome:
        solver = ConjugateGradients(
            self.backend, self._times, self._precondition, self.scale, self._norm
        )
        return solver.solve(V, tol, steps, strict=strict, flat=flat)

    def solve(self, V: Array, tol: float | None, steps: int) -> Outcome:
        """With no `tol`, go on to the accuracy of a direct solve."""
        return self._run(V, tol or _TOLERANCE, steps, strict=tol is not None)

    def bounds(self, damping: Array) -> tuple[Array, Array]:
        """As `Factor.bounds`."""
        return damping * self.backend.xp.min(self.scale, axis=-1) ** 2, self._norm

    def explore(self, steps: int) -> tuple[Outcome, tuple[Array, Array]]:
        """Solve for a random vector, and estimate the scaled matrix's extreme eigenvalues.

        A gradient lies in the range of a singular matrix, so its own solve would hide the fault.
        The outcome counts as converged also where it has proved the matrix singular.
        """
        backend, xp, scale = self.backend, self.backend.xp, self.scale[:, None, :]
        start = probe(backend, *self.scale.shape)
        outcome = self._run(start / scale, _PROBE_TOLERANCE, steps, strict=False, flat=SINGULAR / 2)
        with np.errstate(all="ignore"):
            x = outcome.x / scale
            quotient = backend.vecdot(x, self._times(outcome.x) * scale) / backend.vecdot(x, x)
            low = xp.where(quotient < outcome.least, quotient, outcome.least)[:, 0]
            high = greatest_eigenvalue(backend, lambda X: self._times(X * scale) * scale, start)
        if not backend.all_true([outcome.converged])[0]:
            # No diagonal block has a lower eigenvalue than the whole, and this one can be factored.
            radial = self._model.radial
            block = Factor.of(backend, radial.dense(), radial.sizes, self._damping[:, 0, 0], 1)
            least = xp.where(block.positive, block.extremes()[0], xp.zeros_like(low))
            low = xp.where(least < low, least, low)
        decided = outcome.converged | ~(low >= SINGULAR * high)[:, None]
        return outcome._replace(converged=decided), (low, high)
