"""Iris: a 4-4-3 network tells three species apart."""

import functools

import numpy as np
from scipy.special import softmax
from sklearn.datasets import load_iris

from ..optim import AdaptiveNaturalGradient
from ._common import Advance, Figure, Numbers, panels
from ._race import Race, draw_race, standardised, uniform_networks

_TARGET, _LOOSE, _TRAINING = 0.01, 0.02, 30  # the last is the rows of each species
_RATES = {"raw": (0.03, 0.003, 0.01, 0.1), "standardised": (0.3, 0.1, 0.6, 1.0)}
_ADAPTIVE = AdaptiveNaturalGradient(0.02, epsilon=0.01, damping=1e-3, cap=0.5)


def run(quick: bool, advance: Advance) -> Numbers:
    seeds, most = (10, 100) if quick else (40, 2_000)
    (x, species), rng = load_iris(return_X_y=True), np.random.default_rng(0)
    rows = rng.permuted(
        np.tile(np.argsort(species, kind="stable").reshape(3, -1), (seeds, 1, 1)), axis=-1
    )
    training, test = (part.reshape(seeds, -1) for part in np.split(rows, [_TRAINING], axis=-1))
    start, z = uniform_networks(seeds, 4, 4, (3,), 0.5), np.eye(3)[species[training]]
    numbers: Numbers = {"summary": {"seeds": seeds}, "curves": {}, "rates of a full run": _RATES}
    for inputs, rates in _RATES.items():
        seen, unseen = (
            x[at] if inputs == "raw" else standardised(x[at], x[training])
            for at in (training, test)
        )
        race = Race(start, seen, z, "softmax", functools.partial(softmax, axis=-1), _TARGET)
        adaptive = race.run(_ADAPTIVE, 100)
        rate, descent = race.best_descent(rates[:1] if quick else rates, most)
        numbers["curves"][inputs] = {
            "adaptive": adaptive.curve(),
            f"ordinary, rate {rate}": descent.curve(),
        }
        for name, record in (("adaptive", adaptive), ("ordinary", descent)):
            guesses = record.after(record.epochs_to(_TARGET))(unseen).argmax(axis=-1)
            loose = record.epochs_to(_LOOSE)
            numbers["summary"][f"{inputs}, {name}"] = record.progress(_TARGET) | {
                f"median epochs to {_LOOSE}": np.median(loose),
                "there within 15": np.sum(loose <= 15),
                "mean test error": np.mean(guesses != species[test]),
            }
        numbers["summary"][f"{inputs}, ordinary"]["rate"] = rate
        advance(1 / len(_RATES))
    return numbers


def plot(numbers: Numbers, figure: Figure) -> None:
    for axes, inputs in zip(panels(figure, 1, 2, sharey=True), _RATES, strict=True):
        draw_race(axes, numbers["curves"][inputs], _TARGET, f"Iris, {inputs} inputs")
        axes.set_ylim(1e-3, 0.3)
