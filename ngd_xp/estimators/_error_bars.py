"""Error bars by the delta method, for a network fitted by penalised least squares.

With J the Jacobian on the training rows and P = JᵀJ + αI, the parameters' covariance is
P⁻¹(JᵀΣJ + σ̄²αI)P⁻¹. Σ holds each output's noise variance and σ̄² is their mean, so for one output
it is σ²P⁻¹. All is in standardised terms and float64.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._backend import NUMPY, slabs
from .._fisher import fisher
from .._network import Data, Perceptron, Tangent
from ..optim._evidence import noise_variance

Floats = Any

_LARGEST = 2500  # order of a matrix that is formed
_MOST_ENTRIES = 2**25  # of a Jacobian that is kept
_MOST_HELD = 2**22  # entries of a table
_LEAST_RIDGE = 1e-10  # α/N. Without any, P is singular for a network with units to spare.


def _jacobians(net: Perceptron, x: Floats, weights: Floats = None) -> Iterator[Floats]:
    """Slabs of J, (d, p, rows), times the roots of the weights."""
    for block in slabs(len(x), 2**14):
        rows = x[None, block].astype(np.float64)
        data = Data(
            NUMPY, rows, None, weights=None if weights is None else weights[None, block, None]
        )
        tangent = Tangent(data, net.parts, net.activation, net.layout)
        for some in tangent.slabs():
            yield tangent.columns(some).reshape(net.layout.d, net.layout.p, -1) * data.rows**0.5


def _gram(J: Floats) -> Floats:
    J = J.reshape(len(J), -1)
    return J @ J.T


class ErrorBars:
    """`noise` is each output's variance; calling it gives the variance of the network's output."""

    def __init__(
        self, net: Perceptron, x: Floats, z: Floats, weights: Floats, alpha: float
    ) -> None:
        """`weights` count rows, or are None."""
        self._net = net = net.with_parts(net.parts, np.float64)
        d, p, rows = net.layout.d, net.layout.p, len(x)
        self._mass = mass = rows if weights is None else weights.sum()
        self._alpha = alpha = max(alpha, _LEAST_RIDGE * mass)
        self._covariance = self._kept = self._inputs = None
        squares = np.average((net(x) - z).reshape(rows, p) ** 2, axis=0, weights=weights) * mass

        def noise(determined: float) -> Floats:
            return noise_variance(NUMPY, squares, np.float64(mass - determined / p))

        if d <= min(_LARGEST, max(rows * p, 500)):
            values, axes = np.linalg.eigh(sum(map(_gram, _jacobians(net, x, weights))))
            values = np.maximum(values, 0)
            self.noise = noise(np.sum(values / (values + alpha)))
            inverse = axes / (values + alpha) @ axes.T
            self._covariance = self.noise.mean() * inverse
            if p > 1:
                spread = np.sqrt(self.noise)[:, None]
                middle = sum(_gram(J * spread) for J in _jacobians(net, x, weights))
                self._covariance = inverse @ (middle @ inverse + alpha * self._covariance)
        elif rows * p <= _LARGEST and rows * p * d <= _MOST_ENTRIES:
            J = np.concat(list(_jacobians(net, x, weights)), axis=-1).reshape(d, -1)
            values, axes = np.linalg.eigh(J.T @ J)
            values = np.maximum(values, 0)
            self.noise = noise(np.sum(values / (values + alpha)))
            self._kept = J, axes / (values + alpha) @ axes.T
        else:  # the sample-free matrix, for Gaussian inputs with the table's covariance
            self.noise = noise(min(d, rows * p / 2))
            shape = (
                np.cov(x, rowvar=False, aweights=weights, ddof=0) if x.shape[1] <= _LARGEST else 1
            )
            self._inputs = shape + 1e-6 * np.eye(x.shape[1]) if np.ndim(shape) else 1.0

    def __call__(self, x: Floats) -> Floats:
        """The variance of the output at each row, (N, p)."""
        alpha, p, variances = self._alpha, len(self.noise), []
        if self._inputs is not None:
            inverse = fisher(self._net, cov=self._inputs).inverse(alpha / self._mass)
        for slab in _jacobians(self._net, x):
            j = slab.reshape(len(slab), -1)
            if self._covariance is not None:
                each = np.sum(j * (self._covariance @ j), axis=0)
            elif self._kept is not None:
                J, inverse = self._kept
                influence = inverse @ (J.T @ j)  # JP⁻¹j
                unseen = j - J @ influence  # αP⁻¹j
                each = np.repeat(self.noise, len(influence) // p) @ influence**2
                each += self.noise.mean() / alpha * np.sum(unseen * unseen, axis=0)
            else:
                each = np.sum(j * (inverse @ j), axis=0).reshape(p, -1) / self._mass
                each *= self.noise[:, None]
            variances.append(np.maximum(each, 0).reshape(p, -1).T)
        return np.concat(variances)


class Deferred:
    """`ErrorBars`, made on first use, since most fits are never asked for them.

    Until then it holds the table. So a large table, or being pickled, makes them at once.
    """

    def __init__(self, net: Perceptron, x: Floats, *rest: Any) -> None:
        self._held: Any = (net, x, *rest)
        if x.size > _MOST_HELD:
            self.get()

    def get(self) -> ErrorBars:
        held = self._held
        self._held = bars = held if isinstance(held, ErrorBars) else ErrorBars(*held)
        return bars

    def __getstate__(self) -> dict[str, Any]:
        return {"_held": self.get()}
