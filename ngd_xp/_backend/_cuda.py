"""Arrays on a CUDA device: which work goes to the kernels, and which to NVIDIA's libraries."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ngd_xp_kernels import spec

from ._portable import Array, Backend, slabs

# One thread block serves a matrix well up to this order, if other blocks keep the device busy.
_BLOCK_ORDER, _BUSY_BATCH = 256, 32
_TERMS_A_LAUNCH = 2**12
_WIDENED_TERMS = 2**20


class CudaBackend(Backend, ABC):
    """Everything but the calls into an array library, so that it also runs on a simulator."""

    steps_a_read = 2
    costs = (1.5e-5, 1e-11, 5e-14)  # on an H200 they choose rightly up to m = 64, at least

    @abstractmethod
    def kernels(self) -> tuple[ModuleType, Any]:
        """The CUDA drivers, and a launcher for the current stream."""

    @abstractmethod
    def contiguous(self, x: Array) -> Array:
        """`x` in C order, copied only if it is not."""

    @abstractmethod
    def vendor_cholesky(self, A: Array) -> Array:
        """cuSOLVER's lower factors of a matrix or a stack. A failure gives garbage silently."""

    @abstractmethod
    def vendor_substitute(self, U: Array, B: Array, transposed: bool) -> Array:
        """cuBLAS's U⁻¹B or U⁻ᵀB, for an upper triangular matrix or a stack."""

    def copy(self, x: Array, dtype: Any) -> Array:
        ordered = self.contiguous(x)
        return super().copy(x, dtype) if ordered is x else self.cast(ordered, dtype)

    def matmul(self, A: Array, B: Array) -> Array:
        # A stacked product copies transposed operands, and gives each matrix few thread blocks.
        # So one product, or a few with long sums, go to the plain routine.
        xp, lead = self.xp, np.broadcast_shapes(A.shape[:-2], B.shape[:-2])
        count = math.prod(lead)
        if not 0 < count <= max(1, A.shape[-1] // _TERMS_A_LAUNCH):
            return A @ B
        A, B = (xp.broadcast_to(x, (*lead, *x.shape[-2:])) for x in (A, B))
        products = [A[(*at, ...)] @ B[(*at, ...)] for at in np.ndindex(lead)]
        joined = products[0] if count == 1 else xp.stack(products)
        return xp.reshape(joined, (*lead, A.shape[-2], B.shape[-1]))

    def vecdot(self, A: Array, B: Array) -> Array:
        return self.xp.sum(A * B, axis=-1)  # for CuPy, vecdot is a stack of 1×1 products

    def decompose(self, function: Callable[[Array], Any], A: Array) -> Any:
        if A.shape[0] != 1:
            return function(A)
        result = function(A[0, ...])  # a stack would take a routine made for small orders
        return [x[None, ...] for x in result] if isinstance(result, tuple) else result[None, ...]

    def inner(self, A: Array, B: Array) -> Array:
        if A.dtype == self.xp.float64:
            return super().inner(A, B)
        # Slabs short enough to sum in float32 would take thousands of launches.
        parts = slabs(A.shape[-1], _WIDENED_TERMS)
        return sum(self.inner(self.cast(A[..., part]), self.cast(B[..., part])) for part in parts)

    def _suits_kernel(self, A: Array) -> bool:
        batch, order = A.shape[:2]
        limit = _BLOCK_ORDER if batch >= _BUSY_BATCH else self.kernels()[0].LARGE_TILE
        return bool(batch == 0 or order <= limit)

    def cholesky(self, A: Array, block: int) -> tuple[Array, Array]:
        xp = self.xp
        if self._suits_kernel(A):
            gpu, launcher = self.kernels()
            A = self.contiguous(A)
            return A, gpu.factor(launcher, A, block)
        L = self.decompose(self.vendor_cholesky, A)
        # Whatever a failure leaves behind, it has a bad pivot or does not give A's diagonal back.
        pivots = xp.linalg.diagonal(L) > math.sqrt(spec.SMALLEST_PIVOT)
        diagonal = xp.linalg.diagonal(A)
        restored = xp.abs(xp.sum(L * L, axis=-1) - diagonal) < 1e-10 * diagonal
        positive = xp.all(pivots & restored, axis=-1)
        return xp.where(positive[:, None, None], L, self.eye(A.shape[-1])), positive

    def substitute(self, L: Array, V: Array, transposed: bool = False) -> Array:
        if V.size == 0 or self._suits_kernel(L):
            gpu, launcher = self.kernels()
            solution = self.copy(V, V.dtype)
            gpu.substitute(launcher, self.contiguous(L), solution, transposed)
            return solution
        # Lᵀ is in Fortran order, which cuBLAS takes without a copy.
        if L.shape[0] == 1:
            return self.vendor_substitute(L[0, ...].mT, V[0, ...].mT, not transposed).mT[None, ...]
        return self.vendor_substitute(L.mT, V.mT, not transposed).mT

    def compiled_core(self, arrays: tuple[Array, ...], starts: tuple[int, ...], size: int) -> Array:
        gpu, launcher = self.kernels()
        return gpu.dense_core(launcher, *map(self.contiguous, arrays), starts, size)

    def compiled_tables(
        self, kind: int, edges: NDArray[np.float64], s: Array, b: Array, U: Array, rho: Array
    ) -> tuple[Array, Array]:
        gpu, launcher = self.kernels()
        arrays = map(self.contiguous, (self.put(edges), s, b, U, rho))
        tables, moments = gpu.coefficient_tables(launcher, kind, *arrays)
        return tables, moments
