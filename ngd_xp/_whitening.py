"""Move a fitting problem to white inputs and targets of size 1, and move its solution back."""

from dataclasses import dataclass
from typing import NamedTuple

from ._backend import Array, Backend, sharded
from ._network import Data, Parts, Perceptron

# Whitening gives a direction weights of 1/spread, which magnify the rounding of the raw inputs.
# A direction is used only if its spread is this many times that rounding.
_MARGIN_FLOAT64, _MARGIN_FLOAT32 = 1e5, 100.0
# xᵀx resolves second moments down to this share of the greatest. Below it, the SVD of x does.
_GRAM_RANGE = 1e-8
# An output this many times the size of the targets is shrunk before training.
_OVERSHOOT = 4.0


def _average(backend: Backend, x: Array) -> Array:
    return backend.gather(backend.xp.mean(x, axis=1, keepdims=True))


def _energy(backend: Backend, x: Array) -> Array:
    return backend.gather(backend.xp.sum(x * x, axis=(1, 2)))


def _column_sizes(backend: Backend, x: Array) -> Array:
    """Root mean squares, (B, 1, n), with no overflow."""
    xp = backend.xp
    peak = backend.gather(xp.max(xp.abs(x), axis=1, keepdims=True))
    peak = xp.where(peak > 0, peak, xp.ones_like(peak))
    return peak * xp.sqrt(_average(backend, (x / peak) ** 2))


def _size(backend: Backend, x: Array) -> Array:
    """The greatest of the columns' sizes, (B, 1, 1)."""
    return backend.xp.max(_column_sizes(backend, x), axis=2, keepdims=True)


def _mean(backend: Backend, x: Array, wanted: bool) -> Array:
    """Column means, or zeros. Measured from the first row, a constant column's is exact."""
    first = backend.gather(x[:, :1, :])
    return first + _average(backend, x - first) if wanted else backend.xp.zeros_like(first)


def _principal_axes(backend: Backend, x: Array) -> tuple[Array, Array]:
    """Spreads (B, 1, k) and their directions (B, n, k), with k = min(N, n)."""
    xp, (rows, n) = backend.xp, x.shape[1:]
    if rows >= n:
        columns = backend.transposed(x)
        moments, axes = backend.decompose(xp.linalg.eigh, backend.inner(columns, columns) / rows)
        if backend.read(xp.all(moments[:, 0] > _GRAM_RANGE * moments[:, -1])):
            return xp.sqrt(moments)[:, None, :], axes
    x = backend.condensed(x)
    _, values, axes = backend.decompose(lambda A: xp.linalg.svd(A, full_matrices=False), x)
    return values[:, None, :] / rows**0.5, axes.mT


class _Inputs(NamedTuple):
    white: Array  # (B, N, k), with zero columns past the rank
    mixer: Array  # as in Data: if it is not None, `white` has yet to be multiplied by it
    mean: Array  # (B, 1, n)
    whitener: Array  # (B, n, k): white = (x − mean) @ whitener
    colourer: Array  # (B, n, k): its inverse, transposed, on the directions that are used
    rank: Array  # (B,)


def _whiten(backend: Backend, x: Array, centre: bool) -> _Inputs:
    xp, dtype = backend.xp, x.dtype
    margin = _MARGIN_FLOAT32 if dtype == xp.float32 else _MARGIN_FLOAT64
    x = backend.cast(x)
    mean = _mean(backend, x, centre)
    x = x - mean
    sizes = _column_sizes(backend, x)
    floor = margin * float(xp.finfo(dtype).eps) * (xp.abs(mean) + sizes)
    varies = backend.cast(sizes > floor)
    shrink = varies / (sizes + (1 - varies))
    x *= shrink
    spread, axes = _principal_axes(backend, x)
    least = xp.sqrt((floor * shrink) ** 2 @ axes**2) + _MARGIN_FLOAT64 * 2.0**-52
    used = backend.cast(spread > least)
    to_white = axes * (used / (spread + (1 - used)))
    lazy = sharded(x)  # a lazy product would be formed again on every pass, in O(Nn²)
    return _Inputs(
        white=backend.cast(x if lazy else backend.matmul(x, to_white), dtype),
        mixer=to_white if lazy else None,
        mean=mean,
        whitener=shrink.mT * to_white,
        colourer=(sizes * varies).mT * axes * (used * spread),
        rank=backend.cast(xp.sum(used, axis=(1, 2)), xp.int64),
    )


@dataclass(frozen=True)
class Whitened:
    """`net` on `data` is the same function as `original` on the raw data, shifted and scaled."""

    original: Perceptron
    net: Perceptron
    data: Data
    inputs: _Inputs
    scale: Array  # (B, 1, 1), of the targets

    @classmethod
    def of(cls, net: Perceptron, data: Data) -> "Whitened":
        """Centre the inputs only if b is trained, and the targets only if c is."""
        backend, xp, layout = net._backend, net._backend.xp, net._layout
        dtype = data.x.dtype
        W, a, b, c = (backend.cast(part) for part in net._parts)
        inputs = _whiten(backend, data.x, "b" in layout.trained)
        white_W = W @ inputs.colourer
        fixed = None
        if backend.read(xp.any(inputs.rank < layout.n)):  # the start may use the other directions
            whole = backend.matmul(backend.cast(data.x) - inputs.mean, W.mT)
            seen = white_W.mT if inputs.mixer is None else inputs.mixer @ white_W.mT
            fixed = backend.cast(whole - backend.cast(inputs.white) @ seen, dtype)

        # G grows as a², so bring the a that training will end with to a size near 1.
        z = backend.cast(data.z)
        centre = _mean(backend, z, "c" in layout.trained)
        size = _size(backend, z - centre if "a" in layout.trained else a)
        scale = 2 ** xp.round(xp.log2(xp.where(size > 0, size, xp.ones_like(size))))
        white = Parts(
            W=white_W,
            a=a / scale,
            b=b + xp.sum(W * inputs.mean, axis=-1),
            c=(c - centre[:, 0, :]) / scale[:, 0, :],
        )
        z = backend.cast((z - centre) / scale, dtype)
        white_data = Data(backend, inputs.white, z, fixed, inputs.mixer)
        return cls(net, net._with_parts(white, dtype), white_data, inputs, scale)

    def aligned(self) -> tuple[Perceptron, Array]:
        """`net` with its output brought to the targets' level and size, and its loss before.

        Steps would close such a gap by saturating the units, from which training does not recover.
        The loss cannot rise, and only trained parts move.
        """
        backend, xp, net = self.net._backend, self.net._backend.xp, self.net
        a, c, trained = net._parts.a, net._parts.c[:, None, :], net._layout.trained
        without_c = net._parts._replace(c=xp.zeros_like(net._parts.c))
        output = self.data.outputs(without_c, net.activation)
        loss = _energy(backend, output + c - self.data.z) / (2 * output.shape[1])
        if "a" in trained:
            wanted = self.data.z if "c" in trained else self.data.z - c
            have = output - _mean(backend, output, "c" in trained)
            ratio = xp.sqrt(_energy(backend, wanted) / _energy(backend, have))
            gain = xp.where(ratio < 1 / _OVERSHOOT, ratio, xp.ones_like(ratio))[:, None, None]
            a, output = gain * a, gain * output
        if "c" in trained:
            c = _average(backend, self.data.z - output)
        return net._with_parts(net._parts._replace(a=a, c=c[:, 0, :]), net.dtype), loss

    def restore(self, net: Perceptron) -> Perceptron:
        """The raw network. Frozen parts, and directions that the data lack, keep their values."""
        backend, xp = net._backend, net._backend.xp
        W, _, b, c = (backend.cast(part) for part in self.original._parts)
        dW, _, db, dc = (
            backend.cast(new) - backend.cast(old)
            for new, old in zip(net._parts, self.net._parts, strict=True)
        )
        dW = dW @ self.inputs.whitener.mT
        raw = Parts(
            W=W + dW,
            a=backend.cast(net._parts.a) * self.scale,
            b=b + db - xp.sum(dW * self.inputs.mean, axis=-1),
            c=c + dc * self.scale[:, 0, :],
        )
        trained = {name: getattr(raw, name) for name in net._layout.trained}
        return self.original._with_parts(self.original._parts._replace(**trained), net.dtype)
