"""The Fisher matrix as an operator."""

from typing import Any

from .._backend import Array, on_device
from .._checks import Pending, as_positive
from .._linalg import square_root
from ._inverse import FisherInverse
from ._method import Method
from ._operator import Index, Operator
from ._solver import Solver

_EXPECTED_VECTORS = 32  # an inverse is asked for so that it can be used many times


class Fisher(Operator):
    """The Fisher information G in one example, for a Gaussian input. `fisher` builds it."""

    def _times(self, V: Array) -> Array:
        core = self._structure.core
        return self._structure.apply(V, core.times, core.C)

    def _colour(self, V: Array) -> Array:
        backend, structure, core = self.backend, self._structure, self._structure.core
        root = square_root(backend, structure.dense_core(), core.sizes)
        outside = square_root(backend, core.C, core.across).mT if structure.copies else None
        return structure.apply(V, lambda X: X @ root, outside)

    def _trace(self) -> Array:
        xp, core = self.backend.xp, self._structure.core
        return xp.sum(core.diagonal(), axis=-1) + self._structure.copies * xp.linalg.trace(core.C)

    def _diagonal(self) -> Array:
        return self._structure.whole(lazy=True).diagonal()

    def _logdet(self) -> Array:
        return -self.inverse(method="schur")._logdet()

    def _eigenvalues(self) -> list[Array]:
        backend, structure = self.backend, self._structure
        matrices = [structure.dense_core(), *([structure.core.C] if structure.copies else [])]
        return [
            backend.at_least(backend.decompose(backend.xp.linalg.eigvalsh, A), 0.0)
            for A in matrices
        ]

    def _block(self, i: Index, j: Index) -> Array:
        (first, rows), (second, columns) = (
            ("W", slice(index, index + 1)) if isinstance(index, int) else (index, slice(None))
            for index in (i, j)
        )
        entries = self._structure.whole() if "W" in (first, second) else self._structure.core
        return entries.block(first, second, rows, columns)

    def _dense(self) -> Array:
        return self._structure.whole().dense()

    def _inverse(
        self, damping: Any, method: Method, vectors: int, pending: Pending
    ) -> FisherInverse:
        damping = as_positive("damping", damping, pending, self.layout.batch, "network", zero=True)
        solver = Solver(self._structure, damping, method, vectors, pending)
        solver.status.report(self.layout, damping_to="solve or inverse")
        return FisherInverse(solver)

    @on_device
    def inverse(
        self,
        damping: Any = 0.0,
        method: str = "auto",
        *,
        tol: float | None = None,
        max_steps: int | None = None,
    ) -> FisherInverse:
        """(G + damping·I)⁻¹ as an operator, prepared once. Below, r = min(n, m).

        Parameters
        ----------
        damping : float or array, (...)
            λ ≥ 0: a number, or one per network.
        method : {"auto", "schur", "cg"}
            "schur" factors the core in O(r³m³). "cg" runs preconditioned conjugate gradients on
            it for each product, in O(m²r) a step after a set-up in O(m³). "auto" takes the one
            that should be faster, and factors after all if the iteration stalls. Every call but
            ``@`` and `to_scipy` needs the factors, and makes them on first use.
        tol : float, optional
            The relative residual that conjugate gradients must reach. By default they go on to
            the accuracy of a direct solve.
        max_steps : int, optional
            The most steps that they may take. The default is 2,000.

        Raises
        ------
        SingularFisherError
            If the reciprocal condition, after scaling to unit diagonal, is below 1e-13. Below
            1e-10 there is an `IllConditionedWarning`.
        ConvergenceError
            Here or in a product, if conjugate gradients fall short and nothing can take over.

        Examples
        --------
        >>> import ngd_xp as ngd
        >>> ngd.fisher(ngd.Perceptron([[0.0], [0.0]])).inverse(damping=1.0).diagonal()
        array([0.5, 0.5])
        """
        chosen = Method.checked(method, tol, max_steps)
        return self._inverse(damping, chosen, _EXPECTED_VECTORS, Pending(self.backend))

    @on_device
    def solve(
        self,
        v: Any,
        damping: Any = 0.0,
        method: str = "auto",
        *,
        tol: float | None = None,
        max_steps: int | None = None,
    ) -> Array:
        """``inverse(damping, method, ...) @ v``: the natural gradient, when `v` is a gradient.

        `v` is (..., d) or (..., d, k). The cost is O(nm²) a vector, beside the work on the core.

        Examples
        --------
        >>> import numpy as np, ngd_xp as ngd
        >>> G = ngd.fisher(ngd.Perceptron.random(100, 3, rng=0))
        >>> v = np.ones(306)
        >>> step = G.solve(v, damping=1e-6)
        >>> np.allclose(G @ step + 1e-6 * step, v)
        True
        """
        pending = Pending(self.backend)
        v = self._check_vectors(v, pending)
        chosen, vectors = Method.checked(method, tol, max_steps), self._count_vectors(v)
        return self._inverse(damping, chosen, vectors, pending)._product(v)
