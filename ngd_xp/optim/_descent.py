"""Ordinary gradient descent."""

from dataclasses import dataclass
from typing import Any

from .._backend import on_device
from ._objective import Function, Model, as_objective, moved
from ._schedules import Rate, check_rate, rates


@dataclass(frozen=True)
class GradientDescent:
    """Ordinary gradient descent on the raw inputs, equation (21): θ ← θ − rate·∇loss.

    Parameters
    ----------
    rate : float or callable
        A constant, or a schedule: a function of the update's number t, which counts from 1.

    Examples
    --------
    >>> import ngd_xp as ngd
    >>> descent = ngd.optim.GradientDescent(rate=0.5)
    >>> ngd.train(ngd.Perceptron([[0.0]]), [[1.0]], [0.5], optimizer=descent, epochs=1).net.W
    array([[0.25]])
    """

    rate: Rate

    def __post_init__(self) -> None:
        object.__setattr__(self, "rate", check_rate("rate", self.rate))

    def init(self, net: Model) -> Any:
        """None. Later states count the updates."""

    @on_device
    def update(self, net: Model, state: Any, objective: Function) -> tuple[Model, Any]:
        """One step."""
        made = state if isinstance(state, int) else 0  # a subclass may pass a state of its own
        gradient = as_objective(objective).evaluate(net).gradient
        return moved(net, gradient, float(rates("rate", self.rate, made, 1)[0])), made + 1
