"""The mean dynamics of learning, on the loss L(θ) = KL(truth ‖ θ)."""

from typing import Any

import numpy as np

from .._backend import NUMPY, Array
from .._checks import as_number
from .._models import factor_dense
from ..dynamics._integrate import FlowResult, OutsideDomainError, integrate
from ..dynamics._population import check_natural
from ._arrays import Shape, each, export, layout_of
from ._differences import differentiate
from ._model import Model, check_model


def _field(model: Model, theta: Array, truth: Array, damping: float | None, batch: Shape) -> Array:
    """∇L, or (G + λI)⁻¹∇L if there is a λ, (B, dim)."""
    with np.errstate(all="ignore"):
        gradient = model._call("kl_grad", theta, truth)
        if damping is None:
            return gradient
        (G, sizes), locate = model._information(theta), layout_of(batch).locate
        factor = factor_dense(NUMPY, G, np.full(len(G), damping), locate, sizes=sizes)
        return factor.solve(gradient[:, None, :])[:, 0, :]


def _damping(natural: Any, damping: Any) -> float | None:
    check_natural(natural, damping)
    return as_number("damping", damping, zero=True) if natural else None


def mean_field(
    model: Model, theta: Any, *, truth: Any, natural: bool = False, damping: float = 0.0
) -> Array:
    """The gradient ∇L of L = KL(truth ‖ θ), or the natural gradient (G + λI)⁻¹∇L.

    Both point uphill, so learning moves against them.

    Parameters
    ----------
    model : Model
    theta : array, (..., dim)
        A batch gives the field on a grid.
    truth : array, (dim,) or (..., dim)
    natural : bool
    damping : float
        λ ≥ 0, for the natural gradient alone. If G + λI is singular, `SingularFisherError` is
        raised.

    Returns
    -------
    array, (..., dim)

    Examples
    --------
    >>> import numpy as np
    >>> from ngd_xp.singular import Cone
    >>> mean_field(Cone(), [0.1, np.pi / 2], truth=[1.0, 0.0], natural=True)
    array([-0.4, 10. ])
    """
    check_model(model)
    theta, truth, batch = model._checked_pair(theta, truth)
    field = _field(model, theta, truth, _damping(natural, damping), batch)
    return export("The field", field, *batch)


def flow(
    model: Model,
    theta: Any,
    times: Any,
    *,
    truth: Any,
    natural: bool = False,
    damping: float = 0.0,
    stop_loss: float | None = None,
    tol: float = 1e-8,
    max_steps: int = 2_000,
) -> FlowResult:
    """Follow dθ/dt = −`mean_field` from one θ at t = 0.

    Parameters
    ----------
    model : Model
    theta, truth : array, (dim,)
    natural, damping
        As for `mean_field`. The undamped natural flow is the same in every chart.
    times, stop_loss, tol, max_steps
        As for `dynamics.flow`.

    Returns
    -------
    dynamics.FlowResult
        Its `loss` is KL(truth ‖ θ).

    Raises
    ------
    SingularFisherError
        If the natural flow reaches a singular matrix.
    ConvergenceError
        If the flow stalls or leaves the model's domain. Both errors give the time reached.

    Examples
    --------
    >>> from ngd_xp.singular import Cone
    >>> path = flow(Cone(), [1.0, 3.0], [0, 100], truth=[1.0, 0.0], natural=True, stop_loss=1e-6)
    >>> path.stopped, path.times.round(1)
    (True, array([0. , 7.8]))
    """
    check_model(model)
    (theta, truth, batch), ridge = model._checked_pair(theta, truth), _damping(natural, damping)
    if batch:
        raise ValueError(
            f"flow needs one theta, but got a batch of shape {batch}. Call it for each, or take "
            "your own steps along mean_field."
        )

    def check(point: Array) -> None:
        for fault in model._faults(point[None]).values():
            raise OutsideDomainError(fault)

    def velocity(point: Array) -> Array:
        check(point)
        return _field(model, point[None], truth, ridge, ())[0]

    def loss(point: Array) -> float:
        check(point)
        with np.errstate(all="ignore"):
            return float(export("The divergence", model._call("kl", point[None], truth)))

    start = theta[0].copy()
    return integrate(velocity, loss, start, times, stop_loss, tol, max_steps, natural=natural)


def loss_hessian(model: Model, theta: Any, *, truth: Any) -> Array:
    """The Hessian of KL(truth ‖ θ), (..., dim, dim), from differences of `kl_grad`.

    At a critical point, a negative eigenvalue marks a saddle, and is minus the rate at which the
    ordinary flow leaves it. At the truth it is G. The error is about 1e-9 of the largest entry.

    Examples
    --------
    >>> from ngd_xp.singular import Cone
    >>> loss_hessian(Cone(2.0, 1), [1.0, 0.0], truth=[1.0, 0.0]).round(8) + 0
    array([[1. , 0. ],
           [0. , 0.8]])
    """
    check_model(model)
    theta, truth, batch = model._checked_pair(theta, truth)

    def hessian(point: Array, true: Array) -> Array:
        def gradient(moved: Array) -> Array:
            model._check(moved[None])
            # The 1 tells the differences that the rounding of a vanishing gradient is absolute.
            return np.append(model._call("kl_grad", moved[None], true[None])[0], 1.0)

        return differentiate("kl_grad", gradient, point)[0][:-1]

    H = each("loss_hessian", hessian, (model.dim, model.dim), theta, truth)
    return export("The Hessian", (H + H.mT) / 2, *batch)
