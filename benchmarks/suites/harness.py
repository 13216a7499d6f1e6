"""What the suites share: back ends, seeded problems, skips and the timing protocol."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import ngd_xp as ngd

BACKENDS = ["numpy", "cupy"]
METHODS = ["auto", "schur", "cg"]
DAMPING = 1e-4
DIRECT_LIMIT = 127  # the most units that the direct method takes, for n ≥ m


def namespace(backend):
    """The array library. Skips the benchmark if it is CuPy and there is no GPU."""
    if backend == "numpy":
        return np
    try:
        import cupy
    except ModuleNotFoundError as error:
        if error.name != "cupy":
            raise
        raise NotImplementedError("CuPy is not installed") from None
    if not cupy.is_available():
        raise NotImplementedError("there is no CUDA device")
    return cupy


def needs_card(xp, large):
    """Skips a size that would take a CPU too long."""
    if large and xp is np:
        raise NotImplementedError("this size is for a card")


def offered(module, name):
    """A public name. Skips the benchmark if this commit lacks it."""
    if not hasattr(module, name):
        raise NotImplementedError(f"this commit has no {module.__name__}.{name}")
    return getattr(module, name)


def require(method, m):
    """Skips the benchmark if it needs conjugate gradients and this commit has none."""
    if method != "cg" and m <= DIRECT_LIMIT:
        return
    try:
        ngd.fisher(ngd.Perceptron([[1.0]])).inverse(damping=1.0, method="cg")
    except ValueError as error:
        if not str(error).startswith("method must be"):
            raise
        raise NotImplementedError('this commit has no method="cg"') from None


def weights(rng, n, m, batch=(), norm=1.0):
    """Columns in random directions, with norms within 10% of `norm`."""
    rows = rng.standard_normal((*batch, m, n))
    lengths = norm * rng.uniform(0.9, 1.1, (*batch, m))
    rows *= (lengths / np.sqrt(np.vecdot(rows, rows)))[..., None]
    return rows.mT


def problem(xp, n, m, *, batch=(), norm=1.0, activation="tanh", dtype="float64"):
    """A network and a right-hand side, which are the same on every back end and commit."""
    rng = np.random.default_rng(0)
    W = weights(rng, n, m, batch, norm)
    a, b = rng.standard_normal((2, *batch, m))
    net = ngd.Perceptron(*(xp.asarray(x, dtype) for x in (W, a, b / 2)), activation=activation)
    return net, xp.asarray(rng.standard_normal((*batch, (n + 2) * m)), dtype)


def solve(net, g, method="auto", **law):
    """One damped solve from new weights, tables and input checks included."""
    return ngd.fisher(net, **law).solve(g, damping=DAMPING, method=method)


def residual(net, g, step, **law):
    """‖(G + λI)δ − g‖/‖g‖, over the whole batch."""
    error = ngd.fisher(net, **law) @ step + DAMPING * step - g
    return float(((error**2).sum() / (g**2).sum()) ** 0.5)


class Noted(NamedTuple):
    """A call to time, and ``note(result, seconds)``: what the GPU report says beside the time."""

    call: Callable
    note: Callable

    def __call__(self):
        return self.call()


def solving(net, g, method="auto", **law):
    """A solve that notes its residual, and fails the report if it is large."""

    def note(step, seconds):
        error = residual(net, g, step, **law)
        if not error < np.finfo(g.dtype).eps ** (1 / 3):
            raise FloatingPointError(f"The residual is {error:.0e}.")
        return f"residual {error:.0e}"

    return Noted(lambda: solve(net, g, method, **law), note)


@functools.lru_cache(maxsize=1)
def _warmed(prepare, backend, *params):
    xp = namespace(backend)
    work, wait = prepare(xp, *params), (lambda: None) if xp is np else xp.cuda.Device().synchronize
    work()
    wait()
    return work, wait


class Timed:
    """A suite whose first parameter is the back end.

    Its static method ``prepare(xp, *other_parameters)`` returns the call to time, which may be
    `Noted`. `self.work` is that call, already compiled.
    """

    repeat = (3, 50, 0.5)  # least and most samples in a round, and seconds
    timeout = 180  # the first benchmark of a commit compiles the kernels

    def setup(self, *params):
        # asv repeats setup before every sample, so the work is cached.
        self.work, self.wait = _warmed(self.prepare, *params)

    def call(self):
        """The work, and a wait for the device."""
        result = self.work()
        self.wait()
        return result
