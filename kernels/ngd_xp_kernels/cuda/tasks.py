"""The tasks that only a device needs, where a CPU has a library or no launches to save."""

import math
from typing import Any

from ..bodies.team import Team, leads, share, sync, tally
from ..bodies.vectors import add, clear, dot, inlined, scale, spliced
from ..online.random import Stream, variates
from ..spec import GZ, T00, T10, T11, T20, T21, TDD, TSD, TSS, F, G
from .launch import Array


@spliced
def combine(team: None, index: int, arguments: Any) -> None:
    """An entry of KV + Y·frame followed by `tail`. K and the frame are shared by the vectors."""
    K, V, Y, frame, tail, out = arguments
    (m, n), (row, at) = V.shape[2:], divmod(index, out.shape[2])
    (net, k), (i, x) = divmod(row, out.shape[1]), divmod(at, n)
    if i < m:
        out[net, k, at] = dot(K[net, i], V[net, k, :, x]) + dot(Y[net, k, i], frame[net, :, x])
    else:
        out[net, k, at] = tail[net, k, at - m * n]


@inlined
def _total(team: Team | None, start: float, value: float, out: Array) -> None:
    """Write `start` plus every lane's value to out[0]."""
    if leads(team):
        out[0] = start
    tally(team, 0, 1, value, out)


@spliced
def product(team: Team | None, index: int, arguments: Any) -> None:
    """One unit's part in a product with the core, for one vector, whose weights are X.

    Given cross = UXᵀ, the result's weights are CX + gains·U. Its other parts go to `tails`.
    """
    model, couplings, starts, crosses, vectors, gains, tails = arguments
    row, i = divmod(index, crosses.shape[2])
    net, k = divmod(row, vectors.shape[1])
    T, moments, s, a = model[0][net], model[1][net], model[2][net], model[4][net]
    precision, K, cross = model[5], couplings[net], crosses[net, k]
    (m, p), (at_a, at_b, at_c), v, tail = a.shape, starts, vectors[net, k], tails[net, k]
    gain, shift = gains[net, k, i], len(v) - len(tail)
    along = threshold = by_c = 0.0
    for q in range(p if at_c >= 0 else 0):
        by_c += a[i, q] * precision[q] * v[at_c + q]
    for j in share(team, 0, m):
        own, db, by_a = cross[j, j], v[at_b + j] if at_b >= 0 else 0.0, 0.0
        for q in range(p if at_a >= 0 else 0):
            by_a += a[i, q] * precision[q] * v[at_a + j * p + q]
        plus, minus, t21, t12 = cross[i, j] + own, cross[i, j] - own, T[T21, i, j], T[T21, j, i]
        on_plus = T[TSS, i, j] * plus + T[TSD, i, j] * minus
        on_minus = T[TSD, i, j] * plus + T[TDD, i, j] * minus
        gain[j] = K[i, j] * (on_plus - on_minus + t12 * db) + by_a * T[T11, i, j] * s[j]
        along += K[i, j] * (on_plus + on_minus + t21 * db) + by_a * T[T20, i, j]
        threshold += K[i, j] * (t21 * cross[i, j] + t12 * own + T[T11, i, j] * db)
        threshold += by_a * T[T10, i, j]
    sync(team)
    _total(team, gain[i] + moments[i, GZ] * by_c if leads(team) else 0.0, along, gain[i:])
    if at_b >= 0:
        _total(team, moments[i, G] * by_c, threshold, tail[at_b - shift + i :])
    for q in range(p):
        dc, output, bias = v[at_c + q] if at_c >= 0 else 0.0, 0.0, 0.0
        for j in share(team, 0, m):
            own, db = cross[j, j], v[at_b + j] if at_b >= 0 else 0.0
            da = v[at_a + j * p + q] if at_a >= 0 else 0.0
            seen = T[T20, j, i] * own + T[T11, i, j] * s[i] * cross[i, j] + T[T10, j, i] * db
            output += precision[q] * (seen * a[j, q] + T[T00, i, j] * da)
            seen = moments[j, GZ] * own + moments[j, G] * db
            bias += precision[q] * (seen * a[j, q] + moments[j, F] * da)
        if at_a >= 0:
            _total(
                team, precision[q] * moments[i, F] * dc, output, tail[at_a - shift + i * p + q :]
            )
        if at_c >= 0 and i == 0:
            _total(team, precision[q] * dc, bias, tail[at_c - shift + q :])


@inlined
def _reflect(mirror: Array, v: Array) -> None:
    add(v, -dot(mirror, v), mirror)


@spliced
def householder(team: None, net: int, arguments: Any) -> None:
    """QR of the matrix with these `columns`, (m, n), which it overwrites. Q is transposed too."""
    columns, Q, R = arguments
    A, m = columns[net], columns.shape[1]
    for j in range(m):
        mirror, largest = A[j, j:], 0.0
        for entry in mirror:
            largest = max(largest, abs(entry))
        R[net, j, j] = 0.0
        if largest > 0:
            for k in range(len(mirror)):
                mirror[k] /= largest
            length = math.copysign(math.sqrt(dot(mirror, mirror)), mirror[0])
            mirror[0] += length
            scale(mirror, 1 / math.sqrt(length * mirror[0]))
            R[net, j, j] = -length * largest
        for i in range(j + 1, m):
            _reflect(mirror, A[i, j:])
            R[net, j, i], R[net, i, j] = A[i, j], 0.0
        clear(Q[net, j])
        Q[net, j, j] = 1.0
        for i in range(j, -1, -1):
            _reflect(A[i, i:], Q[net, j, i:])


@spliced
def normal(team: None, index: int, arguments: Any) -> None:
    """Two standard normal entries of the flat `out`."""
    key, out = arguments
    first, second, _ = variates(Stream(key[0], key[1], index >> 32, 0), index & 0xFFFFFFFF)
    out[2 * index] = first
    if 2 * index + 1 < len(out):
        out[2 * index + 1] = second
