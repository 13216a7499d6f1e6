"""Derivatives by extrapolated central differences, with an estimate of their error."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._backend import Array
from ._arrays import EPS

_FIRST_STEP, _SHRINK, _LAST_STEP = 4e-3, 8.0, 1e-10  # the last is relative to the coordinate
_AGREEMENT = 1e-9  # between two extrapolations, relative to the largest slope
_SMOOTH = 1e-6  # the share of the curvature's effect that may remain at a step of zero
# A step that changes the values by under _FAINT of their size is lengthened, towards _CLEAR.
_FAINT, _CLEAR, _MOST_GROWTH, _LONGEST_STEP = 1e-5, 1e-3, 4096.0, 1e20

Function = Callable[[Array], Array]


class _Column(NamedTuple):
    slope: Array
    error: Array
    change: float  # the most that the step moves a value, over the largest value


def _column(function: Function, theta: Array, centre: Array, move: Array) -> _Column:
    """The slope along one coordinate, and a bound on its error. ValueError if that is large."""
    slopes, bends, rounding, step = [], [], 0.0, move.sum()
    for share in (1, 0.5, 0.25):
        up, down = theta + share * move, theta - share * move
        above, below, width = function(up), function(down), (up - down).sum()
        slopes.append((above - below) / width)
        offset = ((up - theta) + (down - theta)).sum() / 2  # of the midpoint, by rounding
        bends.append((above + below) / 2 - centre - offset * slopes[-1])
        rounding = 4 * EPS * (np.abs(above) + np.abs(below)) / width
    coarse, fine = (4 * slopes[1] - slopes[0]) / 3, (4 * slopes[2] - slopes[1]) / 3
    error, steepest, bend = np.abs(fine - coarse), _largest(fine), _largest(bends[0])
    allowed = _AGREEMENT * steepest + 8 * _largest(rounding)
    # Steps that straddle a narrow peak agree on the slope, but their means miss the value at θ.
    smooth = (bends[0] - 20 * bends[1] + 64 * bends[2]) / 45
    kinked = (bends[0] - 6 * bends[1] + 8 * bends[2]) / 3
    miss = _largest(np.minimum(np.abs(smooth), np.abs(kinked)))
    if not (_largest(error) <= allowed and miss <= 4 * step * allowed + _SMOOTH * bend < np.inf):
        raise ValueError("its differences do not settle")
    change = (steepest * step + bend) / size if (size := _largest(centre)) else 1.0
    return _Column(fine + (fine - coarse) / 15, error / 15 + rounding, change)


def _largest(x: Array) -> float:
    return float(np.max(np.abs(x), initial=0))


def _lengthened(column: _Column, step: float, at: Callable[[float], _Column]) -> _Column:
    """Lift the differences clear of rounding, while they stay within the last ones' error."""
    most = _MOST_GROWTH
    while column.change < _FAINT and most >= _SHRINK and step < _LONGEST_STEP:
        growth = min(most, _CLEAR / (column.change or EPS))
        try:
            longer = at(step * growth)
            if _largest(longer.slope - column.slope) <= 8 * _largest(column.error):
                column, step = longer, step * growth
                continue
        except (ValueError, ArithmeticError):
            pass
        most = growth**0.5
    return column


def _slope(what: str, function: Function, theta: Array, centre: Array, i: int) -> _Column:
    def at(step: float) -> _Column:
        return _column(function, theta, centre, step * (np.arange(len(theta)) == i))

    step = first = _FIRST_STEP * max(abs(theta[i]), 1.0)
    while step > _LAST_STEP * (abs(theta[i]) or 1e-10):
        try:
            column = at(step)
        except ValueError as error:
            cause, step = str(error).rstrip("."), step / _SHRINK
        else:
            return _lengthened(column, step, at) if step == first else column
    raise ValueError(
        f"{what} cannot be differentiated in coordinate {i} at {theta[i]:g}: {cause}. It must be "
        "smooth on both sides of that point."
    )


def differentiate(what: str, function: Function, theta: Array) -> tuple[Array, Array]:
    """∂function/∂θ at one θ, (..., dim), and the size of its error.

    The step shrinks until the estimates agree, and while `function` raises ValueError. It grows
    while rounding hides its effect.
    """
    with np.errstate(all="ignore"):
        centre = function(theta)
        columns = [_slope(what, function, theta, centre, i) for i in range(len(theta))]
    slopes, errors, _ = zip(*columns, strict=True)
    return np.stack(slopes, axis=-1), np.stack(errors, axis=-1)
