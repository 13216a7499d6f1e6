"""What `train` returns, and what it needs to go on from there."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._backend import Array
from ..optim._objective import Model, flat

Draws = tuple[type[Any], Any]  # a bit generator's class and state


def mark(rng: np.random.Generator) -> Draws:
    return type(rng.bit_generator), rng.bit_generator.state


def _describe(net: Model, optimizer: Any) -> str:
    layout, d = net._layout, flat(net).shape[-1]
    batch = f" in a batch of shape {layout.batch}" if layout.batch else ""
    return f"{type(optimizer).__name__} on {d} parameters{batch}, with arrays of {net._backend}"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class State:
    """Where a run stands. Pass it to `train` as `state`, with its network, to go on."""

    run: str  # what it fits
    optimizer: Any
    made: int  # updates
    draws: Draws
    first: Array  # (B,): the loss at the start of the whole run
    recent: tuple[Array, ...]  # the losses that the stopping rule compares
    # On whitened inputs: the raw network that the run began with, and the white one it is at.
    whitened: tuple[Model, Model] | None = None

    describe = staticmethod(_describe)

    @classmethod
    def checked(cls, state: Any, net: Model, optimizer: Any) -> "State | None":
        if state is not None and not isinstance(state, cls):
            raise TypeError(
                f"state must be the .state of an earlier result of train; got "
                f"{type(state).__name__}."
            )
        if state is not None and state.run != (run := _describe(net, optimizer)):
            raise ValueError(
                f"state comes from {state.run}, but this call has {run}. Pass the same kind of "
                "optimizer and network, or leave state out to start the schedule afresh."
            )
        return state

    def generator(self) -> np.random.Generator:
        bits = self.draws[0](0)
        bits.state = self.draws[1]
        return np.random.Generator(bits)

    def __repr__(self) -> str:
        return f"<state after {self.made} updates of {self.run}>"


@dataclass(frozen=True, eq=False, kw_only=True)
class TrainResult:
    """What `train` returns.

    Attributes
    ----------
    net : Perceptron
        The trained network, on the raw inputs. It is of the same class as the start.
    loss : array, (epochs run + 1, ...)
        The mean loss at the start and after each epoch. A stream is read once an epoch, so there
        the first entry is on its first batch, and the others are means of each example's loss just
        before its update.
    converged : bool array, (...)
        Whether the stopping rule was met, at a loss no higher than the first.
    reason : str
        A sentence on why training stopped.
    rank : int array, (...), or None
        In how many directions the inputs vary, if they were whitened. In the others the weights
        keep their starting values.
    state : object
        What ``train(result.net, ..., state=result.state)`` needs to go on. It is opaque.
    """

    net: Model
    loss: Array
    converged: Array
    reason: str
    rank: Array
    state: Any = field(default=None, repr=False)
