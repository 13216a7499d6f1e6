"""Error bars by the delta method, for a network fitted with a penalty.

With J the Jacobian on the training rows and P = JᵀJ + αI, the parameters' covariance is
P⁻¹(JᵀΣJ + σ̄²αI)P⁻¹. Σ holds each output's noise variance and σ̄² is their mean, so for one output
it is σ²P⁻¹. For classes, JᵀSJ replaces JᵀJ and Σ is I. All is in standardised terms and float64.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._backend import NUMPY, Array, slabs, spec
from .._deferred import Deferred as Deferred  # pickles of release 0.1.0 name it here
from .._errors import TooLargeError
from .._fisher import fisher
from .._linalg import ConjugateGradients
from .._network import Data, Parts, Perceptron, Tangent
from ..optim._evidence import noise_variance
from ._table import Table

_LARGEST = 2500  # order of a matrix that is formed
_MOST_ENTRIES = 2**25  # of a Jacobian that is kept
_LEAST_RIDGE = 1e-10  # α/N. Without any, P is singular for a network with units to spare.
_PROBES, _TOL, _STEPS = 2, 3e-3, 200  # of the estimate of a trace


def _tangent(net: Perceptron, x: Array, loss: int, weights: Array = None) -> Tangent:
    """Its matrix is the sum over the rows, and not their mean."""
    backend, rows = net.backend, x.shape[0]
    weights = backend.zeros((rows,)) + 1 if weights is None else weights
    x, weights = backend.cast(x[None, ...]), rows * weights[None, :, None]
    return Tangent(
        Data(backend, x, None, loss, weights=weights), net.parts, net.activation, net.layout
    )


def _pieces(net: Perceptron, x: Array, loss: int, weights: Array = None) -> Iterator[Tangent]:
    for rows in slabs(x.shape[0], 2**14):
        yield _tangent(net, x[rows, :], loss, None if weights is None else weights[rows])


def _gram(net: Perceptron, x: Array, loss: int, weights: Array) -> Array:
    return sum(piece.dense[0, ...] for piece in _pieces(net, x, loss, weights))


def _solved(tangent: Tangent, alpha: float, V: Array) -> Array:
    """P⁻¹ times rows, roughly, with no matrix formed."""
    ones = tangent.backend.xp.ones_like(V[:, 0, :])
    iteration = ConjugateGradients(
        tangent.backend, lambda V: tangent.times(V) + alpha * V, lambda V: V, ones, ones[:, 0]
    )
    return iteration.solve(V, _TOL, _STEPS, strict=True).x


def _probed(tangent: Tangent, alpha: float) -> float:
    """γ by Hutchinson's estimator.

    Even one probe errs by less than the noise's own estimate does from chance.
    """
    backend, probes = tangent.backend, tangent.probes(_PROBES)
    return float(backend.read(backend.xp.sum(probes * _solved(tangent, alpha, probes)))) / _PROBES


class ErrorBars:
    """`noise`, on the host, is each output's variance. Calling it gives that of the fit."""

    _loss = spec.SQUARED
    _lag: Array = None  # δ, (d,): it adds δδᵀ to the covariance

    def __init__(
        self, net: Perceptron, table: Table, alpha: float, loss: int = _loss, *, lags: bool = False
    ) -> None:
        """The table's weights count rows. A network that `lags` is not the best fit to it."""
        backend, xp = net.backend, net.backend.xp
        self._net = net = net.with_parts(net.parts, xp.float64)
        x, z, weights = table = Table(*map(backend.cast, table))
        d, p, (rows, n) = net.layout.d, net.layout.p, x.shape
        mass, self._loss = float(backend.read(xp.sum(weights))), loss
        self._alpha = alpha = max(alpha, _LEAST_RIDGE * mass)
        self._covariance = self._kept = self._inputs = inverse = None
        if d <= min(_LARGEST, max(rows * p, 500)):
            inverse, determined = self._inverted(_gram(net, x, loss, weights))
        elif rows * p <= _LARGEST and rows * p * d <= _MOST_ENTRIES:
            J = _tangent(net, x, loss, weights).columns()[0, ...]
            dual, determined = self._inverted(J.mT @ J)
            self._kept = J, dual
        elif loss == spec.SQUARED:  # the sample-free matrix, for Gaussian inputs like the table's
            determined, self._inputs = _probed(_tangent(net, x, loss, weights), alpha), 1.0
            if n <= _LARGEST:
                u = x - weights @ x / mass
                self._inputs = u.mT * weights @ u / mass + 1e-6 * backend.eye(n)
        else:
            raise TooLargeError(
                f"Error bars for probabilities need at most {_LARGEST:,} parameters, or that many "
                f"rows times logits; this fit has {d:,} and {rows * p:,}. Use fewer units or "
                "columns, or compare fits to resampled rows."
            )
        spare, self.noise = np.float64(mass - determined / p), np.ones(p)
        self._lag = self._newton_step(table, inverse) if lags else None
        if loss == spec.SQUARED:
            misses = xp.reshape(net(x) - z, (rows, p))
            misses = misses - self._each(x, lambda j: self._lag @ j) if lags else misses
            self.noise = noise_variance(NUMPY, backend.read(weights @ misses**2), spare)
        self._mass = float(max(spare, 1))  # over random tables, P⁻¹ is about ((N − γ)G + αI)⁻¹
        if inverse is not None:
            self._covariance = float(self.noise.mean()) * inverse
            if p > 1 and loss == spec.SQUARED:
                middle = self._noisy_gram(x, weights)
                self._covariance = inverse @ (middle @ inverse + alpha * self._covariance)

    def _inverted(self, gram: Array) -> tuple[Array, float]:
        """(gram + αI)⁻¹, and γ = Tr JᵀJP⁻¹: the number of parameters that the table determines."""
        backend, xp = self._net.backend, self._net.backend.xp
        values, axes = backend.decompose(xp.linalg.eigh, gram[None, ...])
        values, axes = backend.at_least(values[0, :], 0.0), axes[0, ...]
        determined = backend.read(xp.sum(values / (values + self._alpha)))
        return axes / (values + self._alpha) @ axes.mT, float(determined)

    def _newton_step(self, table: Table, inverse: Array) -> Array:
        """From the network towards the best fit to the table, to be subtracted, (d,)."""
        net, loss, (x, z, weights) = self._net, self._loss, table
        z, shares = net.backend.xp.reshape(z, (1, table.rows, -1)), weights[None, :, None]
        data = Data(net.backend, x[None, ...], z, loss, weights=table.rows * shares)
        gradient = data.evaluate(net.parts, net.activation, net.layout).gradient[0, :]
        if inverse is not None:
            return inverse @ gradient
        if self._kept is not None:
            J, dual = self._kept
            return (gradient - J @ (dual @ (gradient @ J))) / self._alpha
        tangent = _tangent(net, x, loss, weights)
        return _solved(tangent, self._alpha, gradient[None, None, :])[0, 0, :]

    def _noisy_gram(self, x: Array, weights: Array) -> Array:
        """JᵀΣJ, from the network whose outputs are multiplied by their noise."""
        net, backend, ones = self._net, self._net.backend, self._net.backend.xp.ones_like
        (W, a, b, c), spread = net.parts, backend.put(np.sqrt(self.noise))
        gram = _gram(net.with_parts(Parts(W, a * spread, b, c), net.dtype), x, self._loss, weights)
        gains = net.layout.join(
            backend, Parts(ones(W), ones(a) * spread, ones(b), ones(c) * spread)
        )
        return gains.mT * gram * gains

    @functools.cached_property
    def _sample_free(self) -> Any:
        return fisher(self._net, cov=self._inputs).inverse(self._alpha / self._mass)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_sample_free"}

    def consistent(self) -> bool:
        """Whether its arrays, which may come from a file, suit its network."""
        layout, shapes = self._net.layout, [self.noise.shape]
        if self._lag is not None and self._lag.shape != (layout.d,):
            return False
        if self._covariance is not None:
            return [*shapes, self._covariance.shape] == [(layout.p,), (layout.d,) * 2]
        if self._kept is None:
            inputs = getattr(self._inputs, "shape", (layout.n,) * 2)
            return [*shapes, inputs] == [(layout.p,), (layout.n,) * 2]
        J, dual = self._kept
        return [*shapes, J.shape[0], dual.shape] == [(layout.p,), layout.d, (J.shape[1],) * 2]

    def _variances(self, j: Array) -> Array:
        """Of each column of (d, p·rows) times θ."""
        backend, xp, p = self._net.backend, self._net.backend.xp, len(self.noise)
        if self._covariance is not None:
            return xp.sum(j * (self._covariance @ j), axis=0)
        if self._kept is None:
            noise = backend.put(np.repeat(self.noise, j.shape[1] // p))
            return xp.sum(j * (self._sample_free @ j), axis=0) * noise / self._mass
        J, inverse = self._kept
        influence = inverse @ (J.mT @ j)  # JP⁻¹j
        unseen = j - J @ influence  # αP⁻¹j
        seen = backend.put(np.repeat(self.noise, J.shape[1] // p)) @ influence**2
        return seen + float(self.noise.mean()) / self._alpha * xp.sum(unseen * unseen, axis=0)

    def _each(self, x: Array, function: Callable[[Array], Array]) -> Array:
        """A function of the columns of J, for each row and output, (N, p)."""
        xp, p = self._net.backend.xp, self._net.layout.p
        return xp.concat(
            [
                xp.reshape(function(piece.columns(rows)[0, ...]), (p, -1)).mT
                for piece in _pieces(self._net, x, self._loss)
                for rows in piece.slabs()
            ]
        )

    def __call__(self, x: Array) -> Array:
        """The variance of each output at each row, (N, p). For classes, that of Rf: RᵀR = S."""
        variances = self._net.backend.at_least(self._each(x, self._variances), 0.0)
        if self._lag is None:
            return variances
        return variances + self._each(x, lambda j: self._lag @ j) ** 2
