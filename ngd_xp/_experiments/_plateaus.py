"""Flows and online learning from near a singularity, for any of the singular models."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import optim, singular
from ._common import BOUND, NATURAL, ORDINARY, OTHER, Advance, Figure, Numbers, panels

_ARRIVED = 1e-6
_RATE, _DAMPING, _CAP, _ROWS = 0.1, 1e-3, 0.2, 100
_COLOURS = {"ordinary": ORDINARY, "natural": NATURAL, "adaptive": OTHER}


@dataclass(frozen=True, kw_only=True)
class Study:
    model: singular.Model
    truth: Any
    starts: Any  # the learning curves are from the first; a quick run has the last flow alone
    view: Callable[[Any], Any]  # from θ, (..., dim), to the two coordinates that are drawn
    damping: float = 0.0  # of the natural flow
    updates: int = 2_000


def _flow(study: Study, start: Any, natural: bool, quick: bool) -> Numbers:
    path = singular.flow(
        study.model,
        start,
        [0, *np.geomspace(1e-6, 5e3, 40 if quick else 500)],
        truth=study.truth,
        natural=natural,
        damping=study.damping if natural else 0.0,
        stop_loss=1e-3 if quick else _ARRIVED,
        tol=1e-3 if quick else 1e-7,
    )
    view = np.array(study.view(path.parameters))
    return {"times": path.times, "loss": path.loss, "view": view, "arrived": path.stopped}


def _online(study: Study, optimizer: Any, marks: Any, runs: int) -> Any:
    """The quartiles of the divergence after each number of updates, all on new examples."""
    model, rng, state = study.model, np.random.default_rng(0), None
    theta, truths = (np.tile(point, (runs, 1)) for point in (study.starts[0], study.truth))
    losses = []
    for updates in np.diff(marks, prepend=0):
        result = singular.learn(
            model,
            theta,
            model.sample(truths, updates * _ROWS, rng),
            optimizer=optimizer,
            batch_size=_ROWS,
            epochs=1,
            shuffle=False,
            state=state,
            progress=False,
        )
        theta, state = result.parameters, result.state
        losses.append(model.kl(study.truth, theta))
    return np.quantile(losses, [0.25, 0.5, 0.75], axis=1)


def measure(study: Study, quick: bool, advance: Advance) -> Numbers:
    starts, runs = (study.starts[-1:], 3) if quick else (study.starts, 15)
    flows: Numbers = {"ordinary": [], "natural": []}
    for name, paths in flows.items():
        for start in starts:
            paths.append(_flow(study, start, name == "natural", quick))
            advance(0.2 / len(starts))
    optimizers = {
        "ordinary": optim.GradientDescent(_RATE),
        "natural": optim.NaturalGradient(_RATE, damping=_DAMPING, cap=_CAP),
        "adaptive": optim.AdaptiveNaturalGradient(_RATE, epsilon=0.1, damping=_DAMPING, cap=_CAP),
    }
    marks = np.unique(
        np.geomspace(1, *((20, 4) if quick else (study.updates, 60))).round().astype(int)
    )
    online = {}
    for name, optimizer in optimizers.items():
        online[name] = _online(study, optimizer, marks, runs)
        advance(0.2)
    first = {name: paths[0] for name, paths in flows.items()}
    reached = {name: marks[quartiles[1] < 0.005] for name, quartiles in online.items()}
    return {
        "flows": flows,
        "truth": np.array(study.view(np.array(study.truth))),
        "updates": marks,
        "runs": runs,
        "online": online,
        "summary": {
            f"time of the flow to KL {1e-3 if quick else _ARRIVED:g}": {
                name: path["times"][-1] if path["arrived"] else None for name, path in first.items()
            },
            "updates to a median KL of 0.005": {
                name: at[0] if at.size else None for name, at in reached.items()
            },
        },
    }


def draw(numbers: Numbers, figure: Figure, across: str, up: str) -> Any:
    """Draw the three panels, and return that of the trajectories."""
    paths, curves, online = panels(figure, 1, 3)
    for name, flows in numbers["flows"].items():
        colour, first = _COLOURS[name], flows[0]
        for flow in flows:
            paths.plot(*flow["view"], color=colour, linewidth=2 if flow is first else 1)
            paths.plot(*flow["view"][:, 0], "o", color=BOUND, markersize=3.5)
        shown = first["times"] >= 1e-2
        curves.loglog(first["times"][shown], first["loss"][shown], color=colour, label=name)
    paths.plot(*numbers["truth"], "*", color=BOUND, markersize=12)
    paths.set(title="Flows from • to ★; singular set dashed", xlabel=across, ylabel=up)
    curves.set(title="Loss along the thick paths", xlabel="time", ylabel="KL(truth ‖ model)")
    for name, (low, median, high) in numbers["online"].items():
        online.loglog(numbers["updates"], median, color=_COLOURS[name], label=name)
        online.fill_between(numbers["updates"], low, high, color=_COLOURS[name], alpha=0.2, lw=0)
    title = f"Online: quartiles of {numbers['runs']} runs"
    online.set(title=title, xlabel=f"updates of {_ROWS} examples", ylabel="KL(truth ‖ model)")
    for axes in (curves, online):
        axes.legend(frameon=False, loc="lower left")
    return paths


SINGULAR_LINE = {"color": BOUND, "linestyle": "--", "linewidth": 0.8}
