"""Figure 3: the two rate schedules of the single perceptron."""

import numpy as np

from ..optim import search_then_converge
from ._common import NATURAL, ORDINARY, Advance, Figure, Numbers, panels

SETTINGS = {"ordinary": (1.25, 8.75), "natural": (0.05, 1.0)}  # η and c


def run(quick: bool, advance: Advance) -> Numbers:
    schedules = {name: search_then_converge(*each) for name, each in SETTINGS.items()}
    t = np.geomspace(1, 1e4, 81)
    advance(1)
    return {
        "summary": {f"{name} at t = 1, 100": rate([1, 100]) for name, rate in schedules.items()},
        "t": t,
        "rates": {name: rate(t) for name, rate in schedules.items()},
    }


def plot(numbers: Numbers, figure: Figure) -> None:
    (axes,), t = panels(figure, 1, 1), numbers["t"]
    for (name, (eta, c)), colour in zip(SETTINGS.items(), (ORDINARY, NATURAL), strict=True):
        axes.loglog(t, numbers["rates"][name], color=colour, label=f"{name}: η = {eta}, c = {c:g}")
        axes.loglog(t, c / t, ":", color=colour, label=f"{c:g}/t")
    axes.set(xlabel="step t", ylabel="rate", title="The schedules (59) and their asymptotes")
    axes.legend(frameon=False)
