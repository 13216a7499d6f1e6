"""The matrix as a System: that of the whitened network, seen through the change of parameters."""

from ..._backend import Array, spec
from ..._checks import Pending
from ..._inputs import Change, Gaussian
from ..._network import Parts, Perceptron
from ..._operators import Information, Method, Solver, in_memory, judge_losses
from ..._status import Cause, Status
from ..white import White, survey
from ._inverse import GaussianInverse
from ._reduced import Reduced

_OFF_CENTRE = Cause("mean dwarfs the inputs' spread", ("subtract it from them, and add Wᵀμ to b",))


def gaussian_information(
    net: Perceptron, noise_std: Array, inputs: Gaussian, pending: Pending
) -> Information:
    backend, xp, mean = net.backend, net.backend.xp, inputs.mean
    whitened, change = inputs.whiten(net)
    squares = 1 + xp.max(inputs.variances + (0.0 if mean is None else mean**2))
    white = survey(whitened, noise_std, pending, (net.dtype, squares))[0]()
    if mean is not None:
        terms = xp.max(backend.vecdot(xp.abs(backend.cast(net.parts.W)), xp.abs(mean)), axis=-1)
        loss = xp.maximum(terms, xp.linalg.vector_norm(inputs.centre))
        judge_losses(backend, net.layout.count, {_OFF_CENTRE: loss}).report(net.layout)
    if "W" not in net.layout.trained:  # then both networks have the same matrix
        return White(net, white.entries, None)
    return GaussianMatrix(net, white, inputs, change)


class GaussianMatrix(Information):
    """G = TᵀG̃T, where G̃ is `white` and T is `change`."""

    def __init__(self, net: Perceptron, white: White, inputs: Gaussian, change: Change) -> None:
        self.net, self._white, self._inputs, self._change = net, white, inputs, change

    @property
    def normals(self) -> int:
        return self._change.target.d

    def exactly(self, V: Array) -> Array:
        return self._change.transposed(self._white.times(self._change(V)))

    def times(self, V: Array) -> Array:
        return in_memory(self.backend, self.exactly, V)

    def colour(self, V: Array) -> Array:
        return self._change.transposed(self._white.colour(self.backend.cast(V)))

    def diagonal(self) -> Array:
        backend, xp, inputs = self.backend, self.backend.xp, self._inputs
        white = self._white.whole()
        along, skew = (
            xp.linalg.diagonal(white.K * white.table(which))[..., None]
            for which in (spec.TSS, spec.T21)
        )
        U = self._change.affine.weights(white.U, transposed=True)  # the covariance of zᵢ with x
        weights = white.across[..., None] * inputs.variances + 4 * along * U * U
        if inputs.mean is not None:
            weights += inputs.mean * (white.across[..., None] * inputs.mean + 4 * skew * U)
        parts = white.layout.split(backend, white.sizes) | {"W": backend.at_least(weights, 0.0)}
        return self.layout.join(backend, Parts(*map(parts.get, Parts._fields)))

    def damped(
        self, damping: Array, method: Method, vectors: int, pending: Pending
    ) -> tuple[GaussianInverse, Status]:
        reduced = Reduced(self._inputs, self._white, self.layout, damping, pending)
        solver = Solver(reduced, method, pending)
        status = solver.prepare(vectors)
        lost = judge_losses(self.backend, self.layout.count, reduced.losses)
        graver = lost if lost.worst > status.worst and not status.failed else status
        return GaussianInverse(self, self._inputs, reduced, solver), graver
