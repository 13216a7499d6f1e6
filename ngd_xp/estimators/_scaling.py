"""Standardise columns of any size, and move a network between raw and standardised terms."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.preprocessing import StandardScaler

from .._network import Perceptron

Floats = Any

_ROUNDING = 2.0**-49  # of the moments, which are float64


@dataclass(frozen=True, eq=False)
class Scaling:
    """The map (x − mean)/spread, column by column. A constant column has no spread, and gives 0."""

    mean: Floats
    spread: Floats
    unit: Floats = None  # a power of two for each column, which keeps its squares in range
    moments: Any = None

    @classmethod
    def identity(cls, size: int) -> "Scaling":
        return cls(np.zeros(size), np.ones(size))

    @classmethod
    def of(cls, x: Floats, weights: Floats, earlier: "Scaling | None" = None) -> "Scaling":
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
        return cls(moments.mean_ * unit, spread * varies * unit, unit, moments)

    @property
    def _divisor(self) -> Floats:
        return np.where(self.spread > 0, self.spread, np.inf)

    def __call__(self, x: Floats, dtype: Any) -> Floats:
        x = x - self.mean
        x /= self._divisor
        return np.ascontiguousarray(x, dtype)

    def equals(self, other: "Scaling") -> bool:
        return np.array_equal(self.mean, other.mean) and np.array_equal(self.spread, other.spread)


def _parts(net: Perceptron) -> list[Floats]:
    return [np.asarray(part, np.float64) for part in (net.W, net.a, net.b, net.c)]


def _network(like: Perceptron, dtype: Any, *parts: Floats) -> Perceptron:
    return Perceptron(*(np.asarray(part, dtype) for part in parts), activation=like.activation)


def to_raw(net: Perceptron, inputs: Scaling, outputs: Scaling, dtype: Any) -> Perceptron:
    W, a, b, c = _parts(net)
    W = W / inputs._divisor[:, None]
    spread, mean = (each.reshape(c.shape) for each in (outputs.spread, outputs.mean))
    return _network(net, dtype, W, a * spread, b - inputs.mean @ W, c * spread + mean)


def from_raw(net: Perceptron, inputs: Scaling, outputs: Scaling, dtype: Any) -> Perceptron:
    W, a, b, c = _parts(net)
    divisor, mean = (each.reshape(c.shape) for each in (outputs._divisor, outputs.mean))
    parts = W * inputs.spread[:, None], a / divisor, b + inputs.mean @ W, (c - mean) / divisor
    return _network(net, dtype, *parts)
