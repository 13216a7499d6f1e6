"""One call of `train` on a standardised table, and when it stops."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .._network import Perceptron
from .._train import TrainResult, train
from ..optim import DampedNaturalGradient
from ..optim._damped import decay_of
from ._table import Table

_STANDARD_TOL = 1e-4  # the `tol` that stands for one standard error


@dataclass(frozen=True, kw_only=True)
class Problem:
    table: Table
    loss: str
    mass: float  # the N of the penalty
    optimizer: DampedNaturalGradient
    tol: float
    patience: int
    verbose: bool
    score: Callable[[Perceptron], float] | None = None  # on rows that are held out

    def alpha(self, result: TrainResult) -> float:
        return float(result.net.backend.read(decay_of(self.optimizer, result.state.optimizer))[0])

    def losses(self, result: TrainResult, alpha: float) -> tuple[float, float]:
        """Without the penalty, and with it."""
        backend, xp, (W, a, _, _) = result.net.backend, result.net.backend.xp, result.net.parts
        loss, energy = backend.read(xp.stack([result.loss[-1], xp.sum(W * W) + xp.sum(a * a)]))
        return float(loss), float(loss) + alpha * float(energy) / (2 * self.mass)

    def descend(self, net: Perceptron, iterations: int, state: Any = None) -> "Descent":
        descent, (x, z, weights) = Descent(self), self.table
        options: dict[str, Any] = {"optimizer": self.optimizer, "loss": self.loss, "tol": 0}
        options |= {"sample_weight": weights, "state": state, "progress": False}
        train(net, x, z, epochs=iterations, callback=descent, **options)
        return descent


@dataclass
class Descent:
    """The callback of `train`. It keeps the last result, or the one that scored best."""

    problem: Problem
    losses: list[float] = field(default_factory=list)  # with the penalty
    scores: list[float] = field(default_factory=list)
    result: TrainResult = field(init=False)
    finished: bool = False
    exact: bool = False  # whether the residuals are below `tol`
    idle: int = 0  # iterations in a row that gained under `tol`, in the loss or the score

    @property
    def settled(self) -> bool:
        """Whether it has finished, or has only digits left to gain."""
        return self.finished or self.idle >= self.problem.patience

    def _statistically_still(self) -> bool:
        """A mean loss L of N rows has a standard error of about L/√N."""
        problem = self.problem
        window = self.losses[-problem.patience - 1 :]
        error = window[-1] / math.sqrt(problem.mass)
        still = max(window) - min(window) < problem.tol / _STANDARD_TOL * error
        return still and len(window) > problem.patience

    def __call__(self, result: TrainResult) -> bool:
        problem = self.problem
        bare, loss = problem.losses(result, problem.alpha(result))
        self.losses.append(loss)
        line = f"Iteration {len(self.losses)}, loss = {loss:.8f}"
        if problem.score is None:
            # A rise is a move too: the loss rises while the evidence rule raises the penalty.
            moved = len(self.losses) == 1 or abs(loss - self.losses[-2]) >= problem.tol
            self.exact = 2 * bare < problem.tol**2
            self.result, self.finished = result, self.exact or self._statistically_still()
        else:
            record, score = max(self.scores, default=-math.inf), problem.score(result.net)
            self.result = result if score > record or not self.scores else self.result
            self.scores.append(score)
            line = f"{line}, validation score = {score:.6f}"
            moved = score >= record + problem.tol
            self.finished = not moved and self.idle + 1 >= problem.patience
        self.idle = 0 if moved else self.idle + 1
        if problem.verbose:
            print(line)
        return self.finished
