"""Fresh Gaussian examples of a teacher, on all the inputs or in a basis that follows the run.

In such a basis the teacher lies in the first coordinates, and the student and the vectors in its
rule's memory in the first `inside`. An update's gradient has a part outside them, for which the
last few coordinates stand. After the step, a rotation clears those again.
docs/explanation/simulation.md shows that this is exact.
"""

import math
from typing import NamedTuple

from ...bodies.activations import activate
from ...bodies.vectors import add, assign, clear, cut, dot, inlined, orthonormalise
from ...spec import VANISHED
from ..examples import Examples, Work, drive, due, read_out
from ..jobs import Floats, Frame, Lesson, World
from ..random import Stream, chi, fill_normal, variates

_OUTSIDE = 2**31  # an example's inputs take the blocks below this one


class Own(NamedTuple):
    x: Floats
    z: Floats
    normal: Floats
    hidden: Floats
    frame: Floats  # (fresh, size): orthonormal rows whose span holds the deltas of every unit
    turned: Floats  # the vectors that turn


@inlined
def scratch(lesson: Lesson, form: Frame, pool: Floats) -> tuple[Own, Floats]:
    fresh = lesson.n - form.inside
    x, pool = cut(pool, (lesson.size, lesson.n))
    z, pool = cut(pool, (lesson.size, lesson.p))
    normal, pool = cut(pool, ((form.inside + lesson.p + 1) // 2 * 2,))
    hidden, pool = cut(pool, (form.teacher.m,))
    frame, pool = cut(pool, (fresh, lesson.size))
    turned, pool = cut(pool, (lesson.m + form.carried if fresh else 0, lesson.n))
    return Own(x, z, normal, hidden, frame, turned), pool


@inlined
def _stream(lesson: Lesson, source: World, run: int, update: int, e: int) -> Stream:
    return Stream(source.key_low, source.key_high, source.runs[run], update * lesson.size + e)


@inlined
def supply(
    lesson: Lesson, form: Frame, source: World, own: Own, work: Work, run: int, update: int
) -> Examples:
    teacher, root = form.teacher, source.root
    theta, u = source.teachers[min(run, len(source.teachers) - 1)], own.normal[lesson.p :]
    for e in range(lesson.size):
        x, work.rows[e] = own.x[e], e
        fill_normal(_stream(lesson, source, run, update, e), 0, own.normal)
        assign(x, u[: form.inside])
        clear(x[form.inside :])
        for i in range(lesson.n if form.inside == lesson.n and len(root) else 0):
            x[i] = dot(root[i], u[: i + 1]) if len(root) > 1 else u[i] * root[0, i]
        for i in range(teacher.m):
            own.hidden[i] = activate(teacher.activation, drive(teacher, theta, x[: teacher.n], i))[
                0
            ]
        read_out(teacher, theta, own.hidden, own.z[e])
        for k in range(lesson.p):
            own.z[e, k] += source.noise[k] * own.normal[k]
    return Examples(own.x, own.z, work.rows[:0], work.rows)


@inlined
def complete(
    lesson: Lesson, form: Frame, source: World, own: Own, work: Work, run: int, update: int
) -> None:
    """Give the examples their outside coordinates: Bartlett's factor of a Wishart matrix."""
    frame, fresh = own.frame, len(own.frame)
    for i in range(fresh):
        for e in range(lesson.size):
            frame[i, e] = work.deltas[e, i] if fresh < lesson.size else 1.0 if i == e else 0.0
    if fresh < lesson.size:
        orthonormalise(frame)
    stream, block = _stream(lesson, source, run, update, 0), _OUTSIDE
    for i in range(fresh):
        for j in range(i + 1):
            if j == i:
                entry, block = chi(stream, block, source.outside - i)
            else:
                entry, block = variates(stream, block)[0], block + 1
            for e in range(lesson.size):
                own.x[e, form.inside + j] += frame[i, e] * entry


@inlined
def tidy(lesson: Lesson, form: Frame, own: Own, work: Work, memory: Floats, update: int) -> None:
    """Make the vectors triangular past the fixed coordinates, by modified Gram-Schmidt."""
    fixed = form.teacher.n + (0 if due(update + 1, form.period) else lesson.m)
    turned, width, m, n = own.turned, lesson.n - fixed, lesson.m, lesson.n
    for i in range(len(turned)):
        vector = work.theta[i * n :] if i < m else memory[(i - m) * n :]
        for k in range(width):
            turned[i, k], vector[fixed + k] = vector[fixed + k], 0.0
    for j in range(len(turned)):
        pivot = turned[j][:width]
        square = dot(pivot, pivot)
        over, length = (0.0, 0.0) if square < VANISHED else (1 / square, math.sqrt(square))
        for i in range(j, len(turned)):
            vector, share = work.theta[i * n :] if i < m else memory[(i - m) * n :], 1.0
            if i > j:
                share = dot(turned[i], pivot) * over
                add(turned[i], -share, pivot)
            vector[fixed + j] = share * length
