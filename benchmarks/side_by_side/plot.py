"""Draws the measured Table 1. This module needs Matplotlib."""

import matplotlib
from matplotlib.figure import Figure

from .scaling import FITTED

_PANELS = {"storage": "Storage of G (bytes)", "seconds": "One damped solve (seconds)"}
_LINES = {"dense": ("dense Cholesky", "#d55e00", "s"), "structured": ("ngd_xp", "#0072b2", "o")}


def draw(curves, m, path):
    """The suffix of `path` chooses the format. Filled markers are the points of the fit."""
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    for axes, (cost, title) in zip(figure.subplots(1, 2), _PANELS.items(), strict=True):
        for name, (label, colour, marker) in _LINES.items():
            curve, style = curves[name], {"color": colour, "marker": marker, "markersize": 5}
            values = getattr(curve, cost)
            axes.loglog(curve.n, values, linewidth=1, markerfacecolor="white", **style)
            label = f"{label}, slope {curve.slope(cost):.2f}"
            axes.loglog(curve.n[-FITTED:], values[-FITTED:], label=label, **style)
        axes.set(title=title, xlabel=f"inputs n, for m = {m} units")
        axes.spines[["top", "right"]].set_visible(False)
        axes.minorticks_off()
        axes.grid(alpha=0.25)
        axes.legend(frameon=False, fontsize="small", loc="lower right")
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # text as text keeps an SVG small
        figure.savefig(path, dpi=120)
