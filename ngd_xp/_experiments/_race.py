"""The slides' comparisons: several seeds learn a table, an example a step, until a target loss."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._errors import DivergenceError
from .._network import Perceptron
from .._train import train
from ..optim import GradientDescent, Optimizer
from ._common import NATURAL, ORDINARY, Numbers


def uniform_networks(
    seeds: int, n: int, m: int, outputs: tuple[int, ...], size: float
) -> Perceptron:
    """tanh networks with all four parts drawn from U(−size, size)."""
    rng, shapes = np.random.default_rng(1), [(n, m), (m, *outputs), (m,), outputs]
    return Perceptron(*(rng.uniform(-size, size, (seeds, *shape)) for shape in shapes))


def standardised(x: np.ndarray, like: np.ndarray) -> Any:
    return (x - like.mean(axis=-2, keepdims=True)) / like.std(axis=-2, keepdims=True)


@dataclass(frozen=True)
class Record:
    """One optimizer's run. Both arrays start with the epochs, from 0, and then the seeds."""

    start: Perceptron
    parameters: np.ndarray
    errors: np.ndarray  # the training mean of (output − target)²

    def epochs_to(self, target: float) -> np.ndarray:
        """For each seed; infinite if it never got there."""
        reached = self.errors <= target
        return np.where(reached.any(axis=0), reached.argmax(axis=0), np.inf)

    def after(self, epochs: Any) -> Perceptron:
        """Each seed's network after so many epochs, or at the end."""
        at = np.minimum(epochs, len(self.errors) - 1).astype(int)
        return self.start.with_parameters(self.parameters[at, np.arange(self.errors.shape[1])])

    def progress(self, target: float) -> Numbers:
        epochs = self.epochs_to(target)
        return {
            f"reached {target:g}": np.isfinite(epochs).sum(),
            "median epochs": np.median(epochs),
        }

    def curve(self) -> Numbers:
        epochs = np.unique(np.geomspace(1, len(self.errors) - 1, 100).round().astype(int))
        return {
            "epochs": epochs,
            "quartiles": np.quantile(self.errors[epochs], [0.25, 0.5, 0.75], 1),
        }


@dataclass(frozen=True)
class Race:
    start: Perceptron
    x: np.ndarray
    z: np.ndarray
    loss: str
    link: Callable[[np.ndarray], np.ndarray]  # from the network's outputs to predictions
    target: float

    def run(
        self, optimizer: Optimizer, epochs: int, at_least: int = 1, to_beat: float = np.inf
    ) -> Record:
        """Train until every seed has reached the target, within these numbers of epochs.

        Give up once the median can no longer be under `to_beat` epochs.
        """
        parameters, errors, reached = [], [], np.zeros(len(self.start.W), dtype=bool)

        def look(net: Perceptron) -> bool:
            misses = self.link(net(self.x)) - self.z
            parameters.append(net.parameters)
            errors.append(np.mean(misses.reshape(len(misses), -1) ** 2, axis=1))
            reached[errors[-1] <= self.target] = True
            beaten = len(errors) > to_beat and reached.mean() < 0.5
            return bool(beaten or (len(errors) > at_least and reached.all()))

        look(self.start)
        train(
            self.start,
            [(self.x, self.z)],  # as a stream, on which train makes no pass of its own for the loss
            optimizer=optimizer,
            loss=self.loss,
            batch_size=1,
            epochs=epochs,
            tol=0,
            shuffle=True,
            rng=2,
            callback=lambda result: look(result.net),
            progress=False,
        )
        return Record(self.start, np.array(parameters), np.array(errors))

    def best_descent(
        self, rates: Sequence[float], epochs: int, at_least: int = 1
    ) -> tuple[float, Record]:
        """The rate with the least median epochs, judged on these very seeds, and its run.

        If most seeds never arrive, it is the one with the least median error at the end.
        """
        runs: list[tuple[float, float, float, Record]] = []
        for rate in rates:
            to_beat = min((each[0] for each in runs), default=np.inf)
            with contextlib.suppress(DivergenceError):
                record = self.run(GradientDescent(rate), epochs, at_least, to_beat)
                median = np.median(record.epochs_to(self.target))
                runs.append((median, np.median(record.errors[-1]), rate, record))
        return min(runs)[2:]


def draw_race(axes: Any, curves: Numbers, target: float, title: str) -> None:
    """The adaptive method's curve and then descent's, as medians between the quartiles."""
    for (name, curve), colour in zip(curves.items(), (NATURAL, ORDINARY), strict=True):
        low, middle, high = curve["quartiles"]
        axes.loglog(curve["epochs"], middle, color=colour, label=name)
        axes.fill_between(curve["epochs"], low, high, color=colour, alpha=0.2, linewidth=0)
    axes.axhline(target, color="0.5", linestyle=":", linewidth=1)
    axes.set(xlabel="epochs", title=title)
    if axes.get_subplotspec().is_first_col():
        axes.set_ylabel("training mean squared error")
    axes.legend(frameon=False, loc="lower left")
