"""One damped solve from new weights, tables included, beside its baselines. tanh, float64."""

import tracemalloc

import numpy as np
from scipy.linalg import cho_factor, cho_solve

import ngd_xp as ngd

from .common import machine, median_seconds, seconds

DAMPING = 1e-4


def problem(n, m):
    rng = np.random.default_rng(0)
    return ngd.Perceptron.random(n, m, rng=rng), rng.normal(size=(n + 2) * m)


def solve(net, g):
    return ngd.fisher(net).solve(g, damping=DAMPING)


def residual(net, g):
    step = solve(net, g)
    return np.linalg.norm(ngd.fisher(net) @ step + DAMPING * step - g) / np.linalg.norm(g)


def against_dense(n=1_000, m=8):
    net, g = problem(n, m)
    dense = np.asfortranarray(ngd.fisher(net).to_dense())
    dense[np.diag_indices_from(dense)] += DAMPING

    def dense_solve():
        return cho_solve(cho_factor(dense, lower=True, check_finite=False), g, check_finite=False)

    # Taking turns exposes both to the same spells of noise.
    turns = [(median_seconds(lambda: solve(net, g), 501), seconds(dense_solve)) for _ in range(7)]
    ours, baseline = np.median(turns, axis=0)
    print(
        f"n = {n:,}, m = {m}: {ours * 1e3:.3f} ms; dense Cholesky {baseline * 1e3:,.0f} ms; "
        f"{baseline / ours:,.0f} times faster; residual {residual(net, g):.0e}"
    )


def against_products(n=1_000_000, m=32):
    net, g = problem(n, m)
    W, V, small = net.W, g[: n * m].reshape(m, n).T, np.random.default_rng(1).normal(size=(m, m))
    # The baseline may use whichever memory order suits it.
    orders = [(W, V), (np.ascontiguousarray(W), np.ascontiguousarray(V))]
    baseline = min(
        median_seconds(lambda: (W.T @ W, W.T @ V, V @ small, W @ small), 7)  # noqa: B023
        for W, V in orders
    )
    baseline = min(
        baseline, median_seconds(lambda: (W.T @ W, W.T @ V, small @ V.T, small @ W.T), 7)
    )
    ours = median_seconds(lambda: solve(net, g), 7)
    tracemalloc.start()
    solve(net, g)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(
        f"n = {n:,}, m = {m}: {ours * 1e3:.0f} ms; the four products {baseline * 1e3:.0f} ms; "
        f"{ours / baseline:.2f} times as long; extra memory {peak / W.nbytes:.2f} times W, the "
        f"result included; residual {residual(net, g):.0e}"
    )


if __name__ == "__main__":
    print(machine())
    against_dense()
    against_products()
