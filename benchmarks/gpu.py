"""Solves on a CUDA device, from new weights and with the tables included. tanh, float64."""

import numpy as np

import ngd_xp as ngd

from .common import median_seconds
from .crossover import direct_or_iterative
from .suites.harness import DAMPING, solve

SHAPES = [(1, 1_000, m, 1) for m in (32, 64, 80, 96, 112, 127)]
SHAPES += [(1, 32, 128, 1), (64, 100, 40, 1), (1_024, 100, 20, 1)]


def problem(xp, batch, n, m):
    normal = xp.random.default_rng(0).standard_normal
    W = normal((*batch, m, n)).mT / np.sqrt(n)
    return ngd.Perceptron(W, normal((*batch, m)), normal((*batch, m)) / 2), normal(
        (*batch, (n + 2) * m)
    )


def dense_matrices(xp, net, step=5_000):
    """The damped matrices of a batch, formed a slice at a time to stay within the size limit."""
    batch, d = net.parameters.shape
    dense = xp.empty((batch, d, d))
    for start in range(0, batch, step):
        part = ngd.Perceptron(*(x[start : start + step] for x in (net.W, net.a, net.b)))
        dense[start : start + step] = ngd.fisher(part).to_dense() + DAMPING * xp.eye(d)
    return dense


def report(xp, synchronize, inputs=10_000_000, networks=100_000, wide=(100_000, 1_024)):
    def milliseconds(call):
        def finished():
            call()
            synchronize()

        return 1e3 * median_seconds(finished, 9)

    def row(label, net, g, target):
        time = milliseconds(lambda: solve(net, g))
        step = solve(net, g)
        residual = xp.linalg.norm(ngd.fisher(net) @ step + DAMPING * step - g) / xp.linalg.norm(g)
        print(f"{label:48}{time:10.1f}{target:12}{float(residual):10.0e}")

    print(f"{'':48}{'ms':>10}{'H100 target':>12}{'residual':>10}")
    row(f"n = {inputs:,}, m = 32", *problem(xp, (), inputs, 32), 15)
    row(f"n = {wide[0]:,}, m = {wide[1]:,}", *problem(xp, (), *wide), 200)
    net, g = problem(xp, (networks,), 32, 4)
    row(f"{networks:,} networks of n = 32, m = 4", net, g, 50)
    dense = dense_matrices(xp, net)
    baseline = milliseconds(lambda: xp.linalg.solve(dense, g[..., None]))
    print(f"{'  linalg.solve on their dense matrices':48}{baseline:10.1f}")


if __name__ == "__main__":
    import cupy

    device = cupy.cuda.Device()
    name = cupy.cuda.runtime.getDeviceProperties(device.id)["name"].decode()
    print(f"{name}; CuPy {cupy.__version__}")
    report(cupy, device.synchronize)
    direct_or_iterative(cupy, device.synchronize, SHAPES)
