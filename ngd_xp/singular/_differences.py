"""Derivatives by extrapolated central differences, with an estimate of their error."""

from collections.abc import Callable

import numpy as np

from .._backend import Array
from ._arrays import EPS

_FIRST_STEP, _SHRINK, _LAST_STEP = 4e-3, 8.0, 1e-10  # the last is relative to the coordinate
_AGREEMENT = 1e-9  # between two extrapolations, relative to the largest slope


def _column(function: Callable[[Array], Array], theta: Array, move: Array) -> tuple[Array, Array]:
    """The slope along one coordinate, and a bound on its error. ValueError if that is large."""
    slopes, rounding = [], 0.0
    for share in (1, 0.5, 0.25):
        up, down = theta + share * move, theta - share * move
        above, below, width = function(up), function(down), (up - down).sum()
        slopes.append((above - below) / width)
        rounding = 4 * EPS * (np.abs(above) + np.abs(below)) / width
    coarse, fine = (4 * slopes[1] - slopes[0]) / 3, (4 * slopes[2] - slopes[1]) / 3
    error = np.abs(fine - coarse)
    allowed = _AGREEMENT * np.abs(fine).max(initial=0) + 8 * np.max(rounding, initial=0)
    if not (error <= allowed).all():
        raise ValueError("its differences do not settle")
    return fine + (fine - coarse) / 15, error / 15 + rounding


def differentiate(
    what: str, function: Callable[[Array], Array], theta: Array
) -> tuple[Array, Array]:
    """∂function/∂θ at one θ, (..., dim), and the size of its error.

    The step shrinks until the estimates agree, and while `function` raises ValueError.
    """
    columns = []
    for i, unit in enumerate(np.eye(len(theta))):
        step = _FIRST_STEP * max(abs(theta[i]), 1.0)
        while step > _LAST_STEP * (abs(theta[i]) or 1e-10):
            try:
                with np.errstate(all="ignore"):
                    columns.append(_column(function, theta, step * unit))
                break
            except ValueError as error:
                cause, step = str(error).rstrip("."), step / _SHRINK
        else:
            raise ValueError(
                f"{what} cannot be differentiated in coordinate {i} at {theta[i]:g}: {cause}. It "
                "must be smooth on both sides of that point."
            )
    slopes, errors = zip(*columns, strict=True)
    return np.stack(slopes, axis=-1), np.stack(errors, axis=-1)
