"""Let the optimizers and the training loop of networks learn any model."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._backend import Array, Backend
from .._errors import DivergenceError
from .._models import DenseMetric, metric_of
from .._network import Evaluation
from .._objective import Objective
from .._train import Criterion, Plan, TrainResult, on_table
from ..optim import Optimizer
from ._arrays import EPS, export, picked
from ._family import Family
from ._model import Model, family_of
from ._place import Place

_ALL = slice(None)
# A rise of so many nats is no rounding error, or no noise of minibatches.
_RISE, _RISE_ONLINE = 1e-3, 0.5
_PROBE = 0.05  # the longest trial of one parameter, relative to its size or to 1
_STALLED = 1e3  # times tol: a trial that gains more shows that the run had not converged


@dataclass(frozen=True, eq=False, kw_only=True)
class LearnResult:
    """What `learn` returns.

    Attributes
    ----------
    parameters : array, (..., dim)
    loss : array, (epochs run + 1, ...)
        The mean of −log p over the data, at the start and after each epoch.
    converged : bool array, (...)
        Whether the loss stopped changing at a minimum: not at the domain's edge, on a slope, or
        above its start.
    reason : str
        A sentence on why learning stopped.
    state : object
        What ``learn(model, result.parameters, ..., state=result.state)`` needs to go on.
    """

    parameters: Array
    loss: Array
    converged: Array
    reason: str
    state: Any = field(default=None, repr=False)


@dataclass(frozen=True)
class _Point(Place):
    """A place that learning has reached, which may be outside the domain."""

    start: Array = None

    @property
    def inside(self) -> Array:
        """θ, with the start in place of each member that is outside the domain."""
        theta, outside = self.flat.copy(), list(self.faults)
        theta[outside] = self.start[outside]
        return theta


@metric_of.register
def _(point: _Point, noise_std: Any = 1.0, loss: int = 0) -> DenseMetric:
    return point.with_flat(point.inside).information().metric()


class _Likelihood(Objective, Criterion):
    """The mean of −log p. It is infinite outside the domain, so a trial step there is refused.

    It has no natural zero and may be negative, so its changes count in nats.
    """

    members, unit = "runs", "nats"

    def __init__(self, data: Array, chosen: Array = None) -> None:
        super().__init__()
        self._data, self._chosen, self.rows = (
            data,
            chosen,
            (data if chosen is None else chosen).shape[1],
        )
        self._fault: str | None = None  # of the last evaluation

    def take(self, rows: Array) -> "_Likelihood":
        return _Likelihood(self._data, rows)

    def slack(self, tol: float, loss: Array) -> float:
        return tol

    def ceiling(self, backend: Backend, first: Array, online: bool) -> Array:
        return first + (_RISE_ONLINE if online else _RISE)

    def obstacles(self, point: _Point, runs: list[int], tol: float) -> dict[int, str]:
        return {run: words for run in runs if (words := self._obstacle(point, run, tol))}

    def diverged(
        self, step: int, where: str, finding: str, last: Any, kind: Any = DivergenceError
    ) -> DivergenceError:
        cause = (
            f"Step {step}{self._fault}"
            if self._fault
            else f"Training diverged at step {step}{where}: {finding}"
        )
        error: DivergenceError = kind(
            f"{cause} The error's .parameters are the last valid ones.", step, last.parameters
        )
        vars(error)["parameters"] = error.net
        return error

    def _view(self, model: Family, theta: Array, runs: slice = _ALL) -> tuple[Array, Any]:
        data, rows = (
            x if x is None or len(x) == 1 else x[runs] for x in (self._data, self._chosen)
        )
        return (data, None) if rows is None else model.context(theta[runs], data, rows)

    def _means(self, model: Family, theta: Array, slopes: bool, runs: slice = _ALL) -> Evaluation:
        (data, at), theta = self._view(model, theta, runs), theta[runs]
        loss = -picked(model.log_prob(theta, data), at).mean(axis=1)
        gradient = -picked(model.score(theta, data), at).mean(axis=1) if slopes else None
        return Evaluation(loss, None, gradient)

    def measure(self, net: _Point, slopes: bool) -> Evaluation:
        model, theta, faults = net.family, net.inside, dict(net.faults)
        try:
            answer = self._means(model, theta, slopes)
        except ValueError:  # a user's model may mark its domain in this way
            if net.flat is net.start:
                raise
            answer = Evaluation(np.empty(len(theta)), None, np.zeros_like(theta))
            for i in range(len(theta)):
                try:
                    one = self._means(model, theta, True, slice(i, i + 1))
                    answer.loss[i], answer.gradient[i] = one.loss[0], one.gradient[0]
                except ValueError as error:
                    faults[i] = str(error)
        answer.loss[~np.isfinite(answer.loss)] = answer.loss[list(faults)] = np.inf
        self._fault = None
        for index, fault in list(faults.items())[:1]:
            where = net.layout.locate(index)
            self._fault = f"{where} left the model's domain: {fault} Lower the rate, or set cap=."
        return answer

    def scores(self, net: _Point) -> Array:
        theta = net.inside
        data, at = self._view(net.family, theta)
        if (rows := net.family.excitation(theta, data)) is None:
            rows = net.family.score(theta, data)
        rows = picked(rows, at) / self.rows**0.5
        rows = rows.reshape(len(theta), -1, theta.shape[1])
        return np.linalg.qr(rows, mode="r") if rows.shape[1] > rows.shape[2] else rows

    def _obstacle(self, net: _Point, run: int, tol: float) -> str | None:
        """Why a run whose loss is flat is not at a minimum, by a Newton step in each parameter."""
        model, theta = net.family, net.flat[run : run + 1]
        data = self._data[run : run + 1] if len(self._data) > 1 else self._data
        scores = model.score(theta, data)[0]
        level, slopes = model.log_prob(theta, data).mean(), scores.mean(axis=0)
        steps, reach = slopes / (scores**2).mean(axis=0), _PROBE * np.maximum(np.abs(theta[0]), 1)
        tol, stall = max(tol, 8 * EPS * abs(level)), None
        for i in np.flatnonzero(steps * slopes > 2 * tol):
            moved, named = theta.copy(), f"{model.model.names[i]} = {theta[0, i]:.3g}"
            moved[0, i] += np.clip(steps[i], -reach[i], reach[i])
            limit = "the loss is not finite"
            try:
                model.check(moved)
                gain = model.log_prob(moved, data).mean() - level
            except ValueError as error:
                gain, limit = np.nan, str(error).partition(", got ")[0].rstrip(".")
            if not np.isfinite(gain):
                return (
                    f"{named} is at the edge of the domain ({limit}), and the loss falls outward. "
                    "Learn in a Chart with no edge there, such as logit_chart(), or start anew."
                )
            if gain > _STALLED * tol:
                stall = (
                    f"the steps have died away, but a change of {named} still lowers the loss. "
                    "Raise the rate, or learn again from these parameters."
                )
        return stall


def _result(result: TrainResult) -> LearnResult:
    return LearnResult(
        parameters=result.net.parameters,
        loss=result.loss,
        converged=result.converged,
        reason=result.reason,
        state=result.state,
    )


def learn(
    model: Model,
    theta: Any,
    data: Any,
    *,
    optimizer: Optimizer | None = None,
    batch_size: int | None = None,
    epochs: int | None = None,
    tol: float = 1e-9,
    shuffle: bool | None = None,
    rng: Any = None,
    state: Any = None,
    progress: bool | None = None,
) -> LearnResult:
    """Minimise the mean of −log p(x; θ) with an optimizer of `ngd_xp.optim`.

    `NaturalGradient` steps by the model's exact G. `AdaptiveNaturalGradient` estimates G from the
    examples' scores, or for a perceptron from its Jacobians. The default finds a local maximum of
    the likelihood, and refuses any step out of the domain. A run that sticks at the edge has not
    `converged`, and the `reason` names the parameter.

    Parameters
    ----------
    model : Model
    theta : array, (..., dim)
        The start. Leading axes are independent runs.
    data : array, (N, *event_shape) or (..., N, *event_shape)
    tol : float
        A run stops once its loss has changed by less than `tol` nats over ten epochs.
    optimizer, batch_size, epochs, shuffle, rng, state, progress
        As for `ngd_xp.train`. Online learning is ``batch_size=1, epochs=1``; `state` carries it on
        to new data.

    Returns
    -------
    LearnResult

    Raises
    ------
    DivergenceError
        If a step leaves the domain or the loss stops being finite. Its `.step` is that update, its
        `.parameters` are those before it, and its `.result` is the run to its last whole epoch.

    Examples
    --------
    >>> from ngd_xp.singular import GaussianMixture
    >>> mixture = GaussianMixture(2)
    >>> data = mixture.sample([0.3, -2.0, 2.0], 5_000, rng=0)
    >>> learn(mixture, [0.5, -1.0, 1.0], data).parameters.round(1)
    array([ 0.3, -2. ,  2. ])
    """
    at = Place.checked(family_of(model), theta)
    examples = _Likelihood(at.examples(data)[0])
    if not (examples.rows and len(at.flat)):
        raise ValueError("theta and data must not be empty. Pass a start, and some examples.")
    start = _Point(at.family, theta := at.flat.copy(), at.layout, theta)
    plan = Plan.checked(
        start,
        examples.rows,
        optimizer=optimizer,
        batch_size=batch_size,
        epochs=epochs,
        tol=tol,
        shuffle=shuffle,
        rng=rng,
        state=state,
        progress=progress,
    )
    with np.errstate(all="ignore"):
        loss = examples.evaluate(start, slopes=plan.needs.whole_table).loss
    export("The loss at the start", loss, axes=0)
    result: LearnResult = on_table(start, examples, plan, _result, examples)
    return result
