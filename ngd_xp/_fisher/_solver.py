"""Solve with the damped core by the chosen method, and fall back from one to the other."""

from typing import NoReturn

from .._backend import Array
from .._checks import Pending
from .._errors import ConvergenceError
from .._linalg import Factor, Outcome
from .._status import SOUND, Status
from ._condition import Verdict
from ._iteration import Iteration
from ._method import Method
from ._structure import Structure


class Solver:
    """(G + λI)⁻¹ on rows, prepared for about `vectors` of them.

    With `pending`, a singular matrix or an unfinished iteration raises, and `pending` is settled.
    With None, the result is always some finite step, which the caller must judge.
    """

    def __init__(
        self,
        structure: Structure,
        damping: Array,
        method: Method,
        vectors: int,
        pending: Pending | None,
    ) -> None:
        self.structure, self._damping, self._method = structure, damping, method
        core = structure.core
        self.outside = None
        if structure.copies:
            self.outside = Factor.of(core.backend, core.C, core.across, damping, 1)
        self._verdict = (
            None if pending is None else Verdict(structure, damping, self.outside, pending)
        )
        self._prepare(vectors)

    def _prepare(self, vectors: int) -> None:
        self._factor: Factor | None = None
        self.status, self._ready = SOUND, False
        steps = self._method.steps(self.structure, vectors)
        self._iteration = self._start_iteration(steps) if steps else None
        if self._iteration is None:
            self.factor()
        self._ready = True

    def _note(self, status: Status) -> None:
        if self._ready:
            status.report(self.structure.core.layout, damping_to="solve or inverse")
        else:
            self.status = status

    def _new_factor(self) -> Factor:
        core, dense = self.structure.core, self.structure.dense_core()
        return Factor.of(core.backend, dense, core.sizes, self._damping, core.layout.n)

    def _new_iteration(self) -> Iteration:
        return Iteration(self.structure.core, self._damping)

    def factor(self) -> Factor:
        """The dense core's factor, which is made on first need."""
        if self._factor is None:
            factor, verdict = self._new_factor(), self._verdict
            if verdict and not verdict.proves_sound(factor.bounds(self._damping), factor.positive):
                self._note(verdict.give(factor.extremes(), factor.positive))
            self._factor = factor
        return self._factor

    def _start_iteration(self, steps: int) -> Iteration | None:
        iteration, verdict = self._new_iteration(), self._verdict
        if verdict is None or verdict.proves_sound(iteration.bounds(self._damping)):
            return iteration
        outcome, extremes = iteration.explore(steps)
        finished = self._finished(outcome)
        if not finished and self._method.can_factor(self.structure):
            return None
        self._note(verdict.give(extremes, warn=finished))
        if not finished and not self.status.failed:
            self._give_up(outcome, steps, " for a test vector, so the matrix may be singular")
        return iteration

    def _finished(self, outcome: Outcome) -> bool:
        return self.structure.core.backend.all_true([outcome.converged])[0]

    def _give_up(
        self, outcome: Outcome, steps: int, detail: str, tol: float | None = None
    ) -> NoReturn:
        backend, xp = self.structure.core.backend, self.structure.core.backend.xp
        failed = backend.cast(~outcome.converged)
        index = int(backend.read(xp.argmax(xp.max(failed, axis=1))))
        residual = float(backend.read(xp.max(outcome.residual[index, :] * failed[index, :])))
        remedies = {
            "raise damping=": True,
            "raise max_steps=": outcome.steps >= steps,
            f"raise tol= from {tol}": tol is not None,
            'pass method="schur"': Method().can_factor(self.structure),
        }
        advice = ", or ".join(remedy for remedy, helps in remedies.items() if helps)
        raise ConvergenceError(
            f"Conjugate gradients stopped{self.structure.core.layout.locate(index)} after "
            f"{outcome.steps} step{'' if outcome.steps == 1 else 's'} at a relative residual of "
            f"{residual:.1e}{detail}. {advice.capitalize()}."
        )

    def _iterate(self, iteration: Iteration, V: Array, steps: int) -> Outcome:
        return iteration.solve(V, self._method.tol, steps)

    def _substitute(self, V: Array) -> Array:
        return self.factor().solve(V)

    def _by_method(self, V: Array) -> Array:
        method, iteration = self._method, self._iteration
        steps = method.steps(self.structure, V.shape[1]) if iteration else 0
        if iteration and steps:
            outcome = self._iterate(iteration, V, steps)
            if self._finished(outcome):
                return outcome.x
            if not method.can_factor(self.structure):
                if self._verdict is None:
                    return outcome.x  # every iterate points downhill
                self._give_up(outcome, steps, "", method.tol)
            self._iteration = None
        return self._substitute(V)

    def solve(self, V: Array) -> Array:
        """For the rows of V, (B, k, d)."""
        outside = None if self.outside is None else self.outside.inverse
        return self.structure.apply(V, self._by_method, outside)
