"""The paper's online natural gradient."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from .._backend import Array, on_device
from .._checks import as_count, as_number
from .._errors import DivergenceError, SingularFisherError, SingularStepError
from .._models import Metric, within_range
from .._network import resting_curvature
from ._objective import Function, Model, as_objective, flat, moved
from ._schedules import Rate, check_rate, inverse_time, rates

_PAPER = inverse_time(1.0)
_ADVICE = "Lower the rate, or set cap= or damping=. The error's .net is the last network."


class NaturalState(NamedTuple):
    made: int = 0
    anchor: Array = None  # (B, d): the parameters at the last refresh
    # Both follow from the anchor: the inverse, and the damping and loss that it was made for.
    inverse: Callable[[Array], Array] | None = None
    key: tuple[float, int] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return NaturalState, (self.made, self.anchor)


@dataclass(frozen=True)
class NaturalGradient:
    """Online natural gradient, equation (22): θ ← θ − rate·(G + λI)⁻¹∇loss.

    G is the exact Fisher matrix for x ~ N(0, I). The inputs are taken as they are, so whiten any
    others with `ngd_xp.preprocessing`. For a loss on logits, G takes the loss's curvature at zero
    logits. The defaults are the paper's rule, which has no guard: its first steps are long, and
    far from the solution it needs a `cap`, or a schedule that starts lower.

    Parameters
    ----------
    rate : float or callable
        A constant, or a schedule: a function of the update's number t. The default is 1/t.
    damping : float
        λ. Without it, a singular G raises `SingularFisherError`.
    cap : float, optional
        A longer step is shortened to this Euclidean length.
    refresh : int
        G is computed at the first update, and then once in so many. A refresh costs what
        ``fisher(net).inverse()`` does, and a step O(nm² + m⁴).

    Examples
    --------
    >>> import ngd_xp as ngd
    >>> teacher = ngd.Perceptron([[1.0], [-1.0]])
    >>> x, z = ngd.dynamics.draw(teacher, 10_000, noise_std=0.1, rng=0)
    >>> start, natural = ngd.Perceptron([[0.0], [0.0]]), ngd.optim.NaturalGradient(cap=0.5)
    >>> ngd.train(start, x, z, optimizer=natural, batch_size=1, epochs=1, rng=0).net.W.round(1)
    array([[ 1.],
           [-1.]])
    """

    rate: Rate = _PAPER
    _: KW_ONLY
    damping: float = 0.0
    cap: float | None = None
    refresh: int = 1

    def __post_init__(self) -> None:
        vars(self).update(
            rate=check_rate("rate", self.rate),
            damping=as_number("damping", self.damping, zero=True),
            cap=None if self.cap is None else as_number("cap", self.cap),
            refresh=as_count("refresh", self.refresh, least=1),
        )

    def init(self, net: Model) -> Any:
        """The state before the first refresh."""
        return NaturalState()

    @on_device
    def update(self, net: Model, state: Any, objective: Function) -> tuple[Model, Any]:
        """One step."""
        objective, backend = as_objective(objective), net.backend
        made, anchor, inverse, key = state
        gradient, due = objective.evaluate(net).gradient, made % self.refresh == 0
        anchor = flat(net) if due else anchor
        if due or key != (self.damping, objective.loss):
            inverse = self._inverse(net, net.with_flat(anchor), objective.loss, made)
        direction = inverse(backend.cast(gradient)[:, None, :])[:, 0, :]
        net = moved(net, direction, float(rates("rate", self.rate, made, 1)[0]), self.cap)
        return net, NaturalState(made + 1, anchor, inverse, (self.damping, objective.loss))

    def _inverse(self, net: Model, at: Model, loss: int, made: int) -> Callable[[Array], Array]:
        backend, layout = net.backend, net.layout
        if made and not backend.all_true([sound := within_range(at)])[0]:
            where = layout.locate(int(backend.read(sound).argmin()))
            message = f"Training diverged at step {made}{where}: a unit's weights are huge. "
            raise DivergenceError(message + _ADVICE, made, net)
        try:
            metric = Metric(at, loss, resting_curvature(loss, layout.p))
            return metric.inverse(backend.zeros((layout.count,)) + self.damping, self.refresh)
        except SingularFisherError as error:
            cause = str(error).replace("to solve or inverse", "to NaturalGradient")
            if not made:
                raise SingularFisherError(cause) from None
            message = f"Training diverged, or met a singularity, at step {made}. {cause} "
            raise SingularStepError(message + _ADVICE, made, net) from None
        except ValueError as error:
            if not made or type(error) is not ValueError:
                raise
            message = f"Training diverged at step {made}. {error} "
            raise DivergenceError(message + _ADVICE, made, net) from None
