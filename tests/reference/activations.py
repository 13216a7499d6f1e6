"""The activations, in forms that keep their relative accuracy far into the tails."""

from collections import namedtuple

import numpy as np
from scipy.special import erf, expit, ndtr

Activation = namedtuple("Activation", ["value", "derivative", "kinks"])


def _logistic_density(u):
    return expit(u) * expit(-u)


def _normal_density(u):
    return np.exp(-0.5 * u * u) / np.sqrt(2 * np.pi)


ACTIVATIONS = {
    "tanh": Activation(np.tanh, lambda u: 4 * _logistic_density(2 * u), ()),
    "bipolar": Activation(lambda u: np.tanh(u / 2), lambda u: 2 * _logistic_density(u), ()),
    "logistic": Activation(expit, _logistic_density, ()),
    "erf": Activation(lambda u: erf(u / np.sqrt(2)), lambda u: 2 * _normal_density(u), ()),
    "relu": Activation(lambda u: np.maximum(u, 0.0), lambda u: np.heaviside(u, 0.0), (0.0,)),
    "softplus": Activation(lambda u: np.logaddexp(0.0, u), expit, ()),
    "gelu": Activation(lambda u: u * ndtr(u), lambda u: ndtr(u) + u * _normal_density(u), ()),
}


def resolve(activation):
    """Return the hashable `Activation` for a name or a (value, derivative, kinks) triple."""
    if isinstance(activation, str):
        return ACTIVATIONS[activation]
    value, derivative, kinks = activation
    return Activation(value, derivative, tuple(float(kink) for kink in kinks))
