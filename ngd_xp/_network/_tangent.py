"""A network linearised on a table: the data's own Fisher, or Gauss-Newton, matrix."""

import functools

import numpy as np

from .._activations import AnyActivation
from .._backend import Array, slabs
from . import _losses
from ._data import Data, forward, outer
from ._layout import Layout, Parts

_ENTRIES_AT_ONCE = 2**18  # of J, so that a slab is still in cache when it is multiplied
_LEAST_SLAB = 256


class Tangent:
    """H, the weighted mean of JᵀSJ over examples that are in memory. It holds O(Nm) numbers."""

    def __init__(self, data: Data, parts: Parts, activation: AnyActivation, layout: Layout) -> None:
        backend = self.backend = data.backend
        parts = Parts(*(backend.cast(part, data.x.dtype) for part in parts))
        passed = forward(parts, activation, backend, data.x, data.fixed, slopes=True)
        self._slope, self._hidden, self._output = passed
        self._x, self._a, self._loss, self.layout = data.x, parts.a, data.loss, layout
        weights = backend.xp.ones_like(data.x[..., :1]) if data.weights is None else data.weights
        self._shares = weights / data.rows

    def columns(self, rows: slice = slice(None)) -> Array:
        """Float64 columns, (B, d, p·N), whose outer products add up to these rows' share of H."""
        backend, xp, layout = self.backend, self.backend.xp, self.layout

        def across(x: Array) -> Array:  # with the examples last, every loop is a long one
            return backend.copy(xp.moveaxis(x[:, rows, ...], 1, -1), xp.float64)

        root = _losses.curvature_root(self._loss, backend, self._output[:, rows, :])
        root = backend.cast(xp.permute_dims(root, (0, 3, 2, 1)))  # output, column, example
        root = root * xp.sqrt(across(self._shares))[:, None, ...]
        count, size = layout.count, layout.p * root.shape[-1]
        delta = outer(backend.cast(self._a), xp.reshape(root, (count, layout.p, size)))
        delta = xp.reshape(delta, (count, layout.m, *root.shape[2:]))
        delta *= across(self._slope)[:, :, None, :]
        makers = {
            "W": lambda: delta[:, :, None, ...] * across(self._x)[:, None, :, None, :],
            "a": lambda: across(self._hidden)[:, :, None, None, :] * root[:, None, ...],
            "b": lambda: delta,
            "c": lambda: root,
        }
        blocks = [xp.reshape(makers[x](), (count, layout.sizes[x], size)) for x in layout.trained]
        return xp.concat(blocks, axis=1)

    def slabs(self) -> list[slice]:
        layout = self.layout
        step = _ENTRIES_AT_ONCE // max(1, layout.count * layout.d)
        least = max(_LEAST_SLAB, layout.d) if layout.count < _LEAST_SLAB else 1
        return slabs(self._x.shape[1], max(1, max(step, least) // layout.p))

    @functools.cached_property
    def dense(self) -> Array:
        """H in float64, (B, d, d), in O(Npd²)."""
        total = self.backend.zeros((self.layout.count, self.layout.d, self.layout.d))
        for rows in self.slabs():
            columns = self.columns(rows)
            total += self.backend.inner(columns, columns)
        return total

    def _back(self, errors: Array) -> Array:
        """Jᵀ times each of k sets of errors, (B, k, N, p), as float64 rows (B, k, d)."""
        backend, xp = self.backend, self.backend.xp
        delta = outer(errors, self._a.mT[:, None, ...]) * self._slope[:, None, ...]
        ones = xp.ones_like(self._shares).mT[:, None, ...]
        parts = Parts(
            W=backend.matmul(delta.mT, self._x[:, None, ...]),
            a=backend.matmul(self._hidden.mT[:, None, ...], errors),
            b=backend.matmul(ones, delta)[..., 0, :],
            c=backend.matmul(ones, errors)[..., 0, :],
        )
        return backend.cast(self.layout.join(backend, parts))

    def times(self, V: Array) -> Array:
        """The product of H with the rows of V, (B, k, d), in O(Nm(n + p)) a row."""
        backend, layout, dtype = self.backend, self.layout, self._x.dtype
        given = layout.split(backend, backend.cast(V, dtype))
        dW, da, db, dc = (
            given[x] if x in given else backend.cast(backend.zeros((*V.shape[:2], *shape)), dtype)
            for x, shape in layout.shapes.items()
        )
        change = backend.matmul(self._x[:, None, ...], dW.mT) + db[:, :, None, :]
        change *= self._slope[:, None, ...]
        change = change @ self._a[:, None, ...] + self._hidden[:, None, ...] @ da
        change += dc[:, :, None, :]
        bent = _losses.curvature_times(self._loss, backend, self._output[:, None, ...], change)
        return self._back(bent * self._shares[:, None, ...])

    def probes(self, count: int) -> Array:
        """Rows, (B, count, d), of covariance H. Their random signs are the same in every call."""
        backend, xp, (rows, p) = self.backend, self.backend.xp, self._output.shape[1:]
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (count, rows, p, 1))
        root = _losses.curvature_root(self._loss, backend, self._output)[:, None, ...]
        errors = xp.sum(root * backend.put(signs, self._x.dtype), axis=-2)
        return self._back(errors * xp.sqrt(self._shares)[:, None, ...])
