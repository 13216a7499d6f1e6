"""The Fisher matrix that the natural gradients step by, for any loss and any coordinates."""

from collections.abc import Callable
from typing import Any

from .._backend import Array, spec
from .._checks import Pending
from .._fisher._method import Method
from .._fisher._solver import Solver
from .._fisher._structure import Structure
from .._linalg import Factor
from .._network import Perceptron
from .._tables import TRAINED_RANGE
from ._dense import factor_dense
from ._reparametrized import network_of

_ROUGH = Method(tol=1e-6, max_steps=200)


def within_range(net: Any) -> Array:
    """Whether each network's Fisher matrix can be computed, (B,)."""
    backend, inner = net.backend, network_of(net)
    if not isinstance(inner, Perceptron):
        return backend.zeros((net.layout.count,)) == 0
    W, _, b, _ = inner.parts
    return backend.xp.all(backend.vecdot(W, W) + b * b < TRAINED_RANGE**2, axis=-1)


class Metric:
    """E[JᵀSJ] at `net`, for S = curvature·I.

    For a classifier the true S varies with x, and has no sample-free mean, so this stands in for
    it. Softmax ignores a shift of all its logits, so a Perceptron's a is centred over the outputs.
    The shift then has entries of its own, which nothing else touches and no gradient reaches.
    """

    def __init__(self, net: Any, loss: int, curvature: float = 1.0) -> None:
        self._net, backend = net, net.backend
        if not isinstance(net, Perceptron):
            self._structure = None
            self._matrices, self._sizes = net._information(curvature**-0.5)
            return
        if loss == spec.SOFTMAX:
            a = net.parts.a - backend.xp.mean(net.parts.a, axis=-1, keepdims=True)
            net = net.with_parts(net.parts._replace(a=a), net.dtype)
        noise_std = backend.zeros((net.layout.p,)) + curvature**-0.5
        self._structure = Structure.of(net, noise_std, Pending(backend))

    def inverse(self, damping: Array, vectors: int) -> Callable[[Array], Array]:
        """The product of (G + λI)⁻¹ with rows (B, k, d). A singular matrix raises."""
        backend, locate = self._net.backend, self._net.layout.locate
        if self._structure is not None:
            return Solver(self._structure, damping, Method(), vectors, Pending(backend)).solve
        return factor_dense(backend, self._matrices, damping, locate, sizes=self._sizes).solve

    def rough_inverse(self, damping: Array, vectors: int) -> Callable[[Array], Array]:
        """The same, roughly, with a result that is always finite. The caller must judge it."""
        backend = self._net.backend
        if self._structure is not None:
            return Solver(self._structure, damping, _ROUGH, vectors, None).solve
        factor = Factor.of(backend, self._matrices, self._sizes, damping, 1)
        return lambda V: factor.solve(backend.cast(V))

    def sizes(self) -> Array:
        """About the diagonal, (B, d)."""
        return self._sizes if self._structure is None else self._structure.whole().sizes
