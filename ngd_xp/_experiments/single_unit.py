"""Figure 4: one perceptron learns online, beside the Cramér-Rao bound."""

import numpy as np

from .._fisher import cramer_rao_bound
from .._network import Perceptron
from ..optim import GradientDescent, NaturalGradient, Optimizer, search_then_converge
from ..paper import d1, d2
from ._common import BOUND, FOURTH, NATURAL, ORDINARY, OTHER, Advance, Figure, Numbers, panels
from ._runs import checkpoints, follow, rms
from .schedules import SETTINGS

TEACHER = np.array([-1.1043, 0.4302, 1.1978, 1.5317, -2.2946, -0.7866, 0.4428])

_NOISES = (0.2, 0.4, 1.0)
_ORDINARY = GradientDescent(search_then_converge(*SETTINGS["ordinary"]))
# name: (optimizer, start, colour). Of all schedules that end as c/t, c = 91.68 has the least limit.
_METHODS: dict[str, tuple[Optimizer, np.ndarray, str]] = {
    "natural": (NaturalGradient(search_then_converge(*SETTINGS["natural"])), 0 * TEACHER, NATURAL),
    "ordinary": (_ORDINARY, 0 * TEACHER, ORDINARY),
    "ordinary, best c": (GradientDescent(search_then_converge(1.25, 91.68)), 0 * TEACHER, OTHER),
    "ordinary, from the teacher": (_ORDINARY, TEACHER, FOURTH),
}
_CAPPED = NaturalGradient(search_then_converge(1.0, 1.0), cap=0.5)


def _copies(w: np.ndarray, runs: int) -> Perceptron:
    return Perceptron(np.tile(w[:, None], (runs, 1, 1)), activation="bipolar")


def run(quick: bool, advance: Advance) -> Numbers:
    runs, t = (100, checkpoints(0, 5_000)) if quick else (400, checkpoints(0, 50_000))
    teacher, norm = _copies(TEACHER, runs), np.linalg.norm(TEACHER)
    bound, shown = np.sqrt(cramer_rao_bound(teacher)[0]), np.isin(t, [500, 5_000, 50_000])
    share = np.diff(t, prepend=0) / t[-1] / (len(_NOISES) * len(_METHODS))
    summary: Numbers = {
        "d1, d2": [d(norm, activation="bipolar") for d in (d1, d2)],
        "bound·√t/σ": bound,
        f"RMS error of {runs} runs over the bound, at t": t[shown],
    }
    errors: Numbers = {noise: {} for noise in map(str, _NOISES)}
    for seed, noise in enumerate(_NOISES):
        for name, (optimizer, start, _) in _METHODS.items():
            each: list[np.ndarray] = []
            for _, error in follow(_copies(start, runs), teacher, noise, optimizer, t, seed):
                advance(share[len(each)])
                each.append(error)
            ratios = np.array(each) * np.sqrt(t)[:, None] / (noise * bound)
            errors[str(noise)][name] = rms(np.array(each))
            summary[f"{name}, σ = {noise:g}"] = {
                "ratios": rms(ratios)[shown],
                "worst run": ratios[-1].max(),
            }
    ((_, error),) = follow(_copies(0 * TEACHER, runs), teacher, 1.0, _CAPPED, [5_000], len(_NOISES))
    ratios = error * np.sqrt(5_000) / bound
    summary["natural with η = 1 and a cap, σ = 1, t = 5000"] = {
        "ratio": rms(ratios),
        "worst run": ratios.max(),
    }
    return {"summary": summary, "t": t, "rms error": errors}


def plot(numbers: Numbers, figure: Figure) -> None:
    t, grid = numbers["t"], panels(figure, 1, len(_NOISES), sharey=True)
    for axes, noise in zip(grid, _NOISES, strict=True):
        for name, error in numbers["rms error"][str(noise)].items():
            axes.loglog(t, error, color=_METHODS[name][2], label=name)
        bound = noise * numbers["summary"]["bound·√t/σ"] / np.sqrt(t)
        axes.loglog(t, bound, "--", color=BOUND, linewidth=1, label="Cramér-Rao bound")
        axes.set(xlabel="examples t", title=f"σ = {noise:g}")
    grid[0].set(ylabel="RMS of ‖w − w*‖", ylim=(0.01, 10))
    figure.legend(
        *grid[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False
    )
