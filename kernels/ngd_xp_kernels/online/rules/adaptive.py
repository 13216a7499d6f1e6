"""The adaptive natural gradient.

Its numbers: λ, whether any run is damped, and whether the rule is of first order. Its schedule: ε.
Its memory: the running inverse M, and then the next coordinate to be damped.
"""

import math
from typing import NamedTuple

from ...bodies import schur
from ...bodies.vectors import add, clear, cut, dot, inlined, scale
from ...spec import BINARY, BRIER, SOFTMAX, Code
from ..examples import Examples, Turn, Work, add_outer, backward, expand, move, row_of, weight
from ..jobs import Floats, Lesson


class Own(NamedTuple):
    R: Floats  # (rows, d): G gains ε·RᵀR
    U: Floats  # (rows, d): RM
    Q: Floats  # (rows, rows)
    line: Floats  # (d,)


@inlined
def scratch(lesson: Lesson, pool: Floats) -> tuple[Own, Floats]:
    rows = lesson.size * (lesson.p + 1)
    both, pool = cut(pool, (2, rows, lesson.d))
    Q, pool = cut(pool, (rows, rows))
    line, pool = cut(pool, (lesson.d,))
    return Own(both[0], both[1], Q, line), pool


@inlined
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


@inlined
def _absorb(M: Floats, own: Own, rows: int, epsilon: float, first_order: bool) -> bool:
    """Take in so many rows of R. Return False if M would no longer be positive definite."""
    R, U, Q, line = own
    # Woodbury's identity factors I + gain·RMRᵀ. The first-order rule is safe just when that
    # matrix, with its own negative gain, is positive definite.
    gain = -epsilon / (1 + epsilon) if first_order else epsilon / (1 - epsilon)
    for i in range(rows):
        for j in range(i + 1):
            Q[i, j] = gain * dot(U[i], R[j])
        if not (first_order or 0 <= Q[i, i] < math.inf):
            return False
        Q[i, i] += 1
    if not schur.factor(Q, rows):
        return False
    for i in range(0 if first_order else rows):
        for j in range(i):
            add(U[i], -Q[i, j], U[j])
        scale(U[i], 1 / Q[i, i])

    # Entries (i, j) and (j, i) go through the same operations. Any asymmetry would grow by
    # 1/(1 − ε) a step.
    growth, gain = 1 + epsilon if first_order else 1 / (1 - epsilon), abs(gain)
    for i in range(len(M)):
        clear(line)
        for row in range(rows):
            add(line, U[row, i], U[row])
        for j in range(len(M)):
            M[i, j] = growth * (M[i, j] - gain * line[j])
    return True


@inlined
def step(lesson: Lesson, own: Own, work: Work, examples: Examples, turn: Turn) -> int:
    d, p, count, R, U = lesson.d, lesson.p, len(examples.rows), own.R, own.U
    M, cursor = cut(turn.memory, (d, d))
    expand(lesson, work, examples)
    for e in range(count):
        for k in range(p):
            row = e * p + k
            clear(R[row])
            _root_row(lesson.loss, work.output[e], k, work.error)
            backward(lesson, work, e, math.sqrt(weight(examples, e) / count), R[row])
            add_outer(lesson, R[row], 1.0, work.deltas[e], examples.x[row_of(examples, e)])
            for i in range(d):
                U[row, i] = dot(M[i], R[row])
    damped = min(count, d) if turn.numbers[1] else 0
    for row in range(count * p, count * p + damped):
        at, gain = int(cursor[0]), math.sqrt(turn.numbers[0] * d / damped)
        clear(R[row])
        clear(U[row])
        R[row, at], cursor[0] = gain, at + 1 if at + 1 < d else 0
        add(U[row], gain, M[at])
    if not _absorb(M, own, count * p + damped, turn.schedules[0], turn.numbers[2] > 0):
        return Code.INDEFINITE.value
    for i in range(d):
        own.line[i] = dot(M[i], work.step)
    return move(work, turn, own.line)
