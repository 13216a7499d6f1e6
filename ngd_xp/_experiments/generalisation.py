"""Generalisation and training error on the cone, against a regular model's ±dim/2N."""

import numpy as np

from .. import singular
from ._common import BOUND, FOURTH, NATURAL, ORDINARY, OTHER, Advance, Figure, Numbers, panels

_N = 20
_PRIORS = {"uniform": NATURAL, "smooth": OTHER, "jeffreys": FOURTH}


def run(quick: bool, advance: Advance) -> Numbers:
    cone, trials = singular.Cone(1.0, 2), 500 if quick else 100_000
    distances = np.linspace(0, 8, 3 if quick else 17)  # from the apex, in standard errors
    means, errors = [], []
    for distance in distances:
        truth = [distance / _N**0.5, 1.0, 1.0]
        found = singular.sample_errors(cone, cone.fit, _N, truth=truth, trials=trials, rng=0)
        means.append(2 * _N * np.mean(found, axis=1))
        errors.append(2 * _N * np.std(found, axis=1) / trials**0.5)
        advance(0.7 / len(distances))
    spheres = [1, 2] if quick else [1, 2, 3, 4, 6, 8, 10]
    apex = {}
    for prior in (None, *_PRIORS):
        exact = [singular.Cone(1.0, d).apex_errors(_N, prior) for d in spheres]
        apex[prior or "maximum likelihood"] = 2 * _N * np.transpose(exact)
        advance(0.3 / 4)
    return {
        "distances": distances,
        "means": np.transpose(means),
        "standard errors": np.transpose(errors),
        "spheres": spheres,
        "apex": apex,
        "summary": {
            "2N × errors at the apex, simulated (d = 2, regular ±3)": means[0],
            "2N × errors far from it": means[-1],
            "their greatest standard error": np.max(errors),
            "2N × errors at the apex, exact": {name: x[:, 1] for name, x in apex.items()},
        },
    }


def plot(numbers: Numbers, figure: Figure) -> None:
    near, *apex = panels(figure, 1, 3)
    regular = {"color": BOUND, "linestyle": "--", "linewidth": 1, "label": "regular: dim = d + 1"}
    names = ("generalisation", "−training")
    for i, (sign, marker) in enumerate(((1, "o-"), (-1, "s:"))):
        mean, error = sign * numbers["means"][i], 2 * numbers["standard errors"][i]
        style = {"fmt": marker, "color": ORDINARY, "markersize": 3.5, "label": names[i]}
        near.errorbar(numbers["distances"], mean, error, **style)
        spheres = np.array(numbers["spheres"])
        apex[i].plot(spheres, spheres + 1, **regular)
        for name, errors in numbers["apex"].items():
            colour, label = _PRIORS.get(name, ORDINARY), name.replace("jeffreys", "Jeffreys")
            apex[i].plot(spheres, sign * errors[i], "o-", color=colour, markersize=3.5, label=label)
        apex[i].set(
            title=f"Truth at the apex, N = {_N}",
            xlabel="dimension d of the sphere",
            ylabel=f"{'2N' if sign > 0 else '−2N'} × {names[i].lstrip('−')} error",
            ylim=(0, None),
        )
    near.axhline(3, **regular)
    near.set(title="Maximum likelihood, d = 2", xlabel="true ξ × √N", ylabel="2N × error")
    near.legend(frameon=False)
    apex[0].legend(frameon=False)
