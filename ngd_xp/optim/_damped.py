"""The default optimizer: full-batch natural gradient that adapts its damping."""

import functools
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple

from .._backend import Array, Backend, on_device, sharded, spec
from .._checks import as_number
from .._models import within_range
from .._network import Evaluation
from .._objective import Function, Objective, Table, as_objective
from ._evidence import FIRST_DECAY, Search, guess_determined, reestimated
from ._newton import Newton, Step, refitted
from ._protocol import Needs
from ._schedules import PerRun, as_per_run, each_run

_MATRICES = ("fisher", "gauss-newton", "auto")
_LEAST_DAMPING, _MOST_DAMPING = 1e-12, 1e30
# "auto" gives up on G after this many steps that gave under half the decrease it predicted.
_DOUBTS = 2


class DampedState(NamedTuple):
    """The first five are (B,). The rest follow from the optimizer and the network."""

    damping: Array
    growth: Array  # what the next refusal multiplies the damping by
    decay: Array  # α, by the evidence rule
    doubts: Array  # steps that were badly predicted
    rises: Array  # steps that raised α
    needs: Needs = Needs(whole_table=True, white_inputs=True)
    known: tuple[Any, Evaluation] | None = None  # what a plain function cannot remember

    def __reduce__(self) -> tuple[Any, ...]:
        return DampedState, self[:5]


class _Trial(NamedTuple):
    net: Any
    answer: Evaluation
    kept: Array
    quality: Array  # q
    determined: Array  # γ, if the evidence rule needs it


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
    damping : float or array
        The first λ, on whitened inputs, or one for each network.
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

    damping: PerRun = 0.1
    _: KW_ONLY
    matrix: str = "fisher"
    weight_decay: float | str = 0.0

    _search: ClassVar[Search] = Search()

    def __post_init__(self) -> None:
        if not isinstance(self.matrix, str) or self.matrix not in _MATRICES:
            raise ValueError(f"matrix must be one of {_MATRICES}; got {self.matrix!r}.")
        decay = self.weight_decay
        if isinstance(decay, str) and decay != "evidence":
            raise ValueError(f'weight_decay must be a number or "evidence"; got {decay!r}.')
        vars(self).update(
            damping=as_per_run("damping", self.damping),
            weight_decay=decay
            if decay == "evidence"
            else as_number("weight_decay", decay, zero=True),
        )

    @property
    def needs(self) -> Needs:
        """All the rows, to judge its steps by, and whitened."""
        return Needs(
            whole_table=True, white_inputs=True, fisher=True, decays=bool(self.weight_decay)
        )

    @on_device
    def init(self, net: Any) -> Any:
        """The first damping, for each network."""
        damping = net.backend.put(each_run("damping", self.damping, net.layout))
        zeros = 0 * damping
        return DampedState(damping, zeros + 2, zeros + FIRST_DECAY, zeros, zeros, self.needs)

    def _ridge(self, objective: Objective, state: DampedState) -> Array:
        """The penalty's curvature in each parameter, (B, d), or None if there is no penalty."""
        if self.matrix == "fisher" and not self.weight_decay:
            return None
        if objective.data is None or objective.penalty is None:
            raise TypeError("matrix= and weight_decay= need ngd.train, with a Perceptron.")
        looks = self.matrix != "fisher" or self.weight_decay == "evidence"
        if looks and sharded(objective.data.x, objective.data.z):
            raise TypeError(
                'With Dask arrays, matrix must be "fisher" and weight_decay a number. Compute x '
                "and z to use the other settings."
            )
        if not self.weight_decay:
            return None
        return objective.penalty * (decay_of(self, state) / objective.data.mass)[:, None]

    def _by_data(
        self, newton: Newton, state: DampedState, gradient: Array, ridge: Array, count: bool
    ) -> Step:
        return newton.by_data(gradient, state.damping, ridge, count)

    def _step(self, newton: Newton, state: DampedState, gradient: Array, ridge: Array) -> Step:
        backend, count = newton.backend, self.weight_decay == "evidence"
        asked = (backend.cast(gradient), state.damping, ridge)
        if self.matrix == "fisher":
            return newton.by_fisher(gradient, state.damping, ridge, count)
        whole = (state, asked[0], 0 * asked[0] if ridge is None else ridge, count)
        trusted = (state.doubts < _DOUBTS) & (self.matrix == "auto")
        always, never = backend.all_true([trusted, ~trusted])
        if never:
            return self._by_data(newton, *whole)
        guess = guess_determined(newton.net, newton.objective) if count else None
        step = Step(newton.by_fisher(*asked, False).change, guess)
        if always:
            return step
        steps = zip(step, self._by_data(newton, *whole), strict=True)
        return Step(*(_choose(backend.xp, trusted, *each) for each in steps))

    def _trial(self, net: Any, answer: Evaluation, state: DampedState, objective: Any) -> _Trial:
        backend, theta, ridge = net.backend, net.flat, self._ridge(objective, state)
        old = backend.cast(theta)
        gradient = answer.gradient if ridge is None else backend.cast(answer.gradient) + ridge * old
        step, determined = self._step(Newton(net, objective, answer), state, gradient, ridge)
        net = net.with_flat(theta - backend.cast(step, theta.dtype))
        linear = objective.loss == spec.SQUARED and self.matrix != "fisher"
        if linear and "a" in net.layout.trained:
            net = refitted(net, objective, state.damping, ridge)
        tried = objective.evaluate(net)
        decrease = backend.cast(answer.loss) - backend.cast(tried.loss)
        if ridge is not None:
            new = backend.cast(net.flat)
            decrease += backend.vecdot(ridge * (old - new), old + new) / 2
        predicted = backend.vecdot(step, backend.cast(gradient) + state.damping[:, None] * step) / 2
        quality = backend.at_least(decrease, 0.0) / backend.at_least(predicted, 1e-300)
        return _Trial(net, tried, (decrease > 0) & within_range(net), quality, determined)

    @on_device
    def update(self, net: Any, state: Any, objective: Function) -> tuple[Any, Any]:
        """Try one step."""
        backend, xp, table = net.backend, net.backend.xp, as_objective(objective)
        damping, growth, decay, doubts, rises, _, known = state
        answer = known[1] if known and known[0] is net else table.evaluate(net)
        trial, tried, kept, quality, determined = self._trial(net, answer, state, table)

        shrink = nielsen(backend, quality)
        damping = backend.at_least(damping * xp.where(kept, shrink, growth), _LEAST_DAMPING)
        damping = backend.at_most(damping, _MOST_DAMPING)
        growth = xp.where(kept, xp.full_like(growth, 2), backend.at_most(2 * growth, _MOST_DAMPING))
        doubts = doubts + backend.cast(~(quality > 0.5))

        if table.stopped is not None:
            held = functools.partial(_choose, xp, table.stopped)
            damping, growth = held(state.damping, damping), held(state.growth, growth)
            doubts, kept = held(state.doubts, doubts), kept & ~table.stopped
        if backend.read(xp.any(kept)):
            choose = functools.partial(_choose, xp, kept)
            net = net.with_flat(choose(trial.flat, net.flat))
            answer = Evaluation(*map(choose, tried, answer))
            if determined is not None:
                assert isinstance(table, Table)
                new = reestimated(net, table, answer.loss, determined, decay, rises, self._search)
                decay, rises = map(choose, new, (decay, rises))
        table.remember(net, answer)
        known = None if table is objective else (net, answer)
        return net, DampedState(damping, growth, decay, doubts, rises, self.needs, known)


def nielsen(backend: Backend, quality: Array) -> Array:
    """What a step that is kept multiplies the damping by."""
    return backend.at_least(1 - (2 * backend.at_most(quality, 1.0) - 1) ** 3, 1 / 3)


def decay_of(optimizer: DampedNaturalGradient, state: DampedState) -> Array:
    """α, (B,)."""
    fixed = optimizer.weight_decay
    return state.decay if isinstance(fixed, str) else 0 * state.decay + fixed


def _choose(xp: Any, which: Array, first: Array, second: Array) -> Array:
    if first is None:
        return None
    return xp.where(which[:, None] if first.ndim > 1 else which, first, second)
