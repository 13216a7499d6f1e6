"""The types and the look that the experiments share."""

from collections.abc import Callable
from typing import Any

Numbers = dict[str, Any]
Advance = Callable[[float], None]
Figure = Any  # matplotlib's, which is an extra

# These stay apart for colour-blind readers.
ORDINARY, NATURAL, OTHER, FOURTH, BOUND = "#D55E00", "#0072B2", "#009E73", "#CC79A7", "#222222"


def panels(figure: Figure, rows: int, columns: int, **options: Any) -> Any:
    """Size the figure for a grid of axes, and return them as one flat array."""
    figure.set_size_inches(max(4.2 * columns, 6.0), 3.6 * rows)
    axes = figure.subplots(rows, columns, squeeze=False, **options).ravel()
    for each in axes:
        each.spines[["top", "right"]].set_visible(False)
        each.grid(alpha=0.25, linewidth=0.5)
    return axes
