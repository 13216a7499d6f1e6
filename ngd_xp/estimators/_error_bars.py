"""Error bars by the delta method, for a network fitted by penalised least squares.

With J the Jacobian on the training rows and P = JᵀJ + αI, the parameters' covariance is
P⁻¹(JᵀΣJ + σ̄²αI)P⁻¹. Σ holds each output's noise variance and σ̄² is their mean, so for one output
it is σ²P⁻¹. All is in standardised terms and float64.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from .._backend import NUMPY, Array, slabs
from .._fisher import fisher
from .._network import Data, Perceptron, Tangent
from ..optim._evidence import noise_variance

_LARGEST = 2500  # order of a matrix that is formed
_MOST_ENTRIES = 2**25  # of a Jacobian that is kept
_MOST_HELD = 2**22  # entries of a table
_LEAST_RIDGE = 1e-10  # α/N. Without any, P is singular for a network with units to spare.
_PROBES, _TOL, _STEPS = 2, 3e-3, 200  # of the estimate of a trace


def _tangent(net: Perceptron, x: Array, weights: Array) -> Tangent:
    weights = None if weights is None else weights[None, :, None]
    data = Data(NUMPY, NUMPY.cast(x[None]), None, weights=weights)
    return Tangent(data, net.parts, net.activation, net.layout)


def _jacobians(net: Perceptron, x: Array, weights: Array = None) -> Iterator[Array]:
    """Slabs of J, (d, p, rows), times the roots of the weights."""
    for block in slabs(len(x), 2**14):
        tangent = _tangent(net, x[block], None if weights is None else weights[block])
        for some in tangent.slabs():
            yield (
                tangent.columns(some).reshape(net.layout.d, net.layout.p, -1) * len(x[block]) ** 0.5
            )


def _gram(J: Array) -> Array:
    J = J.reshape(len(J), -1)
    return J @ J.T


def _inverted(gram: Array, alpha: float) -> tuple[Array, float]:
    """(gram + αI)⁻¹, and γ = Tr JᵀJP⁻¹: the number of parameters that the table determines."""
    values, axes = np.linalg.eigh(gram)
    values = np.maximum(values, 0)
    return axes / (values + alpha) @ axes.T, float(np.sum(values / (values + alpha)))


def _probed(net: Perceptron, x: Array, weights: Array, alpha: float) -> float:
    """γ by Hutchinson's estimator, which forms no matrix.

    Even one probe errs by less than the noise's own estimate does from chance.
    """
    tangent, ridge = _tangent(net, x, weights), alpha / len(x)
    shape = (net.layout.d, net.layout.d)
    P = LinearOperator(shape, lambda v: tangent.times(v[None, None])[0, 0] + ridge * v, dtype=float)
    probes = tangent.probes(_PROBES)[0]
    return float(np.mean([v @ cg(P, v, rtol=_TOL, maxiter=_STEPS)[0] for v in probes]))


class ErrorBars:
    """`noise` is each output's variance; calling it gives the variance of the network's output."""

    def __init__(self, net: Perceptron, x: Array, z: Array, weights: Array, alpha: float) -> None:
        """`weights` count rows, or are None."""
        self._net = net = net.with_parts(net.parts, np.float64)
        d, p, (rows, n) = net.layout.d, net.layout.p, x.shape
        mass = rows if weights is None else weights.sum()
        self._alpha = alpha = max(alpha, _LEAST_RIDGE * mass)
        self._covariance = self._kept = self._inputs = inverse = None
        if d <= min(_LARGEST, max(rows * p, 500)):
            inverse, determined = _inverted(sum(map(_gram, _jacobians(net, x, weights))), alpha)
        elif rows * p <= _LARGEST and rows * p * d <= _MOST_ENTRIES:
            J = np.concat(list(_jacobians(net, x, weights)), axis=-1).reshape(d, -1)
            dual, determined = _inverted(J.T @ J, alpha)
            self._kept = J, dual
        else:  # the sample-free matrix, for Gaussian inputs with the table's covariance
            determined, self._inputs = _probed(net, x, weights, alpha), 1.0
            if n <= _LARGEST:
                self._inputs = np.cov(x, rowvar=False, aweights=weights, ddof=0) + 1e-6 * np.eye(n)
        squares = np.average((net(x) - z).reshape(rows, p) ** 2, axis=0, weights=weights) * mass
        spare = np.float64(mass - determined / p)
        self.noise = noise_variance(NUMPY, squares, spare)
        self._mass = max(spare, 1.0)  # over random tables, P⁻¹ is about ((N − γ)G + αI)⁻¹
        if inverse is not None:
            self._covariance = self.noise.mean() * inverse
            if p > 1:
                spread = np.sqrt(self.noise)[:, None]
                middle = sum(_gram(J * spread) for J in _jacobians(net, x, weights))
                self._covariance = inverse @ (middle @ inverse + alpha * self._covariance)

    def __call__(self, x: Array) -> Array:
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

    def __init__(self, net: Perceptron, x: Array, *rest: Any) -> None:
        self._held: Any = (net, x, *rest)
        if x.size > _MOST_HELD:
            self.get()

    def get(self) -> ErrorBars:
        held = self._held
        self._held = bars = held if isinstance(held, ErrorBars) else ErrorBars(*held)
        return bars

    def __getstate__(self) -> dict[str, Any]:
        return {"_held": self.get()}
