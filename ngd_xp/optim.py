"""Optimizers for `ngd_xp.train`.

An optimizer is an immutable pair of functions with explicit state::

    state = optimizer.init(net)
    net, state = optimizer.update(net, state, objective)

``objective(net)`` returns the mean loss, (...), and its gradient, (..., d). The one that `train`
passes remembers its last answer, so asking again for the same network costs no pass over the data.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

from ._backend import Array, on_device
from ._checks import Pending, as_number
from ._fisher._method import Method
from ._fisher._solver import Solver
from ._fisher._structure import Structure
from ._network import Perceptron
from ._tables import TRAINED_RANGE

__all__ = ["DampedNaturalGradient", "GradientDescent", "Optimizer"]

Objective = Callable[[Perceptron], tuple[Array, Array]]

_LEAST_DAMPING, _MOST_DAMPING = 1e-12, 1e30
_METHOD = Method(tol=1e-6, max_steps=200)  # the loss judges each step, so it need not be exact


@runtime_checkable
class Optimizer(Protocol):
    """What `train` needs of an optimizer."""

    def init(self, net: Perceptron) -> Any:
        """The state before the first update."""

    def update(self, net: Perceptron, state: Any, objective: Objective) -> tuple[Perceptron, Any]:
        """The network and the state after one update."""


@dataclass(frozen=True)
class GradientDescent:
    """Ordinary gradient descent at a constant rate, on the raw inputs: θ ← θ − rate·∇loss.

    Examples
    --------
    >>> import ngd_xp as ngd
    >>> descent = ngd.optim.GradientDescent(rate=0.5)
    >>> ngd.train(ngd.Perceptron([[0.0]]), [[1.0]], [0.5], optimizer=descent, epochs=1).net.W
    array([[0.25]])
    """

    rate: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "rate", as_number("rate", self.rate))

    def init(self, net: Perceptron) -> None:
        """There is no state."""

    @on_device
    def update(self, net: Perceptron, state: None, objective: Objective) -> tuple[Perceptron, None]:
        """One step."""
        return net._with_flat(net.parameters - self.rate * objective(net)[1]), None


def _within_range(net: Perceptron) -> Array:
    """Whether each network's Fisher matrix can be computed, (B,)."""
    backend, (W, _, b, _) = net._backend, net._parts
    return backend.xp.all(backend.vecdot(W, W) + b * b < TRAINED_RANGE**2, axis=-1)


class _Damped(NamedTuple):
    damping: Array  # (B,)
    growth: Array  # (B,) what the next refusal multiplies the damping by
    net: Perceptron | None = None  # the network that the rest belongs to
    loss: Array = None
    gradient: Array = None
    structure: Structure | None = None


@dataclass(frozen=True)
class DampedNaturalGradient:
    """Full-batch natural gradient with Levenberg-Marquardt damping; the default of `train`.

    Each update tries θ − δ, where (G + λI)δ = ∇loss, and keeps it if the loss falls. Let q be the
    actual decrease over the predicted one, ½δᵀ(∇loss + λδ). λ follows Nielsen's rule: a kept step
    multiplies it by max(⅓, 1 − (2q − 1)³), and refusals in a row by 2, 4, 8 and so on. Each
    network of a batch has its own λ. An update costs one pass over the data and one solve.
    G assumes white inputs, so `train` whitens them for this optimizer.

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

    def __post_init__(self) -> None:
        object.__setattr__(self, "damping", as_number("damping", self.damping))

    @on_device
    def init(self, net: Perceptron) -> Any:
        """The first damping, for each network."""
        zeros = net._backend.zeros((net._layout.count,))
        return _Damped(zeros + self.damping, zeros + 2)

    @on_device
    def update(self, net: Perceptron, state: Any, objective: Objective) -> tuple[Perceptron, Any]:
        """Try one step."""
        backend, xp, layout = net._backend, net._backend.xp, net._layout

        def evaluate(at: Perceptron) -> tuple[Array, Array]:
            loss, gradient = objective(at)
            return xp.reshape(loss, (-1,)), xp.reshape(gradient, (layout.count, layout.d))

        if state.net is not net:
            state = _Damped(state.damping, state.growth, net, *evaluate(net))
        damping, growth, _, loss, gradient, structure = state
        structure = structure or Structure.of(net, backend.zeros((layout.p,)) + 1, Pending(backend))

        solver = Solver(structure, damping, _METHOD, vectors=1, pending=None)
        step = backend.cast(solver.solve(gradient[:, None, :])[:, 0, :])
        theta = layout.join(backend, net._parts)
        trial_theta = theta - backend.cast(step, theta.dtype)
        trial = net._with_flat(trial_theta)
        trial_loss, trial_gradient = evaluate(trial)

        decrease = backend.cast(loss) - backend.cast(trial_loss)
        predicted = backend.vecdot(step, backend.cast(gradient) + damping[:, None] * step) / 2
        kept = (decrease > 0) & _within_range(trial)
        quality = backend.at_least(decrease, 0.0) / backend.at_least(predicted, 1e-300)
        shrink = backend.at_least(1 - (2 * backend.at_most(quality, 1.0) - 1) ** 3, 1 / 3)
        damping = backend.at_least(damping * xp.where(kept, shrink, growth), _LEAST_DAMPING)
        damping = backend.at_most(damping, _MOST_DAMPING)
        growth = xp.where(kept, xp.full_like(growth, 2), backend.at_most(2 * growth, _MOST_DAMPING))

        if backend.read(xp.any(kept)):
            net, structure = net._with_flat(xp.where(kept[:, None], trial_theta, theta)), None
            loss = xp.where(kept, trial_loss, loss)
            gradient = xp.where(kept[:, None], trial_gradient, gradient)
        return net, _Damped(damping, growth, net, loss, gradient, structure)
