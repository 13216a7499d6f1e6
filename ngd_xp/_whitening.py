"""Move a fitting problem to white inputs and targets of size 1, and move its solution back."""

from dataclasses import dataclass

from ._backend import Array, Backend
from ._network import Data, Parts, Perceptron

# Directions of the standardised inputs with less variance than this, relative to the greatest,
# hold rounding error alone.
_RANK_FLOAT64, _RANK_FLOAT32 = 1e-12, 1e-10


def _column_sizes(backend: Backend, x: Array) -> Array:
    """Root mean squares, (B, 1, n), with no overflow."""
    xp = backend.xp
    peak = xp.max(xp.abs(x), axis=1, keepdims=True)
    peak = xp.where(peak > 0, peak, xp.ones_like(peak))
    return peak * xp.sqrt(xp.mean((x / peak) ** 2, axis=1, keepdims=True))


def _principal_axes(backend: Backend, x: Array) -> tuple[Array, Array]:
    """Second moments (B, 1, k) and their directions (B, n, k), with k = min(N, n)."""
    xp, (rows, n) = backend.xp, x.shape[1:]
    if rows >= n:
        moments, axes = xp.linalg.eigh(backend.inner(x.mT, x.mT) / rows)
        return moments[:, None, :], axes
    _, values, axes = xp.linalg.svd(x, full_matrices=False)
    return values[:, None, :] ** 2 / rows, axes.mT


@dataclass(frozen=True)
class Whitened:
    """`net` on `data` is the same function as `original` on the raw data, divided by `scale`."""

    original: Perceptron
    net: Perceptron
    data: Data
    mean: Array  # (1 or B, 1, n)
    whitener: Array  # (1 or B, n, k); its columns are zero past the rank
    scale: Array  # (1 or B,)

    @classmethod
    def of(cls, net: Perceptron, data: Data) -> "Whitened":
        """Centre only if b is trained, and scale targets only if a is: those absorb the change."""
        backend, xp, trained = net._backend, net._backend.xp, net._layout.trained
        dtype = data.x.dtype
        x = backend.cast(data.x)
        # Measuring from the first row makes a constant column exactly zero.
        mean = x[:, :1, :] + xp.mean(x - x[:, :1, :], axis=1, keepdims=True)
        mean = mean if "b" in trained else xp.zeros_like(mean)
        x = x - mean
        sizes = _column_sizes(backend, x)
        varies = backend.cast(sizes > xp.finfo(dtype).eps * xp.abs(mean))
        shrink = varies / (sizes + (1 - varies))
        x = x * shrink
        moments, axes = _principal_axes(backend, x)
        cutoff = _RANK_FLOAT32 if dtype == xp.float32 else _RANK_FLOAT64
        kept = backend.cast(moments > cutoff * xp.max(moments, axis=-1, keepdims=True))
        spread = xp.sqrt(moments * kept + (1 - kept))
        to_white = axes * (kept / spread)

        z = backend.cast(data.z)
        centred = z - xp.mean(z, axis=1, keepdims=True) if "c" in trained else z
        size = xp.max(_column_sizes(backend, centred), axis=(1, 2))
        size = xp.where(size > 0, size, xp.ones_like(size))
        scale = 2 ** xp.round(xp.log2(size)) if "a" in trained else xp.ones_like(size)

        W, a, b, c = (backend.cast(part) for part in net._parts)
        white = Parts(
            W=(W * sizes) @ (axes * (kept * spread)),
            a=a / scale[:, None, None],
            b=b + xp.sum(W * mean, axis=-1),
            c=c / scale[:, None],
        )
        x, z = backend.cast(x @ to_white, dtype), backend.cast(z / scale[:, None, None], dtype)
        whitener = shrink.mT * to_white
        return cls(net, net._with_parts(white, dtype), Data(backend, x, z), mean, whitener, scale)

    def restore(self, net: Perceptron) -> Perceptron:
        """The raw network. Frozen parts, and directions that the data lack, keep their values."""
        backend, xp = net._backend, net._backend.xp
        W, a, b, c = (backend.cast(part) for part in self.original._parts)
        dW, da, db, dc = (
            backend.cast(new) - backend.cast(old)
            for new, old in zip(net._parts, self.net._parts, strict=True)
        )
        dW = dW @ self.whitener.mT
        raw = Parts(
            W=W + dW,
            a=a + da * self.scale[:, None, None],
            b=b + db - xp.sum(dW * self.mean, axis=-1),
            c=c + dc * self.scale[:, None],
        )
        return self.original._with_parts(raw, net.dtype)
