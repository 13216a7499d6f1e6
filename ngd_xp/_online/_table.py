"""Take a compiled rule through a table: by its rows, or in the coordinates of their chunks."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._backend import NUMPY, Array, jobs, sharded, spec
from .._network import Data, Parts, Perceptron
from ._rule import Rule, Runs, kind_of, lesson_of, seconds_of, slice_of

_BLAS_WORK = 2**19  # from this many rows times weights on, a minibatch is quicker as products
_COPIED_ENTRIES = 2**24
_CHUNK_ROWS = 32
_CHUNK_SECONDS = 0.3  # in one call
_LEAST_WIDTH = 256  # of a table on which chunks beat array code


class Reached(NamedTuple):
    net: Perceptron
    before: Array  # θ ahead of the last update, (B, d)
    memory: Array
    losses: jobs.Floats  # (B,)
    made: int  # in this call
    declined: bool  # the next update needs a verdict, so it is left to the optimizer's own code


# From the rule, the networks, the rows in order, the runs to leave alone, and the losses so far.
Engine = Callable[[Rule, Perceptron, jobs.Integers, Any, jobs.Floats], Reached]


@dataclasses.dataclass(frozen=True)
class _Table:
    data: Data
    size: int
    kind: int
    limit: float

    def rows(
        self, rule: Rule, net: Perceptron, order: jobs.Integers, stopped: Any, losses: jobs.Floats
    ) -> Reached:
        data, layout, size = self.data, net.layout, self.size
        most = _COPIED_ENTRIES / (size * layout.n * layout.count)
        count = slice_of(rule, seconds_of(rule, layout, size), layout.count, rule.made, most)
        order = order[:, : count * size]
        if not all(part.dtype == np.float64 and part.flags.carray for part in (data.x, data.z)):
            data, order = data.take(order), np.arange(order.shape[1])[None, :]  # copy only these
        return self._run(rule, net, (data.x, data.z, data.weights), order, stopped, losses)

    def _run(
        self, rule: Rule, net: Perceptron, table: Any, order: Any, stopped: Any, losses: jobs.Floats
    ) -> Reached:
        x, z, weights = table
        weights = x[:, :0, 0] if weights is None else weights[..., 0]
        x, z, weights = (np.require(each, np.float64, ("C", "A", "W")) for each in (x, z, weights))
        source = jobs.Rows(x, z, weights, np.array(order, np.int64, order="C"), rule.made)
        lesson = lesson_of(net.layout, self.kind, self.data.loss, self.size, self.limit)
        wanted = count = math.ceil(order.shape[1] / self.size)
        while True:  # the batch shares its state, so all go back to where the first has declined
            runs = Runs(net, rule, lesson)
            job = runs.job
            job.codes[stopped], job.losses[:] = spec.Code.UNFINISHED, losses
            if count:
                runs.advance("rows", None, source, rule.made, rule.made + count)
            made = int(job.made[~stopped].min(initial=rule.made + count)) - rule.made
            if made == count:
                net = runs.network(job.theta)
                return Reached(net, job.before, job.memory, job.losses, made, made < wanted)
            count = made

    def chunks(
        self, rule: Rule, net: Perceptron, order: jobs.Integers, stopped: Any, losses: jobs.Floats
    ) -> Reached:
        """The same updates, with all the work of size n left to matrix products."""
        backend, xp, layout, data = net.backend, net.backend.xp, net.layout, self.data
        m, n, made, step = layout.m, layout.n, 0, max(1, _CHUNK_ROWS // self.size) * self.size
        # V holds the vectors in input space: the units' weights, and any that the rule keeps.
        V, memory = backend.cast(net.parts.W), rule.memory
        if memory is not None:
            V = xp.concat([V, backend.unravel(backend.cast(memory[:, : m * n]), m, n)], axis=1)
            memory = backend.read(memory[:, m * n :])
        rest = [backend.read(part) for part in net.parts[1:]]
        small = _like(net, Parts(np.zeros((layout.count, m, 1)), *rest))
        seconds = layout.count * step * (rule.seconds + _chunked_seconds(rule, m) * n)
        for at in range(0, order.shape[1], step)[: max(1, int(_CHUNK_SECONDS / seconds))]:
            some = data.take(order[:, at : at + step])
            old, X = V, backend.cast(some.x)
            factor, inverse = _coordinates(backend, V, X)
            held, start = factor[:, : V.shape[1], :], rule.made + made
            small = small.with_parts(small.parts._replace(W=held[:, :m, :]), np.float64)
            kept = memory if memory is None else np.hstack([NUMPY.ravel(held[:, m:, :]), memory])
            z, weights = (
                x if x is None else np.broadcast_to(backend.read(x), (layout.count, *x.shape[1:]))
                for x in (some.z, some.weights)
            )
            table, own = (factor[:, V.shape[1] :, :], z, weights), np.arange(some.rows)[None, :]
            local = dataclasses.replace(rule, memory=kept, made=start)
            reached = self._run(local, small, table, own, stopped, losses)
            if not reached.made:
                break
            small, losses, made, width = (
                reached.net,
                reached.losses,
                made + reached.made,
                m * len(inverse[0]),
            )
            moved = small.parts.W
            if memory is not None:
                turned, memory = np.hsplit(reached.memory, [width])
                moved = np.concat([moved, turned.reshape(moved.shape)], axis=1)
            last = (small.with_flat(reached.before), held[:, :m, :], inverse, old, X)
            V = _combined(backend, moved - held, inverse, old, X)
            if reached.declined:
                break
        if not made:
            return reached

        def wide(small: Perceptron, W: Array) -> Perceptron:
            return net.with_parts(Parts(W, *map(backend.put, small.parts[1:])), net.dtype)

        earlier, began, *rest = last
        before = wide(earlier, _combined(backend, earlier.parts.W - began, *rest)).flat
        if memory is not None:
            memory = xp.concat([backend.ravel(V[:, m:, :]), backend.put(memory)], axis=1)
        return Reached(wide(small, V[:, :m, :]), before, memory, losses, made, reached.declined)


def _like(net: Perceptron, parts: Parts) -> Perceptron:
    """Float64 networks on the host, with a flat batch, that are trained as `net` is."""
    frozen = [name for name in Parts._fields if name not in net.layout.trained]
    W, *rest = (np.asarray(part, np.float64) for part in parts)
    return Perceptron(W.mT, *rest, activation=net.activation, frozen=frozen)


def _coordinates(backend: Any, V: Array, X: Array) -> tuple[jobs.Floats, jobs.Floats]:
    """Short rows F with the inner products of the rows of V and X, and F⁻¹, on the host.

    Where rows are nearly dependent, F is lifted to the size of the products' rounding. F⁻¹ then
    magnifies rounding only along combinations of the rows that are as small, so no digit is lost.
    """
    VV, XV, XX = (backend.read(backend.inner(A, B)) for A, B in ((V, V), (X, V), (X, X)))
    gram = np.block([[VV, XV.mT], [XV, np.broadcast_to(XX, (len(VV), *XX.shape[1:]))]])
    finite = np.isfinite(gram).all(axis=(1, 2), keepdims=True)  # if not, the loop is to decline
    gram = np.where(finite, gram, 0.0)
    lengths = np.sqrt(np.linalg.diagonal(gram))[..., None]
    over = 1 / np.where(lengths > 0, lengths, np.inf)
    values, axes = np.linalg.eigh(gram * over * over.mT)
    roots = np.sqrt(np.maximum(values, np.finfo(np.float64).eps))[:, None, :]
    return np.where(finite, lengths * axes * roots, np.nan), (axes / roots * over).mT


def _combined(backend: Any, change: Array, inverse: Array, V: Array, X: Array) -> Array:
    """The first rows of V, after a change that is given in the chunk's coordinates."""
    shares, count = change @ inverse, V.shape[1]
    result = backend.matmul(backend.put(shares[..., :count] + np.eye(change.shape[1], count)), V)
    result += backend.matmul(backend.put(shares[..., count:]), X)
    return result


def _chunked_seconds(rule: Rule, m: int) -> float:
    """Roughly, for one input of one example."""
    vectors = m if rule.memory is None else 2 * m
    return 2e-9 + 6e-11 * (_CHUNK_ROWS + 4 * vectors + 3 * vectors**2 / _CHUNK_ROWS)


def engine_for(rule: Rule, net: Perceptron, data: Data, size: int) -> Engine | None:
    """The quicker way through `data` in minibatches of this size, or None if array code is."""
    layout, m = net.layout, net.layout.m
    if sharded(data.x, data.z) or data.fixed is not None or not (rule.quick and layout.count):
        return None
    direct = net.backend is NUMPY and (size == 1 or size * layout.n * m <= _BLAS_WORK)
    chunked = rule.isotropic and "W" in layout.trained and 2 * size <= _CHUNK_ROWS
    chunked = chunked and layout.n >= max(_LEAST_WIDTH, 4 * m)
    if direct and chunked:
        saved = 7e-10 * m + rule.seconds_an_input / size - _chunked_seconds(rule, m)
        chunked = saved * layout.n > 3e-5
    hosted = net.backend is NUMPY or isinstance(net.activation, str)
    if not ((direct or chunked) and hosted) or (kind := kind_of(net.activation)) is None:
        return None
    table = _Table(data, size, kind, float(net.backend.xp.finfo(net.dtype).max))
    return table.chunks if chunked else table.rows
