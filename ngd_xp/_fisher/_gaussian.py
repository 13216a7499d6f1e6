"""The Fisher matrix and its inverse for x ~ N(μ, Σ), in the caller's parameters."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from .._backend import Array, sharded, shards, slabs, spec
from .._checks import Pending, as_positive, check_size
from .._network import Parts, Perceptron
from ._gaussian_solver import ENTRIES_AT_ONCE, GaussianSolver
from ._inputs import Change, Gaussian
from ._inverse import FisherInverse
from ._matrix import Fisher
from ._method import Method
from ._operator import Index, Operator
from ._reduced import Reduced
from ._structure import Structure, require_gain


def gaussian_fisher(
    net: Perceptron, noise_std: Array, inputs: Gaussian, pending: Pending
) -> Fisher:
    whitened, change = inputs.whiten(net, pending)
    xp, mean = net.backend.xp, 0.0 if inputs.mean is None else inputs.mean
    size = xp.sqrt(1 + xp.max(inputs.variances + mean**2))
    require_gain(net, size * whitened.parts.a, noise_std, pending, also="mean, cov, ")
    white = Structure.of(whitened, noise_std, pending)
    if "W" not in net.layout.trained:  # then both networks have the same matrix
        return Fisher(dataclasses.replace(white, net=net))
    return GaussianFisher(net, white, inputs, change)


class _FromProducts(Operator):
    """Blocks from products with unit vectors, and the spectrum from a dense square root."""

    @abstractmethod
    def _exactly(self, V: Array) -> Array:
        """The product with float64 rows in memory, with no iteration."""

    def _in_memory(self, V: Array, times: Callable[[Array], Array]) -> Array:
        product = times(self.backend.cast(self.backend.gather(V)))
        return shards().cut(product, -1, (self.layout.d,)) if sharded(V) else product

    def _units(self, some: slice, size: int) -> Array:
        """Some rows of the identity, for each network."""
        backend, xp = self.backend, self.backend.xp
        places = xp.arange(size, device=backend.device)
        rows = backend.cast(places[some, None] == places)
        return xp.broadcast_to(rows, (self.layout.count, *rows.shape))

    def _entries(self, rows: slice, columns: slice) -> Array:
        layout, height = self.layout, rows.stop - rows.start
        if height > columns.stop - columns.start:
            return self._entries(columns, rows).mT
        entries = self.backend.zeros((layout.count, height, columns.stop - columns.start))
        for some in slabs(height, max(1, ENTRIES_AT_ONCE // max(1, layout.count * layout.d))):
            units = self._units(slice(rows.start + some.start, rows.start + some.stop), layout.d)
            entries[:, some, :] = self._exactly(units)[..., columns]
        return entries

    def _block(self, i: Index, j: Index) -> Array:
        block = self._entries(self.layout.span(i), self.layout.span(j))
        return (block + block.mT) / 2 if i == j else block

    def _dense(self) -> Array:
        return self._entries(slice(0, self.layout.d), slice(0, self.layout.d))

    def _eigenvalues(self) -> list[Array]:
        backend, size = self.backend, self._normals
        check_size(
            "With mean or cov, the eigenvalues need the dense matrix. That",
            self.shape,
            "Pass G.to_scipy() to scipy.sparse.linalg.eigsh for a few of them.",
        )
        root = self._colour(self._units(slice(0, size), size))
        return [backend.decompose(backend.xp.linalg.svdvals, root) ** 2]


class GaussianFisher(_FromProducts, Fisher):
    """G = TᵀG̃T, where G̃ is the white network's matrix and T is `change`."""

    def __init__(self, net: Perceptron, white: Structure, inputs: Gaussian, change: Change) -> None:
        super().__init__(Structure(net, white.core, None))
        self._white, self._inputs, self._change = Fisher(white), inputs, change

    @property
    def _normals(self) -> int:
        return self._change.target.d

    def _exactly(self, V: Array) -> Array:
        return self._change.transposed(self._white._times(self._change(V)))

    def _times(self, V: Array) -> Array:
        return self._in_memory(V, self._exactly)

    def _colour(self, V: Array) -> Array:
        return self._change.transposed(self._white._colour(self.backend.cast(V)))

    def _diagonal(self) -> Array:
        backend, xp, inputs = self.backend, self.backend.xp, self._inputs
        white = self._white._structure.whole()
        along, skew = (
            xp.linalg.diagonal(white.K * white.table(which))[..., None]
            for which in (spec.TSS, spec.T21)
        )
        U = self._change.weights(white.U, transposed=True)  # the covariance of zᵢ with x
        weights = white.across[..., None] * inputs.variances + 4 * along * U * U
        if inputs.mean is not None:
            weights += inputs.mean * (white.across[..., None] * inputs.mean + 4 * skew * U)
        parts = white.layout.split(backend, white.sizes) | {"W": backend.at_least(weights, 0.0)}
        return self.layout.join(backend, Parts(*map(parts.get, Parts._fields)))

    def _trace(self) -> Array:
        return self.backend.xp.sum(self._diagonal(), axis=-1)

    def _inverse(
        self, damping: Any, method: Method, vectors: int, pending: Pending
    ) -> FisherInverse:
        layout, inputs, white = self.layout, self._inputs, self._white._structure
        damping = as_positive("damping", damping, pending, layout.batch, "network", zero=True)
        reduced = Reduced(inputs, white, layout, damping, pending)
        solver = GaussianSolver(inputs, white, self._exactly, reduced, method, vectors, pending)
        return GaussianInverse(self._structure, solver)


class GaussianInverse(_FromProducts, FisherInverse):
    _solver: GaussianSolver

    def __init__(self, structure: Structure, solver: GaussianSolver) -> None:
        Operator.__init__(self, structure)
        self._solver = solver

    def _exactly(self, V: Array) -> Array:
        return self._solver._substitute(V)

    def _times(self, V: Array) -> Array:
        return self._in_memory(V, self._solver.solve)

    def _colour(self, V: Array) -> Array:
        return self._solver.colour(self.backend.cast(V))

    def _diagonal(self) -> Array:
        return self._solver.diagonal()

    def _trace(self) -> Array:
        return self._solver.trace()

    def _logdet(self) -> Array:
        return -self._solver.logdet()
