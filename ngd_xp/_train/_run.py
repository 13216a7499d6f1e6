"""Epochs: the record of the loss, the stopping rule, and the result."""

import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._backend import Array
from .._errors import DivergenceError, warning_once
from ..optim._adaptive import AdaptiveState
from ..optim._damped import DampedState
from ..optim._objective import Examples, Model, flat
from ._learner import Learner
from ._progress import Progress
from ._result import Draws, State, TrainResult, mark

_WINDOW = 10  # epochs over which the stopping rule compares the loss
# A final loss above the first times this is no rounding error, or no noise of minibatches.
_WORSE, _WORSE_ONLINE = 1.001, 2.0
_BASELINE_ROWS = 100  # of a stream, on which the start is measured for that

Stream = Callable[[Callable[[], Model]], Iterator[Examples]]


@dataclass(frozen=True, kw_only=True)
class Plan:
    optimizer: Any
    batch_size: int | None
    epochs: int
    tol: float
    shuffle: bool
    rng: np.random.Generator
    progress: bool | None
    callback: Callable[[TrainResult], Any] | None = None

    @property
    def whole_table(self) -> bool:
        """Whether the optimizer judges its steps on all the rows."""
        return getattr(self.optimizer, "_whole_table", False)


class _Mark(NamedTuple):
    """A place from which the run could go on."""

    net: Model
    state: Any
    made: int
    draws: Draws
    losses: int  # how many there were
    batches: int  # of a stream, in the epoch under way


def widened(net: Model, dtype: Any) -> Model:
    return net if net.dtype == dtype else net.with_flat(net.backend.cast(flat(net), dtype))


class Run:
    """One call of `train`. A network's result is recorded when it stops, whatever the rest do."""

    def __init__(self, net: Model, plan: Plan, state: State | None) -> None:
        self._plan, self.backend, self._resumed = plan, net.backend, state
        optimizer = plan.optimizer
        start = (state.optimizer, state.made) if state else (optimizer.init(net), 0)
        self._learner = Learner(net, optimizer, *start)
        self._losses: list[Array] = []
        self._stacked = net.backend.zeros((0, net.layout.count))  # those that a result has held
        self._earlier: tuple[Array, ...] = ()  # the losses of the resumed run, before the first
        self._worse, self._streamed = _WORSE, False
        self._first: Array = None  # the loss to stay under, where the first is no measure of it
        self._mark: _Mark | None = None
        self._ending: str | None = None
        self._export: Callable[[TrainResult], TrainResult]

    def _shown(self, net: Model, kept: Model = None) -> Model:
        """`net`, but for the networks that have stopped."""
        if self._mark is None or self.backend.all_true([~self._learner.done])[0]:
            return net
        theta = self.backend.cast(flat(kept or self._mark.net), net.dtype)
        return net.with_flat(self.backend.xp.where(self._learner.done[:, None], theta, flat(net)))

    def _settle(self, batches: int = 0, kept: Model = None) -> None:
        learner, draws = self._learner, mark(self._plan.rng)
        net, state = self._shown(learner.net, kept), learner.state
        if net is not learner.net and self._mark and isinstance(state, AdaptiveState):
            held = (learner.done[:, None, None], self._mark.state.inverse, state.inverse)
            state = state._replace(inverse=self.backend.xp.where(*held))
        self._mark = _Mark(net, state, learner.made, draws, len(self._losses), batches)

    def _recent(self, count: int) -> tuple[Array, ...]:
        # A resumed run's first loss repeats the last of the earlier ones, or is on one pair alone.
        own = self._losses[max(1 if self._earlier else 0, count - _WINDOW - 1) : count]
        return (*self._earlier, *own)[-_WINDOW - 1 :]

    def _judge(self) -> None:
        xp, recent = self.backend.xp, self._recent(len(self._losses))
        if len(recent) > _WINDOW and self._plan.tol > 0:
            window = xp.stack([self.backend.cast(loss, recent[-1].dtype) for loss in recent])
            spread = xp.max(window, axis=0) - xp.min(window, axis=0)
            self._learner.done = spread <= self._plan.tol * recent[-1]

    def _epochs(self, epoch: Callable[[], Array], was_done: Array = None) -> None:
        """Networks marked in `was_done` stay as they began, if an epoch confirms their loss."""
        learner, backend, plan = self._learner, self.backend, self._plan
        for _ in range(plan.epochs):
            if backend.all_true([learner.done])[0]:
                break
            assert self._mark is not None
            start = self._mark.net
            if not plan.whole_table:
                # A network that has stopped must not drift on, into a singular matrix.
                learner.net, learner.state = start, self._mark.state
            latest = epoch()
            last = backend.cast(self._recent(len(self._losses))[-1], latest.dtype)
            if was_done is not None:
                learner.done, was_done = was_done & (abs(latest - last) <= plan.tol * last), None
            self._losses.append(backend.xp.where(learner.done, last, latest))
            self._settle(kept=start)
            self._judge()
            if plan.callback and plan.callback(self._export(self._result("running"))):
                self._ending = "the callback"
                break

    def _go_through(self, examples: Examples, bar: Progress) -> Array:
        plan = self._plan
        rng = plan.rng if plan.shuffle else None
        return self._learner.go_through(examples, plan.batch_size, rng, bar.advance)

    def on_table(self, examples: Examples) -> None:
        plan, learner, resumed = self._plan, self._learner, self._resumed
        online = plan.batch_size is not None and plan.batch_size < examples.rows
        self._worse = _WORSE_ONLINE if online else _WORSE
        self._losses.append(learner.measure(examples, slopes=not online))
        if resumed and resumed.same_loss(self.backend, self._losses[0]):
            self._earlier = resumed.recent
            self._judge()
        elif resumed:  # the data or the network are new, so what was known of the loss is void
            self._resumed = None
            if plan.whole_table:
                learner.state = plan.optimizer.init(learner.net)
        self._settle()

        def epoch() -> Array:
            if online:
                self._go_through(examples, bar)
            else:
                learner.update(examples)
                bar.advance(1)
            return learner.measure(examples, slopes=not online)

        total, unit = (plan.epochs * examples.rows, "row") if online else (plan.epochs, "epoch")
        with Progress(plan.progress, total, unit) as bar:
            self._epochs(epoch)

    def on_stream(self, stream: Stream) -> None:
        learner, backend, start = self._learner, self.backend, self._learner.net
        self._worse, self._streamed = _WORSE_ONLINE, True
        self._earlier = self._resumed.recent if self._resumed else ()
        waiting = stream(lambda: learner.net)
        first = next(waiting)
        self._losses.append(learner.measure(first, slopes=False))
        self._judge()  # on the earlier losses, which may have been on another stream
        was_done, learner.done = learner.done, backend.xp.zeros_like(learner.done)
        self._settle()
        passes = itertools.chain(
            [itertools.chain(iter([first]), waiting)],
            (stream(lambda: learner.net) for _ in itertools.count()),
        )
        del first

        def epoch() -> Array:
            total, rows = 0.0, 0
            for number, examples in enumerate(next(passes), 1):
                if not self._resumed and len(self._losses) == 1 and rows < _BASELINE_ROWS:
                    loss, share = examples.evaluate(start, slopes=False).loss, examples.rows
                    self._first = (self._first * rows + backend.cast(loss) * share) / (rows + share)
                learner.net = widened(learner.net, examples.dtype)
                total, rows = total + self._go_through(examples, bar), rows + examples.rows
                self._settle(number)
            # No later update will vouch for the last one.
            learner.measure(examples.take(np.full((1, 1), examples.rows - 1)), slopes=False)
            return backend.cast(total / rows, learner.net.dtype)

        self._first = backend.cast(self._losses[0])
        with Progress(self._plan.progress, None, "row") as bar:
            self._epochs(epoch, was_done)

    def finish(
        self, work: Callable[[], None], export: Callable[[TrainResult], TrainResult] = lambda x: x
    ) -> TrainResult:
        """Do the work. Whatever interrupts it carries the result so far as `.result`."""
        self._export = export
        # Overflow is detected from the loss, and reported as divergence.
        with np.errstate(all="ignore"), warning_once():
            try:
                work()
            except (Exception, KeyboardInterrupt) as error:
                if self._mark is not None:
                    if isinstance(error, DivergenceError):
                        error.net = self._shown(error.net)
                    vars(error)["result"] = export(self._result(type(error).__name__))
                raise
            return export(self._result(self._ending))

    def _result(self, interruption: str | None) -> TrainResult:
        assert self._mark is not None
        net, optimizer, made, draws, count, batches = self._mark
        backend, xp, layout, plan = self.backend, self.backend.xp, net.layout, self._plan
        new = [loss[None, :] for loss in self._losses[self._stacked.shape[0] : count]]
        losses = xp.concat([backend.cast(rows, net.dtype) for rows in (self._stacked, *new)])
        self._stacked = backend.copy(losses, losses.dtype)
        first = losses[0, :] if self._first is None else backend.cast(self._first, net.dtype)
        first = self._resumed.first if self._resumed else first
        # A step that saturates every unit also leaves a loss that no longer changes.
        worse = losses[-1, :] > self._worse * backend.at_least(first, 0.0)
        if self._streamed:  # until it settles, a stream's loss also follows its changing examples
            worse = worse & self._learner.done
        converged = self._learner.done & ~worse
        counts = backend.read(xp.sum(backend.cast(xp.stack([converged, worse])), axis=1))
        reason = _reason(int(counts[0]), int(counts[1]), layout.count, plan.tol, plan.epochs)
        if interruption == "running":
            reason = f"Still running, after {_epochs(count - 1)}."
        elif interruption:
            rest = f" and {batches} of the stream's batches" if batches else ""
            reason = f"Stopped by {interruption}. This is the run after {_epochs(count - 1)}{rest}."
        if isinstance(optimizer, DampedState):  # the rest of it would keep the table alive
            optimizer = copy.copy(optimizer)
        state = State(
            run=State.describe(net, plan.optimizer),
            optimizer=optimizer,
            made=made,
            draws=draws,
            first=first,
            recent=self._recent(count),
        )
        return TrainResult(
            net=net,
            loss=xp.reshape(losses, (count, *layout.batch)),
            converged=per_network(net, converged),
            reason=reason,
            rank=None,
            state=state,
        )


def per_network(net: Model, x: Array) -> Array:
    return net.backend.xp.reshape(x, net.layout.batch) if net.layout.batch else x[0]


def _epochs(count: int) -> str:
    return f"{count} epoch{'' if count == 1 else 's'}"


def _reason(converged: int, worse: int, count: int, tol: float, epochs: int) -> str:
    if converged == count:
        return f"Converged: the loss moved less than {tol:g} of its value over {_WINDOW} epochs."
    if worse:
        which = f" for {worse} of {count} networks" if count > 1 else ""
        return f"Diverged: the loss ended above its start{which}. Lower the rate."
    some = f" {converged} of {count} networks converged." if converged else ""
    return f"Reached the limit of {_epochs(epochs)}.{some}"
