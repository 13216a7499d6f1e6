"""The natural gradient of one unit with no threshold, by the paper's equation (58).

Its numbers and memory are those of `natural`. Its table holds polynomials for d₁ and d₂, highest
power first, on panels that cut each octave of 1 + STRETCH·‖w‖ evenly.
"""

import math

from ...bodies.activations import activate
from ...bodies.vectors import add, cut, dot, inlined, scale
from ...spec import OCTAVES, PANELS, STRETCH, TERMS, VANISHED, Code
from ..examples import Examples, Turn, Work, expand, move
from ..jobs import Floats, Lesson
from .natural import DAMPING, LEAST, PRECISION, anchored


@inlined
def scratch(lesson: Lesson, pool: Floats) -> tuple[Floats, Floats]:
    return cut(pool, (2,))


@inlined
def integrals(kind: int, table: Floats, square: float) -> tuple[float, float]:
    """d₁ and d₂ at this squared norm. They are NaN out of range."""
    if square < VANISHED:
        return activate(kind, 0.0)[1] ** 2, activate(kind, 0.0)[1] ** 2
    mantissa, exponent = math.frexp(1 + STRETCH * math.sqrt(square))
    if not (square < math.inf and exponent <= OCTAVES):
        return math.nan, math.nan
    place = (2 * mantissa - 1) * PANELS
    terms = cut(table, (OCTAVES, PANELS, TERMS, 2))[0][exponent - 1, int(place)]
    t, d1, d2 = 2 * (place - int(place)) - 1, 0.0, 0.0
    for k in range(TERMS):
        d1, d2 = d1 * t + terms[k, 0], d2 * t + terms[k, 1]
    return d1, d2


@inlined
def step(lesson: Lesson, own: Floats, work: Work, examples: Examples, turn: Turn) -> int:
    w, stale = anchored(lesson, work, turn)
    if stale:  # αI + βwwᵀ inverts the matrix
        a, square = work.theta[lesson.at[1] : lesson.at[1] + lesson.p], dot(w, w)
        d1, d2 = integrals(lesson.activation, turn.table, square)
        gain, damping = turn.numbers[PRECISION] * dot(a, a), turn.numbers[DAMPING]
        across, along = gain * d1 + damping, gain * d2 + damping
        if not along > max(turn.numbers[LEAST] * across, VANISHED):
            return Code.SINGULAR.value
        own[0], own[1] = 1 / across, (1 / along - 1 / across) / max(square, VANISHED)
    expand(lesson, work, examples)
    share = own[1] * dot(w, work.step)
    scale(work.step, own[0])
    add(work.step, share, w)
    return move(work, turn, work.step)
