"""E[φ(hᵢ)ψ(hⱼ)] for every pair of units, by the quickest way that is exact."""

import math

from .. import _activations
from .._backend import Array, Backend, spec
from ._cross import Units, cross_moments, even_nodes
from ._pairs import coefficient_tables

_CLOSED = ("relu", "erf", "sign")
_MANY_NETWORKS, _FEW_NODES = 16, 400  # then matrix products beat the kernels


def _angles(backend: Backend, first: Units, second: Units) -> Array:
    """Between the directions. An inner product would lose half the digits of a small one."""
    xp, u, v = backend.xp, first.U[:, :, None, :], second.U[:, None, :, :]
    return 2 * xp.atan2(*(xp.linalg.vector_norm(x, axis=-1) for x in (u - v, u + v)))


def _without_thresholds(backend: Backend, first: Units, second: Units) -> Array:
    """The arcsine and arc-cosine laws. sign is erf with an infinite gain."""
    xp, names = backend.xp, (first.activation, second.activation)
    gains = {
        "relu": lambda s: s,
        "erf": lambda s: s / xp.sqrt(1 + s * s),
        "sign": lambda s: backend.cast(s > 0),
    }
    gi, gj = (gains[str(units.activation)](units.s) for units in (first, second))
    gain, rho = gi[:, :, None] * gj[:, None, :], first.U @ second.U.mT
    if names == ("sign", "sign"):
        return gain * (1 - 2 / math.pi * _angles(backend, first, second))
    if "relu" not in names:
        return 2 / math.pi * xp.asin(gain * rho)
    if names != ("relu", "relu"):  # only relu's odd part counts, and that is linear
        return gain * rho / math.sqrt(2 * math.pi)
    rho = backend.at_most(backend.at_least(rho, -1.0), 1.0)
    return gain * (xp.sqrt((1 - rho) * (1 + rho)) + xp.acos(-rho) * rho) / (2 * math.pi)


def products(backend: Backend, first: Units, second: Units) -> Array:
    """(B, m, k). Pass the same object twice for the units' products with each other."""
    xp, activation = backend.xp, first.activation
    closed = activation in _CLOSED and second.activation in _CLOSED
    if closed and all(backend.all_true([first.b == 0, second.b == 0])):
        return _without_thresholds(backend, first, second)
    if first is second and _activations.has_slope(activation):
        many = first.s.shape[0] >= _MANY_NETWORKS
        nodes = even_nodes(activation, float(backend.read(xp.max(first.s)))) if many else None
        if nodes is None or nodes > _FEW_NODES:
            return coefficient_tables(activation, backend, *first[1:]).pairs[:, spec.T00, ...]
    value = (_activations.value,)
    return cross_moments(backend, first, value, second, value)[..., 0, 0]
