"""CPU drivers of online learning: each network of a batch goes through a run of updates alone.

A loop stops before an update that needs a verdict, such as one whose loss is not finite, and
reports how many it made. The caller's portable code takes over there, and raises what is due.
"""

from typing import Any, NamedTuple

from numba.extending import register_jitable

from ..online import adaptive, examples, natural
from ..online.adaptive import Memory
from ..online.examples import Floats, Integers, Lesson, Table, Work, assign, dot
from ..online.natural import PANELS, STRETCH, Metric
from .launch import Kernel, kernel, source_stamp, spread

__all__ = ["PANELS", "STRETCH", "Batch", "Lesson", "Memory", "Metric", "run"]

# Numba counts references to every view with atomic operations, which would cost more than a small
# network's arithmetic. These loops allocate nothing, so they can do without.
_uncounted = register_jitable(_nrt=False)


class Batch(NamedTuple):
    x: Floats  # (1 or B, N, n)
    z: Floats  # (1 or B, N, p)
    weights: Floats  # (1 or B, N), or (1 or B, 0) if all are 1
    orders: Integers  # (1 or B, any): the rows, in the order of use
    d: int
    theta: Floats  # (B, all four parts), updated in place
    before: Floats  # the same, as it was before the last update
    losses: Floats  # (B,): the sum over the examples, each taken before its update
    made: Integers  # (B,): the number of updates


@register_jitable(forceinline=True)
def _accept(lesson: Lesson, batch: Batch, net: int, update: int, loss: float) -> bool:
    """Keep the books ahead of an update, and say whether to make it."""
    batch.made[net] = update
    batch.losses[net] += loss
    if update == lesson.rates.shape[0] - 1:
        assign(batch.before[net], batch.theta[net])
    return loss <= lesson.limit


@_uncounted
def _descend(lesson: Lesson, batch: Batch, net: int, work: Work) -> None:
    at, theta, order = net % len(batch.x), batch.theta[net], batch.orders[net % len(batch.orders)]
    x, z, _ = table = Table(batch.x[at], batch.z[at], batch.weights[at])
    for update in range(lesson.rates.shape[0]):
        rows, gain = order[examples.place(lesson, update)], -lesson.rates[update]
        loss = examples.gradient(lesson, theta, table, rows, work)
        if not _accept(lesson, batch, net, update, loss):
            return
        for e in range(rows.shape[0]):
            examples.add_outer(lesson, theta, gain, work.deltas[e], x[rows[e]])
        examples.move_rest(lesson, theta, x.shape[1], z.shape[1], gain, work.step)
    batch.made[net] += 1


@_uncounted
def _one_unit(
    lesson: Lesson, batch: Batch, net: int, work: Work, metric: Metric, anchor: Floats, fit: Floats
) -> None:
    at, theta, order = net % len(batch.x), batch.theta[net], batch.orders[net % len(batch.orders)]
    x, z, _ = table = Table(batch.x[at], batch.z[at], batch.weights[at])
    n, p, step, age = x.shape[1], z.shape[1], work.step, metric.age
    a, w = theta[n : n + p], anchor[:n]
    gain, alpha, beta = metric.precision[0] * dot(a, a), 0.0, 0.0
    for update in range(lesson.rates.shape[0]):
        rows = order[examples.place(lesson, update)]
        loss = examples.gradient(lesson, theta, table, rows, work)
        if age == 0:
            assign(anchor, theta)
        if age == 0 or update == 0:
            alpha, beta = natural.one_unit(lesson.activation, fit, gain, metric.damping[0], w)
        if not (_accept(lesson, batch, net, update, loss) and alpha > 0):
            return
        examples.clear(step)
        for e in range(rows.shape[0]):
            examples.add(step, alpha * work.deltas[e, 0], x[rows[e]])
            examples.add(step, beta * work.deltas[e, 0] * dot(w, x[rows[e]]), w)
        if not examples.move(lesson, theta, n, p, lesson.rates[update], step):
            return
        age = age + 1 if age + 1 < metric.refresh else 0
    batch.made[net] += 1


@_uncounted
def _natural_steps(
    lesson: Lesson, batch: Batch, net: int, work: Work, own: natural.Factors, start: int, stop: int
) -> bool:
    at, theta, order = net % len(batch.x), batch.theta[net], batch.orders[net % len(batch.orders)]
    x, z, _ = table = Table(batch.x[at], batch.z[at], batch.weights[at])
    for update in range(start, stop):
        rows = order[examples.place(lesson, update)]
        loss = examples.gradient(lesson, theta, table, rows, work)
        if not _accept(lesson, batch, net, update, loss):
            return False
        natural.precondition(lesson, own, x, rows, work)
        if not examples.move(
            lesson, theta, x.shape[1], z.shape[1], lesson.rates[update], work.step
        ):
            return False
    batch.made[net] += 1
    return True


@_uncounted
def _adapt(
    lesson: Lesson,
    batch: Batch,
    net: int,
    work: Work,
    memory: Memory,
    M: Floats,
    own: adaptive.Scratch,
) -> None:
    at, theta, order = net % len(batch.x), batch.theta[net], batch.orders[net % len(batch.orders)]
    x, z, _ = table = Table(batch.x[at], batch.z[at], batch.weights[at])
    n, p, cursor = x.shape[1], z.shape[1], memory.cursor
    for update in range(lesson.rates.shape[0]):
        rows = order[examples.place(lesson, update)]
        loss = adaptive.observe(lesson, theta, table, rows, work, own)
        if not _accept(lesson, batch, net, update, loss):
            return
        seen, damped = rows.shape[0] * p, min(rows.shape[0], batch.d) if memory.damping else 0
        if not adaptive.absorb(memory, memory.epsilons[update], M, own, seen, cursor, damped):
            return
        cursor += damped
        for i in range(batch.d):
            own.line[i] = dot(M[i], work.step)
        if not examples.move(lesson, theta, n, p, lesson.rates[update], own.line):
            return
    batch.made[net] += 1


def _build(stamp: str) -> dict[str, Kernel]:
    """Each kernel closes over `stamp`, which puts it in the key of the disk cache."""

    @kernel
    def descent(start: int, stop: int, lesson: Lesson, batch: Batch) -> None:
        _ = stamp
        work = examples.workspace(lesson, batch.z.shape[2], batch.d)
        for net in range(start, stop):
            _descend(lesson, batch, net, work)

    @kernel
    def unit(
        start: int,
        stop: int,
        lesson: Lesson,
        batch: Batch,
        metric: Metric,
        anchors: Floats,
        polynomials: Floats,
    ) -> None:
        _ = stamp
        work = examples.workspace(lesson, batch.z.shape[2], batch.d)
        for net in range(start, stop):
            _one_unit(lesson, batch, net, work, metric, anchors[net], polynomials)

    @kernel
    def network(
        start: int, stop: int, lesson: Lesson, batch: Batch, metric: Metric, anchors: Floats
    ) -> None:
        _ = stamp
        work = examples.workspace(lesson, batch.z.shape[2], batch.d)
        own, count = natural.factors_for(lesson, metric, batch.x.shape[2]), lesson.rates.shape[0]
        for net in range(start, stop):
            for due in range(-metric.age, count, metric.refresh):
                if due >= 0:
                    assign(anchors[net], batch.theta[net])
                first, last = max(due, 0), min(due + metric.refresh, count)
                if not (
                    natural.refresh(lesson, metric, anchors[net], own)
                    and _natural_steps(lesson, batch, net, work, own, first, last)
                ):
                    break

    @kernel
    def running(
        start: int, stop: int, lesson: Lesson, batch: Batch, memory: Memory, inverses: Floats
    ) -> None:
        _ = stamp
        work = examples.workspace(lesson, batch.z.shape[2], batch.d)
        own = adaptive.scratch_for(lesson, batch.z.shape[2], batch.d)
        for net in range(start, stop):
            _adapt(lesson, batch, net, work, memory, inverses[net], own)

    return {"descent": descent, "unit": unit, "network": network, "running": running}


_KERNELS = _build(source_stamp("online"))


def run(rule: str, seconds: float, lesson: Lesson, batch: Batch, *state: Any) -> None:
    """Make the updates, each of about `seconds` a network. Arrays in `state` change in place."""
    spread(_KERNELS[rule], len(batch.theta), seconds * len(lesson.rates), lesson, batch, *state)
