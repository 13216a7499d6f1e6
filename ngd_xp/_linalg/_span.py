"""An orthonormal basis B for the span of the weight vectors, and their coordinates in it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._backend import Array, Backend
from ._factor import Factor

# A basis taken from WᵀW loses a factor 1/sin² of the least angle between a unit and the span of
# the others. These are the most that it may lose.
_LOSS_FLOAT64, _LOSS_FLOAT32 = 1e3, 10.0
# Below this many weights, the products are a small part of a solve, so they are done in float64.
_FLOAT32_ENTRIES = 2**16
# A squared norm below this may have underflowed in float32.
_SMALLEST_SQUARE = 1e-24


@dataclass(frozen=True)
class Basis:
    """Bᵀ = mix @ frame, which is never formed for a solve. `frame` is Wᵀ where that is safe."""

    backend: Backend
    frame: Array  # (B, m, n), in the dtype of the n-sized products
    mix: Array  # (B, m, m)

    def rows(self) -> Array:
        """Bᵀ in memory, (B, r, n)."""
        return self.backend.matmul(self.mix, self.backend.cast(self.backend.gather(self.frame)))

    def _widest(self, V: Array) -> tuple[Array, Array]:
        dtype = self.backend.wider(V.dtype, self.frame.dtype)
        return self.backend.cast(V, dtype), self.backend.cast(self.frame, dtype)[:, None, ...]

    def project(self, V: Array) -> Array:
        """The coordinates X = V B of the rows of V, (B, k, m, n), in float64."""
        V, frame = self._widest(V)
        return self.backend.inner(V, frame) @ self.mix.mT[:, None, ...]

    def combine(self, K: Array, V: Array, Y: Array, tail: Array) -> Array:
        """K V + Y Bᵀ, flattened and followed by `tail`."""
        V, frame = self._widest(V)
        K, Y, tail = (self.backend.cast(x, V.dtype) for x in (K, Y @ self.mix[:, None, ...], tail))
        return self.backend.combine(K, V, Y, frame, tail)


class Span(NamedTuple):
    norms: Array  # (B, m)
    directions: Array  # (B, m, r): unit vectors in the basis, or zero for a zero weight vector
    basis: Basis | None  # None where r = n, and the basis is the inputs' own


def _normalise(backend: Backend, rows: Array) -> tuple[Array, Array]:
    """The norms and directions of float64 rows, however small or large they are."""
    xp = backend.xp
    largest = xp.max(xp.abs(rows), axis=-1, keepdims=True)
    zero = backend.cast(largest == 0)
    rows = rows / (largest + zero)
    lengths = xp.sqrt(backend.vecdot(rows, rows))[..., None]
    return (largest * lengths)[..., 0], rows / (lengths + zero)


def _from_gram(backend: Backend, rows: Array) -> tuple[Span, Array]:
    """The span by way of WᵀW, and the factor of accuracy that each unit loses that way."""
    gram = backend.inner(rows, rows)
    squares = backend.diagonal(gram)
    factor = Factor.of(backend, gram, squares, backend.zeros(rows.shape[:1]), rows.shape[1])
    root, usable = factor.root, factor.positive[:, None] & (squares > _SMALLEST_SQUARE)
    loss = backend.vecdot(root, root) * squares / backend.cast(usable)
    return Span(backend.xp.sqrt(squares), factor.L, Basis(backend, rows, root.mT)), loss


@np.errstate(all="ignore")
def span_of(backend: Backend, rows: Array, decide: Callable[..., list[bool]]) -> Span:
    """Reduce the weight vectors, the rows of (B, m, n), to r = min(n, m) coordinates.

    Dependent rows are no fault: the basis is then completed with other directions.
    ``decide(norms, *questions)`` is called once. It must refuse norms whose squares overflow, and
    say whether each question is true throughout.
    """
    xp, (batch, m, n) = backend.xp, rows.shape
    if n <= m:
        norms, directions = _normalise(backend, backend.cast(backend.gather(rows)))
        decide(norms)
        return Span(norms, directions, None)
    single = m * n >= _FLOAT32_ENTRIES and rows.dtype == xp.float32
    span, loss = _from_gram(backend, rows if single else backend.cast(rows))
    limits = (_LOSS_FLOAT32, _LOSS_FLOAT64) if single else (_LOSS_FLOAT64,)
    suits, *suits_float64 = decide(span.norms, *(loss <= limit for limit in limits))
    if suits:
        return span
    if any(suits_float64):
        return _from_gram(backend, backend.cast(rows))[0]
    Q, R = backend.qr(backend.transposed(backend.cast(rows)))
    identity = xp.broadcast_to(backend.eye(m), (batch, m, m))
    return Span(*_normalise(backend, R.mT), Basis(backend, backend.transposed(Q), identity))
