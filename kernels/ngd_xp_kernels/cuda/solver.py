"""CUDA drivers: they choose indices and call the scalar bodies.

Arrays are C-ordered float64 with one leading batch axis. Every kernel strides over its work, so
any grid is right, and no launch waits for an earlier result.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from numba import cuda, float64

from .. import spec
from ..bodies import entries, schur, tables
from ..bodies.tables import PLANE_SUMS
from ..spec import MAX_TERMS, ORDER

Array: TypeAlias = Any

_THREADS = 64
_WARP = 32
_MOST_BLOCKS = 2**16
_UNITS_AT_ONCE = 2**17  # their Hermite coefficients take 0.5 GiB

# Orders of the shared-memory tiles. The small one lets many blocks share a multiprocessor, and the
# large one is the most that 48 KiB hold.
SMALL_TILE, LARGE_TILE = 32, 76


@dataclass(frozen=True)
class Launcher:
    """How kernels reach one device and stream."""

    empty: Callable[[tuple[int, ...]], Array]  # a new float64 array
    view: Callable[[Array], Array]  # the same memory, as a kernel's argument
    stream: Any
    least_blocks: int

    def _viewed(self, x: Any) -> Any:
        if isinstance(x, tuple):
            return type(x)(*map(self._viewed, x))
        return x if isinstance(x, int | float) else self.view(x)

    def run(self, kernel: Any, blocks: int, threads: int, *arguments: Any) -> None:
        if blocks:
            grid = min(max(blocks, self.least_blocks), _MOST_BLOCKS)
            kernel[grid, threads, self.stream](*map(self._viewed, arguments))


def launcher(empty: Callable[[tuple[int, ...]], Array], stream: int) -> Launcher:
    """For arrays with the CUDA array interface, on the current device and the given stream."""
    return Launcher(
        empty,
        lambda x: cuda.as_cuda_array(x, sync=False),
        cuda.external_stream(stream),
        least_blocks=128,  # Numba warns of a smaller grid; the spare blocks end at once
    )


@cuda.jit
def _units(
    kind: int, edges: Array, s: Array, b: Array, rho: Array, moments: Array, coefficients: Array
) -> None:
    """A thread a unit. Its coefficients are a column, so that neighbours write side by side."""
    work = cuda.local.array((3, ORDER), float64)
    m = s.shape[1]
    for index in range(cuda.grid(1), s.size, cuda.gridsize(1)):
        net, i = index // m, index % m
        column = coefficients[:, net, i]
        tables.unit(kind, edges, s[net, i], b[net, i], rho[net, i], work, moments[net, i], column)


@cuda.jit
def _pairs(s: Array, rho: Array, moments: Array, coefficients: Array, out: Array) -> None:
    """A thread an entry of the lower triangle. A pair that defeats the series is left unwritten."""
    m = s.shape[1]
    for index in range(cuda.grid(1), rho.size, cuda.gridsize(1)):
        net, i, j = index // (m * m), index // m % m, index % m
        if i == j:
            tables.diagonal(s[net, i], moments[net, i], out[net], i)
        elif i > j:
            ci, cj = coefficients[:, net, i], coefficients[:, net, j]
            tables.series(s[net], rho[net, i, j], moments[net], ci, cj, out[net], i, j)


@cuda.jit
def _planes(
    kind: int, edges: Array, s: Array, b: Array, U: Array, rho: Array, moments: Array, out: Array
) -> None:
    """A block a row of the tables. Its threads share the outer nodes of each unwritten pair."""
    sums = cuda.shared.array((_THREADS, PLANE_SUMS), float64)
    lane, m = cuda.threadIdx.x, s.shape[1]
    for row in range(cuda.blockIdx.x, s.size, cuda.gridDim.x):
        net, i = row // m, row % m
        for j in range(i):
            if tables.series_suffices(rho[net, i, j], moments[net], i, j):
                continue
            tables.plane_sums(
                kind, edges, s[net], b[net], U[net], moments[net], i, j, lane, _THREADS, sums[lane]
            )
            cuda.syncthreads()
            if lane < PLANE_SUMS:  # in a fixed order, so that results repeat
                for other in range(1, _THREADS):
                    sums[0, lane] += sums[other, lane]
            cuda.syncthreads()
            if lane == 0:
                tables.plane_entries(s[net], U[net], sums[0], out[net], i, j)
            cuda.syncthreads()


@cuda.jit
def _assembly(
    T: Array,
    moments: Array,
    s: Array,
    U: Array,
    a: Array,
    precision: Array,
    at_w: int,
    at_a: int,
    at_b: int,
    at_c: int,
    out: Array,
) -> None:
    """A thread an ordered pair of units."""
    m, starts = s.shape[1], (at_w, at_a, at_b, at_c)
    for index in range(cuda.grid(1), s.size * m, cuda.gridsize(1)):
        net, i, j = index // (m * m), index // m % m, index % m
        entries.pair(T[net], s[net], U[net], a[net], precision, starts, out[net], i, j)
        if i == j:
            entries.bias(moments[net], U[net], a[net], precision, starts, out[net], i)


@cuda.jit(device=True)
def _eliminate(A: Array, size: int, block: int, positive: Array, net: int) -> None:
    """The Schur recursion on the leading `size` rows of A, by all threads of a block."""
    lane, lanes = cuda.threadIdx.x, cuda.blockDim.x
    sound = True
    for lo in range(0, size, block):
        hi = min(lo + block, size)
        for j in range(lo, hi):
            if lane == 0:
                sound &= schur.pivot(A, j, lo)
            cuda.syncthreads()
            for i in range(j + 1 + lane, size, lanes):
                schur.column(A, i, j, lo)
            cuda.syncthreads()
        for i in range(hi + lane, size, lanes):
            for j in range(hi, i + 1):
                schur.complement(A, i, j, lo, hi)
        cuda.syncthreads()
    if lane == 0:
        positive[net] = 1.0 if sound else 0.0


@cuda.jit(device=True)
def _copy(source: Array, target: Array, size: int) -> None:
    for i in range(size):
        for j in range(cuda.threadIdx.x, size, cuda.blockDim.x):
            target[i, j] = source[i, j]
    cuda.syncthreads()


def _tiled_recursion(order: int) -> Any:
    shape = (order, order + 1)  # an odd stride spreads a column over the memory banks

    @cuda.jit
    def recursion(matrices: Array, block: int, positive: Array) -> None:
        tile = cuda.shared.array(shape, float64)
        size = matrices.shape[1]
        for net in range(cuda.blockIdx.x, matrices.shape[0], cuda.gridDim.x):
            _copy(matrices[net], tile, size)
            _eliminate(tile, size, block, positive, net)
            _copy(tile, matrices[net], size)

    return recursion


_small_recursion, _large_recursion = _tiled_recursion(SMALL_TILE), _tiled_recursion(LARGE_TILE)


@cuda.jit
def _global_recursion(matrices: Array, block: int, positive: Array) -> None:
    for net in range(cuda.blockIdx.x, matrices.shape[0], cuda.gridDim.x):
        _eliminate(matrices[net], matrices.shape[1], block, positive, net)


@cuda.jit
def _substitution(L: Array, V: Array, transposed: int) -> None:
    """A block a network, and a thread a right-hand side."""
    for net in range(cuda.blockIdx.x, V.shape[0], cuda.gridDim.x):
        for k in range(cuda.threadIdx.x, V.shape[1], cuda.blockDim.x):
            if transposed:
                schur.backward(L[net], V[net, k])
            else:
                schur.forward(L[net], V[net, k])


def coefficient_tables(
    on: Launcher, kind: int, edges: Array, s: Array, b: Array, U: Array, rho: Array
) -> tuple[Array, Array]:
    """As `cpu.coefficient_tables`."""
    batch, m = s.shape
    out, moments = on.empty((batch, spec.TABLES, m, m)), on.empty((batch, m, spec.MOMENTS))
    step = max(1, _UNITS_AT_ONCE // m)
    for at in range(0, batch, step):
        part = slice(at, min(at + step, batch))
        _fill(on, kind, edges, *(x[part, ...] for x in (s, b, U, rho, moments, out)))
    return out, moments


def _fill(on: Launcher, kind: int, edges: Array, *arrays: Array) -> None:
    s, b, U, rho, moments, out = arrays
    # Room for the longest series, as the length that is needed is known only on the device.
    coefficients = on.empty((MAX_TERMS + 2, *s.shape))
    on.run(_units, -(-s.size // _THREADS), _THREADS, kind, edges, s, b, rho, moments, coefficients)
    on.run(_pairs, -(-rho.size // _THREADS), _THREADS, s, rho, moments, coefficients, out)
    on.run(_planes, s.size, _THREADS, kind, edges, s, b, U, rho, moments, out)


def dense_core(
    on: Launcher,
    T: Array,
    moments: Array,
    s: Array,
    U: Array,
    a: Array,
    precision: Array,
    starts: entries.Starts,
    size: int,
) -> Array:
    """As `cpu.dense_core`."""
    out, blocks = on.empty((s.shape[0], size, size)), -(-s.size * s.shape[1] // _THREADS)
    on.run(_assembly, blocks, _THREADS, T, moments, s, U, a, precision, *starts, out)
    return out


def factor(on: Launcher, matrices: Array, block: int) -> Array:
    """Overwrite each matrix with its Cholesky factor. Return which were positive definite.

    A thread block takes a network, `block` columns at a time.
    """
    batch, size = matrices.shape[:2]
    positive = on.empty((batch,))
    if size <= SMALL_TILE:
        on.run(_small_recursion, batch, _WARP, matrices, block, positive)
    else:
        kernel = _large_recursion if size <= LARGE_TILE else _global_recursion
        on.run(kernel, batch, _THREADS, matrices, block, positive)
    return positive > 0


def substitute(on: Launcher, L: Array, V: Array, transposed: bool) -> None:
    """Overwrite each row v of V, (B, k, size), with L⁻¹v or L⁻ᵀv."""
    on.run(_substitution, V.shape[0] if V.size else 0, _WARP, L, V, int(transposed))
