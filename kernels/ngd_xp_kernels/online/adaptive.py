"""Scalar bodies of the adaptive natural gradient: the running inverse M of one network."""

import math
from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from ..bodies import schur
from ..spec import BINARY, BRIER, SOFTMAX
from . import examples
from .examples import Floats, Integers, Lesson, Table, Work, add, clear, dot


class Memory(NamedTuple):
    """How M forgets and is damped, for every network of a batch."""

    epsilons: Floats  # one an update
    damping: float
    first_order: bool
    cursor: int  # the first coordinate that is damped; each example takes the next


class Scratch(NamedTuple):
    R: Floats  # (rows, d): G gains ε·RᵀR
    U: Floats  # (rows, d): RM
    Q: Floats  # (rows, rows)
    line: Floats  # (d,)
    delta: Floats  # (m,)


@register_jitable
def scratch_for(lesson: Lesson, p: int, d: int) -> Scratch:
    rows = lesson.size * (p + 1)
    R, U, Q = np.empty((rows, d)), np.empty((rows, d)), np.empty((rows, rows))
    return Scratch(R, U, Q, np.empty(d), np.empty(lesson.m))


@register_jitable(forceinline=True)
def _root_row(loss: int, probabilities: Floats, k: int, out: Floats) -> None:
    """Row k of a matrix whose Gram matrix is S, the curvature of the loss in the outputs."""
    chance = probabilities[k]
    clear(out)
    if loss == SOFTMAX:
        add(out, -math.sqrt(chance), probabilities)
        out[k] += math.sqrt(chance)
    elif loss == BINARY:
        out[k] = math.sqrt(chance * (1 - chance))
    else:
        out[k] = chance * (1 - chance) if loss == BRIER else 1.0


@register_jitable(forceinline=True)
def observe(
    lesson: Lesson, theta: Floats, table: Table, rows: Integers, work: Work, own: Scratch
) -> float:
    """Return the sum of the losses. Put the mean gradient in the step, and p rows each in R."""
    x, z, n, p, loss = table.x, table.z, table.x.shape[1], table.z.shape[1], 0.0
    clear(work.step)
    for e in range(rows.shape[0]):
        weight = examples.weight_of(table, rows[e])
        share = weight / rows.shape[0]
        loss += weight * examples.forward(lesson, theta, x[rows[e]], z[rows[e]], work)
        for k in range(-1, p):
            out, gain = work.step, share
            if k >= 0:
                out, gain = own.R[e * p + k], math.sqrt(share)
                clear(out)
                _root_row(lesson.loss, work.output, k, work.error)
            examples.backward(lesson, theta, n, work, gain, own.delta, out)
            examples.add_outer(lesson, out, 1.0, own.delta, x[rows[e]])
    return loss


@register_jitable(forceinline=True)
def absorb(
    memory: Memory, epsilon: float, M: Floats, own: Scratch, seen: int, cursor: int, damped: int
) -> bool:
    """Take in the first `seen` rows of R, and `damped` coordinates from `cursor` on.

    Return False, with M unchanged, if it would no longer be positive definite.
    """
    R, U, Q, line, _ = own
    d, rows = M.shape[0], seen + damped
    for row in range(seen):
        for i in range(d):
            U[row, i] = dot(M[i], R[row])
    for row in range(seen, rows):
        at, gain = (cursor + row - seen) % d, math.sqrt(memory.damping * d / damped)
        clear(R[row])
        clear(U[row])
        R[row, at] = gain
        add(U[row], gain, M[at])

    # Woodbury's identity factors I + gain·RMRᵀ. The first-order rule is safe just when that
    # matrix, with its own negative gain, is positive definite.
    gain = -epsilon / (1 + epsilon) if memory.first_order else epsilon / (1 - epsilon)
    for i in range(rows):
        for j in range(i + 1):
            Q[i, j] = gain * dot(U[i], R[j])
        if not (memory.first_order or 0 <= Q[i, i] < math.inf):
            return False
        Q[i, i] += 1
    for j in range(rows):
        if not schur.pivot(Q, j, 0):
            return False
        for i in range(j + 1, rows):
            schur.column(Q, i, j, 0)
    for i in range(0 if memory.first_order else rows):
        for j in range(i):
            add(U[i], -Q[i, j], U[j])
        for k in range(d):
            U[i, k] /= Q[i, i]

    # Entries (i, j) and (j, i) go through the same operations. Any asymmetry would grow by
    # 1/(1 − ε) a step.
    growth, gain = 1 + epsilon if memory.first_order else 1 / (1 - epsilon), abs(gain)
    for i in range(d):
        clear(line)
        for row in range(rows):
            add(line, U[row, i], U[row])
        for j in range(d):
            M[i, j] = growth * (M[i, j] - gain * line[j])
    return True
