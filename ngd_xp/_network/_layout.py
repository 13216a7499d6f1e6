"""Where each part of a network lies in the flat parameter vector."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from .._backend import Array, Backend


class Parts(NamedTuple):
    """A network's parts, or a direction, in the order of θ. The batch is one leading axis."""

    W: Array  # (B, m, n): one row a unit, as in θ
    a: Array  # (B, m, p)
    b: Array  # (B, m)
    c: Array  # (B, p)


@dataclass(frozen=True)
class Layout:
    """The shapes of a batch of networks, and the names of the parts that are parameters."""

    batch: tuple[int, ...]
    n: int
    m: int
    outputs: tuple[int, ...]  # () for a network whose output has no axis, else (p,)
    trained: tuple[str, ...]

    @property
    def count(self) -> int:
        """B, the number of networks."""
        return math.prod(self.batch)

    @property
    def p(self) -> int:
        return math.prod(self.outputs)

    @property
    def d(self) -> int:
        return sum(map(self.size, self.trained))

    def shape(self, part: str) -> tuple[int, ...]:
        m, p = self.m, self.p
        return {"W": (m, self.n), "a": (m, p), "b": (m,), "c": (p,)}[part]

    def size(self, part: str) -> int:
        return math.prod(self.shape(part))

    def span(self, index: int | str) -> slice:
        """The place in θ of one unit's weights, or of a trained part."""
        if isinstance(index, int):
            return slice(index * self.n, (index + 1) * self.n)
        start = sum(map(self.size, self.trained[: self.trained.index(index)]))
        return slice(start, start + self.size(index))

    def split(self, backend: Backend, theta: Array) -> dict[str, Array]:
        """The trained parts of (..., d), each with the same leading axes."""
        lead = tuple(theta.shape[:-1])
        return {
            part: backend.xp.reshape(theta[..., self.span(part)], (*lead, *self.shape(part)))
            for part in self.trained
        }

    def join(self, backend: Backend, parts: Parts) -> Array:
        """The trained parts as (..., d). The others are ignored."""
        xp, flat = backend.xp, []
        for name in self.trained:
            part = getattr(parts, name)
            flat.append(xp.reshape(part, (*part.shape[: -len(self.shape(name))], self.size(name))))
        return xp.concat(flat, axis=-1)

    def unflatten(self, backend: Backend, x: Array) -> Array:
        """Give (B, ...) the caller's batch axes back."""
        return backend.xp.reshape(x, (*self.batch, *x.shape[1:]))

    def locate(self, index: int) -> str:
        """Words that name network `index` of the flattened batch; empty without a batch."""
        place: list[int] = []
        for size in reversed(self.batch):
            index, within = divmod(index, size)
            place.insert(0, within)
        if not place:
            return ""
        return f" at batch index {place[0] if len(place) == 1 else tuple(place)}"
