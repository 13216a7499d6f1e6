"""Factor a Fisher matrix that has no structure, and judge it as the structured one is judged."""

from collections.abc import Callable

import numpy as np

from .._backend import Array, Backend
from .._errors import SingularFisherError, warn_ill_conditioned
from .._fisher._condition import DOUBTFUL, SINGULAR
from .._linalg import Factor


def factor_dense(
    backend: Backend,
    matrices: Array,
    damping: Array,
    locate: Callable[[int], str],
    *,
    sizes: Array = None,
    remedy: str | None = None,
) -> Factor:
    """The factor of matrices + λI, for (B, k, k) and λ of shape (B,). Raise or warn if it is bad.

    `locate` names a batch index, as `Layout.locate` does. `sizes`, (B, k), is the diagonal by
    default. Where a diagonal entry is a sum that may cancel, pass the size of its terms, so that
    rounding noise is not scaled up to 1. `remedy` replaces the advice to use damping.
    """
    xp, matrices = backend.xp, backend.cast(matrices)
    sizes = xp.linalg.diagonal(matrices) if sizes is None else sizes
    with np.errstate(all="ignore"):
        factor = Factor.of(backend, matrices, sizes, damping, 1)
        low, high = factor.extremes()
        ratio = low / backend.at_least(high, 1.0)
    rcond = xp.where(factor.positive & (ratio > 0), ratio, xp.zeros_like(ratio))
    if backend.all_true([rcond >= DOUBTFUL])[0]:
        return factor

    estimates = backend.read(rcond)
    singular = estimates.min() < SINGULAR
    faulty = estimates < (SINGULAR if singular else DOUBTFUL)
    index = int(faulty.argmax() if singular else estimates.argmin())
    others = f" (and {faulty.sum() - 1} more in the batch)" if faulty.sum() > 1 else ""
    subject = f"The Fisher matrix{locate(index)}{others}"
    if not backend.all_true([backend.finite(matrices[index, ...])])[0]:
        raise ValueError(f"{subject} contains NaN or infinity. Rescale the parameters.")
    used = float(backend.read(damping[index]))
    remedy = remedy or (f"Raise damping= from {used:g}" if used else "Pass damping=")
    size = f"about {estimates[index]:.0e}" if estimates[index] else "at rounding level"
    if singular:
        raise SingularFisherError(
            f"{subject} is singular (reciprocal condition {size}): some change of the parameters "
            f"has no effect on the model. {remedy}."
        )
    warn_ill_conditioned(
        f"{subject} is ill-conditioned (reciprocal condition {size}), so results may have few "
        f"correct digits: some change of the parameters has almost no effect. {remedy}."
    )
    return factor
