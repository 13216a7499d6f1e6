"""The tasks of a direct solve, which every driver runs alike: ``task(team, index, arguments)``.

Arrays are C-ordered, with one leading batch axis. `survey`, `damp` and `respond` are all of a solve
but its tables and its n-sized products.
"""

import math
from typing import Any

from ..spec import SMALLEST_SQUARE
from . import entries, factors
from .entries import Model
from .team import Team, leads, share, sync
from .vectors import Floats, dot, inlined, spliced


@inlined
def _of_network(model: Model, net: int) -> Model:
    T, moments, s, U, a, precision = model
    return T[net], moments[net], s[net], U[net], a[net], precision


@spliced
def assemble(team: Team | None, index: int, arguments: Any) -> None:
    """One unit's rows of a dense core."""
    model, starts, out = arguments
    net, i = divmod(index, model[2].shape[1])
    entries.rows(team, _of_network(model, net), starts, out[net], i, i + 1)


@spliced
def equilibrate(team: Team | None, net: int, arguments: Any) -> None:
    A, sizes, damping, shift, out, scale = arguments
    factors.equilibrate(team, A[net], sizes[net], damping[net], shift, out[net], scale[net])


@spliced
def factor(team: Team | None, net: int, arguments: Any) -> None:
    A, sizes, damping, shift, L, scale, positive = arguments
    sound = factors.decompose(team, A[net], sizes[net], damping[net], shift, L[net], scale[net])
    if leads(team):
        positive[net] = sound


@spliced
def sweep(team: Team | None, index: int, arguments: Any) -> None:
    """One row of V, (B, k, size), in place."""
    L, scale, V, forward, back = arguments
    net, k = divmod(index, V.shape[1])
    factors.sweep(team, L[net], scale[net], V[net, k], forward, back)


@spliced
def survey(team: Team | None, net: int, arguments: Any) -> None:
    """The units' norms, directions and cosines, and the root that makes a basis of their weights.

    `given` is WᵀW, or Wᵀ itself if the root is empty. A network is `ordinary`, and only then has
    results, if it is within the `limits`: on norms and thresholds, on the gain of its outputs, and
    on the accuracy that the basis loses.
    """
    given, a, b, precision, limits, span, ordinary = arguments
    (reach, gain, loss), rows = limits, given[net]
    s, U, rho, root = span[0][net], span[1][net], span[2][net], span[3][net]
    m, sound = len(s), True
    for i in range(m):
        square = rows[i, i] if len(root) else dot(rows[i], rows[i])
        sound = sound and SMALLEST_SQUARE < square < reach * reach and abs(b[net, i]) < reach
    for k in range(len(precision)):
        sound = sound and 1 / gain < precision[k] < gain
        for i in range(m):
            sound = sound and abs(a[net, i, k]) < math.sqrt(gain / precision[k] - 1)
    if sound and len(root):
        for i in share(team, 0, m):
            s[i] = rows[i, i]
        sync(team)
        sound = factors.decompose(team, rows, s, 0.0, 0.0, U, s)
        factors.invert(team, U, s, root)
        for i in range(m):
            sound = sound and dot(root[i], root[i]) * rows[i, i] <= loss
    if leads(team):
        ordinary[net] = sound
    if sound:
        for i in share(team, 0, m):
            s[i] = math.sqrt(rows[i, i] if len(root) else dot(rows[i], rows[i]))
            for j in range(0 if len(root) else U.shape[1]):
                U[i, j] = rows[i, j] / s[i]
        sync(team)
        for index in share(team, 0, m * m):
            i, j = divmod(index, m)
            rho[i, j] = dot(U[i], U[j]) if i != j else 0.0


@spliced
def _proved(team: Team | None, L: Floats, scale: Floats, floor: float, m: int, x: Floats) -> bool:
    """Whether `floor`·scale² is above the scaled trace, that of an m×m matrix included."""
    for i in share(team, 0, len(L)):
        x[i] = dot(L[i], L[i, : i + 1])
    sync(team)
    trace, least = float(m), math.inf
    for i in range(len(L)):
        trace, least = trace + x[i], min(least, scale[i])
    sync(team)
    return floor * least * least > trace


@spliced
def damp(team: Team | None, net: int, arguments: Any) -> None:
    """Factor the damped core and, unless its arrays are empty, factor and invert C + λI.

    `rcond` is their reciprocal condition, or 1 if λ alone keeps that above `doubtful`.
    """
    model, starts, dampings, doubtful, core, outside, rcond = arguments
    own, damping = _of_network(model, net), dampings[net]
    L, scale, x = core[0][net], core[1][net], core[2][net]
    C, across, root, inverse = outside[0][net], outside[1][net], outside[2][net], outside[3][net]
    entries.matrices(team, own, starts, L, scale, C, across)
    positive = factors.decompose(team, L, scale, damping, 0.0, L, scale)
    positive &= factors.decompose(team, C, across, damping, 0.0, C, across)
    factors.invert(team, C, across, root)
    for index in share(team, 0, C.size):
        i, j = divmod(index, len(C))
        inverse[i, j] = dot(root[i], root[j])
    low, high = (1.0 if positive else 0.0), 1.0
    if positive and doubtful and not _proved(team, L, scale, damping / doubtful, len(own[2]), x):
        low, high = math.inf, 0.0
        for A in (L, C):
            if len(A):
                low = min(low, factors.extreme(team, A, True, x[: len(A)]))
                high = max(high, factors.extreme(team, A, False, x[: len(A)]))
    if leads(team):
        rcond[net] = low / high


@spliced
def respond(team: Team | None, index: int, arguments: Any) -> None:
    """Solve for one vector, given the `products` of its weights V with W, which it overwrites.

    The solution's weights are (C + λI)⁻¹V + `gains`·Wᵀ. Its other parts replace the vector's
    in `tails`.
    """
    solver, products, tails, lines, gains = arguments
    net, k = divmod(index, products.shape[1])
    L, scale, inverse, root = solver[0][net], solver[1][net], solver[2][net], solver[3][net]
    P, tail, line, X = products[net, k], tails[net, k], lines[net, k], gains[net, k]
    m, weights = len(P), P.size
    for at in share(team, 0, weights):
        i, j = divmod(at, m)
        X[i, j] = line[at] = dot(P[i], root[:, j])
    for at in share(team, 0, len(tail)):
        line[weights + at] = tail[at]
    sync(team)
    factors.sweep(team, L, scale, line, True, True)
    for at in share(team, 0, weights):
        i, j = divmod(at, m)
        P[i, j] = line[at] - dot(inverse[i], X[:, j])
    sync(team)
    for at in share(team, 0, weights):
        i, j = divmod(at, m)
        X[i, j] = dot(P[i], root[j])
    for at in share(team, 0, len(tail)):
        tail[at] = line[weights + at]
