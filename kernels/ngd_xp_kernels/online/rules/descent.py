"""Gradient descent. Its numbers: momentum, weight decay and sphere. Its memory: any velocity."""

import math

from ...bodies.vectors import add, dot, inlined, scale
from ...spec import Code
from ..examples import Examples, Turn, Work, add_outer, expand, row_of, trained_units
from ..jobs import Floats, Lesson


@inlined
def scratch(lesson: Lesson, pool: Floats) -> tuple[int, Floats]:
    return 0, pool


@inlined
def step(lesson: Lesson, own: int, work: Work, examples: Examples, turn: Turn) -> int:
    momentum, decay, sphere = turn.numbers[0], turn.numbers[1], turn.numbers[2]
    theta, step, n = work.theta, work.step, lesson.n
    if not (momentum or decay or sphere):  # W's gradient need not be formed
        for e in range(len(examples.rows)):
            add_outer(lesson, theta, -turn.rate, work.deltas[e], examples.x[row_of(examples, e)])
        weights = trained_units(lesson) * n
        add(theta[weights:], -turn.rate, step[weights:])
        return Code.SOUND.value
    expand(lesson, work, examples)
    add(step, decay, theta[: lesson.d])
    for k in range(lesson.d if momentum else 0):
        step[k] = turn.memory[k] = step[k] + momentum * turn.memory[k]
    for i in range(trained_units(lesson) if sphere else 0):
        w = theta[i * n : (i + 1) * n]
        add(step[i * n :], -dot(step[i * n :], w) / max(dot(w, w), 1e-300), w)
    add(theta, -turn.rate, step)
    for i in range(trained_units(lesson) if sphere else 0):
        w = theta[i * n : (i + 1) * n]
        scale(w, 1 / math.sqrt(max(dot(w, w), 1e-300)))
    return Code.SOUND.value
