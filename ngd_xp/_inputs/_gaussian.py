"""A Gaussian input x = μ + Lu with u ~ N(0, I): its checks, and the change to white parameters."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._backend import Array, sharded
from .._checks import Pending, as_floats
from .._linalg import SINGULAR, Axes, Factor
from .._network import Parts, Perceptron
from ._affine import Affine, Change

_ASYMMETRY_FLOAT64, _ASYMMETRY_FLOAT32 = 1e-10, 1e-5  # of a correlation, put down to rounding
_RANGE_FLOAT64, _RANGE_FLOAT32 = 1e60, 1e24  # of a variance or a squared mean


@dataclass(frozen=True)
class Gaussian:
    """N(μ, LLᵀ). The columns of L are orthogonal, so damping is diagonal in the white weights."""

    mean: Array  # (n,), or None if it is zero
    variances: Array  # (n,)
    L: Array  # (n, n), or its diagonal
    L_inverse: Array
    metric: Array  # (n,): the diagonal of (LᵀL)⁻¹
    logdet: Array  # of the covariance
    # The factors by which rounding grows in any inverse, and in a damped one.
    collinearity: Array
    spread: Array

    @classmethod
    def checked(cls, net: Perceptron, mean: Any, cov: Any, pending: Pending) -> "Gaussian":
        backend, xp, n = net.backend, net.backend.xp, net.layout.n
        if sharded(net.parts.W):
            raise TypeError(
                "mean and cov need W in memory, but it is a Dask array. Build the Perceptron from "
                "W.compute(), or whiten the inputs and leave mean and cov out."
            )
        mean = _shaped("mean", 0.0 if mean is None else mean, [(n,)], pending)
        cov = _shaped("cov", 1.0 if cov is None else cov, [(n,), (n, n)], pending)
        mean = backend.zeros((n,)) + backend.cast(mean)
        variances = xp.linalg.diagonal(cov) if cov.ndim == 2 else cov
        variances = backend.zeros((n,)) + backend.cast(variances)
        pending.require(variances > 0, lambda: _not_positive(backend.read(variances)))
        limit = _RANGE_FLOAT32 if net.dtype == xp.float32 else _RANGE_FLOAT64
        pending.require(
            (variances < limit) & (variances > 1 / limit) & (xp.abs(mean) < limit**0.5),
            lambda: (
                f"The Fisher matrix may leave the range of {net.dtype}: the variances in cov must "
                f"lie between {1 / limit:g} and {limit:g}, and mean below {limit**0.5:g}. Rescale "
                "the inputs."
            ),
        )
        off_diagonal = [(cov == 0) | (backend.eye(n) > 0)] if cov.ndim == 2 else []
        centred, *uncorrelated = pending.settle(mean == 0, *off_diagonal)
        mean, one = None if centred else mean, backend.zeros(()) + 1
        if all(uncorrelated):
            L, logdet = xp.sqrt(variances), xp.sum(xp.log(variances))
            return cls(mean, variances, L, 1 / L, 1 / variances, logdet, one, one)
        factor, collinearity = _factor(cov, variances, pending)
        axes = Axes.of(factor)
        P, inverse, metric = (x[0, ...] for x in axes)
        spread = xp.sqrt(xp.max(metric) / xp.min(metric))
        return cls(mean, variances, inverse.mT, P.mT, metric, factor.logdet(), collinearity, spread)

    def whiten(self, net: Perceptron) -> tuple[Perceptron, Change]:
        """The float64 network (LᵀW, b + Wᵀμ), and the map from the parameters of `net` to its own.

        Given a mean, its b is trained whenever W is.
        """
        backend, layout = net.backend, net.layout
        shifted = self.mean is not None and "W" in layout.trained
        names = (name for name in Parts._fields if name in layout.trained + ("b",) * shifted)
        target, affine = replace(layout, trained=tuple(names)), Affine(backend, self.mean, self.L)
        with np.errstate(all="ignore"):
            parts = affine.forward(Parts(*map(backend.cast, net.parts)))
        whitened = net.with_parts(parts, backend.xp.float64)
        vars(whitened).update(layout=target)
        return whitened, Change(affine, layout, target)

    @property
    def centre(self) -> Array:
        """ν = L⁻¹μ, for a mean that is not zero."""
        return self.mean * self.L_inverse if self.L.ndim == 1 else self.L_inverse @ self.mean


def _shaped(name: str, value: Any, shapes: list[tuple[int, ...]], pending: Pending) -> Array:
    array = as_floats(name, value, pending.backend, pending.backend.xp.float64, pending)
    if tuple(array.shape) not in [(), *shapes]:
        raise ValueError(
            f"{name} must be a number or have shape {' or '.join(map(str, shapes))}, to match the "
            f"rows of W; got shape {tuple(array.shape)}. One {name} serves the whole batch."
        )
    return array


def _not_positive(variances: Array) -> str:
    index = int(np.argmin(variances))
    return (
        f"cov must be positive definite, but it gives input {index} a variance of "
        f"{variances[index]:g}. Remove a constant input, or give it a small positive variance."
    )


def _factor(cov: Array, variances: Array, pending: Pending) -> tuple[Factor, Array]:
    """The factor of a full covariance, and the condition number of its correlations."""
    backend, xp = pending.backend, pending.backend.xp
    allowed = _ASYMMETRY_FLOAT32 if cov.dtype == xp.float32 else _ASYMMETRY_FLOAT64
    cov, deviations = backend.cast(cov), xp.sqrt(variances)
    with np.errstate(all="ignore"):
        asymmetry = xp.max(xp.abs(cov - cov.mT) / (deviations[:, None] * deviations))
        cov = ((cov + cov.mT) / 2)[None, ...]
        factor = Factor.of(backend, cov, variances[None, :], backend.zeros((1,)), 1)
        low, high = factor.extremes()
    pending.require(
        asymmetry <= allowed,
        lambda: (
            f"cov must be symmetric, but two mirrored correlations differ by "
            f"{float(backend.read(asymmetry)):.1e}. Pass the covariance itself, not a factor of it."
        ),
    )
    pending.require(
        factor.positive & (low >= SINGULAR * high),
        lambda: (
            "cov must be positive definite, but it is indefinite or singular to working precision, "
            "as when an input depends linearly on others or there are fewer rows than inputs. "
            "Remove such inputs, or add a small multiple of cov's diagonal to it."
        ),
    )
    pending.settle()
    return factor, (high / low)[0]
