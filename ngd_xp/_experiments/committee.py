"""Figure 5: two units learn their angles online, beside the Cramér-Rao bound."""

import numpy as np

from .._fisher import cramer_rao_bound
from ..dynamics import Angles
from ..optim import GradientDescent, NaturalGradient, Optimizer, search_then_converge
from ._common import BOUND, NATURAL, ORDINARY, OTHER, Advance, Figure, Numbers, panels
from ._fields import TEACHER
from ._runs import checkpoints, follow, rms

_NOISE, _START, _SWITCH = 0.05, (0.1, 0.2), 80
_SEARCH = search_then_converge(0.5, 5.0, 100.0)

# What follows the first 80 ordinary steps. Each schedule counts from there. The rule with no cap
# stops at 500 steps, to save time.
# name: (optimizer, share of the work, colour)
_METHODS: dict[str, tuple[Optimizer, float, str]] = {
    "ordinary": (GradientDescent(lambda k: _SEARCH(k + _SWITCH)), 0.02, ORDINARY),
    "natural": (NaturalGradient(), 0.08, OTHER),
    "natural, cap 0.2": (NaturalGradient(cap=0.2), 0.9, NATURAL),
}


def run(quick: bool, advance: Advance) -> Numbers:
    runs, last = (40, 500) if quick else (400, 5_000)
    teacher, start = (Angles(np.tile(angles, (runs, 1))) for angles in (TEACHER, _START))
    early, late = checkpoints(0, _SWITCH), checkpoints(_SWITCH, last)
    t, bound = np.r_[early, late], np.sqrt(Angles(TEACHER).cramer_rao_bound())
    shown = np.isin(t, [200, 500, 5_000])
    summary: Numbers = {
        "bound·√t/σ": bound,
        "the same for four free weights": np.sqrt(cramer_rao_bound(Angles(TEACHER).net)),
        f"error of {runs} runs over the bound, at t": t[shown],
    }
    students, first = zip(
        *follow(start, teacher, _NOISE, GradientDescent(_SEARCH), early, 0), strict=True
    )
    curves: Numbers = {"RMS": {}, "median": {}}
    scale = np.sqrt(t) / (_NOISE * bound)
    for name, (optimizer, share, _) in _METHODS.items():
        errors, steps = list(first), (late[late <= 500] if name == "natural" else late) - _SWITCH
        for _, error in follow(students[-1], teacher, _NOISE, optimizer, steps, 1):
            advance(share * (t[len(errors)] - t[len(errors) - 1]) / steps[-1])
            errors.append(error)
        curves["RMS"][name], curves["median"][name] = rms(np.array(errors)), np.median(errors, 1)
        at = np.flatnonzero(shown[: len(errors)])
        summary[name] = {kind: each[name][at] * scale[at] for kind, each in curves.items()}
        summary[name]["runs that end above 10"] = np.sum(errors[-1] * scale[at[-1]] > 10)
    return {"summary": summary, "t": t, "error": curves}


def plot(numbers: Numbers, figure: Figure) -> None:
    t, grid = numbers["t"], panels(figure, 1, 2, sharey=True)
    for axes, (kind, curves) in zip(grid, numbers["error"].items(), strict=True):
        for name, error in reversed(curves.items()):
            axes.loglog(t[: len(error)], error, color=_METHODS[name][2], label=name)
        bound = _NOISE * numbers["summary"]["bound·√t/σ"] / np.sqrt(t)
        axes.loglog(t, bound, "--", color=BOUND, linewidth=1, label="Cramér-Rao bound (RMS)")
        axes.axvline(_SWITCH, color="0.7", linewidth=1)
        axes.set(xlabel="examples t", title=f"{kind} over the runs")
    grid[0].set_ylabel("error in the angles")
    grid[0].legend(frameon=False)
