"""One network's loss and gradient on a few examples."""

import math
from typing import NamedTuple

from ..bodies.activations import activate
from ..bodies.vectors import add, called, clear, cut, dot, inlined
from ..spec import BINARY, LOGISTIC, SOFTMAX, SQUARED, Code
from .jobs import Floats, Lesson


class Examples(NamedTuple):
    x: Floats  # (N, n)
    z: Floats  # (N, p)
    weights: Floats  # (N,), or empty if all are 1
    rows: Floats  # the numbers of those that this update uses


class Work(NamedTuple):
    theta: Floats
    step: Floats  # (d,): the gradient, whose W stays factored as `deltas` until `expand`
    rows: Floats  # (size,), for a feed's `Examples`
    hidden: Floats  # (size, m)
    slope: Floats  # (size, m)
    deltas: Floats  # (size, m): ∂loss/∂h for each example, over their number
    output: Floats  # (size, p): f, or the probabilities
    error: Floats  # (p,): ∂loss/∂f


class Turn(NamedTuple):
    """What a rule is told of one update of one run."""

    update: int  # how many came before
    first: bool  # of this call, so the scratch space holds nothing yet
    rate: float
    cap: float
    schedules: Floats  # the values of the rule's other schedules
    numbers: Floats  # its settings
    table: Floats  # any constants that it needs
    memory: Floats  # what it keeps between calls


@inlined
def workspace(lesson: Lesson, pool: Floats) -> tuple[Work, Floats]:
    m, p, size = lesson.m, lesson.p, lesson.size
    theta, pool = cut(pool, (m * (lesson.n + p + 1) + p,))
    step, pool = cut(pool, (lesson.d,))
    rows, pool = cut(pool, (size,))
    units, pool = cut(pool, (3, size, m))
    output, pool = cut(pool, (size + 1, p))
    return Work(theta, step, rows, units[0], units[1], units[2], output[1:], output[0]), pool


@inlined
def trained_units(lesson: Lesson) -> int:
    """m if W is trained, and else 0."""
    return lesson.m if lesson.at[0] == 0 else 0


@inlined
def row_of(examples: Examples, e: int) -> int:
    return int(examples.rows[e])


@inlined
def weight(examples: Examples, e: int) -> float:
    return float(examples.weights[row_of(examples, e)]) if len(examples.weights) else 1.0


@inlined
def drive(lesson: Lesson, theta: Floats, x: Floats, i: int) -> float:
    """Unit i's input h."""
    return float(dot(theta[lesson.at[0] + i * lesson.n :], x) + theta[lesson.at[2] + i])


@inlined
def read_out(lesson: Lesson, theta: Floats, hidden: Floats, output: Floats) -> None:
    for k in range(lesson.p):
        f = theta[lesson.at[3] + k]
        for i in range(lesson.m):
            f += hidden[i] * theta[lesson.at[1] + i * lesson.p + k]
        output[k] = f


@called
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


@called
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


@inlined
def _forward(lesson: Lesson, work: Work, x: Floats, z: Floats, e: int) -> float:
    """Fill `work` up to the error, and return the loss. It is not finite if θ is not."""
    loss, output, error = 0.0, work.output[e], work.error
    for i in range(lesson.m):
        work.hidden[e, i] = drive(lesson, work.theta, x, i)
    for i in range(lesson.m):
        if not abs(work.hidden[e, i]) <= lesson.limit:  # a saturating activation would hide it
            loss = math.inf
        work.hidden[e, i], work.slope[e, i] = activate(lesson.activation, work.hidden[e, i])
    read_out(lesson, work.theta, work.hidden[e], output)
    if lesson.loss == SOFTMAX:
        return float(loss + _cross_entropy(output, z, error))
    if lesson.loss != SQUARED:
        return float(loss + _through_sigmoid(lesson.loss, output, z, error))
    for k in range(lesson.p):
        error[k] = output[k] - z[k]
        loss += error[k] * error[k] / 2
    return loss


@inlined
def backward(lesson: Lesson, work: Work, e: int, share: float, out: Floats) -> None:
    """Pass share·error back: fill example e's deltas, and add to the a, b and c of `out`."""
    p, d, (_, at_a, at_b, at_c) = lesson.p, lesson.d, lesson.at
    for i in range(lesson.m):
        total = 0.0
        for k in range(p):
            total += work.theta[at_a + i * p + k] * work.error[k]
            if at_a < d:
                out[at_a + i * p + k] += share * work.hidden[e, i] * work.error[k]
        work.deltas[e, i] = share * total * work.slope[e, i]
        if at_b < d:
            out[at_b + i] += work.deltas[e, i]
    for k in range(p if at_c < d else 0):
        out[at_c + k] += share * work.error[k]


@inlined
def gradient(lesson: Lesson, work: Work, examples: Examples) -> float:
    """Leave the mean gradient in `work`, and return the sum of the losses."""
    loss, count = 0.0, len(examples.rows)
    clear(work.step[trained_units(lesson) * lesson.n :])
    for e in range(count):
        own, z = weight(examples, e), examples.z[row_of(examples, e)]
        loss += own * _forward(lesson, work, examples.x[row_of(examples, e)], z, e)
        backward(lesson, work, e, own / count, work.step)
    return loss


@inlined
def add_outer(lesson: Lesson, out: Floats, gain: float, delta: Floats, x: Floats) -> None:
    """Add gain·δᵢ·x to each unit's weights in `out`, if they are trained."""
    for i in range(trained_units(lesson)):
        add(out[i * len(x) :], gain * delta[i], x)


@inlined
def expand(lesson: Lesson, work: Work, examples: Examples) -> None:
    """Write W's part of the step from the deltas."""
    clear(work.step[: trained_units(lesson) * lesson.n])
    for e in range(len(examples.rows)):
        add_outer(lesson, work.step, 1.0, work.deltas[e], examples.x[row_of(examples, e)])


@inlined
def move(work: Work, turn: Turn, step: Floats) -> int:
    """Subtract rate·step, shortened to the cap."""
    rate = turn.rate
    if turn.cap < math.inf:
        length = rate * math.sqrt(dot(step, step))
        if not length < math.inf:
            return Code.NOT_FINITE.value
        if length > turn.cap:
            rate *= turn.cap / length
    add(work.theta, -rate, step)
    return Code.SOUND.value


@inlined
def due(update: int, period: int) -> bool:
    return period == 1 or update % period == 0
