"""When a fit stops, by scikit-learn's rules."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from .._network import Perceptron
from .._train import TrainResult
from ..optim import DampedNaturalGradient
from ..optim._damped import decay_of


@dataclass
class Monitor:
    """The callback of `train`. With `score`, it keeps the result that scored best."""

    tol: float
    patience: int
    verbose: bool
    optimizer: DampedNaturalGradient
    mass: float  # the N of the penalty
    score: Callable[[Perceptron], float] | None
    losses: list[float] = field(default_factory=list)  # with the penalty
    scores: list[float] = field(default_factory=list)
    best: TrainResult | None = None
    idle: int = 0

    @property
    def satisfied(self) -> bool:
        return self.idle >= self.patience

    def alpha(self, result: TrainResult) -> float:
        return float(decay_of(self.optimizer, result.state.optimizer)[0])

    def __call__(self, result: TrainResult) -> bool:
        energy = float(np.sum(result.net.W**2) + np.sum(result.net.a**2))
        loss = float(result.loss[-1]) + self.alpha(result) * energy / (2 * self.mass)
        self.losses.append(loss)
        line = f"Iteration {len(self.losses)}, loss = {loss:.8f}"
        # A rise counts as a move too: the loss rises while the evidence rule raises the penalty.
        moved = len(self.losses) == 1 or abs(loss - self.losses[-2]) >= self.tol
        if self.score is not None:
            record, score = max(self.scores, default=-np.inf), self.score(result.net)
            self.best = result if score > record else self.best
            self.scores.append(score)
            line, moved = f"{line}, validation score = {score:.6f}", score >= record + self.tol
        self.idle = 0 if moved else self.idle + 1
        if self.verbose:
            print(line)
        return self.satisfied
