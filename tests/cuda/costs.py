"""Launches and reads of some calls on the simulated device.

``NUMBA_ENABLE_CUDASIM=1 python -m tests.cuda.costs [case ...]`` prints them as JSON.
"""

import functools
import json
import sys

import numpy as np

import ngd_xp as ngd
from tests.arrays import Arrays
from tests.cuda.counter import counting
from tests.cuda.simulated import installed


def _network(put, n, m, batch=(), dtype=np.float64):
    rng = np.random.default_rng(0)
    W, (a, b) = rng.normal(size=(*batch, n, m)) / n**0.5, rng.normal(size=(2, *batch, m))
    return ngd.Perceptron(*(put(x.astype(dtype)) for x in (W, a, b / 2)))


def _solve(put, damping=1e-4, method="auto", **shape):
    net = _network(put, **shape)
    v = net.parameters
    return lambda: ngd.fisher(net).solve(v, damping=damping, method=method)


# Each takes the function that moves an array to the device, and returns the call to count.
CASES = {
    "solve": functools.partial(_solve, n=1000, m=8),
    "solve, batch": functools.partial(_solve, n=32, m=4, batch=(3,)),
    "solve, float32 batch": functools.partial(_solve, n=32, m=2, batch=(3,), dtype=np.float32),
    "solve, undamped": functools.partial(_solve, n=32, m=2, damping=0.0),
    "solve, few inputs": functools.partial(_solve, n=2, m=2),
    "conjugate gradients": functools.partial(_solve, n=100, m=4, method="cg"),
}


def measure(case):
    with installed():
        call = CASES[case](Arrays("simulated").put)
        with counting() as counts:
            call()
    return counts


if __name__ == "__main__":
    found = {case: measure(case) for case in sys.argv[1:] or CASES}
    print(json.dumps({k: {"launches": x.launches, "reads": x.reads} for k, x in found.items()}))
