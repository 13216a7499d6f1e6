"""Let the optimizers and the training loop of networks learn any model."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .._backend import Array
from .._errors import DivergenceError
from .._network import Evaluation
from .._train import TrainResult
from .._train._result import State
from .._train._run import _WINDOW, _WORSE_ONLINE, Plan, Run, _reason, per_network
from .._train._train import make_plan, wants_whole_table
from ..optim import Optimizer
from ..optim._objective import Examples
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

    def _information(self, noise_std: float) -> tuple[Array, Array]:
        metric = self.with_flat(self.inside).information().metric()
        return metric.matrices, metric.terms


class _Likelihood(Examples):
    """The mean of −log p. It is infinite outside the domain, so a trial step there is refused."""

    dtype = np.dtype(np.float64)

    def __init__(self, data: Array) -> None:
        self._data, self.rows = data, data.shape[1]
        self._chosen: Array = None
        self.faults: dict[int, str] = {}  # of the last evaluation; minibatches share it

    def take(self, rows: Array) -> "_Likelihood":
        some = copy.copy(self)
        some._chosen, some.rows, some._net = rows, rows.shape[1], None
        return some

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

    def _evaluate(self, net: _Point, slopes: bool) -> Evaluation:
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
        self.faults.clear()
        self.faults.update(faults)
        return answer

    def scores(self, net: _Point) -> Array:
        theta = net.inside
        data, at = self._view(net.family, theta)
        if (rows := net.family.excitation(theta, data)) is None:
            rows = net.family.score(theta, data)
        rows = picked(rows, at) / self.rows**0.5
        rows = rows.reshape(len(theta), -1, theta.shape[1])
        return np.linalg.qr(rows, mode="r") if rows.shape[1] > rows.shape[2] else rows

    def obstacle(self, net: _Point, run: int, tol: float) -> str | None:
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


class _Run(Run):
    """−log p has no natural zero and may be negative, so its changes count in nats."""

    def __init__(self, net: _Point, plan: Plan, state: State | None, examples: _Likelihood) -> None:
        super().__init__(net, plan, state)
        self._examples = examples
        self._stuck: dict[int, str] = {}

    def _judge(self) -> None:
        recent, learner, tol = self._recent(len(self._losses)), self._learner, self._plan.tol
        if len(recent) > _WINDOW and tol > 0:
            still = np.ptp(recent, axis=0) <= tol
            for run in np.flatnonzero(still & ~learner.done).tolist():
                if obstacle := self._examples.obstacle(learner.net, run, tol):
                    self._stuck[run] = obstacle
            learner.done = still

    def _result(self, interruption: str | None) -> TrainResult:
        result, plan, layout = super()._result(interruption), self._plan, self._learner.net.layout
        assert result.state is not None
        rise = _RISE_ONLINE if self._worse == _WORSE_ONLINE else _RISE
        worse = result.loss[-1].reshape(-1) > result.state.first + rise
        converged = self._learner.done & ~worse
        converged[list(self._stuck)] = False
        reason = _reason(int(converged.sum()), int(worse.sum()), len(worse), plan.tol, plan.epochs)
        if interruption:
            reason = result.reason
        elif self._stuck and not worse.any():
            run, count = min(self._stuck), f" in {len(self._stuck)} of {len(worse)} runs, first"
            reason = f"Stuck{count if layout.batch else ''}{layout.locate(run)}: {self._stuck[run]}"
        return replace(result, converged=per_network(result.net, converged), reason=reason)


def _result(result: TrainResult) -> LearnResult:
    return LearnResult(
        parameters=result.net.parameters,
        loss=result.loss,
        converged=result.converged,
        reason=_reworded(result.reason).replace("of its value ", ""),
        state=result.state,
    )


def _reworded(text: str) -> str:
    kept = text.partition("The error's .net")[0].replace("networks", "runs")
    return kept + "The error's .parameters are the last valid ones." * ("error's .net" in text)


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
    plan, resumed = make_plan(
        start, optimizer, batch_size, epochs, tol, shuffle, rng, state, progress, streamed=False
    )
    whole = wants_whole_table(plan, examples.rows)
    with np.errstate(all="ignore"):
        export("The loss at the start", examples.evaluate(start, slopes=whole).loss, axes=0)
    run = _Run(start, plan, resumed, examples)
    try:
        return _result(run.finish(lambda: run.on_table(examples)))
    except (Exception, KeyboardInterrupt) as error:
        if "result" in vars(error):
            vars(error)["result"] = _result(vars(error)["result"])
        if isinstance(error, DivergenceError):
            message = str(error)
            for index, fault in list(examples.faults.items())[:1]:
                message = (
                    f"Step {error.step}{start.layout.locate(index)} left the model's domain: "
                    f"{fault} Lower the rate, or set cap=. The error's .net"
                )
            error.args, error.net = (_reworded(message),), error.net.parameters
            vars(error)["parameters"] = error.net
        raise
