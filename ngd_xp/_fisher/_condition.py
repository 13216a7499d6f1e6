"""Judge a matrix by its condition, and say why a singular matrix is singular."""

import itertools
from collections.abc import Iterator

import numpy as np

from .._backend import Array, Backend, spec
from .._checks import Pending
from .._errors import SingularFisherError, warn_ill_conditioned
from .._linalg import Factor
from .._operators import DOUBTFUL, SINGULAR, judge
from .._status import SOUND, Cause, Status
from ._structure import Structure

DOUBTFUL_FLOAT32 = 1e-6  # where the n-sized products are rounded to float32
_FLOAT32_SCALE = 1e12  # its square, over SINGULAR, still fits

# Distances between units, relative to their size. The least eigenvalue can fall as the sixth power.
_SAME, _CLOSE = 1e-14, 0.2
_SMALL_NORM = 0.05
_MOST_CAUSES = 4

Range = tuple[Array, Array]  # a least and a greatest eigenvalue for each network


class Verdict:
    """Raises or warns if the damped matrix, scaled to unit diagonal, is too badly conditioned.

    It is given the range of the core's eigenvalues, and takes C's from `outside`. A sound matrix
    takes one or two reads, and the first also settles `pending`.
    """

    def __init__(
        self, structure: Structure, damping: Array, outside: Factor | None, pending: Pending
    ) -> None:
        self._structure, self._damping, self._outside = structure, damping, outside
        self._pending, self._warned = pending, False
        basis = structure.basis
        self._single = basis is not None and basis.frame.dtype == pending.backend.xp.float32
        self._doubtful = DOUBTFUL_FLOAT32 if self._single else DOUBTFUL
        if self._single and outside is not None:
            pending.require(outside.scale < _FLOAT32_SCALE, _overflows_float32)

    def _reciprocal_condition(self, core: Range, positive: Array) -> Array:
        """That of the whole matrix, or zero where a factorisation failed."""
        xp, (low, high) = self._pending.backend.xp, core
        valid = low > 0 if positive is None else positive
        if self._outside is not None:
            least, greatest = self._outside.extremes()
            low, high = xp.minimum(low, least), xp.maximum(high, greatest)
            valid = valid & self._outside.positive
        with np.errstate(all="ignore"):
            ratio = low / high
        return xp.where(valid & (ratio > 0), ratio, xp.zeros_like(ratio))

    def proves_sound(self, bounds: Range, positive: Array = None) -> bool:
        """Whether the damping alone settles it, which saves the estimate."""
        # The core's lower bound holds for C too, and C's trace is m.
        sound = bounds[0] > self._doubtful * (bounds[1] + self._structure.core.layout.m)
        factored = [positive, self._outside.positive if self._outside else None]
        return all(self._pending.settle(sound, *(flag for flag in factored if flag is not None)))

    def give(self, extremes: Range, positive: Array = None, *, warn: bool = True) -> Status:
        backend = self._pending.backend

        def why(index: int, singular: bool) -> Cause:
            causes = "; ".join(itertools.islice(_causes(self._structure, index), _MOST_CAUSES))
            other = ("change the network",) if singular else ("use float64",) * self._single
            return Cause(causes, other, float(backend.read(self._damping[index])))

        rcond = self._reciprocal_condition(extremes, positive)
        status = judge(backend, rcond, why, doubtful=self._doubtful)
        if not status.failed and (self._warned or not warn):
            return SOUND
        self._warned = status is not SOUND
        return status


def judge_loss(backend: Backend, losses: dict[str, Array]) -> None:
    """Judge factors by which rounding grows, as condition numbers. Keys give cause and remedy."""
    sound = backend.all_true([loss <= 1 / DOUBTFUL for loss in losses.values()])
    doubts = [
        (float(np.nan_to_num(backend.read(backend.xp.max(loss)), nan=np.inf, posinf=np.inf)), cause)
        for (cause, loss), is_sound in zip(losses.items(), sound, strict=True)
        if not is_sound
    ]
    if doubts:
        worst, cause = max(doubts)
        detail = f"(rounding grows by about {worst:.0e}): {cause}."
        if worst > 1 / SINGULAR:
            raise SingularFisherError(f"The Fisher matrix is singular in effect {detail}")
        warn_ill_conditioned(f"Results from the Fisher matrix may have few correct digits {detail}")


def _overflows_float32() -> str:
    return (
        "The inverse would overflow float32, as a unit is nearly dead or its a is tiny. "
        "Pass damping=, or use float64."
    )


def _units(mask: Array) -> str:
    found = np.flatnonzero(mask).tolist()
    listed = ", ".join(map(str, found[:8])) + (", ..." if len(found) > 8 else "")
    return f"unit{'s' if len(found) > 1 else ''} {listed}"


def _causes(structure: Structure, index: int) -> Iterator[str]:
    """The reasons for singularity that one network of the batch shows; at least one."""
    core, net = structure.core, structure.net
    arrays = (core.s, core.U, core.a, net.parts.b, core.moment(spec.GG))
    s, U, a, b, slopes = (core.backend.read(x[index, ...]) for x in arrays)
    relu = net.activation == "relu"
    pairs = sorted(_close_pairs(np.column_stack([s[:, None] * U, b]), relu))
    exact = [*_unit_causes(set(core.layout.trained), relu, s, a, b, slopes)]
    exact += [f"{units} are {relation}" for gap, units, relation in pairs if gap <= _SAME]
    yield from exact
    if exact:
        return
    if not relu and (s < _SMALL_NORM).any():
        yield f"small weights make {_units(s < _SMALL_NORM)} nearly linear"
    yield from (f"{units} are nearly {relation}" for _, units, relation in pairs[:2])
    if not pairs or core.layout.m > net.layout.n:
        yield (
            "the parameters' effects are nearly dependent, as happens with many units on few "
            "inputs, with small weights or with saturated units"
        )


def _unit_causes(
    trained: set[str], relu: bool, s: Array, a: Array, b: Array, slopes: Array
) -> Iterator[str]:
    scalable = (b == 0) | ("b" in trained)
    if relu and {"W", "a"} <= trained and scalable.any():
        yield (
            f"with relu, scaling the weights of {_units(scalable)} up and a down changes "
            'nothing, which frozen=("a",) rules out'
        )
    silent = np.abs(a).max(axis=1) < 1e-140  # its square underflows
    if trained & {"W", "b"} and silent.any():
        yield f"a is zero for {_units(silent)}, whose weights then have no effect"
    if trained != {"W"} and (s == 0).any():
        yield f"the weight vector of {_units(s == 0)} is zero, which makes its output constant"
    if (slopes < 1e-280).any():
        yield f"the activation's slope is zero on almost every input for {_units(slopes < 1e-280)}"


def _close_pairs(units: Array, relu: bool) -> Iterator[tuple[float, str, str]]:
    """(distance, names, relation) for rows (w, b) that are alike. relu ignores their sizes."""
    sizes = np.linalg.norm(units, axis=1)
    if relu:
        units = units / np.maximum(sizes, 1e-300)[:, None]
        sizes = np.ones_like(sizes)
    relations = ("parallel", "antiparallel") if relu else ("equal", "opposite")
    for i, (sign, relation) in itertools.product(
        range(len(units)), zip((1, -1), relations, strict=True)
    ):
        gaps = np.linalg.norm(units[i + 1 :] - sign * units[i], axis=1) / max(sizes[i], 1e-300)
        for j in np.flatnonzero(gaps < _CLOSE):
            yield float(gaps[j]), f"units {i} and {i + 1 + j}", relation
