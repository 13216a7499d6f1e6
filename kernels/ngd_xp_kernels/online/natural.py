"""Scalar bodies of the online natural gradient: factor one network's matrix, and apply it."""

import math
from typing import NamedTuple

import numba
import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from .. import spec
from ..bodies import schur
from ..bodies.activations import activate
from ..bodies.entries import Starts
from ..cpu.solver import _assembly, _planes, _recursion, _rows, _scaling, _units
from . import examples
from .examples import Floats, Integers, Lesson, Work, add, assign, clear, dot

# Below this least eigenvalue of the scaled matrix, over its order, the caller must judge it.
_DOUBTFUL = 1e-9

# One unit's d₁ and d₂ are polynomials on panels that cut each octave of 1 + STRETCH·s evenly.
STRETCH, PANELS = 8.0, 16

# Each compiled function optimises all that it calls once more. These call the large kernels.
_merged = numba.njit(inline="always", error_model="numpy")


class Metric(NamedTuple):
    """The matrix of every network of a batch, but for its parameters."""

    edges: Floats
    precision: Floats  # (p,)
    damping: Floats  # (1,)
    starts: Starts  # in the core
    order: int  # of the core
    reach: float  # the largest ‖(w, b)‖ that may be integrated
    refresh: int
    age: int  # updates since the last refresh, or 0 if one is due


class Factors(NamedTuple):
    """The arrays that the batched kernels fill have a batch axis of length 1."""

    basis: Floats  # (r, n)
    core: Floats
    core_scale: Floats
    C: Floats  # of order 0 if no direction lies outside the basis
    C_scale: Floats
    line: Floats  # (order,)
    projected: Floats  # (size, r)


@register_jitable
def factors_for(lesson: Lesson, metric: Metric, n: int) -> Factors:
    r, order = min(n, lesson.m), metric.order
    outside = lesson.m if r < n and lesson.starts[0] >= 0 else 0
    return Factors(
        np.empty((r, n)),
        np.empty((1, order, order)),
        np.empty((1, order)),
        np.empty((1, outside, outside)),
        np.empty((1, outside)),
        np.empty(order),
        np.empty((lesson.size, r)),
    )


@register_jitable
def _span(theta: Floats, basis: Floats, s: Floats, U: Floats) -> None:
    """Fill the basis, the norms and the directions, by Gram-Schmidt done twice.

    A dependent unit leaves a zero row in the basis. Nothing has a coordinate along it, so the
    directions that it would have stood for count as outside, where the matrix is the same.
    """
    (r, n), m = basis.shape, s.shape[0]
    for i in range(r):
        clear(basis[i])
        if r == n:
            basis[i, i] = 1.0
            continue
        assign(basis[i], theta[i * n : (i + 1) * n])
        before = after = 0.0
        for _ in range(2):
            for j in range(i):
                add(basis[i], -dot(basis[i], basis[j]), basis[j])
            before, after = after, dot(basis[i], basis[i])
        gain = 1 / math.sqrt(after) if after > max(before / 4, spec.VANISHED) else 0.0
        for k in range(n):
            basis[i, k] *= gain
    for i in range(m):
        for j in range(r):
            U[i, j] = dot(theta[i * n :], basis[j])
        s[i] = math.sqrt(dot(U[i], U[i]))
        for j in range(r):
            U[i, j] = U[i, j] / s[i] if s[i] > 0 else 0.0


@_merged
def _tables(kind: int, edges: Floats, s: Floats, b: Floats, U: Floats) -> tuple[Floats, Floats]:
    m = s.shape[1]
    rho, closest = np.empty((1, m, m)), 0.0
    for i in range(m):
        for j in range(m):
            rho[0, i, j] = dot(U[0, i], U[0, j]) if i != j else 0.0
            closest = max(closest, abs(rho[0, i, j]))
    coefficients = np.empty((1, m, min(spec.terms_needed(closest), spec.MAX_TERMS) + 2))
    T, moments = np.empty((1, spec.TABLES, m, m)), np.empty((1, m, spec.MOMENTS))
    unfinished: NDArray[np.bool_] = np.empty((1, m, m), np.bool_)
    pair, first = np.empty(1, np.intp), np.intp(0)  # a literal would be compiled for anew
    _units(first, m, kind, edges, s, b, rho, moments, coefficients)
    _rows(first, m, s, rho, moments, coefficients, T, unfinished)
    for i in range(m):
        for j in range(i):
            if unfinished[0, i, j]:
                pair[0] = i * m + j
                _planes(first, first + 1, pair, kind, edges, s, b, U, moments, T)
    return T, moments


@_merged
def _factor(A: Floats, sizes: Floats, damping: Floats, scale: Floats, line: Floats) -> bool:
    """Scale, damp and factor A in place. Return whether it is clearly well conditioned."""
    positive: NDArray[np.bool_] = np.empty(1, np.bool_)
    first, order = np.intp(0), A.shape[1]
    _scaling(first, first + 1, A, sizes, damping, 0.0, A, scale)
    _recursion(first, first + 1, A, positive)
    if not positive[0]:
        return False
    least = math.inf
    for i in range(order):
        least = min(least, damping[0] * scale[0, i] * scale[0, i])
        line[i] = math.sin(1.0 + i * i)
    if least > _DOUBTFUL * order:
        return True
    before = after = 1.0
    for _ in range(3):  # inverse iteration
        schur.forward(A[0], line)
        schur.backward(A[0], line)
        before, after = after, dot(line, line)
    return bool(before > after * (_DOUBTFUL * order) ** 2)


@_merged
def refresh(lesson: Lesson, metric: Metric, theta: Floats, out: Factors) -> bool:
    """Factor the matrix at `theta`. Return False if it is out of range or may be singular."""
    (r, n), m, p = out.basis.shape, lesson.m, metric.precision.shape[0]
    s, U, a, b = np.empty((1, m)), np.empty((1, m, r)), np.empty((1, m, p)), np.empty((1, m))
    _span(theta, out.basis, s[0], U[0])
    for i in range(m):
        b[0, i] = theta[m * (n + p) + i]
        if not s[0, i] * s[0, i] + b[0, i] * b[0, i] < metric.reach * metric.reach:
            return False
        own, mean = theta[m * n + i * p :], 0.0
        for k in range(p if lesson.loss == spec.SOFTMAX else 0):
            mean += own[k] / p
        for k in range(p):
            a[0, i, k] = own[k] - mean
    T, moments = _tables(lesson.activation, metric.edges, s, b, U)
    core, sizes, across = out.core, np.empty((1, metric.order)), np.empty((1, m))
    _assembly(np.intp(0), m, T, moments, s, U, a, metric.precision, metric.starts, core)
    for i in range(m):
        for j in range(m):
            entry = metric.precision[0] * dot(a[0, i], a[0, j]) * T[0, spec.T11, i, j]
            if i == j:
                across[0, i] = entry
            if out.C.shape[1]:
                out.C[0, i, j] = entry
    for i in range(metric.order):
        sizes[0, i] = across[0, i // r] if i < examples.weight_count(lesson, r) else core[0, i, i]
    if out.C.shape[1] and not _factor(out.C, across, metric.damping, out.C_scale, out.line[:m]):
        return False
    return bool(_factor(core, sizes, metric.damping, out.core_scale, out.line))


@register_jitable(forceinline=True)
def _solve(L: Floats, scale: Floats, v: Floats) -> None:
    for i in range(v.shape[0]):
        v[i] *= scale[i]
    schur.forward(L, v)
    schur.backward(L, v)
    for i in range(v.shape[0]):
        v[i] *= scale[i]


@register_jitable(forceinline=True, fastmath={"contract"})
def _add_rows(out: Floats, gains: Floats, rows: Floats) -> None:
    """Add Σ gainsⱼ·rowsⱼ to `out`. Four at a time share each load and store."""
    odd = rows.shape[0] % 4
    for j in range(odd):
        add(out, gains[j], rows[j])
    for j in range(odd, rows.shape[0], 4):
        g0, g1, g2, g3 = gains[j], gains[j + 1], gains[j + 2], gains[j + 3]
        r0, r1, r2, r3 = rows[j], rows[j + 1], rows[j + 2], rows[j + 3]
        for k in range(rows.shape[1]):
            out[k] = out[k] + g0 * r0[k] + g1 * r1[k] + g2 * r2[k] + g3 * r3[k]


@register_jitable(forceinline=True)
def precondition(lesson: Lesson, own: Factors, x: Floats, rows: Integers, work: Work) -> None:
    """Turn what `examples.gradient` left into the natural gradient, in the step."""
    (r, n), line, step = own.basis.shape, own.line, work.step
    inside, weights = examples.weight_count(lesson, r), examples.weight_count(lesson, n)
    clear(line[:inside])
    assign(line[inside:], step[weights:])
    for e in range(rows.shape[0] if inside else 0):
        for j in range(r):
            own.projected[e, j] = dot(own.basis[j], x[rows[e]])
        examples.add_outer(lesson, line, 1.0, work.deltas[e], own.projected[e])
    _solve(own.core[0], own.core_scale[0], line)
    clear(step[:weights])
    assign(step[weights:], line[inside:])
    for e in range(rows.shape[0] if own.C.shape[1] else 0):
        _solve(own.C[0], own.C_scale[0], work.deltas[e])
        examples.add_outer(lesson, step, 1.0, work.deltas[e], x[rows[e]])
        examples.add_outer(lesson, line, -1.0, work.deltas[e], own.projected[e])
    for i in range(lesson.m if inside else 0):
        _add_rows(step[i * n :], line[i * r :], own.basis)


@register_jitable(forceinline=True)
def one_unit(
    kind: int, polynomials: Floats, gain: float, damping: float, w: Floats
) -> tuple[float, float]:
    """(α, β) such that αI + βwwᵀ inverts the matrix of one unit with no threshold.

    This is the paper's equation (58). α is zero if the caller must judge the matrix.
    """
    square = dot(w, w)
    if square == 0:
        least = gain * activate(kind, 0.0)[1] ** 2 + damping
        return (1 / least if least > spec.VANISHED else 0.0), 0.0
    mantissa, exponent = math.frexp(1 + STRETCH * math.sqrt(square))
    place = (2 * mantissa - 1) * PANELS
    if not (spec.VANISHED < square < math.inf and exponent <= polynomials.shape[0]):
        return 0.0, 0.0
    terms, t = polynomials[exponent - 1, int(place)], 2 * (place - int(place)) - 1
    d1 = d2 = 0.0
    for k in range(terms.shape[0]):
        d1, d2 = d1 * t + terms[k, 0], d2 * t + terms[k, 1]
    across, along = gain * d1 + damping, gain * d2 + damping
    if not along > max(_DOUBTFUL * across, spec.VANISHED):
        return 0.0, 0.0
    return 1 / across, (1 / along - 1 / across) / square
