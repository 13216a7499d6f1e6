"""The Fisher matrix and its inverse as operators, for any law of the inputs."""

from abc import abstractmethod
from typing import Any, Protocol

from .._backend import Array, on_device, shards
from .._checks import Pending, as_count, as_generator, as_positive, check_memory
from .._status import Status
from ._method import Method
from ._operator import Operator, export
from ._system import Covariance

_EXPECTED_VECTORS = 32  # an inverse is asked for so that it can be used many times
_DIRECT = Method("schur")


class Information(Covariance, Protocol):
    """The System that a law of the inputs gives."""

    @abstractmethod
    def damped(
        self, damping: Array, method: Method, vectors: int, pending: Pending
    ) -> tuple[Covariance, Status]:
        """(G + λI)⁻¹ for λ of shape (B,), prepared for about so many rows. It settles `pending`."""

    def inverse(
        self,
        damping: Any = 0.0,
        method: Method = _DIRECT,
        vectors: int = 1,
        pending: Pending | None = None,
    ) -> Covariance:
        """The same for a user's `damping`, with an error or a warning in place of the status."""
        pending = pending or Pending(self.backend)
        damping = as_positive("damping", damping, pending, self.layout.batch, "network", zero=True)
        inverse, status = self.damped(damping, method, vectors, pending)
        status.report(self.layout, damping_to="solve or inverse")
        return inverse

    def logdet(self) -> Array:
        return -self.inverse().logdet()


class _Semidefinite(Operator):
    _system: Covariance

    @on_device
    def logdet(self) -> Array:
        """The logarithm of the determinant, (...), from the Cholesky factors.

        A singular matrix raises `SingularFisherError`, as its value would be rounding noise.
        """
        return export(self._net, self._system.logdet())

    @on_device
    def sample(self, k: int, rng: Any = None) -> Array:
        """`k` draws from the zero-mean Gaussian with this covariance, (..., k, d).

        `rng` is a seed or a `numpy.random.Generator`. Each draw costs about one product. For
        more draws than memory holds, pass one generator to several calls.
        """
        system, chunks = self._system, self._system.chunks
        shape = (self.layout.count, as_count("k", k), system.normals)
        if k > 1:  # one draw is no larger than the network
            held = (*self.layout.batch, int(k), max(chunks or [system.normals]))
            remedy = "Draw fewer at a time, and pass each call the same numpy.random.Generator."
            check_memory("A chunk of the draws" if chunks else "The draws", held, remedy)
        if chunks:
            white = shards().normal(as_generator(rng), shape, chunks, self.dtype)
        else:
            white = self.backend.put(as_generator(rng).standard_normal(shape), self.dtype)
        return export(self._net, system.colour(white))


class FisherInverse(_Semidefinite):
    """(G + λI)⁻¹. `Fisher.inverse` builds it.

    Undamped and divided by the number of examples, it is the covariance of an efficient estimator.
    """


class Fisher(_Semidefinite):
    """The Fisher information G in one example, for a Gaussian input. `fisher` builds it."""

    _system: Information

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
        return FisherInverse(self._system.inverse(damping, chosen, _EXPECTED_VECTORS))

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
        return self._product(self._system.inverse(damping, chosen, vectors, pending), v)
