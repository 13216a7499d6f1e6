"""The default optimizer: full-batch natural gradient that adapts its damping."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple

from .._backend import Array, on_device, rules, sharded
from .._checks import as_number
from .._network import Evaluation
from ._metric import within_range
from ._newton import Newton, Step, refitted
from ._objective import Function, Model, Objective, Table, as_objective, flat

_MATRICES = ("fisher", "gauss-newton", "auto")
_LEAST_DAMPING, _MOST_DAMPING = 1e-12, 1e30
# "auto" gives up on G after this many steps that gave under half the decrease it predicted.
_DOUBTS = 2
_FIRST_DECAY, _LEAST_DECAY, _MOST_DECAY = 0.1, 1e-12, 1e6
# MacKay's rule takes the fitted hidden units as given, and so overfits small tables. Of the factors
# 1, 2, 3 and 5, the last did best on those tried. The limit on α/σ² keeps a weak signal alive.
_CAUTION, _MOST_PRECISION = 5.0, 20.0
_DECAY_RISE, _DECAY_FALL = 1.5, 4.0  # the most that the evidence rule moves it in a step
_RISES = 25  # after so many it only falls, or the fit and α could circle each other for ever


class DampedState(NamedTuple):
    """The first five are (B,). The rest follow from the network."""

    damping: Array
    growth: Array  # what the next refusal multiplies the damping by
    decay: Array  # α, by the evidence rule
    doubts: Array  # steps that were badly predicted
    rises: Array  # steps that raised α
    net: Model = None
    answer: Any = None
    newton: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return DampedState, self[:5]


@dataclass(frozen=True)
class DampedNaturalGradient:
    """Full-batch natural gradient with Levenberg-Marquardt damping; the default of `train`.

    Each update tries θ − δ, where (G + λI)δ = ∇loss, and keeps it if the loss falls. Let q be the
    actual decrease over the predicted one, ½δᵀ(∇loss + λδ). λ follows Nielsen's rule: a kept step
    multiplies it by max(⅓, 1 − (2q − 1)³), and refusals in a row by 2, 4, 8 and so on. Each
    network of a batch has its own λ. By default an update costs one pass over the data and one
    solve. G assumes white inputs, so `train` whitens them for this optimizer. For a loss on logits,
    G is scaled by the loss's mean curvature on the data.

    Parameters
    ----------
    damping : float
        The first λ, on whitened inputs.
    matrix : {"fisher", "gauss-newton", "auto"}
        "fisher" is the sample-free G. "gauss-newton" is the data's own mean of JᵀSJ, which suits
        any inputs. It is formed, in O(Npd²), where that is cheap. Otherwise up to 40 steps of
        conjugate gradients apply it, with G as the preconditioner. "auto" starts with G, and
        changes for good once q has twice been under ½. With squared error, both also refit a and c
        by least squares before they judge a step.
    weight_decay : float or "evidence"
        α in the penalty α(‖W‖² + ‖a‖²)/2N, which is added to the loss that judges a step, but not
        to ``result.loss``. The weights are those on standardised columns and, for squared error,
        on targets of size 1. "evidence" re-estimates α after each step by MacKay's rule, times 5.

    Examples
    --------
    >>> import ngd_xp as ngd
    >>> cautious = ngd.optim.DampedNaturalGradient(damping=10.0)
    >>> ngd.train(ngd.Perceptron([[0.0]]), [[1.0]], [0.5], optimizer=cautious).net([1.0]).round(9)
    np.float64(0.5)
    """

    damping: float = 0.1
    _: KW_ONLY
    matrix: str = "fisher"
    weight_decay: float | str = 0.0

    # Its steps are judged by the loss on all the rows, and it is given them whitened.
    _whole_table: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not isinstance(self.matrix, str) or self.matrix not in _MATRICES:
            raise ValueError(f"matrix must be one of {_MATRICES}; got {self.matrix!r}.")
        decay = self.weight_decay
        if isinstance(decay, str) and decay != "evidence":
            raise ValueError(f'weight_decay must be a number or "evidence"; got {decay!r}.')
        vars(self).update(
            damping=as_number("damping", self.damping),
            weight_decay=decay
            if decay == "evidence"
            else as_number("weight_decay", decay, zero=True),
        )

    @on_device
    def init(self, net: Model) -> Any:
        """The first damping, for each network."""
        zeros = net._backend.zeros((net._layout.count,))
        return DampedState(zeros + self.damping, zeros + 2, zeros + _FIRST_DECAY, zeros, zeros)

    def _decay(self, state: DampedState) -> Array:
        """α, (B,)."""
        evidence = isinstance(self.weight_decay, str)
        return state.decay if evidence else 0 * state.decay + self.weight_decay

    def _ridge(self, objective: Objective, state: DampedState) -> Array:
        """The penalty's curvature in each parameter, (B, d), or None if there is no penalty."""
        if self.matrix == "fisher" and not self.weight_decay:
            return None
        if not isinstance(objective, Table) or objective.penalty is None:
            raise TypeError("matrix= and weight_decay= need ngd.train, with a Perceptron.")
        looks = self.matrix != "fisher" or self.weight_decay == "evidence"
        if looks and sharded(objective.data.x, objective.data.z):
            raise TypeError(
                'With Dask arrays, matrix must be "fisher" and weight_decay a number. Compute x '
                "and z to use the other settings."
            )
        if not self.weight_decay:
            return None
        return objective.penalty * (self._decay(state) / objective.data.mass)[:, None]

    def _step(self, state: DampedState, objective: Any, gradient: Array, ridge: Array) -> Step:
        backend, layout, count = (
            state.net._backend,
            state.net._layout,
            self.weight_decay == "evidence",
        )
        newton: Newton = state.newton
        asked = (gradient, state.damping, ridge)
        if self.matrix != "auto":
            return (newton.by_fisher if self.matrix == "fisher" else newton.by_data)(*asked, count)
        trusted = state.doubts < _DOUBTS
        always, never = backend.all_true([trusted, ~trusted])
        if never:
            return newton.by_data(*asked, count)
        # G lasts only where rows far outnumber parameters. There α matters little, so γ is a guess.
        live = backend.xp.sum(backend.cast(objective.penalty > 0), axis=-1)
        guess = backend.xp.minimum(0 * live + objective.data.mass * layout.p, live) / 2
        step = Step(newton.by_fisher(*asked, False).change, guess if count else None)
        if always:
            return step
        steps = zip(step, newton.by_data(*asked, count), strict=True)
        return Step(*(_choose(backend.xp, trusted, *each) for each in steps))

    @on_device
    def update(self, net: Model, state: Any, objective: Function) -> tuple[Model, Any]:
        """Try one step."""
        backend, xp, objective = net._backend, net._backend.xp, as_objective(objective)
        if state.net is not net:
            state = state._replace(net=net, answer=objective.evaluate(net), newton=None)
        state = state._replace(newton=state.newton or Newton(net, objective, state.answer))
        damping, growth, decay, doubts, rises, _, answer, newton = state
        theta, ridge, gradient = flat(net), self._ridge(objective, state), answer.gradient
        if ridge is not None or self.matrix != "fisher":
            gradient = backend.cast(gradient) + (
                0 if ridge is None else ridge * backend.cast(theta)
            )
        step, determined = self._step(state, objective, gradient, ridge)
        trial_theta = theta - backend.cast(step, theta.dtype)
        trial = net._with_flat(trial_theta)
        if (
            self.matrix != "fisher"
            and objective.loss == rules.SQUARED
            and "a" in net._layout.trained
        ):
            assert isinstance(objective, Table)
            trial = refitted(trial, objective, damping, ridge)
            trial_theta = flat(trial)
        tried = objective.evaluate(trial)

        decrease = backend.cast(answer.loss) - backend.cast(tried.loss)
        if ridge is not None:
            old, new = backend.cast(theta), backend.cast(trial_theta)
            decrease += backend.vecdot(ridge * (old - new), old + new) / 2
        predicted = backend.vecdot(step, backend.cast(gradient) + damping[:, None] * step) / 2
        kept = (decrease > 0) & within_range(trial)
        quality = backend.at_least(decrease, 0.0) / backend.at_least(predicted, 1e-300)
        shrink = backend.at_least(1 - (2 * backend.at_most(quality, 1.0) - 1) ** 3, 1 / 3)
        damping = backend.at_least(damping * xp.where(kept, shrink, growth), _LEAST_DAMPING)
        damping = backend.at_most(damping, _MOST_DAMPING)
        growth = xp.where(kept, xp.full_like(growth, 2), backend.at_most(2 * growth, _MOST_DAMPING))
        doubts = doubts + backend.cast(~(quality > 0.5))

        if backend.read(xp.any(kept)):
            net, newton = net._with_flat(_choose(xp, kept, trial_theta, theta)), None
            answer = Evaluation(
                *(_choose(xp, kept, *each) for each in zip(tried, answer, strict=True))
            )
            if determined is not None:
                assert isinstance(objective, Table)
                wanted = _by_evidence(net, objective, answer, determined, decay)
                moves = kept & ((wanted < decay) | (rises < _RISES))
                rises = rises + backend.cast(moves & (wanted > decay))
                decay = xp.where(moves, wanted, decay)
        objective.remember(net, answer)
        return net, DampedState(damping, growth, decay, doubts, rises, net, answer, newton)


def _choose(xp: Any, which: Array, first: Array, second: Array) -> Array:
    if first is None:
        return None
    return xp.where(which[:, None] if first.ndim > 1 else which, first, second)


def _by_evidence(
    net: Model, table: Table, answer: Evaluation, determined: Array, decay: Array
) -> Array:
    """α = σ²γ/‖w‖², where the data determine γ weights and leave the rest to estimate σ² by."""
    backend, xp, theta = net._backend, net._backend.xp, net._backend.cast(flat(net))
    sizes, mass = net._layout.sizes, table.data.mass
    biases = sum(sizes[part] for part in "bc" if part in net._layout.trained)
    # The biases are free, but those of idle units are not determined.
    weights = xp.maximum(determined - biases, determined / 2)
    energy = backend.at_least(backend.vecdot(table.penalty * theta, theta), 1e-300)
    wanted = backend.at_most(_CAUTION * weights / energy, _MOST_PRECISION)
    if table.loss == rules.SQUARED:
        spare = backend.at_least(mass * net._layout.p - determined, 1e-3)
        wanted = wanted * 2 * mass * backend.cast(answer.loss) / spare
    wanted = xp.minimum(xp.maximum(wanted, decay / _DECAY_FALL), decay * _DECAY_RISE)
    return backend.at_most(backend.at_least(wanted, _LEAST_DECAY), _MOST_DECAY)
