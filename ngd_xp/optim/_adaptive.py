"""The slides' adaptive natural gradient, which keeps a running inverse of the Fisher matrix."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._backend import Array, Backend, on_device
from .._checks import as_number, check_size
from .._errors import DivergenceError
from .._linalg import Factor
from ._objective import Examples, Function, Model, flat, moved
from ._schedules import Rate, check_rate, inverse_time, rates

_FORGETTING = inverse_time(1.0, offset=100.0, floor=1e-3)


class AdaptiveState(NamedTuple):
    made: int
    inverse: Array  # M, (B, d, d) in float64, exactly symmetric
    cursor: int  # the next coordinate to be damped


@dataclass(frozen=True)
class AdaptiveNaturalGradient:
    """Natural gradient by a running estimate of the Fisher matrix, for inputs of any distribution.

    From Ĝ = I, each update sets Ĝ ← (1 − ε)Ĝ + ε(JᵀSJ + λI), and then θ ← θ − rate·Ĝ⁻¹∇loss. J is
    the Jacobian of the outputs, and S the curvature of the loss in them. Only M = Ĝ⁻¹ is kept, by
    Woodbury's identity, so an example costs O(pd²). To keep that cost, λI enters one coordinate an
    example, in rotation and with d times the weight.

    Parameters
    ----------
    rate : float or callable
        A constant, or a schedule: a function of the update's number t.
    epsilon : float or callable
        ε, below 1. Ĝ remembers about 1/ε updates. The default is max(1/(t + 100), 0.001).
    damping : float
        λ. Without it, M grows without bound in each direction that the examples do not excite.
    cap : float, optional
        A longer step is shortened to this Euclidean length.
    first_order : bool
        Use the slides' M ← (1 + ε)M − εMJᵀSJM instead. That stops being positive definite once
        ε·JMJᵀ reaches 1 + ε, which raises `DivergenceError`.

    Examples
    --------
    >>> import ngd_xp as ngd
    >>> x, z = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    >>> adaptive = ngd.optim.AdaptiveNaturalGradient(0.02, epsilon=0.01, damping=1e-3)
    >>> start = ngd.Perceptron.random(2, 4, rng=0)
    >>> result = ngd.train(start, x, z, optimizer=adaptive, loss="logistic", batch_size=1, rng=0)
    >>> result.net(x) > 0
    array([False,  True,  True, False])
    """

    rate: Rate
    _: KW_ONLY
    epsilon: Rate = _FORGETTING
    damping: float = 1e-6
    cap: float | None = None
    first_order: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.first_order, bool | np.bool_):
            raise TypeError(f"first_order must be True or False, got {self.first_order!r}.")
        vars(self).update(
            rate=check_rate("rate", self.rate),
            epsilon=check_rate("epsilon", self.epsilon),
            damping=as_number("damping", self.damping, zero=True),
            cap=None if self.cap is None else as_number("cap", self.cap),
            first_order=bool(self.first_order),
        )
        if not callable(self.epsilon):
            self._epsilons(0, 1)

    def _epsilons(self, made: int, count: int) -> NDArray[np.float64]:
        values = rates("epsilon", self.epsilon, made, count)
        if values.max() >= 1:
            raise ValueError(
                f"epsilon must be below 1, but is {values.max():g} at step "
                f"{made + 1 + values.argmax()}. For 1/(t + 1), use inverse_time(offset=1)."
            )
        return values

    def _damped(self, rows: int, d: int) -> int:
        """How many coordinates an update on so many examples damps."""
        return min(rows, d) if self.damping else 0

    @on_device
    def init(self, net: Model) -> Any:
        """M = I, for each network."""
        backend, (count, d) = net.backend, flat(net).shape
        check_size("The running inverse", (count, d, d), "Use NaturalGradient, which forms none.")
        return AdaptiveState(0, backend.zeros((count, 1, 1)) + backend.eye(d), 0)

    @on_device
    def update(self, net: Model, state: Any, objective: Function) -> tuple[Model, Any]:
        """Update M, and then step."""
        if not isinstance(objective, Examples):
            raise TypeError(
                "AdaptiveNaturalGradient needs each example's Jacobian, which only the objective "
                "of ngd.train gives. For a loop of your own, call train with state=."
            )
        backend, xp, (made, M, cursor) = net.backend, net.backend.xp, state
        count, d = M.shape[:2]
        R, damped = objective.scores(net), self._damped(objective.rows, d)
        if damped:
            chosen = (cursor + np.arange(damped))[:, None] % d == np.arange(d)
            ridge = backend.put(chosen) * (self.damping * d / damped) ** 0.5
            R = xp.concat([R, xp.broadcast_to(ridge, (count, damped, d))], axis=1)
        M, sound = self._absorb(backend, M, R, float(self._epsilons(made, 1)[0]))
        if not backend.all_true([sound])[0]:
            where = net.layout.locate(int(backend.read(sound).argmin()))
            remedy = "first_order=False" if self.first_order else "more damping=, or a lower rate"
            raise DivergenceError(
                f"Training diverged at step {made + 1}{where}: the running inverse is no longer "
                f"positive definite. Use {remedy}. The error's .net is the last network.",
                made + 1,
                net,
            )
        direction = (backend.cast(objective.evaluate(net).gradient)[:, None, :] @ M)[:, 0, :]
        net = moved(net, direction, float(rates("rate", self.rate, made, 1)[0]), self.cap)
        return net, AdaptiveState(made + 1, M, (cursor + damped) % d)

    def _absorb(self, backend: Backend, M: Array, R: Array, epsilon: float) -> tuple[Array, Array]:
        """M after Ĝ has taken in RᵀR, and whether it is still positive definite."""
        xp, U = backend.xp, R @ M
        gain = -epsilon / (1 + epsilon) if self.first_order else epsilon / (1 - epsilon)
        Q = gain * (U @ R.mT)
        lengths = xp.linalg.diagonal(Q) * (-1 if self.first_order else 1)
        zeros = backend.zeros((M.shape[0],))
        factor = Factor.of(backend, Q, 0 * lengths, zeros + 1, 1)
        if not self.first_order:
            U = (factor.root.mT) @ U
        M = (M - abs(gain) * (U.mT @ U)) * (1 + epsilon if self.first_order else 1 / (1 - epsilon))
        # Any asymmetry would grow by 1/(1 − ε) a step.
        sound = factor.positive & xp.all((lengths >= 0) & xp.isfinite(lengths), axis=-1)
        return (M + M.mT) / 2, sound
