"""Mackey-Glass: a 4-10-1 network predicts a chaotic series six steps ahead."""

import numpy as np

from ..optim import AdaptiveNaturalGradient
from ._common import Advance, Figure, Numbers, panels
from ._race import Race, draw_race, standardised, uniform_networks

_TARGET, _DELAY, _LAGS, _AHEAD = 1e-4, 17, np.array([18, 12, 6, 0]), 6
_RATES: dict[str, tuple[float, ...]] = {
    "raw": (0.4, 0.3, 0.5),
    "standardised": (0.3, 0.1, 0.2, 0.4, 0.5),
}


def series(length: int) -> np.ndarray:
    x = np.zeros(length)
    x[0] = 1.2
    for t in range(length - 1):
        past = x[t - _DELAY] if t >= _DELAY else 0.0
        x[t + 1] = 0.9 * x[t] + 0.2 * past / (1 + past**10)
    return x


def run(quick: bool, advance: Advance) -> Numbers:
    seeds, tested, most = (4, 45, 200) if quick else (10, 200, 7_000)
    values, start = series(5_510), uniform_networks(seeds, 4, 10, (), 0.5)
    (x, z), (test_x, test_z) = (
        (values[t[:, None] - _LAGS], values[t + _AHEAD])
        for t in (np.arange(200, 700), np.arange(5_000, 5_500))
    )
    numbers: Numbers = {"summary": {"seeds": seeds}, "curves": {}, "rates of a full run": _RATES}
    for inputs, rates in _RATES.items():
        seen, unseen = (each if inputs == "raw" else standardised(each, x) for each in (x, test_x))
        race = Race(start, seen, z, "squared", lambda f: f, _TARGET)
        adaptive = race.run(AdaptiveNaturalGradient(0.001, damping=1e-8), tested, tested)
        rates = rates[:1] if quick else rates
        rate, descent = race.best_descent(rates, most, tested)
        records = {"adaptive": adaptive, f"ordinary, rate {rate}": descent}
        numbers["curves"][inputs] = {name: record.curve() for name, record in records.items()}
        for name, record in zip(("adaptive", "ordinary"), records.values(), strict=True):
            test = np.mean((record.after(tested)(unseen) - test_z) ** 2, axis=1)
            numbers["summary"][f"{inputs}, {name}"] = record.progress(_TARGET) | {
                "most epochs": record.epochs_to(_TARGET).max(),
                f"median test error at {tested} epochs": np.median(test),
            }
        numbers["summary"][f"{inputs}, ordinary"]["rate"] = rate
        advance(0.8 if inputs == "raw" else 0.2)
    return numbers


def plot(numbers: Numbers, figure: Figure) -> None:
    for axes, inputs in zip(panels(figure, 1, 2, sharey=True), _RATES, strict=True):
        draw_race(axes, numbers["curves"][inputs], _TARGET, f"Mackey-Glass, {inputs} inputs")
