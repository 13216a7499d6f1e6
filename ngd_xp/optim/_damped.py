"""The default optimizer: full-batch natural gradient that adapts its damping."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from .._backend import Array, on_device
from .._checks import as_number
from .._network import Evaluation
from ._metric import Metric, within_range
from ._objective import Function, Model, as_objective, flat

_LEAST_DAMPING, _MOST_DAMPING = 1e-12, 1e30
_LEAST_CURVATURE = 1e-30


class DampedState(NamedTuple):
    damping: Array  # (B,)
    growth: Array  # (B,) what the next refusal multiplies the damping by
    net: Model = None  # the network that the rest belongs to
    answer: Evaluation | None = None
    metric: Metric | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return DampedState, (self.damping, self.growth)


@dataclass(frozen=True)
class DampedNaturalGradient:
    """Full-batch natural gradient with Levenberg-Marquardt damping; the default of `train`.

    Each update tries θ − δ, where (G + λI)δ = ∇loss, and keeps it if the loss falls. Let q be the
    actual decrease over the predicted one, ½δᵀ(∇loss + λδ). λ follows Nielsen's rule: a kept step
    multiplies it by max(⅓, 1 − (2q − 1)³), and refusals in a row by 2, 4, 8 and so on. Each
    network of a batch has its own λ. An update costs one pass over the data and one solve.
    G assumes white inputs, so `train` whitens them for this optimizer. For a loss on logits, G is
    scaled by the loss's mean curvature on the data.

    Parameters
    ----------
    damping : float
        The first λ, on whitened inputs.

    Examples
    --------
    >>> import ngd_xp as ngd
    >>> cautious = ngd.optim.DampedNaturalGradient(damping=10.0)
    >>> ngd.train(ngd.Perceptron([[0.0]]), [[1.0]], [0.5], optimizer=cautious).net([1.0]).round(9)
    np.float64(0.5)
    """

    damping: float = 0.1

    # Its steps are judged by the loss on all the rows, and it is given them whitened.
    _whole_table: ClassVar[bool] = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "damping", as_number("damping", self.damping))

    @on_device
    def init(self, net: Model) -> Any:
        """The first damping, for each network."""
        zeros = net._backend.zeros((net._layout.count,))
        return DampedState(zeros + self.damping, zeros + 2)

    @on_device
    def update(self, net: Model, state: Any, objective: Function) -> tuple[Model, Any]:
        """Try one step."""
        backend, xp, objective = net._backend, net._backend.xp, as_objective(objective)
        if state.net is not net:
            state = DampedState(state.damping, state.growth, net, objective.evaluate(net))
        damping, growth, _, answer, metric = state
        metric, gradient = metric or Metric(net, objective.loss), answer.gradient
        if answer.curvature is None:
            step = metric.trial_step(damping, gradient)
        else:
            curvature = backend.at_least(backend.cast(answer.curvature), _LEAST_CURVATURE)
            step = metric.trial_step(damping / curvature, gradient) / curvature[:, None]
        theta = flat(net)
        trial_theta = theta - backend.cast(step, theta.dtype)
        trial = net._with_flat(trial_theta)
        tried = objective.evaluate(trial)

        decrease = backend.cast(answer.loss) - backend.cast(tried.loss)
        predicted = backend.vecdot(step, backend.cast(gradient) + damping[:, None] * step) / 2
        kept = (decrease > 0) & within_range(trial)
        quality = backend.at_least(decrease, 0.0) / backend.at_least(predicted, 1e-300)
        shrink = backend.at_least(1 - (2 * backend.at_most(quality, 1.0) - 1) ** 3, 1 / 3)
        damping = backend.at_least(damping * xp.where(kept, shrink, growth), _LEAST_DAMPING)
        damping = backend.at_most(damping, _MOST_DAMPING)
        growth = xp.where(kept, xp.full_like(growth, 2), backend.at_most(2 * growth, _MOST_DAMPING))

        def choose(new: Array, old: Array) -> Array:
            return (
                new if new is None else xp.where(kept[:, None] if new.ndim > 1 else kept, new, old)
            )

        if backend.read(xp.any(kept)):
            net, metric = net._with_flat(choose(trial_theta, theta)), None
            answer = Evaluation(*map(choose, tried, answer))
        objective.remember(net, answer)
        return net, DampedState(damping, growth, net, answer, metric)
