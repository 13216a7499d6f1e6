"""The least error against the separation of two components, with and without synchrony."""

import numpy as np

from .. import singular
from ._common import NATURAL, ORDINARY, OTHER, Advance, Figure, Numbers, panels


def run(quick: bool, advance: Advance) -> Numbers:
    z, u = np.linspace(-8, 8, 161), np.geomspace(0.01, 10, 7 if quick else 46)
    models: dict[str, singular.GaussianMixture | singular.PopulationCode] = {
        "Gaussian mixture": singular.GaussianMixture(2),
        "Population code": singular.PopulationCode(z, correlation=0.5),
        "With synchrony, α = 0.8": singular.PopulationCode(z, correlation=0.5, synchrony=0.8),
    }
    points, close = np.column_stack([0 * u, u, 0 * u + 0.3]), u < 0.101
    errors, slopes = {}, {}
    for name, model in models.items():
        sd = singular.standard_errors(model.separation_chart(), points)
        fitted = np.polyfit(np.log(u[close]), np.log(sd[close]), 1)[0]
        errors[name] = dict(zip("wuv", sd.T, strict=True))
        slopes[name] = dict(zip("wuv", fitted.round(3) + 0, strict=True))
        advance(1 / len(models))
    summary = {f"{name}, slopes for u ≤ 0.1": each for name, each in slopes.items()}
    return {"u": u, "errors": errors, "slopes": slopes, "summary": summary}


def plot(numbers: Numbers, figure: Figure) -> None:
    grid = panels(figure, 1, 3, sharey=True)
    for axes, (name, errors) in zip(grid, numbers["errors"].items(), strict=True):
        for (key, sd), colour in zip(errors.items(), (OTHER, NATURAL, ORDINARY), strict=True):
            slope = f"{round(numbers['slopes'][name][key], 2) + 0:.2f}".replace("-", "−")
            axes.loglog(numbers["u"], sd, color=colour, label=f"{key}: slope {slope}")
        axes.set(title=name, xlabel="separation u")
        axes.legend(frameon=False, loc="upper right")
    grid[0].set(ylabel="least standard error, one example")
