"""Extended XOR: a 2-8-1 network separates nine clusters on a checkerboard."""

import itertools

import numpy as np
from scipy.special import expit

from ..optim import AdaptiveNaturalGradient
from ._common import Advance, Figure, Numbers, panels
from ._race import Race, draw_race, uniform_networks

_TARGET, _TESTED = 0.02, 30
# name: (loss, the adaptive rate, descent's rates with the likeliest first)
_OBJECTIVES = {
    "squared error": ("brier", 3e-4, (0.2, 0.03, 0.05, 0.5)),
    "cross-entropy": ("logistic", 1e-3, (0.05, 0.01, 0.02, 0.1)),
}


def _clusters(rng: np.random.Generator, seeds: int, each: int) -> tuple[np.ndarray, np.ndarray]:
    centres = np.repeat(list(itertools.product((-1, 0, 1), repeat=2)), each, axis=0)
    x = centres + 0.2 * rng.standard_normal((seeds, *centres.shape))
    return x, np.tile(centres.sum(axis=1) % 2, (seeds, 1))


def run(quick: bool, advance: Advance) -> Numbers:
    seeds, sizes, most = (4, (0.1, 1.0), 40) if quick else (10, (0.1, 0.5, 1.0), 300)
    rng = np.random.default_rng(0)
    (x, z), (test_x, test_z) = _clusters(rng, seeds, 200), _clusters(rng, seeds, 100)
    numbers: Numbers = {
        "summary": {"seeds": seeds},
        "curves": {},
        "rates of a full run": {name: each[2] for name, each in _OBJECTIVES.items()},
    }
    for (objective, (loss, rate, rates)), size in itertools.product(_OBJECTIVES.items(), sizes):
        case = f"{objective}, start ±{size:g}"
        race = Race(uniform_networks(seeds, 2, 8, (), size), x, z, loss, expit, _TARGET)
        adaptive = race.run(AdaptiveNaturalGradient(rate), _TESTED, 1 if quick else _TESTED)
        best, descent = race.best_descent(rates[:1] if quick else rates, most)
        numbers["curves"][case] = {
            "adaptive": adaptive.curve(),
            f"ordinary, rate {best}": descent.curve(),
        }
        for name, record, epochs in (
            ("adaptive", adaptive, _TESTED),
            ("ordinary", descent, descent.epochs_to(_TARGET)),
        ):
            wrong = np.mean((record.after(epochs)(test_x) > 0) != test_z, axis=1)
            numbers["summary"][f"{case}, {name}"] = record.progress(_TARGET) | {
                "median test error": np.median(wrong)
            }
        numbers["summary"][f"{case}, ordinary"]["rate"] = best
        advance(1 / (len(_OBJECTIVES) * len(sizes)))
    return numbers


def plot(numbers: Numbers, figure: Figure) -> None:
    curves, rows = numbers["curves"], len(_OBJECTIVES)
    grid = panels(figure, rows, len(curves) // rows, sharex=True, sharey=True)
    for axes, case in zip(grid, curves, strict=True):
        draw_race(axes, curves[case], _TARGET, f"XOR, {case}")
        axes.set_ylim(4e-3, 0.35)
