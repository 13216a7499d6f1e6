"""Scalar bodies of online learning: one network's loss and gradient on a few examples.

`theta` holds all four parts, trained or not, in the order of θ. A direction holds the trained
ones, from the places in `starts`.
"""

import math
from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from ..bodies.activations import activate
from ..bodies.entries import Starts
from ..spec import BINARY, LOGISTIC, SOFTMAX, SQUARED

Floats = NDArray[np.float64]
Integers = NDArray[np.intp]


class Lesson(NamedTuple):
    """A run of updates, which is the same for every network of a batch."""

    activation: int
    loss: int
    m: int
    starts: Starts
    size: int  # rows in an update; the last may have fewer
    rates: Floats  # one an update
    cap: float
    limit: float  # the largest finite number of the network's dtype


class Table(NamedTuple):
    x: Floats  # (N, n)
    z: Floats  # (N, p)
    weights: Floats  # (N,), or empty if all are 1


class Work(NamedTuple):
    hidden: Floats  # (m,)
    slope: Floats  # (m,)
    output: Floats  # (p,): f, and then the probabilities
    error: Floats  # (p,): ∂loss/∂f
    deltas: Floats  # (size, m): ∂loss/∂h for each example, over their number
    step: Floats  # (d,)


@register_jitable
def workspace(lesson: Lesson, p: int, d: int) -> Work:
    m = lesson.m
    deltas = np.empty((lesson.size, m))
    return Work(np.empty(m), np.empty(m), np.empty(p), np.empty(p), deltas, np.empty(d))


@register_jitable(forceinline=True, fastmath={"reassoc", "contract"})
def dot(u: Floats, v: Floats) -> float:
    total = 0.0
    for k in range(v.shape[0]):
        total += u[k] * v[k]
    return total


@register_jitable(forceinline=True)
def add(out: Floats, gain: float, v: Floats) -> None:
    """Add gain·v to the start of `out`."""
    for k in range(v.shape[0]):
        out[k] += gain * v[k]


@register_jitable(forceinline=True)
def assign(out: Floats, v: Floats) -> None:
    for k in range(v.shape[0]):
        out[k] = v[k]


@register_jitable(forceinline=True)
def clear(out: Floats) -> None:
    for k in range(out.shape[0]):
        out[k] = 0.0


@register_jitable(forceinline=True)
def weight_of(table: Table, row: int) -> float:
    return float(table.weights[row]) if table.weights.shape[0] else 1.0


@register_jitable(forceinline=True)
def place(lesson: Lesson, update: int) -> slice:
    """Where an update's rows stand in the order."""
    return slice(update * lesson.size, (update + 1) * lesson.size)


@register_jitable
def _cross_entropy(output: Floats, z: Floats, error: Floats) -> float:
    top = output[0]
    for k in range(z.shape[0]):
        top = max(top, output[k])
    total = loss = 0.0
    for k in range(z.shape[0]):
        loss += z[k] * (top - output[k])
        output[k] = math.exp(output[k] - top)
        total += output[k]
    for k in range(z.shape[0]):
        output[k] /= total
        error[k] = output[k] - z[k]
    return loss + math.log(total)


@register_jitable
def _through_sigmoid(kind: int, output: Floats, z: Floats, error: Floats) -> float:
    loss = 0.0
    for k in range(z.shape[0]):
        f = output[k]
        output[k], slope = activate(LOGISTIC, f)
        miss = output[k] - z[k]
        if kind == BINARY:
            loss += max(f, 0.0) - z[k] * f + math.log1p(math.exp(-abs(f)))
            error[k] = miss
        else:
            loss += miss * miss / 2 + 0 * f  # an infinite f must show
            error[k] = miss * slope
    return loss


@register_jitable(forceinline=True)
def forward(lesson: Lesson, theta: Floats, x: Floats, z: Floats, work: Work) -> float:
    """Fill `work` up to the error, and return the loss. It is not finite if θ is not."""
    m, n, p = lesson.m, x.shape[0], z.shape[0]
    a, b, c = theta[m * n :], theta[m * (n + p) :], theta[m * (n + p + 1) :]
    loss = 0.0
    for i in range(m):
        h = dot(theta[i * n :], x) + b[i]
        if not abs(h) <= lesson.limit:  # a saturating activation would hide it
            loss = math.inf
        work.hidden[i], work.slope[i] = activate(lesson.activation, h)
    for k in range(p):
        f = c[k]
        for i in range(m):
            f += work.hidden[i] * a[i * p + k]
        work.output[k] = f
    if lesson.loss == SOFTMAX:
        return float(loss + _cross_entropy(work.output, z, work.error))
    if lesson.loss != SQUARED:
        return float(loss + _through_sigmoid(lesson.loss, work.output, z, work.error))
    for k in range(p):
        work.error[k] = work.output[k] - z[k]
        loss += work.error[k] * work.error[k] / 2
    return loss


@register_jitable(forceinline=True)
def backward(
    lesson: Lesson, theta: Floats, n: int, work: Work, share: float, delta: Floats, out: Floats
) -> None:
    """Pass share·error back: fill `delta`, and add to the a, b and c of the direction `out`."""
    m, p, (_, at_a, at_b, at_c) = lesson.m, work.error.shape[0], lesson.starts
    a = theta[m * n :]
    for i in range(m):
        total = 0.0
        for k in range(p):
            total += a[i * p + k] * work.error[k]
            if at_a >= 0:
                out[at_a + i * p + k] += share * work.hidden[i] * work.error[k]
        delta[i] = share * total * work.slope[i]
        if at_b >= 0:
            out[at_b + i] += delta[i]
    for k in range(p if at_c >= 0 else 0):
        out[at_c + k] += share * work.error[k]


@register_jitable(forceinline=True)
def weight_count(lesson: Lesson, n: int) -> int:
    """How many entries of a direction belong to W."""
    return lesson.m * n if lesson.starts[0] >= 0 else 0


@register_jitable(forceinline=True)
def gradient(lesson: Lesson, theta: Floats, table: Table, rows: Integers, work: Work) -> float:
    """The sum of the losses. The mean gradient's a, b and c go to the step; W's stays factored."""
    x, z, n, loss = table.x, table.z, table.x.shape[1], 0.0
    clear(work.step[weight_count(lesson, n) :])
    for e in range(rows.shape[0]):
        weight = weight_of(table, rows[e])
        loss += weight * forward(lesson, theta, x[rows[e]], z[rows[e]], work)
        backward(lesson, theta, n, work, weight / rows.shape[0], work.deltas[e], work.step)
    return loss


@register_jitable(forceinline=True)
def add_outer(lesson: Lesson, out: Floats, gain: float, delta: Floats, x: Floats) -> None:
    """Add gain·δᵢ·x to each unit's weights in `out`, if they are trained."""
    for i in range(lesson.m if lesson.starts[0] >= 0 else 0):
        add(out[i * x.shape[0] :], gain * delta[i], x)


@register_jitable(forceinline=True)
def move_rest(lesson: Lesson, theta: Floats, n: int, p: int, gain: float, step: Floats) -> None:
    """Add gain·step to those of a, b and c that are trained."""
    m, (_, at_a, at_b, at_c) = lesson.m, lesson.starts
    if at_a >= 0:
        add(theta[m * n :], gain, step[at_a : at_a + m * p])
    if at_b >= 0:
        add(theta[m * (n + p) :], gain, step[at_b : at_b + m])
    if at_c >= 0:
        add(theta[m * (n + p + 1) :], gain, step[at_c : at_c + p])


@register_jitable(forceinline=True)
def move(lesson: Lesson, theta: Floats, n: int, p: int, rate: float, step: Floats) -> bool:
    """Subtract rate·step, shortened to the cap. Return False if its length overflows."""
    if lesson.cap < math.inf:
        length = rate * math.sqrt(dot(step, step))
        if not length < math.inf:
            return False
        if length > lesson.cap:
            rate *= lesson.cap / length
    add(theta, -rate, step[: weight_count(lesson, n)])
    move_rest(lesson, theta, n, p, -rate, step)
    return True
