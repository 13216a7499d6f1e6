"""The types and the look that the experiments share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Numbers = dict[str, Any]
Advance = Callable[[float], None]  # takes the share of the work that has just been done
Figure = Any  # matplotlib's, which is an extra

# These stay apart for colour-blind readers.
ORDINARY, NATURAL, OTHER, FOURTH, BOUND = "#D55E00", "#0072B2", "#009E73", "#CC79A7", "#222222"
DASHED = {"color": BOUND, "linestyle": "--", "linewidth": 1}


class Experiment(NamedTuple):
    run: Callable[[bool, Advance], Numbers]  # given `quick`; the "summary" of its result is printed
    plot: Callable[[Numbers, Figure], None]  # on an empty figure
    title: str


def spaced(first: int, last: int, count: int) -> np.ndarray:
    """Up to `count` whole numbers, spaced geometrically."""
    return np.unique(np.geomspace(first, last, count).round().astype(int))


def quartiles(runs: Any) -> Any:
    return np.quantile(runs, [0.25, 0.5, 0.75], axis=1)


def band(axes: Any, x: Any, quartiles: Any, colour: str, label: str) -> None:
    axes.loglog(x, quartiles[1], color=colour, label=label)
    axes.fill_between(x, quartiles[0], quartiles[2], color=colour, alpha=0.2, linewidth=0)
    axes.legend(frameon=False, loc="lower left")


def panels(figure: Figure, rows: int, columns: int, **options: Any) -> Any:
    """Size the figure for a grid of axes, and return them as one flat array."""
    figure.set_size_inches(max(4.2 * columns, 6.0), 3.6 * rows)
    axes = figure.subplots(rows, columns, squeeze=False, **options).ravel()
    for each in axes:
        each.spines[["top", "right"]].set_visible(False)
        each.grid(alpha=0.25, linewidth=0.5)
    return axes
