"""The calls that the Fisher matrix and its inverse share: checks, shapes and dtypes."""

import math
import numbers
from abc import ABC, abstractmethod
from typing import Any, NoReturn

import numpy as np

from .._backend import NUMPY, Array, on_device, sharded, shards
from .._checks import Pending, as_count, as_floats, as_generator, check_size
from ._structure import Structure

Index = int | str


class Operator(ABC):
    """An immutable symmetric operator on the parameters of a network, or of each in a batch.

    In the costs, r = min(n, m). The private methods work in float64 on one flat batch axis.
    """

    __array_ufunc__ = None  # so that `array @ operator` reaches __rmatmul__

    def __init__(self, structure: Structure) -> None:
        self._structure = structure
        self.backend = structure.net.backend
        self.layout = structure.net.layout

    @abstractmethod
    def _times(self, V: Array) -> Array:
        """The product with each row of (B, k, d)."""

    @abstractmethod
    def _colour(self, V: Array) -> Array:
        """Give rows drawn from N(0, I) this covariance."""

    @abstractmethod
    def _trace(self) -> Array: ...

    @abstractmethod
    def _diagonal(self) -> Array: ...

    @abstractmethod
    def _logdet(self) -> Array: ...

    @abstractmethod
    def _eigenvalues(self) -> list[Array]:
        """Those of the core, and those of the m×m matrix if it occurs."""

    @abstractmethod
    def _block(self, i: Index, j: Index) -> Array: ...

    @abstractmethod
    def _dense(self) -> Array: ...

    @property
    def _normals(self) -> int:
        """The length of the rows that `_colour` takes."""
        return self.layout.d

    def _export(self, x: Array) -> Array:
        """Give a new (B, ...) array the caller's batch axes and dtype."""
        return self.layout.unflatten(self.backend, self.backend.cast(x, self.dtype))

    def _export_numbers(self, x: Array) -> Array:
        return self._export(x)[()] if not self.layout.batch else self._export(x)

    @property
    def shape(self) -> tuple[int, ...]:
        """(..., d, d)."""
        return (*self.layout.batch, self.layout.d, self.layout.d)

    @property
    def dtype(self) -> Any:
        """The network's dtype."""
        return self._structure.net.dtype

    def _check_vectors(
        self, v: Any, pending: Pending | None = None, *, rows: bool = False
    ) -> Array:
        v = as_floats("v", v, self.backend, self.dtype, pending, lazy=True)
        shape, vector = tuple(v.shape), self.shape[:-1]
        without_k = (*shape[:-2], *shape[-1:]) if rows else shape[:-1]
        if shape != vector and (len(shape), without_k) != (len(vector) + 1, vector):
            several = (*vector[:-1], "k", vector[-1]) if rows else (*vector, "k")
            raise ValueError(
                f"v must have shape {vector} or ({', '.join(map(str, several))}); got {shape}. "
                "It is ordered like net.parameters, and batch axes never broadcast."
            )
        return v

    def _count_vectors(self, v: Array) -> int:
        return math.prod(v.shape[len(self.layout.batch) + 1 :])

    def _product(self, v: Array) -> Array:
        """The product with checked (..., d) or (..., d, k)."""
        backend, xp, layout = self.backend, self.backend.xp, self.layout
        k = self._count_vectors(v)
        V = backend.transposed(xp.reshape(v, (layout.count, layout.d, k)))
        if k > 1:  # BLAS needs each vector's entries side by side
            V = backend.copy(V, V.dtype)
        result = backend.cast(self._times(V), xp.result_type(v.dtype, self.dtype))
        return xp.reshape(backend.transposed(result), v.shape)

    @on_device
    def __matmul__(self, v: Any) -> Array:
        """The product with `v`, (..., d) or (..., d, k), in O(nm²) a vector."""
        return self._product(self._check_vectors(v))

    @on_device
    def __rmatmul__(self, v: Any) -> Array:
        """The product from the left with `v`, (..., d) or (..., k, d)."""
        v = self._check_vectors(v, rows=True)
        if v.ndim < len(self.shape):
            return self._product(v)
        return self.backend.transposed(self._product(self.backend.transposed(v)))

    @on_device
    def trace(self) -> Array:
        """The trace, (...): the core's, plus n − r times the m×m matrix's."""
        return self._export_numbers(self._trace())

    @on_device
    def diagonal(self) -> Array:
        """The diagonal, (..., d), in O(nm); for the inverse, O(nmr²)."""
        return self._export(self._diagonal())

    @on_device
    def logdet(self) -> Array:
        """The logarithm of the determinant, (...), from the Cholesky factors.

        A singular matrix raises `SingularFisherError`, as its value would be rounding noise.
        """
        return self._export_numbers(self._logdet())

    @on_device
    def eigvalsh(self) -> Array:
        """All eigenvalues in ascending order, (..., d), in O(r³m³ + d log d).

        With `mean` or `cov` they come from a dense matrix, in O(d³).
        """
        xp = self.backend.xp
        core, *outside = self._eigenvalues()
        if chunks := self._structure.chunks:
            values = np.concat([core, *outside], axis=-1)
            order = np.argsort(values, axis=-1)
            counts = np.where(order < core.shape[-1], 1, self._structure.copies)
            return self._export(shards().repeat(np.sort(values, axis=-1), counts, chunks))
        repeated = [xp.tile(values, (1, self._structure.copies)) for values in outside]
        return self._export(xp.sort(xp.concat([core, *repeated], axis=-1), axis=-1))

    @on_device
    def sample(self, k: int, rng: Any = None) -> Array:
        """`k` draws from the zero-mean Gaussian with this covariance, (..., k, d).

        `rng` is a seed or a `numpy.random.Generator`. Each draw costs about one product.
        """
        shape = (self.layout.count, as_count("k", k), self._normals)
        if chunks := self._structure.chunks:
            white = shards().normal(as_generator(rng), shape, chunks, self.dtype)
        else:
            white = self.backend.put(as_generator(rng).standard_normal(shape), self.dtype)
        return self._export(self._colour(white))

    def _check_index(self, name: str, index: Any) -> Index:
        layout = self.layout
        units = range(layout.m if "W" in layout.trained else 0)
        parts = [part for part in layout.trained if part != "W"]
        if isinstance(index, str) and index in parts:
            return index
        if isinstance(index, numbers.Integral) and not isinstance(index, bool) and index in units:
            return int(index)
        choices = [f"a unit's number from 0 to {layout.m - 1}"] if units else []
        raise ValueError(
            f"{name} must be {' or '.join([*choices, *map(repr, parts)])}; got {index!r}. "
            "Parts that are frozen or were not given have no block."
        )

    @on_device
    def block(self, i: Index, j: Index) -> Array:
        """One dense block. An index is a unit's number from 0 (its weights), "a", "b" or "c"."""
        i, j = self._check_index("i", i), self._check_index("j", j)
        spans = (self.layout.span(index) for index in (i, j))
        shape = (*self.layout.batch, *(span.stop - span.start for span in spans))
        check_size("This block", shape, "Use G @ v or G.diagonal(), which never form it.")
        W = self._structure.net.parts.W
        if sharded(W) and (isinstance(i, int) or isinstance(j, int)):
            check_size("A unit's block needs W in memory. That", W.shape, "Use G @ v.")
        return self._export(self.backend.copy(self._block(i, j), self.dtype))

    @on_device
    def to_dense(self) -> Array:
        """The whole matrix, (..., d, d), exactly symmetric, in O(d²); for the inverse, O(d²r)."""
        check_size(
            "The dense matrix",
            self.shape,
            "Use G @ v, G.solve(v), G.block(i, j) or G.to_scipy(), which never form it.",
        )
        dense = self._dense()
        dense = dense + dense.mT
        dense *= 0.5
        return self._export(dense)

    def to_scipy(self) -> Any:
        """A `scipy.sparse.linalg.LinearOperator`, for one network of NumPy arrays."""
        from scipy.sparse.linalg import LinearOperator

        if self.layout.batch:
            raise ValueError(
                f"to_scipy needs one network, but this is a batch of shape {self.layout.batch}. "
                "Build a Perceptron from one batch index."
            )
        library = "dask" if sharded(self._structure.net.parts.W) else self.backend
        if library is not NUMPY:
            raise TypeError(
                f"SciPy needs NumPy arrays, but this network's are of {library}. Build the "
                "Perceptron from NumPy arrays."
            )
        products = dict.fromkeys(("matvec", "rmatvec", "matmat", "rmatmat"), self.__matmul__)
        return LinearOperator(self.shape, dtype=np.dtype(self.dtype), **products)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"A {type(self).__name__} is not an array. Call to_dense() to form one.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, dtype={self.dtype})"
