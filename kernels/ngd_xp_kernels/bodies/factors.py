"""S(A + λI)S = LLᵀ for one matrix: make it, solve with it, and estimate its condition.

Each body leaves its team in step, and needs it so.
"""

import math

import numpy as np

from ..spec import POWER_STEPS, VANISHED
from . import schur
from .team import Team, leads, share, sync, tile
from .vectors import Floats, called, dot, inlined

_PROBE = np.random.default_rng(0).standard_normal(701)  # as the array code's


@inlined
def equilibrate(
    team: Team | None,
    A: Floats,
    sizes: Floats,
    damping: float,
    shift: float,
    out: Floats,
    scale: Floats,
) -> None:
    """Write S(A + λI)S + shift·I, and the diagonal of S = (sizes + λ)^(−½). In place will do."""
    for i in share(team, 0, len(A)):
        size = sizes[i] + damping
        scale[i] = 1.0 if size < VANISHED else 1 / math.sqrt(size)
    sync(team)
    for i in range(len(A)):
        own = scale[i]
        for j in share(team, 0, len(A)):
            out[i, j] = A[i, j] * own * scale[j]
    sync(team)
    for i in share(team, 0, len(A)):
        out[i, i] += damping * scale[i] * scale[i] + shift
    sync(team)


@inlined
def _eliminate(team: Team, A: Floats) -> bool:
    """`schur.factor`, with the rows of each column shared out."""
    positive = True
    for j in range(len(A)):
        for i in share(team, j, len(A)):
            schur.complement(A, i, j)
        sync(team)
        root, sound = schur.pivot(A[j, j])
        positive &= sound
        for i in share(team, j + 1, len(A)):
            A[i, j], A[j, i] = A[i, j] / root, 0.0
        sync(team)
        if leads(team):
            A[j, j] = root
    sync(team)
    return positive


@called
def decompose(
    team: Team | None,
    A: Floats,
    sizes: Floats,
    damping: float,
    shift: float,
    L: Floats,
    scale: Floats,
) -> bool:
    """`equilibrate` into L, and factor that. Say whether it was positive definite."""
    if team is None:
        equilibrate(team, A, sizes, damping, shift, L, scale)
        return bool(schur.factor(L, len(L)))
    room = tile(team, L)
    equilibrate(team, A, sizes, damping, shift, room, scale)
    positive = _eliminate(team, room)
    for i in range(len(L)):
        for j in share(team, 0, len(L)):
            L[i, j] = room[i, j]
    sync(team)
    return positive


@inlined
def _substitute(team: Team | None, L: Floats, v: Floats, transposed: bool) -> None:
    """Replace v by L⁻¹v or L⁻ᵀv."""
    if team is None:
        if transposed:
            schur.backward(L, v)
        else:
            schur.forward(L, v)
    else:
        for step in range(len(v)):
            j = len(v) - 1 - step if transposed else step
            solved = v[j] / L[j, j]
            for i in share(team, 0, j) if transposed else share(team, j + 1, len(v)):
                v[i] -= (L[j, i] if transposed else L[i, j]) * solved
            sync(team)
        for j in share(team, 0, len(v)):
            v[j] /= L[j, j]
        sync(team)


@inlined
def _rescale(team: Team | None, scale: Floats, v: Floats) -> None:
    for i in share(team, 0, len(v)):
        v[i] *= scale[i]
    sync(team)


@called
def sweep(
    team: Team | None, L: Floats, scale: Floats, v: Floats, forward: bool, backward: bool
) -> None:
    """Multiply v by L⁻¹S, then by SL⁻ᵀ, or by one of them."""
    if forward:
        _rescale(team, scale, v)
        _substitute(team, L, v, False)
    if backward:
        _substitute(team, L, v, True)
        _rescale(team, scale, v)


@called
def invert(team: Team | None, L: Floats, scale: Floats, root: Floats) -> None:
    """Write SL⁻ᵀ, whose product with its transpose is the inverse."""
    for i in share(team, 0, len(L)):
        for j in range(len(L)):
            root[i, j] = scale[i] if i == j else 0.0
        schur.forward(L, root[i])
    sync(team)


@inlined
def _multiply(team: Team | None, L: Floats, x: Floats) -> None:
    """Replace x by LLᵀx, in place: each entry is wanted only by those already done."""
    if leads(team):
        for i in range(len(x)):
            total = 0.0
            for k in range(i, len(x)):
                total += L[k, i] * x[k]
            x[i] = total
        for i in range(len(x) - 1, -1, -1):
            x[i] = dot(L[i], x[: i + 1])
    sync(team)


@called
def extreme(team: Team | None, L: Floats, least: bool, x: Floats) -> float:
    """The least or the greatest eigenvalue of LLᵀ, by power iteration in `x`."""
    for i in share(team, 0, len(x)):
        x[i] = _PROBE[i % len(_PROBE)]
    sync(team)
    length = math.sqrt(dot(x, x))
    for _ in range(POWER_STEPS):
        sync(team)
        for i in share(team, 0, len(x)):
            x[i] /= length
        sync(team)
        if least:
            _substitute(team, L, x, False)
            _substitute(team, L, x, True)
        else:
            _multiply(team, L, x)
        length = math.sqrt(dot(x, x))
    sync(team)
    return 1 / length if least else length
