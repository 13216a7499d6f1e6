"""The online whitening rule on the CPU. Each example needs the one before, so it is serial."""

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from .launch import Kernel, kernel, source_stamp

Floats = NDArray[np.float64]

_ENTRIES_A_SLICE = 2**24  # Python sees Ctrl-C only between slices


@register_jitable
def _example(
    x: Floats, weight: float, rate: float, M: Floats, mean: Floats, peak: Floats, u: Floats
) -> tuple[float, float]:
    """One step on M = Bᵀ, in place. Return ‖u‖² and the squared gain before it."""
    n, k = M.shape
    for i in range(k):
        u[i] = 0.0
    for j in range(n):
        mean[j] += weight * (x[j] - mean[j])
        peak[j] = max(peak[j], abs(x[j]))
        centred = x[j] - mean[j]
        for i in range(k):
            u[i] += centred * M[j, i]
    energy = gain = 0.0
    for i in range(k):
        energy += u[i] * u[i]
    for j in range(n):
        size = peak[j] if peak[j] > 0 else 1.0
        along = 0.0
        for i in range(k):
            along += M[j, i] * u[i]
            gain += (size * M[j, i]) * (size * M[j, i])
        for i in range(k):
            M[j, i] += rate * (M[j, i] - along * u[i])
    return energy, gain


def _build(stamp: str) -> Kernel:
    """The kernel closes over `stamp`, which puts it in the key of the disk cache."""

    @kernel
    def examples(
        x: Floats,
        weights: Floats,
        rate: float,
        M: Floats,
        mean: Floats,
        peak: Floats,
        u: Floats,
        out: Floats,
    ) -> None:
        _ = stamp
        for t in range(len(x)):
            out[t, 0], out[t, 1] = _example(x[t], weights[t], rate, M, mean, peak, u)

    return examples


_examples = _build(source_stamp())


def rows_a_slice(entries: int) -> int:
    """How many examples to pass at once, for a matrix with this many entries."""
    return max(1, _ENTRIES_A_SLICE // (entries + 256))


def steps(x: Floats, weights: Floats, rate: float, M: Floats, mean: Floats, peak: Floats) -> Floats:
    """Overwrite M, mean and peak. Return each step's ‖u‖² and squared gain, (N, 2)."""
    out = np.empty((len(x), 2))
    _examples(x, weights, rate, M, mean, peak, np.empty(M.shape[1]), out)
    return out
