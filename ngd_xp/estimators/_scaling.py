"""Standardise columns of any size, and move a network between raw and standardised terms."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.preprocessing import StandardScaler

from .. import _activations
from .._backend import NUMPY, Array
from .._inputs import Affine
from .._network import Parts, Perceptron

_ROUNDING = 2.0**-49  # of the moments, which are float64
_PROBES = 64  # Gaussian inputs, at which a function's slopes are measured


@dataclass(frozen=True, eq=False)
class Scaling:
    """The map (x − mean)/spread, column by column. A constant column has no spread, and gives 0."""

    mean: Array
    spread: Array
    unit: Array = None  # a power of two for each column, which keeps its squares in range
    moments: StandardScaler = None

    @classmethod
    def identity(cls, size: int) -> "Scaling":
        return cls(np.zeros(size), np.ones(size))

    @classmethod
    def of(cls, x: Array, weights: Array, earlier: "Scaling | None" = None) -> "Scaling":
        """From these rows and, if given, those behind `earlier`."""
        peak = np.abs(x).max(axis=0).astype(np.float64)
        unit, moments = np.ldexp(0.5, np.frexp(peak)[1]) * (peak > 0), StandardScaler()
        if earlier is not None:
            unit, moments = np.maximum(unit, earlier.unit), copy.deepcopy(earlier.moments)
            shrink = earlier.unit / (unit + (unit == 0))
            moments.mean_, moments.var_ = moments.mean_ * shrink, moments.var_ * shrink**2
        moments.partial_fit(x / (unit + (unit == 0)), sample_weight=weights)
        spread = np.sqrt(np.maximum(moments.var_, 0))
        varies = spread > max(_ROUNDING, float(np.finfo(x.dtype).eps)) * np.abs(moments.mean_)
        if earlier is not None:  # a float32 batch does not undo what float64 ones have resolved
            varies |= earlier.spread > 0
        return cls(moments.mean_ * unit, spread * varies * unit, unit, moments)

    @property
    def _divisor(self) -> Array:
        return np.where(self.spread > 0, self.spread, np.inf)

    def __call__(self, x: Array, dtype: Any) -> Array:
        x = x - self.mean
        x /= self._divisor
        return np.ascontiguousarray(x, dtype)

    def equals(self, other: "Scaling") -> bool:
        return np.array_equal(self.mean, other.mean) and np.array_equal(self.spread, other.spread)

    def locate(self, other: "Scaling") -> tuple[Array, Array]:
        """The other's mean and spread, in this one's standardised terms."""
        return (other.mean - self.mean) / self._divisor, other.spread / self._divisor


Scalings = tuple[Scaling, Scaling]  # of the inputs, and of the targets


def _moved(net: Perceptron, old: Scalings, new: Scalings) -> Parts:
    W, a, b, c = Affine(NUMPY, *old[0].locate(new[0])).forward(Parts(*map(NUMPY.cast, net.parts)))
    shift, gain = new[1].locate(old[1])
    return Parts(W, a * gain, b, c * gain + shift)


def on_raw_table(net: Perceptron, scaled: Scalings) -> Perceptron:
    plain = Scaling.identity(net.layout.n), Scaling.identity(net.layout.p)
    with np.errstate(all="ignore"):
        raw = net.with_parts(_moved(net, scaled, plain), net.dtype)
    if not np.isfinite(raw.parameters).all():
        raise ValueError(f"On the raw X and y, the weights overflow {net.dtype}. Rescale X or y.")
    return raw


def rescaled(net: Perceptron, old: Scalings, new: Scalings, rows: float) -> Perceptron:
    """The same function under other scalings, as far as the `rows` it was fitted to vouch for it.

    On a column that has widened k-fold, weights that were noise would saturate the units. So they
    are kept only while k² is below the evidence for them: `rows` times the mean square of the
    function's slope along that column. Past it they fade as 1/k², to a constant column's zero.
    """
    parts, W = _moved(net, old, new), NUMPY.cast(net.W)
    probes = np.random.default_rng(0).normal(size=(_PROBES, len(W)))
    slopes = _activations.derivative(net.activation, NUMPY, probes @ W + net.b)
    squares = np.vecdot(W @ (slopes.T @ slopes * (parts.a[0] @ parts.a[0].T)), W) / _PROBES
    reach, widening = np.sqrt(np.maximum(rows * squares, 1)), old[0].locate(new[0])[1]
    kept = (reach / np.maximum(widening, reach)) ** 2
    faded = net.with_parts(net.parts._replace(W=net.parts.W * kept), np.float64)
    return net.with_parts(_moved(faded, old, new), net.dtype)
