"""G + λI for a Gaussian input, reduced exactly to a matrix of the order of the core."""

import numpy as np

from .._backend import Array
from .._checks import Pending
from .._linalg import Axes, Factor
from .._network import Layout, Parts
from ._complement import Complement, graded_basis
from ._inputs import Change, Gaussian
from ._structure import Structure


class Reduced:
    """The Schur complement on the span of the white weights and of ν = L⁻¹μ, with a, b and c.

    A trained b is replaced by b + Wᵀμ, which keeps the mean out of the condition.
    """

    def __init__(
        self, inputs: Gaussian, white: Structure, layout: Layout, damping: Array, pending: Pending
    ) -> None:
        backend = self.backend = pending.backend
        xp, core = backend.xp, white.whole()
        with np.errstate(all="ignore"):
            each = damping[:, None] * inputs.metric
            self.least = xp.min(each, axis=-1)  # λ₀
            excess = each - self.least[:, None]
        pending.require(each < 1e200, lambda: "damping is too large for this cov. Lower it.")
        self.most = xp.max(excess, axis=-1)  # the greatest ε
        (even,) = pending.settle(excess == 0)
        self.outside = Factor.of(backend, core.C, core.across, self.least, 1)
        axes = Axes.of(self.outside)
        gamma = axes.squares
        typical = xp.exp(xp.mean(xp.log(gamma), axis=-1, keepdims=True))

        # Relative to C + λ₀I, the mean adds `gain`·ννᵀ along each axis.
        centred = "b" in layout.trained
        gain = damping[:, None] * gamma if centred else 1 - self.least[:, None] * gamma
        gain = backend.at_least(gain, 0.0)
        rows, centre, pull = core.U, backend.zeros((layout.count, layout.n)), None
        if inputs.mean is not None:
            centre = centre + inputs.centre(backend)
            rows = xp.concat([centre[:, None, :], rows], axis=1)
            pull = xp.sqrt(xp.max(gain, axis=-1, keepdims=True)) * centre
        B, R = graded_basis(backend, rows, None if even else 1 / (1 + typical * excess), pull)
        h = 1 / (1 + (typical if even else gamma)[..., None] * excess[:, None, :])
        self.complement = Complement(backend, axes, B, R, h)
        B = B @ R

        self.structure = Structure(white.net, core.along(core.U @ B), None)
        self.layout = layout = layout.with_inputs(B.shape[-1])
        centre = centre[:, None, :] @ B
        shift = None if inputs.mean is None else centre[:, None, ...]
        target = self.structure.core.layout
        self._embed = Change(backend, layout, target, shift=None if centred else shift)
        undo = -shift if centred and shift is not None else None
        self.uncentre = Change(backend, layout, layout, shift=undo)

        self.damping, self._plain = damping, self.by_part(self.least, damping, layout)
        # The diagonal of what is added to the weights, along the axes and then by unit.
        added = backend.at_least(xp.linalg.diagonal(self.complement.added), 0.0)
        self.stiffness = added + gain[..., None] * centre**2
        self.added, self.centre, self.gain = added, centre, gain[..., None]
        weights = core.across[..., None] + axes.inverse.mT**2 @ self.stiffness
        sizes = target.split(backend, self.structure.core.sizes) | {"W": weights}
        self.sizes = layout.join(backend, Parts(*map(sizes.get, Parts._fields))) + self._plain
        # No eigenvalue is below this.
        self.floor = xp.minimum(self.least, damping) / (2 + backend.vecdot(centre, centre)[:, 0])

        spread = xp.sqrt(xp.max(gamma, axis=-1)) / xp.sqrt(xp.min(gamma, axis=-1))
        uneven = backend.cast(self.most > 0)
        self.losses = {
            "cov is nearly singular. Remove the nearly dependent inputs": inputs.collinearity,
            "the scales in cov differ too much. Standardise the inputs": uneven * inputs.spread,
            "some units are far weaker than others. Raise damping=": uneven * spread,
            "the scales in mean and cov differ too much. Standardise the inputs": (
                self.complement.loss
            ),
        }

    def by_part(self, weights: Array, rest: Array, layout: Layout) -> Array:
        """(B, d), from a number for each network's weights and one for its other parts."""
        size, zeros = layout.sizes["W"], self.backend.zeros
        parts = [weights[:, None] + zeros((size,)), rest[:, None] + zeros((layout.d - size,))]
        return self.backend.xp.concat(parts, axis=-1)

    def split(self, V: Array) -> tuple[Array, Array]:
        """The weights, (B, k, m, ·), and the other parts, of rows in either coordinates."""
        m = self.layout.m
        size = V.shape[-1] - (self.layout.d - self.layout.sizes["W"])
        return self.backend.unravel(V[..., :size], m, size // m), V[..., size:]

    def join(self, weights: Array, rest: Array) -> Array:
        return self.backend.xp.concat([self.backend.ravel(weights), rest], axis=-1)

    def _damped(self, V: Array) -> Array:
        """All that the damping adds to the product."""
        complement, (Y, rest) = self.complement, self.split(V)
        Y = complement.off_axes(complement.by_axis(complement.onto_axes(Y), complement.added))
        product = self.uncentre.transposed(self._plain[:, None, :] * self.uncentre(V))
        product += self.join(Y, self.backend.xp.zeros_like(rest))
        return product

    def times(self, V: Array) -> Array:
        return self._embed.transposed(self.structure.core.times(self._embed(V))) + self._damped(V)

    def factor(self) -> Factor:
        backend, layout, fold = self.backend, self.layout, self._embed.transposed
        dense = fold(fold(self.structure.dense_core()).mT)
        dense += self._damped(backend.xp.broadcast_to(backend.eye(layout.d), dense.shape))
        return Factor.of(backend, dense, self.sizes, backend.zeros((layout.count,)), layout.n)
