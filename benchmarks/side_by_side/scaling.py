"""The paper's Table 1, measured: storage, time and working memory against n."""

import tracemalloc
from typing import NamedTuple

import numpy as np

import ngd_xp as ngd

from ..suites.harness import solve
from .comparison import timed
from .problem import cholesky_solve, damp, problem

FITTED = 3  # slopes use this many of the largest sizes, where fixed costs matter least


class Curve(NamedTuple):
    """One entry for each n. Storage and working memory are in bytes."""

    n: np.ndarray
    storage: np.ndarray
    seconds: np.ndarray
    working: np.ndarray

    def slope(self, cost):
        """The exponent of n in the field `cost`, by least squares on logarithms."""
        return np.polyfit(np.log(self.n[-FITTED:]), np.log(getattr(self, cost)[-FITTED:]), 1)[0]


def _traced(call):
    """The result of `call`, the bytes that it still holds, and the most that it held."""
    tracemalloc.start()
    try:
        return call(), *tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


def _structured(n, m, budget):
    net, g = problem(n, m)
    solve(net, g)
    # The operator keeps the weights, so they are made under the trace and count as its storage.
    storage = _traced(lambda: ngd.fisher(problem(n, m)[0]))[1]
    working = _traced(lambda: solve(net, g))[2]
    return n, storage, timed(lambda: solve(net, g), budget)[1], working


def _dense(n, m, budget):
    net, g = problem(n, m)
    A = damp(ngd.fisher(net).to_dense())
    working = _traced(lambda: cholesky_solve(A, g))[2]
    return n, A.nbytes, timed(lambda: cholesky_solve(A, g), budget)[1], working


def measure(m, structured_n, dense_n, budget):
    """A `Curve` for each method. They end at the given n, and step by ten and by two."""
    plans = {
        "structured": (_structured, [structured_n // 10**k for k in range(4, -1, -1)]),
        "dense": (_dense, [dense_n // 2**k for k in range(4, -1, -1)]),
    }
    return {
        name: Curve(*map(np.array, zip(*(point(n, m, budget) for n in sizes if n), strict=True)))
        for name, (point, sizes) in plans.items()
    }
