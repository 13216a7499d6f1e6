"""Conjugate gradients on the reduced matrix of a Gaussian input."""

import numpy as np

from .._backend import Array
from .._linalg import greatest_eigenvalue, probe
from ._entries import Entries
from ._iteration import Iteration
from ._preconditioner import Preconditioner
from ._reduced import Reduced


class ReducedIteration(Iteration):
    """The preconditioner is the white network's, at the median damping of the weights.

    It is scaled on both sides, so that its part C ⊗ I takes on the true damping of each axis and
    coordinate. It is also sheared, as the damping of b makes the weights along ν follow b + Wᵀμ.
    """

    def __init__(self, reduced: Reduced) -> None:
        backend = self.backend = reduced.backend
        xp, layout, self._reduced = backend.xp, reduced.layout, reduced
        gamma, stiffness = reduced.complement.axes.squares[..., None], reduced.stiffness
        excess = xp.sort(backend.ravel(stiffness / gamma), axis=-1)
        median = xp.minimum(excess[:, excess.shape[-1] // 2], reduced.most)
        self._balance = xp.sqrt((1 + median[:, None, None] * gamma) / (1 + stiffness))[:, None, ...]

        radial = layout.with_inputs(1)
        dampings = reduced.by_part(reduced.least + median, reduced.damping, radial)
        self._follow = None
        if reduced.uncentre.shift is not None:
            pull = reduced.gain * reduced.centre
            eased = reduced.centre / (1 + reduced.added)
            left = 1 / (1 + backend.vecdot(pull, eased))  # the share of b's damping that remains
            self._follow = ((reduced.gain * left[..., None]) * eased)[:, None, ...]
            dampings[:, radial.span("b")] *= xp.mean(left, axis=-1, keepdims=True)
        core = reduced.structure.core
        core = Entries(backend, layout, core.tables, core.s, core.U, core.a, core.precision)
        self._model = Preconditioner(core, reduced.least + median, dampings)

        # `explore` judges the radial block, which must get no less than its true damping.
        self._damping = (reduced.damping + reduced.least + excess[:, -1])[:, None, None]
        self.scale = backend.unit_scale(reduced.sizes)
        scale, start = self.scale[:, None, :], probe(backend, *self.scale.shape)
        with np.errstate(all="ignore"):
            greatest = greatest_eigenvalue(backend, lambda X: self._times(X * scale) * scale, start)
        self._norm = greatest + layout.m * (layout.p + 2)

    def _times(self, V: Array) -> Array:
        return self._reduced.times(V)

    def _precondition(self, V: Array) -> Array:
        reduced, complement, follow = self._reduced, self._reduced.complement, self._follow
        P = complement.axes.P[:, None, ...]
        forces, rest = reduced.split(V)
        forces = P.mT @ forces
        V = reduced.join(complement.off_axes(self._balance * forces), rest)
        if follow is not None:
            b = (..., reduced.layout.span("b"))
            V[b] += complement.off_axes(self.backend.vecdot(follow, forces)[..., None])[..., 0]
        Z = self._model(V)
        Y, rest = reduced.split(Z)
        Y = self._balance * complement.onto_axes(Y)
        if follow is not None:
            Y += follow * complement.onto_axes(Z[b][..., None])
        return reduced.join(P @ Y, rest)
