"""Generalisation and training error, and the criteria that estimate one from the other."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._backend import Array, slabs
from .._checks import as_count, as_generator
from ._arrays import as_array, export
from ._model import Model, check_model

_ENTRIES_AT_ONCE = 2**21
_TRIALS_AT_ONCE = 2**11


def _training(model: Model, theta: Array, truth: Array, data: Array) -> Array:
    true, fitted = (model._call("log_prob", point, data) for point in (truth, theta))
    return (true - fitted).mean(axis=1)


def training_error(model: Model, theta: Any, data: Any, *, truth: Any) -> Array:
    """The mean over the data of log p(x; truth) − log p(x; θ), (...).

    Its mean over new data is the generalisation error, ``model.kl(truth, theta)``. On the data
    that θ was fitted to it is lower, and at the maximum of the likelihood it is not positive.

    Examples
    --------
    >>> from ngd_xp.singular import Cone
    >>> cone = Cone()
    >>> data = [cone.mean([2.0, 1.0])]
    >>> print(f"{training_error(cone, cone.fit(data), data, truth=[0.0, 0.0]):.3f}")
    -2.000
    """
    check_model(model)
    theta, truth, batch = model._checked_pair(theta, truth)
    data = model._examples(data, batch)[0]
    if not data.shape[1]:
        raise ValueError("data has no rows, so the mean is undefined. Pass some examples.")
    with np.errstate(all="ignore"):
        return export("The training error", _training(model, theta, truth, data), *batch)


def sample_errors(
    model: Model,
    estimator: Callable[[Array], Any],
    n_samples: int,
    *,
    truth: Any,
    trials: int = 1_000,
    rng: Any = None,
) -> tuple[Array, Array]:
    """The generalisation and training errors of an estimator, on each of many simulated data sets.

    For the maximum-likelihood estimator of a regular model, their means tend to ±dim/2N. At a
    singularity they do not.

    Parameters
    ----------
    model : Model
    estimator : callable
        From a batch of data sets, (B, N, *event_shape), to their estimates, (B, dim).
    n_samples : int
        N, the examples in a data set.
    truth : array, (dim,)
        The θ that the data are drawn from.
    trials : int
        The number of data sets.
    rng : seed or numpy.random.Generator, optional

    Returns
    -------
    generalisation, training : array, (trials,)

    Examples
    --------
    >>> from ngd_xp.singular import Cone
    >>> cone = Cone(1.0, 1)
    >>> errors = sample_errors(cone, cone.fit, 5, truth=[0.0, 0.0], trials=40_000, rng=0)
    >>> [float(round(10 * each.mean(), 1)) for each in errors]
    [2.5, -2.5]
    """
    check_model(model)
    (truth, batch), generator = model._checked("truth", truth), as_generator(rng)
    n, trials = as_count("n_samples", n_samples, least=1), as_count("trials", trials)
    if batch:
        raise ValueError(f"truth must be one point; got a batch of shape {batch}.")
    if not callable(estimator):
        raise TypeError(f"estimator must be a function of the data, got {estimator!r}.")
    errors, entries = np.empty((2, trials)), n * math.prod(model.event_shape)
    for at in slabs(trials, max(1, min(_TRIALS_AT_ONCE, _ENTRIES_AT_ONCE // entries))):
        truths = np.repeat(truth, errors[0, at].size, axis=0)
        data = model._call("sample", truths, n, generator)
        theta, shape = model._checked("The result of estimator", estimator(data.copy()))
        if shape != (len(data),):
            raise ValueError(
                f"estimator must return one θ for each data set, shape {truths.shape} for data of "
                f"shape {data.shape}; got {(*shape, model.dim)}."
            )
        with np.errstate(all="ignore"):
            errors[:, at] = model._call("kl", theta, truths), _training(model, theta, truths, data)
    generalisation, training = export("An error", errors, axes=0)
    return generalisation, training


def _terms(error: Any, dim: Any, n_samples: Any) -> tuple[Array, Array, Array]:
    error, m, n = map(as_array, ("error", "dim", "n_samples"), (error, dim, n_samples))
    if (m < 0).any() or (n < 1).any():
        raise ValueError(f"dim must be at least 0 and n_samples at least 1; got {m} and {n}.")
    return error, m, n


def aic(error: Any, dim: Any, n_samples: Any) -> Array:
    """error + dim/N: Akaike's criterion over 2N. The model with the least is chosen.

    `error` is the training error, or the mean of −log p, which differs from it by the same amount
    for every model. The penalty is that of a regular model. The arguments broadcast.

    Examples
    --------
    >>> aic([0.0, -0.03], [0, 2], 100)
    array([ 0.  , -0.01])
    """
    error, m, n = _terms(error, dim, n_samples)
    return error + m / n


def mdl(error: Any, dim: Any, n_samples: Any) -> Array:
    """error + dim·log N/2N: the description length, or BIC over 2N. Arguments are as for `aic`.

    Examples
    --------
    >>> mdl([0.0, -0.03], [0, 2], 100).round(4)
    array([0.    , 0.0161])
    """
    error, m, n = _terms(error, dim, n_samples)
    return error + m * np.log(n) / (2 * n)
