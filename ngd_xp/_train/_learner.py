"""Make updates, cut examples into minibatches, and notice divergence."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from .._backend import Array, sharded, slabs
from .._errors import DivergenceError
from ..optim._objective import Examples, Model, Table, flat
from ._compiled import loop_for

_BY_HAND = 16  # updates that the optimizer makes itself, once a compiled loop has declined one


def _shuffled(count: int, rows: int, rng: np.random.Generator) -> NDArray[np.intp]:
    """An order for each network, made in pieces between which Python sees Ctrl-C."""
    orders = np.empty((count, rows), np.intp)
    for some in slabs(count, max(1, 2**20 // rows)):
        orders[some] = np.arange(rows)
        rng.permuted(orders[some], axis=1, out=orders[some])
    return orders


class Learner:
    """A network in training. The networks marked `done` may go astray unnoticed."""

    def __init__(self, net: Model, optimizer: Any, state: Any, made: int) -> None:
        self.net, self.optimizer, self.state, self.made = net, optimizer, state, made
        self.done = net.backend.zeros((net.layout.count,)) > 0
        self._before: Model = None

    def _require(self, sound: Array, what: str) -> None:
        backend, sound = self.net.backend, sound | self.done
        if not backend.all_true([sound])[0]:
            self._diverge(self.net.layout.locate(int(backend.read(sound).argmin())), what)

    def _diverge(self, where: str, what: str) -> NoReturn:
        if self._before is None:
            raise ValueError(
                f"The loss of the starting network is not finite in {self.net.dtype}. Rescale x, z "
                "or the network's parameters."
            )
        raise DivergenceError(
            f"Training diverged at step {self.made}{where}: {what} is no longer finite. Lower the "
            "rate, or use the default optimizer. The error's .net is the last finite network.",
            self.made,
            self._before,
        )

    def _adopt(self, net: Model, before: Model, state: Any, count: int) -> None:
        self.net, self._before, self.state, self.made = net, before, state, self.made + count
        xp = net.backend.xp
        self._require(xp.all(xp.isfinite(flat(net)), axis=-1), "a parameter")

    def measure(self, examples: Examples, *, slopes: bool) -> Array:
        """The mean loss, (B,). With `slopes`, the same pass leaves the gradient for an update."""
        loss = examples.evaluate(self.net, slopes=slopes).loss
        self._require(self.net.backend.xp.isfinite(loss), "the loss")
        return loss

    def update(self, examples: Examples) -> None:
        net, state = self.optimizer.update(self.net, self.state, examples)
        self._adopt(net, self.net, state, 1)

    def go_through(
        self,
        examples: Examples,
        size: int | None,
        rng: np.random.Generator | None,
        advance: Callable[[int], None],
    ) -> Array:
        """Use each example once, `size` at a time. Return the sum of their losses on the way."""
        backend, rows = self.net.backend, examples.rows
        size, loop, total = min(size or rows, rows), None, backend.zeros(self.done.shape)
        if isinstance(examples, Table):
            if not sharded(examples.data.x, examples.data.z):
                loop = loop_for(self.optimizer, self.net, examples.loss, size)
            elif size < rows:
                raise TypeError(
                    "Minibatches cannot be drawn from a Dask array, as each would compute whole "
                    "chunks. Pass the chunks as a stream: an iterable of NumPy pairs (x, z)."
                )
        order = np.arange(rows)[None, :]
        if rng is not None and size < rows:  # one order for all would tie their noise together
            order = _shuffled(self.net.layout.count, rows, rng)
        at = by_hand = 0
        while at < rows:
            used = 0
            if loop is not None and isinstance(examples, Table) and not by_hand:
                chosen = order[:, at : at + loop.slice(self.state) * size]
                if reached := loop.advance(self.net, self.state, self.made, examples.data, chosen):
                    self._adopt(reached.net, reached.before, reached.state, reached.made)
                    total, used = total + reached.losses, min(reached.made * size, chosen.shape[1])
                by_hand = _BY_HAND if used < chosen.shape[1] else 0
            else:
                some = examples if size == rows else examples.take(order[:, at : at + size])
                total = total + backend.cast(self.measure(some, slopes=True)) * some.rows
                self.update(some)
                used, by_hand = some.rows, max(by_hand - 1, 0)
            at += used
            advance(used)
        return total
