"""The split of the Fisher matrix into a small core and n − r copies of the m×m matrix C."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .._backend import Array, sharded, shards
from .._checks import Pending, check_size
from .._linalg import Basis, span_of
from .._network import Perceptron
from .._status import SOUND, Cause, Code, Status
from .._tables import LARGEST, coefficient_tables
from ._entries import Entries

_HEADROOM = 1e14  # entries are at most a²/σ² or 1/σ² times this, within the range of the tables


def require_gain(
    net: Perceptron, a: Array, noise_std: Array, pending: Pending, also: str = ""
) -> Array:
    """Λ's diagonal, with the check that the matrix fits the network's dtype.

    `also` names any arguments that the caller has scaled `a` by.
    """
    xp = net.backend.xp
    limit = min(float(xp.finfo(net.dtype).max) / _HEADROOM, 1e200)
    with np.errstate(all="ignore"):
        precision = 1 / noise_std**2
        gain = (1 + a * a) * precision
    pending.require(
        (gain < limit) & (precision > 1 / limit),
        lambda: (
            f"The Fisher matrix may leave the range of {net.dtype}: {also}a, noise_std or its "
            "reciprocal is too large. Rescale the output."
        ),
    )
    return precision


@dataclass(frozen=True)
class Structure:
    net: Perceptron
    core: Entries
    basis: Basis | None  # None where the core is the whole matrix

    @classmethod
    def of(cls, net: Perceptron, noise_std: Array, pending: Pending) -> "Structure":
        """Build it, with one read that also settles `pending`."""
        build, status = survey(net, noise_std, pending)
        status.report(net.layout)
        return build()

    @property
    def copies(self) -> int:
        """How many times C occurs."""
        return 0 if self.basis is None else self.net.layout.n - self.core.layout.n

    @property
    def chunks(self) -> tuple[int, ...] | None:
        """The chunks of a flat θ, if it is long because of a sharded W."""
        layout, W = self.net.layout, self.net.parts.W
        if self.basis is None or not sharded(W):
            return None
        rest = layout.d - layout.sizes["W"]
        return (*shards().sizes_of(-1, W) * layout.m, *([rest] if rest else []))

    def whole(self, *, lazy: bool = False) -> Entries:
        """The entries in the inputs' own coordinates. Lazy ones serve for the diagonal alone."""
        if self.basis is None:
            return self.core
        backend, s, W = self.core.backend, self.core.s[..., None], self.net.parts.W
        W = backend.cast(W if lazy else backend.gather(W))
        return self.core.along(W / (s + backend.cast(s == 0)))

    def dense_core(self) -> Array:
        layout = self.core.layout
        check_size(
            f"The dense core for m = {layout.m} units",
            (*layout.batch, layout.d, layout.d),
            "Use fewer units or a smaller batch. Products need no dense core, nor do solves with "
            'method="auto" or "cg".',
        )
        core = self.core
        arrays = (*core.tables, core.s, core.U, core.a, core.precision)
        dense = core.backend.compiled_core(arrays, layout.starts, layout.d)
        return core.dense() if dense is None else dense

    def apply(self, V: Array, on_core: Callable[[Array], Array], outside: Array | None) -> Array:
        """Map the rows of V, (B, k, d): by `on_core` in the span, by the m×m `outside` off it."""
        backend, xp, layout = self.core.backend, self.core.backend.xp, self.net.layout
        if self.basis is None or outside is None:
            mapped = on_core(backend.cast(backend.gather(V)))
            return shards().cut(mapped, -1, (layout.d,)) if sharded(V) else mapped
        m, r = layout.m, self.core.layout.n
        weights = backend.unravel(V[..., : m * layout.n], m, layout.n)
        X = self.basis.project(weights)
        rest = backend.cast(backend.gather(V[..., m * layout.n :]))
        mapped = on_core(xp.concat([backend.ravel(X), rest], axis=-1))
        outside = outside[:, None, ...]
        Y = xp.reshape(mapped[..., : m * r], X.shape) - outside @ X
        return self.basis.combine(outside, weights, Y, mapped[..., m * r :])


def survey(
    net: Perceptron, noise_std: Array, pending: Pending
) -> tuple[Callable[[], Structure], Status]:
    backend, xp, status = net.backend, net.backend.xp, SOUND
    a, b = backend.cast(net.parts.a), backend.cast(net.parts.b)
    limit = min(float(xp.finfo(net.dtype).max) / _HEADROOM, 1e200)
    with np.errstate(all="ignore"):
        precision = 1 / noise_std**2
        fits = ((1 + a * a) * precision < limit) & (precision > 1 / limit)

    def decide(norms: Array, *questions: Array) -> list[bool]:
        nonlocal status
        sizes = xp.maximum(norms, xp.abs(b))
        gain, near, *answers = pending.settle(fits, sizes <= LARGEST, *questions)
        if gain and near:
            return answers
        largest = backend.read(xp.max(sizes, axis=1))
        sound = largest <= LARGEST if gain else backend.read(xp.all(fits, axis=(1, 2)))

        def explain(index: int, where: str) -> Cause:
            if gain:
                return Cause(
                    f"The Fisher matrix{where} needs the norms of W's columns, and the sizes "
                    f"of b, to be at most {LARGEST:g}; the largest is {largest[index]:.3g}",
                    ("rescale the inputs to unit variance",),
                )
            return Cause(
                f"The Fisher matrix{where} may leave the range of {net.dtype}: a, noise_std or its "
                "reciprocal is too large",
                ("rescale the output",),
            )

        status = Status(np.where(sound, Code.SOUND, Code.OUT_OF_RANGE), None, explain)
        return [True] * len(questions)

    s, U, basis = span_of(backend, net.parts.W, decide)

    def build() -> Structure:
        tables = coefficient_tables(net.activation, backend, s, b, U)
        layout = net.layout.with_inputs(U.shape[-1])
        core = Entries(backend, layout, tables, s, U, a, precision)
        return Structure(net, core, basis if "W" in layout.trained else None)

    return build, status
