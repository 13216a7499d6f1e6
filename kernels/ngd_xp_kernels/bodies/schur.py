"""Scalar bodies of the Schur recursion on one matrix, and of the solves with its factor.

The recursion takes the leading block [lo, hi), factors its columns with `pivot` and `column`,
and replaces the rest by its Schur complement with `complement`. It works in place on the lower
triangle and leaves the Cholesky factor L there. Calls that differ only in the row `i` (and, for
`complement`, the column) are independent.
"""

import math

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from ..spec import SMALLEST_PIVOT

Floats = NDArray[np.float64]


@register_jitable(forceinline=True, fastmath={"reassoc", "contract"})
def complement(A: Floats, i: int, j: int, lo: int, hi: int) -> None:
    """Remove from entry (i, j) what the factored columns [lo, hi) account for."""
    total = A[i, j]
    for k in range(np.uint64(lo), np.uint64(hi)):  # unsigned: no code for negative indices
        total -= A[i, k] * A[j, k]
    A[i, j] = total


@register_jitable(forceinline=True)
def pivot(A: Floats, j: int, lo: int) -> bool:
    """Factor diagonal entry j. A pivot that vanishes becomes 1, so that all stays finite."""
    complement(A, j, j, lo, j)
    positive = bool(A[j, j] > SMALLEST_PIVOT)
    A[j, j] = math.sqrt(A[j, j]) if positive else 1.0
    return positive


@register_jitable(forceinline=True)
def column(A: Floats, i: int, j: int, lo: int) -> None:
    """Factor entry (i, j) below pivot j, and clear its mirror image."""
    complement(A, i, j, lo, j)
    A[i, j] /= A[j, j]
    A[j, i] = 0.0


@register_jitable(forceinline=True, fastmath={"reassoc", "contract"})
def four_of_column(A: Floats, i: int, j: int) -> None:
    """`column` with lo = 0, for rows i to i + 3. They share each load of row j."""
    one, ii, jj = np.uint64(1), np.uint64(i), np.uint64(j)
    i1 = ii + one
    i2 = i1 + one
    i3 = i2 + one
    t0 = t1 = t2 = t3 = 0.0
    for k in range(jj):
        shared = A[jj, k]
        t0 += A[ii, k] * shared
        t1 += A[i1, k] * shared
        t2 += A[i2, k] * shared
        t3 += A[i3, k] * shared
    over = 1 / A[jj, jj]
    for row, total in ((ii, t0), (i1, t1), (i2, t2), (i3, t3)):
        A[row, jj], A[jj, row] = (A[row, jj] - total) * over, 0.0


@register_jitable
def factor(A: Floats, size: int) -> bool:
    """The leading `size` rows as one block, in one thread. Return whether every pivot was sound."""
    positive = True
    for j in range(size):  # a Schur complement's column is formed when due
        positive &= pivot(A, j, 0)
        odd = j + 1 + (size - j - 1) % 4
        for i in range(j + 1, odd):
            column(A, i, j, 0)
        for i in range(odd, size, 4):
            four_of_column(A, i, j)
    return positive


@register_jitable(fastmath={"reassoc", "contract"})
def forward(L: Floats, v: Floats) -> None:
    """Replace v by L⁻¹v."""
    for i in range(v.shape[0]):
        total = 0.0
        for k in range(i):
            total += L[i, k] * v[k]
        v[i] = (v[i] - total) / L[i, i]


@register_jitable(fastmath={"contract"})
def backward(L: Floats, v: Floats) -> None:
    """Replace v by L⁻ᵀv."""
    for i in range(v.shape[0] - 1, -1, -1):
        solved = v[i] / L[i, i]
        v[i] = solved
        for k in range(i):
            v[k] -= L[i, k] * solved
