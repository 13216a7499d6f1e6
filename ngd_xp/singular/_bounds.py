"""The Cramér-Rao bound, from a factor of the scores where the model has one."""

from typing import Any

import numpy as np

from .._backend import NUMPY, Array
from .._checks import as_number
from .._errors import SingularFisherError, warn_ill_conditioned
from .._models import factor_dense
from .._operators import DOUBTFUL, SINGULAR
from ._arrays import Shape, export, layout_of
from ._model import Model, Root, check_model

_REMEDY = "Move away from the singularity, or fix some parameters with a Chart"
_INVOLVED = 0.05  # of the largest entry of the direction that has no effect
_SIX_DIGITS, _THREE_DIGITS = 1e-6, 1e-3


def _from_scores(model: Model, root: Root, batch: Shape) -> Array:
    """The error is rounding times R's condition, so the thresholds apply to that, not to G's."""
    sizes = np.where(root.sizes > 0, root.sizes, 1.0)[:, None, :]
    missing = max(0, model.dim - root.R.shape[1])
    R = np.pad(export("The Fisher matrix", root.R / sizes, axes=0), ((0, 0), (0, missing), (0, 0)))
    _, values, directions = np.linalg.svd(R, full_matrices=False)
    rcond = np.abs(values[:, -1]) / np.maximum(values[:, 0], 1.0)
    if rcond.min(initial=1) < DOUBTFUL:
        worst = int(rcond.argmin())
        weights = np.abs(directions[worst, -1])
        involved = [model.names[i] for i in np.flatnonzero(weights > _INVOLVED * weights.max())]
        subject = f"The Fisher matrix{layout_of(batch).locate(worst)}"
        size = f"the scores' reciprocal condition is about {rcond[worst]:.0e}"
        change = f"some change of {', '.join(involved[:8])}{', ...' if involved[8:] else ''}"
        if rcond[worst] < SINGULAR:
            raise SingularFisherError(
                f"{subject} is singular ({size}): {change} has no effect on the model. {_REMEDY}."
            )
        warn_ill_conditioned(
            f"{subject} is ill-conditioned ({size}), so the bound may have few correct digits: "
            f"{change} has almost no effect. {_REMEDY}."
        )
    return (directions / values[..., None] / sizes).mT


def _check_rounding(model: Model, theta: Array, batch: Shape) -> None:
    errors, cause = model._doubt(theta)
    if (error := errors.max(initial=0)) > _SIX_DIGITS:
        where = layout_of(batch).locate(int(errors.argmax()))
        message = f"The bound{where} may have a relative error of {error:.0e}: {cause}."
        if error > _THREE_DIGITS:
            raise SingularFisherError(message)
        warn_ill_conditioned(message)


def _inverse_root(model: Model, theta: Any, n_samples: float) -> tuple[Array, Shape]:
    """F with FFᵀ = G⁻¹/n_samples."""
    check_model(model)
    (theta, batch), n = model._checked("theta", theta), as_number("n_samples", n_samples)
    if (root := model._factored(theta)) is not None:
        F = _from_scores(model, root, batch)
    else:
        (G, sizes), locate = model._information(theta), layout_of(batch).locate
        F = factor_dense(NUMPY, G, np.zeros(len(G)), locate, sizes=sizes, remedy=_REMEDY).root
    _check_rounding(model, theta, batch)
    return F / n**0.5, batch


def covariance_bound(model: Model, theta: Any, n_samples: float = 1) -> Array:
    """G⁻¹/n_samples: the least covariance of any unbiased estimator of θ.

    It comes from the singular values of the weighted scores, so its error is the square root of
    what inverting G would leave. A model that gives only `fisher` has G factored instead.

    Parameters
    ----------
    model : Model
    theta : array, (..., dim)
    n_samples : float

    Returns
    -------
    array, (..., dim, dim)

    Raises
    ------
    SingularFisherError
        If under three digits could be right. With under six, an `IllConditionedWarning` is given.
        No pseudo-inverse is ever taken.

    Examples
    --------
    >>> from ngd_xp.singular import Cone
    >>> covariance_bound(Cone(1.0, 1), [0.1, 0.0], 100).round(12) + 0
    array([[0.01, 0.  ],
           [0.  , 2.  ]])
    """
    with np.errstate(all="ignore"):
        F, batch = _inverse_root(model, theta, n_samples)
        return export("The bound", F @ F.mT, *batch)


def standard_errors(model: Model, theta: Any, n_samples: float = 1) -> Array:
    """The square roots of the diagonal of `covariance_bound`, (..., dim).

    Examples
    --------
    >>> from ngd_xp.singular import GaussianMixture
    >>> standard_errors(GaussianMixture(2).separation_chart(), [0.0, 1.0, 0.3]).round(4)
    array([1.1   , 6.3698, 6.1227])
    """
    with np.errstate(all="ignore"):
        F, batch = _inverse_root(model, theta, n_samples)
        return export("The bound", np.linalg.norm(F, axis=-1), *batch)
