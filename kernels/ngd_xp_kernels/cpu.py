"""CPU drivers: they allocate, choose indices and call the scalar bodies.

Arrays are C-ordered float64 with one leading batch axis. The times passed to `spread` are rough;
they only size its slices.
"""

import numpy as np
from numpy.typing import NDArray

from . import rules, schur, tables
from .launch import Kernel, kernel, source_stamp, spread

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Integers = NDArray[np.intp]

_WORK_NODES = 32 * rules.ORDER  # three rows of these stay in the first-level cache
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
    def recursion(start: int, stop: int, matrices: Floats, block: int, positive: Flags) -> None:
        _ = stamp
        size = matrices.shape[1]
        for net in range(start, stop):
            A = matrices[net]
            for lo in range(0, size, block):
                hi = min(lo + block, size)
                for j in range(lo, hi):
                    positive[net] &= schur.pivot(A, j, lo)
                    for i in range(j + 1, size):
                        schur.column(A, i, j, lo)
                for i in range(hi, size):
                    for j in range(hi, i + 1):
                        schur.complement(A, i, j, lo, hi)

    @kernel
    def substitution(start: int, stop: int, L: Floats, V: Floats, transposed: bool) -> None:
        _ = stamp
        for index in range(start, stop):
            net, k = divmod(index, V.shape[1])
            if transposed:
                schur.backward(L[net], V[net, k])
            else:
                schur.forward(L[net], V[net, k])

    return units, rows, planes, recursion, substitution


_units, _rows, _planes, _recursion, _substitution = _build(source_stamp())


def coefficient_tables(
    kind: int, edges: Floats, s: Floats, b: Floats, directions: Floats, rho: Floats
) -> tuple[Floats, Floats]:
    """The tables, (B, TABLES, m, m), and the units' moments, (B, m, MOMENTS).

    `rho` holds the cosines between the directions, with a zero diagonal.
    """
    batch, m = s.shape
    out = np.empty((batch, rules.TABLES, m, m))
    moments = np.empty((batch, m, rules.MOMENTS))
    step = max(1, _UNITS_AT_ONCE // m)
    for at in range(0, batch, step):
        _fill(kind, edges, *(x[at : at + step] for x in (s, b, directions, rho, moments, out)))
    return out, moments


def _fill(
    kind: int,
    edges: Floats,
    s: Floats,
    b: Floats,
    directions: Floats,
    rho: Floats,
    moments: Floats,
    out: Floats,
) -> None:
    count = min(rules.terms_needed(float(np.abs(rho).max())), rules.MAX_TERMS) + 2
    coefficients = np.empty((*s.shape, count))
    spread(_units, s.size, 8e-6 + 3e-7 * count, kind, edges, s, b, rho, moments, coefficients)
    unfinished = np.zeros(rho.shape, dtype=np.bool_)
    seconds = 3e-9 * s.shape[1] * count
    spread(_rows, s.size, seconds, s, rho, moments, coefficients, out, unfinished)
    pairs = np.flatnonzero(unfinished)
    spread(_planes, pairs.size, 2e-3, pairs, kind, edges, s, b, directions, moments, out)


def factor(matrices: Floats, block: int) -> Flags:
    """Overwrite each matrix with its Cholesky factor. Return which were positive definite."""
    batch, size = matrices.shape[:2]
    positive = np.ones(batch, dtype=np.bool_)
    spread(_recursion, batch, 1e-7 + 2e-10 * size**3, matrices, block, positive)
    return positive


def substitute(L: Floats, V: Floats, transposed: bool) -> None:
    """Overwrite each row v of V, (B, k, size), with L⁻¹v or L⁻ᵀv."""
    batch, k, size = V.shape
    spread(_substitution, batch * k, 1e-8 * size + 2e-10 * size**2, L, V, transposed)
