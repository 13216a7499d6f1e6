"""The inverse of the damped Fisher matrix, which keeps the matrix's structure."""

from .._backend import Array
from .._linalg import Factor
from ._operator import Index, Operator
from ._solver import Solver


class FisherInverse(Operator):
    """(G + λI)⁻¹. `Fisher.inverse` builds it.

    Undamped and divided by the number of examples, it is the covariance of an efficient estimator.
    """

    def __init__(self, solver: Solver) -> None:
        super().__init__(solver.structure)
        self._solver, self._outside = solver, solver.outside

    @property
    def _core(self) -> Factor:
        return self._solver.factor()

    @property
    def _factors(self) -> list[Factor]:
        return [self._core] if self._outside is None else [self._core, self._outside]

    def _times(self, V: Array) -> Array:
        return self._solver.solve(V)

    def _colour(self, V: Array) -> Array:
        outside = None if self._outside is None else self._outside.root
        return self._structure.apply(V, self._core.colour, outside)

    def _total(self, core: Array, *outside: Array) -> Array:
        return core + self._structure.copies * outside[0] if outside else core

    def _trace(self) -> Array:
        return self._total(*(factor.inverse_trace() for factor in self._factors))

    def _logdet(self) -> Array:
        return -self._total(*(factor.logdet() for factor in self._factors))

    def _eigenvalues(self) -> list[Array]:
        return [factor.inverse_eigenvalues() for factor in self._factors]

    def _diagonal(self) -> Array:
        backend, xp, layout = self.backend, self.backend.xp, self._structure.core.layout
        Z, basis = self._core.inverse, self._structure.basis
        if basis is None or self._outside is None:
            return backend.copy(xp.linalg.diagonal(Z), Z.dtype)
        own = xp.stack([Z[:, layout.span(i), layout.span(i)] for i in range(layout.m)])
        mix, outside = basis.mix, xp.linalg.diagonal(self._outside.inverse)[..., None]

        def of_weights(frame: Array) -> Array:
            rows = backend.matmul(mix, backend.cast(frame))
            unseen = backend.at_least(1 - xp.sum(rows * rows, axis=1, keepdims=True), 0.0)
            seen = [xp.sum(rows * (block @ rows), axis=1) for block in xp.unstack(own)]
            return xp.stack(seen, axis=1) + outside * unseen

        weights = backend.piecewise(of_weights, -1, (basis.frame.shape, Z.dtype), basis.frame)
        rest = xp.linalg.diagonal(Z)[:, layout.sizes["W"] :]
        return xp.concat([backend.ravel(weights), rest], axis=-1)

    def _lift(self, i: Index, j: Index, rows: Array) -> Array:
        """A block in the inputs' coordinates, given Bᵀ."""
        backend, layout = self.backend, self._structure.core.layout
        block = self._core.inverse[:, layout.span(i), layout.span(j)]
        if self._outside is None:
            return block
        if isinstance(i, int) and isinstance(j, int):
            outside = self._outside.inverse[:, i, j, None, None]
            block = rows.mT @ (block - outside * backend.eye(layout.n)) @ rows
            block += outside * backend.eye(self.layout.n)
            return block
        block = rows.mT @ block if isinstance(i, int) else block
        return block @ rows if isinstance(j, int) else block

    def _block(self, i: Index, j: Index) -> Array:
        basis = self._structure.basis
        lifted = isinstance(i, int) or isinstance(j, int)
        return self._lift(i, j, basis.rows() if basis and lifted else None)

    def _dense(self) -> Array:
        xp, basis = self.backend.xp, self._structure.basis
        if basis is None:
            return self._core.inverse
        rows = basis.rows()
        indices: list[Index] = [*range(self.layout.m), *self.layout.trained[1:]]
        strips = [xp.concat([self._lift(i, j, rows) for j in indices], axis=-1) for i in indices]
        return xp.concat(strips, axis=-2)
