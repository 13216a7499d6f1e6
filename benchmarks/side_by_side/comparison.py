"""Each method's time for one damped solve, and its distance from the population answer."""

import importlib.util
import statistics
import time
from typing import NamedTuple

import numpy as np

import ngd_xp as ngd

from ..suites.harness import solve
from .problem import cholesky_solve, damp, population_answer, problem


class Row(NamedTuple):
    method: str
    seconds: float
    error: float


def has_curvlinops():
    return importlib.util.find_spec("curvlinops") is not None


def timed(call, budget):
    """The result of `call`, and its median time over as many calls as fill `budget` seconds."""
    times, end = [], time.perf_counter() + budget
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    return result, statistics.median(times)


def _methods(net, g, samples):
    """Names and calls. What is made here, a baseline's matrix or its samples, is not timed."""
    yield "ngd_xp, from the weights", lambda: solve(net, g)

    dense = damp(ngd.fisher(net).to_dense())
    yield "dense Cholesky, matrix ready-made", lambda: cholesky_solve(dense, g)
    dense = None

    if has_curvlinops():
        from . import sampled

        risk = sampled.empirical_risk(net, samples)
        yield "curvlinops, Gauss-Newton with CG", lambda: sampled.gauss_newton_solve(risk, g)
        yield "curvlinops, K-FAC inverse", lambda: sampled.kfac_solve(risk, g)


def compare(n, m, samples, budget):
    """Yields a `Row` for each method. The error is ‖δ − δ*‖/‖δ*‖."""
    for _, call in _methods(*problem(min(n, 2 * m), m), samples=100):
        call()  # no method pays for its imports or its compilation
    net, g = problem(n, m)
    exact = population_answer(net, g)
    for method, call in _methods(net, g, samples):
        step, seconds = timed(call, budget)
        yield Row(method, seconds, np.linalg.norm(step - exact) / np.linalg.norm(exact))
