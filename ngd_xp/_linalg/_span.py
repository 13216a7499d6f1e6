"""An orthonormal basis B for the span of the weight vectors, and their coordinates in it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._backend import Array, Backend

# A basis taken from WᵀW loses a factor 1/sin² of the least angle between a unit and the span of
# the others. These are the most that it may lose.
_LOSS_FLOAT64, _LOSS_FLOAT32 = 1e3, 10.0
# Below this many weights, float32 products save no time, so they are done in float64.
_FLOAT32_ENTRIES = 2**16
# Squared norms outside this range may have underflowed or overflowed in float32.
_SMALLEST_SQUARE, _LARGEST_SQUARE = 1e-24, 1e24


@dataclass(frozen=True)
class Basis:
    """Bᵀ = mix @ frame, which is never formed for a solve. `frame` is Wᵀ where that is safe."""

    backend: Backend
    frame: Array  # (B, m, n), in the dtype of the n-sized products
    mix: Array  # (B, m, m)

    def rows(self) -> Array:
        """Bᵀ, (B, r, n)."""
        return self.mix @ self.backend.cast(self.frame)

    def _widest(self, V: Array) -> tuple[Array, Array]:
        dtype = self.backend.xp.result_type(V, self.frame)
        return self.backend.cast(V, dtype), self.backend.cast(self.frame, dtype)[:, None, ...]

    def project(self, V: Array) -> Array:
        """The coordinates X = V B of the rows of V, (B, k, m, n), in float64."""
        V, frame = self._widest(V)
        return self.backend.cast(V @ frame.mT) @ self.mix.mT[:, None, ...]

    def combine(self, K: Array, V: Array, Y: Array, tail: Array) -> Array:
        """K V + Y Bᵀ, flattened and followed by `tail`."""
        V, frame = self._widest(V)
        K, Y, tail = (self.backend.cast(x, V.dtype) for x in (K, Y @ self.mix[:, None, ...], tail))
        return self.backend.combine(K, V, Y, frame, tail)


class Span(NamedTuple):
    norms: Array  # (B, m)
    directions: Array  # (B, m, r): unit vectors in the basis, or zero for a zero weight vector
    basis: Basis | None  # None where r = n, and the basis is the inputs' own


def normalise(backend: Backend, rows: Array) -> tuple[Array, Array]:
    """The norms and directions of float64 rows, however small or large they are."""
    xp = backend.xp
    largest = xp.max(xp.abs(rows), axis=-1, keepdims=True)
    zero = backend.cast(largest == 0)
    rows = rows / (largest + zero)
    lengths = xp.sqrt(xp.vecdot(rows, rows))[..., None]
    return (largest * lengths)[..., 0], rows / (lengths + zero)


def _from_gram(backend: Backend, rows: Array, most_loss: float) -> Span | None:
    xp, m = backend.xp, rows.shape[1]
    gram = backend.cast(rows @ rows.mT)
    squares = xp.linalg.diagonal(gram)
    norms = xp.sqrt(squares)
    L, positive = backend.cholesky(gram / (norms[:, :, None] * norms[:, None, :]), m)
    columns = backend.substitute(L, backend.eye(m) + backend.zeros(L.shape))
    safe = (xp.vecdot(columns, columns) <= most_loss) & positive[:, None]
    if not backend.read(xp.all(safe & (squares > _SMALLEST_SQUARE) & (squares < _LARGEST_SQUARE))):
        return None
    return Span(norms, L, Basis(backend, rows, columns.mT / norms[:, None, :]))


def span_of(backend: Backend, rows: Array) -> Span:
    """Reduce the weight vectors, the rows of (B, m, n), to r = min(n, m) coordinates.

    Dependent rows are no fault: the basis is then completed with other directions.
    """
    xp, (batch, m, n) = backend.xp, rows.shape
    with np.errstate(all="ignore"):
        if n <= m:
            return Span(*normalise(backend, backend.cast(rows)), None)
        span = None
        if rows.dtype == xp.float32 and m * n >= _FLOAT32_ENTRIES:
            span = _from_gram(backend, rows, _LOSS_FLOAT32)
        span = span or _from_gram(backend, backend.cast(rows), _LOSS_FLOAT64)
        if span is not None:
            return span
        Q, R = xp.linalg.qr(backend.cast(rows).mT)
        identity = xp.broadcast_to(backend.eye(m), (batch, m, m))
        return Span(*normalise(backend, R.mT), Basis(backend, Q.mT, identity))
