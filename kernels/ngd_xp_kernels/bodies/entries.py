"""Scalar bodies that write one network's dense core, and scale a matrix before it is factored.

`starts` holds the first row of W, a, b and c in `out`, or −1 for a part that is not trained.
docs/mathematics.md gives the blocks.
"""

import math

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from ..spec import GZ, T00, T10, T11, T20, T21, TDD, TSD, TSS, VANISHED, F, G

Floats = NDArray[np.float64]
Starts = tuple[int, int, int, int]


@register_jitable(forceinline=True)
def pair(
    T: Floats,
    s: Floats,
    U: Floats,
    a: Floats,
    precision: Floats,
    starts: Starts,
    out: Floats,
    i: int,
    j: int,
) -> None:
    """Write the entries between unit i's parameters and unit j's. Each is written by one call."""
    r, p = U.shape[1], a.shape[1]
    at_w, at_a, at_b, _ = starts
    wi, wj, ai, aj = at_w + i * r, at_w + j * r, at_a + i * p, at_a + j * p
    K = 0.0
    for k in range(p):
        K += a[i, k] * precision[k] * a[j, k]
    if at_w >= 0:
        ss, sd, dd = K * T[TSS, i, j], K * T[TSD, i, j], K * T[TDD, i, j]
        for x in range(r):
            plus, minus = U[i, x] + U[j, x], U[i, x] - U[j, x]
            on_plus, on_minus = ss * plus + sd * minus, sd * plus + dd * minus
            row = np.uint64(wi + x)  # unsigned: no code for negative indices
            for y in range(r):
                entry = on_plus * (U[i, y] + U[j, y]) + on_minus * (U[i, y] - U[j, y])
                out[row, np.uint64(wj + y)] = entry
            out[wi + x, wj + x] += K * T[T11, i, j]
            if at_a >= 0:
                mean = T[T20, i, j] * U[i, x] + s[j] * T[T11, i, j] * U[j, x]
                for k in range(p):
                    out[wi + x, aj + k] = out[aj + k, wi + x] = a[i, k] * precision[k] * mean
            if at_b >= 0:
                mean = T[T21, i, j] * U[i, x] + T[T21, j, i] * U[j, x]
                out[wi + x, at_b + j] = out[at_b + j, wi + x] = K * mean
    if at_a >= 0:
        for k in range(p):
            for other in range(p):
                out[ai + k, aj + other] = precision[k] * T[T00, i, j] if k == other else 0.0
            if at_b >= 0:
                entry = a[j, k] * precision[k] * T[T10, j, i]
                out[ai + k, at_b + j] = out[at_b + j, ai + k] = entry
    if at_b >= 0:
        out[at_b + i, at_b + j] = K * T[T11, i, j]


@register_jitable(forceinline=True)
def bias(
    moments: Floats, U: Floats, a: Floats, precision: Floats, starts: Starts, out: Floats, i: int
) -> None:
    """Write the entries between unit i's parameters and c. Unit 0 also writes c's own."""
    r, p = U.shape[1], a.shape[1]
    at_w, at_a, at_b, at_c = starts
    for k in range(p if at_c >= 0 else 0):
        c, weighted = at_c + k, a[i, k] * precision[k]
        for x in range(r if at_w >= 0 else 0):
            out[at_w + i * r + x, c] = out[c, at_w + i * r + x] = (
                weighted * moments[i, GZ] * U[i, x]
            )
        if at_b >= 0:
            out[at_b + i, c] = out[c, at_b + i] = weighted * moments[i, G]
        for other in range(p):
            noise = precision[k] if k == other else 0.0
            if at_a >= 0:
                out[at_a + i * p + other, c] = out[c, at_a + i * p + other] = noise * moments[i, F]
            if i == 0:
                out[c, at_c + other] = noise


@register_jitable(forceinline=True)
def equilibrate(
    A: Floats, sizes: Floats, damping: float, shift: float, out: Floats, scale: Floats
) -> None:
    """Write S(A + λI)S + shift·I, and the diagonal of S = (sizes + λ)^(−½). In place will do."""
    for i in range(len(A)):
        size = sizes[i] + damping
        scale[i] = 1.0 if size < VANISHED else 1 / math.sqrt(size)
    for i in range(len(A)):
        own = scale[i]
        for j in range(len(A)):
            out[i, j] = A[i, j] * own * scale[j]
        out[i, i] += damping * own * own + shift
