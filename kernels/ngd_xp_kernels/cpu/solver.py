"""CPU drivers: they allocate, choose indices and call the scalar bodies.

Arrays are C-ordered float64 with one leading batch axis. The times passed to `spread` are rough;
they only size its slices.
"""

import numpy as np
from numpy.typing import NDArray

from .. import spec
from ..bodies import entries, schur, tables
from .launch import Kernel, kernel, source_stamp, spread

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Integers = NDArray[np.intp]

_WORK_NODES = 32 * spec.ORDER  # three rows of these stay in the first-level cache
_UNITS_AT_ONCE = 2**14  # bounds the memory that the Hermite coefficients take


def _build(stamp: str) -> tuple[Kernel, ...]:
    """Each kernel closes over `stamp`, which puts it in the key of the disk cache."""

    @kernel
    def units(
        start: int,
        stop: int,
        kind: int,
        edges: Floats,
        s: Floats,
        b: Floats,
        rho: Floats,
        moments: Floats,
        coefficients: Floats,
    ) -> None:
        _ = stamp
        work = np.empty((3, _WORK_NODES))
        for index in range(start, stop):
            net, i = divmod(index, s.shape[1])
            at = (net, i)
            tables.unit(kind, edges, s[at], b[at], rho[at], work, moments[at], coefficients[at])

    @kernel
    def rows(
        start: int,
        stop: int,
        s: Floats,
        rho: Floats,
        moments: Floats,
        coefficients: Floats,
        out: Floats,
        unfinished: Flags,
    ) -> None:
        _ = stamp
        for index in range(start, stop):
            net, i = divmod(index, s.shape[1])
            tables.diagonal(s[net, i], moments[net, i], out[net], i)
            for j in range(i):
                ci, cj = coefficients[net, i], coefficients[net, j]
                unfinished[net, i, j] = not tables.series(
                    s[net], rho[net, i, j], moments[net], ci, cj, out[net], i, j
                )

    @kernel
    def planes(
        start: int,
        stop: int,
        pairs: Integers,
        kind: int,
        edges: Floats,
        s: Floats,
        b: Floats,
        directions: Floats,
        moments: Floats,
        out: Floats,
    ) -> None:
        _ = stamp
        sums = np.empty(tables.PLANE_SUMS)
        for index in range(start, stop):
            row, j = divmod(pairs[index], s.shape[1])
            net, i = divmod(row, s.shape[1])
            U = directions[net]
            tables.plane_sums(kind, edges, s[net], b[net], U, moments[net], i, j, 0, 1, sums)
            tables.plane_entries(s[net], U, sums, out[net], i, j)

    @kernel
    def assembly(
        start: int,
        stop: int,
        T: Floats,
        moments: Floats,
        s: Floats,
        U: Floats,
        a: Floats,
        precision: Floats,
        starts: entries.Starts,
        out: Floats,
    ) -> None:
        _ = stamp
        for index in range(start, stop):
            net, i = divmod(index, s.shape[1])
            own_T, own_s, own_U, own_a, core = T[net], s[net], U[net], a[net], out[net]
            entries.bias(moments[net], own_U, own_a, precision, starts, core, i)
            for j in range(s.shape[1]):
                entries.pair(own_T, own_s, own_U, own_a, precision, starts, core, i, j)

    @kernel
    def recursion(
        start: int,
        stop: int,
        A: Floats,
        sizes: Floats,
        damping: Floats,
        shift: float,
        columns: int,
        out: Floats,
        scale: Floats,
        positive: Flags,
    ) -> None:
        _ = stamp
        for net in range(start, stop):
            entries.equilibrate(A[net], sizes[net], damping[net], shift, out[net], scale[net])
            positive[net] = schur.factor(out[net], columns)

    @kernel
    def substitution(
        start: int, stop: int, L: Floats, scale: Floats, V: Floats, forward: bool, backward: bool
    ) -> None:
        _ = stamp
        for index in range(start, stop):
            net, k = divmod(index, V.shape[1])
            v = V[net, k]
            if forward:
                for i in range(len(v)):
                    v[i] *= scale[net, i]
                schur.forward(L[net], v)
            if backward:
                schur.backward(L[net], v)
                for i in range(len(v)):
                    v[i] *= scale[net, i]

    return units, rows, planes, assembly, recursion, substitution


_units, _rows, _planes, _assembly, _recursion, _substitution = _build(source_stamp())


def coefficient_tables(
    kind: int, edges: Floats, s: Floats, b: Floats, directions: Floats, rho: Floats
) -> tuple[Floats, Floats]:
    """The tables, (B, TABLES, m, m), and the units' moments, (B, m, MOMENTS).

    `rho` holds the cosines between the directions, with a zero diagonal.
    """
    batch, m = s.shape
    out = np.empty((batch, spec.TABLES, m, m))
    moments = np.empty((batch, m, spec.MOMENTS))
    step, arrays = max(1, _UNITS_AT_ONCE // m), (s, b, directions, rho, moments, out)
    for at in range(0, batch, step):
        _fill(kind, edges, *(arrays if batch <= step else (x[at : at + step] for x in arrays)))
    return out, moments


def _fill(kind: int, edges: Floats, *arrays: Floats) -> None:
    s, b, directions, rho, moments, out = arrays
    count = min(spec.terms_needed(float(np.abs(rho).max())), spec.MAX_TERMS) + 2
    coefficients = np.empty((*s.shape, count))
    spread(_units, s.size, 8e-6 + 3e-7 * count, kind, edges, s, b, rho, moments, coefficients)
    unfinished = np.zeros(rho.shape, dtype=np.bool_)
    seconds = 3e-9 * s.shape[1] * count
    spread(_rows, s.size, seconds, s, rho, moments, coefficients, out, unfinished)
    pairs = unfinished.ravel().nonzero()[0]
    spread(_planes, pairs.size, 2e-3, pairs, kind, edges, s, b, directions, moments, out)


def dense_core(
    T: Floats,
    moments: Floats,
    s: Floats,
    U: Floats,
    a: Floats,
    precision: Floats,
    starts: entries.Starts,
    size: int,
) -> Floats:
    """The cores, (B, size, size), from the tables."""
    out = np.empty((len(s), size, size))
    spread(
        _assembly, s.size, 1e-9 * size**2 / s.shape[1], T, moments, s, U, a, precision, starts, out
    )
    return out


def factor(
    A: Floats, sizes: Floats, damping: Floats, shift: float, *, only_scale: bool = False
) -> tuple[Floats, Floats, Flags]:
    """The Cholesky factors of S(A + λI)S + shift·I, S = (sizes + λ)^(−½), and which exist."""
    batch, size = sizes.shape
    results = np.empty(A.shape), np.empty(sizes.shape), np.empty(batch, np.bool_)
    columns = 0 if only_scale else size
    seconds = 1e-7 + 1e-10 * size**2 * (10 + columns)
    spread(_recursion, batch, seconds, A, sizes, damping, shift, columns, *results)
    return results


def sweep(L: Floats, scale: Floats, V: Floats, forward: bool, backward: bool) -> None:
    """Multiply each row of V, (B, k, size), in place: by L⁻¹S, then by SL⁻ᵀ, or by one of them."""
    batch, k, size = V.shape
    seconds = (1e-8 * size + 2e-10 * size**2) * (forward + backward)
    spread(_substitution, batch * k, seconds, L, scale, V, forward, backward)
