"""What is kept of a student's learning, whether simulated or in the limit of infinite n."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._backend import Array, backend_of
from .._checks import as_number
from .._network import Perceptron

_SPREAD = (0.1587, 0.8413)  # as one standard deviation each way, but never below zero


def _on_host(x: Array) -> Array:
    backend = backend_of(x)
    return np.asarray(x) if backend is None else backend.read(x)


@dataclass(frozen=True, eq=False)
class Record:
    """The course of learning at S recording points. Below, ... is the batch of runs.

    Attributes
    ----------
    steps : array, (S,)
        The number of updates at each point. For a `learning_curve` it is α = updates / n.
    loss : array, (S, ...)
        The `population_loss`.
    Q, R : array, (S, ..., m, m) and (S, ..., m, k)
        The `overlaps` of the student's m units with each other, and with the teacher's k.
    a, b : array, (S, ..., m)
        The student's output weights and thresholds: ones and zeros if it has none. With p
        outputs, `a` has a last axis of that length.
    T : array, (k, k) or (..., k, k)
        The teacher's overlaps.
    diverged : array of bool, (...)
        The runs that stopped early. Their later rows are NaN.
    student, teacher : Perceptron
        Small networks with the last overlaps that each run reached.
    """

    steps: Array
    loss: Array
    Q: Array
    R: Array
    a: Array
    b: Array
    T: Array
    diverged: Array
    student: Perceptron
    teacher: Perceptron

    def plot(self, ax: Any = None, *, per: float | None = None, **style: Any) -> Any:
        """Draw the mean loss over the runs, in a band that holds the middle 68% of them.

        A run that has diverged is left out from then on. The loss is on a logarithmic axis.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            By default, the current axes.
        per : float, optional
            Divide `steps` by this. With n, a simulation lies on the axis of a `learning_curve`.
        **style
            Keywords for ``ax.plot``, such as `label` or `color`.

        Returns
        -------
        matplotlib.axes.Axes
        """
        steps, loss = _on_host(self.steps), _on_host(self.loss)
        steps = steps if per is None else steps / as_number("per", per)
        if ax is None:
            try:
                import matplotlib.pyplot as plt
            except ImportError as error:
                raise ImportError("plot needs Matplotlib: pip install matplotlib.") from error
            ax = plt.gca()
        runs = loss.reshape(len(steps), -1)
        alive = ~np.isnan(runs).all(axis=1)
        steps, runs = steps[alive], runs[alive]
        (line,) = ax.plot(steps, np.nanmean(runs, axis=1), **style)
        if runs.shape[1] > 1 and alive.any():
            low, high = np.nanquantile(runs, _SPREAD, axis=1)
            ax.fill_between(steps, low, high, color=line.get_color(), alpha=0.25, linewidth=0)
        counted = steps.dtype.kind in "iu"
        ax.set(xlabel="updates" if counted else "updates / n", ylabel="loss", yscale="log")
        return ax
