"""Integrate dθ/dt = −field(θ) for any model with a flat NumPy θ."""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._backend import NUMPY, Array
from .._checks import as_count, as_floats, as_number, check_memory
from .._errors import ConvergenceError, SingularFisherError

_LEAST_TOL = 1e-13  # SciPy's solvers go no lower than 100 roundings
IMPLICIT_SIZE = 500  # past this, a Jacobian by differences costs more than it saves
_ONE_AT_A_TIME = threading.RLock()  # before SciPy 1.17, LSODA keeps its state in global variables


class OutsideDomainError(ValueError):
    """A field or a loss raises it at a θ that its model does not allow."""


@dataclass(frozen=True, eq=False)
class FlowResult:
    """A trajectory, as `flow` returns it.

    Attributes
    ----------
    times : array, (T,)
        The times asked for. If `stopped`, those before the stop, and then the time of the stop.
    parameters : array, (T, d)
        The student's parameters at each time.
    loss : array, (T,)
        The population loss at each time.
    stopped : bool
        Whether the loss fell to `stop_loss`.
    """

    times: Array
    parameters: Array
    loss: Array
    stopped: bool


def check_course(name: str, times: Any, tol: Any, max_steps: Any) -> Array:
    """The times at which to report, as float64, after checking the solver's limits too."""
    times = np.array(as_floats(name, times, NUMPY, np.float64), dtype=np.float64)
    if times.ndim != 1 or times.size == 0:
        raise ValueError(
            f"{name} must have shape (T,) with T ≥ 1; got {times.shape}. For the end alone, pass "
            "it in a list."
        )
    if times[0] < 0 or (np.diff(times) <= 0).any():
        raise ValueError(f"{name} must increase, and not be negative: the start is at 0.")
    as_count("max_steps", max_steps, least=1)
    if not _LEAST_TOL <= as_number("tol", tol) < 1:
        raise ValueError(f"tol must be at least {_LEAST_TOL:g} and below 1, got {tol}.")
    return times


def solver_lock() -> contextlib.AbstractContextManager[Any]:
    """Hold this while LSODA runs."""
    import scipy

    reentrant = np.lib.NumpyVersion(scipy.__version__) >= "1.17.0"
    return contextlib.nullcontext() if reentrant else _ONE_AT_A_TIME


class _Progress:
    """An event that never occurs. The solver asks it after each step, so it can count them."""

    def __init__(self, max_steps: int) -> None:
        self.time, self._steps, self._max_steps = 0.0, 0, max_steps

    def __call__(self, time: float, theta: Array) -> float:
        if self._steps and time <= self.time:
            raise ConvergenceError("its step fell to rounding level")
        if self._steps > self._max_steps:
            raise ConvergenceError(f"it needs more than max_steps={self._max_steps} steps")
        self.time, self._steps = time, self._steps + 1
        return 1.0


def _solve(
    field: Callable[[Array], Array],
    start: Array,
    times: Array,
    events: list[Any],
    tol: float,
    max_steps: int,
    natural: bool,
) -> Any:
    from scipy.integrate import solve_ivp
    from scipy.optimize import approx_fprime

    def velocity(time: float, theta: Array) -> Array:
        v = field(theta.copy())
        if not np.isfinite(v).all():
            raise ConvergenceError("the field is not finite")
        return -v

    def jacobian(time: float, theta: Array) -> Array:
        # The solver's own differences shrink with each entry, and near zero hold only rounding.
        step = 1e-7 * (np.abs(theta).max() or 1.0)
        slopes = approx_fprime(theta, lambda moved: velocity(time, moved), step)
        return np.reshape(slopes, (theta.size, theta.size))

    method = {"method": "LSODA", "jac": jacobian}
    progress, size = _Progress(max_steps), min(np.abs(start).max(), 1.0) or 1.0
    try:
        with solver_lock():
            solution = solve_ivp(
                velocity,
                (0.0, times[-1]),
                start,
                t_eval=times,
                events=[*events, progress],
                rtol=tol,
                atol=max(1e-3 * tol * size, 1e-15),
                **(method if start.size <= IMPLICIT_SIZE else {"method": "DOP853"}),
            )
        if not solution.success:
            raise ConvergenceError(solution.message)
    except SingularFisherError as error:
        raise SingularFisherError(
            f"The flow ran into a singularity after t = {progress.time:.6g}. {error}"
        ) from None
    except (ConvergenceError, ValueError) as error:
        advice = "End it earlier, or raise tol= or max_steps=."
        if isinstance(error, OutsideDomainError):
            advice = "The flow leaves the domain there, so end it earlier or use a chart."
        elif natural:
            advice = (
                "A natural flow that stalls is near a singularity, and needs a larger damping=. "
                "Otherwise end it earlier, or raise tol= or max_steps=."
            )
        raise ConvergenceError(
            f"The flow could not be followed past t = {progress.time:.6g}: "
            f"{str(error).rstrip('.')}. {advice}"
        ) from error
    return solution


def integrate(
    field: Callable[[Array], Array],
    loss: Callable[[Array], float],
    start: Array,
    times: Any,
    stop_loss: float | None,
    tol: float,
    max_steps: int,
    *,
    natural: bool = True,
) -> FlowResult:
    """Follow −field from the float64 `start` at t = 0. `times` to `max_steps` are checked here.

    `natural` says whether damping could cure a stall.
    """
    times = check_course("times", times, tol, max_steps)
    check_memory("The path", (times.size, start.size), "Ask for fewer times.")
    level = -np.inf if stop_loss is None else as_number("stop_loss", stop_loss)
    first = loss(start)
    if first <= level or times[-1] == 0:
        return FlowResult(np.zeros(1), np.array([start]), np.array([first]), bool(first <= level))

    def reached(time: float, theta: Array) -> float:
        return loss(theta.copy()) - level

    reached.terminal = True  # type: ignore[attr-defined]
    field(start)  # a fault at the start is the arguments', and keeps its own error
    events = [] if stop_loss is None else [reached]
    solution = _solve(field, start, times, events, tol, max_steps, natural)
    times, path = np.asarray(solution.t), np.reshape(solution.y, (start.size, -1)).T.copy()
    path[times == 0] = start  # the solver interpolates even there
    stopped = bool(solution.status == 1)
    if stopped:
        before = times < solution.t_events[0][0]
        times = np.concat([times[before], solution.t_events[0]])
        path = np.concat([path[before], solution.y_events[0]])
    return FlowResult(times, path, np.array([loss(theta) for theta in path]), stopped)
