"""The speed targets: one damped solve from new weights, tables and checks included, for tanh.

A solve and its baseline are timed in turns, which exposes both to the same spells of noise.
"""

import subprocess
import sys
import time
import tracemalloc

import numpy as np

import ngd_xp as ngd

from .common import machine, median_seconds
from .side_by_side.problem import cholesky_solve, damp
from .suites.harness import DAMPING, problem, solve
from .suites.startup import NewProcess


def in_turns(*calls, turns=7):
    """Each call's median time. A call is a function and how often to repeat it in a turn."""
    rounds = [[median_seconds(*call) for call in calls] for _ in range(turns)]
    return np.median(rounds, axis=0)


def residual(net, g):
    step, norm = solve(net, g), np.linalg.vector_norm
    return np.max(norm(ngd.fisher(net) @ step + DAMPING * step - g, axis=-1) / norm(g, axis=-1))


def allocated(net, g):
    """The most bytes that a solve holds at once, the result included."""
    tracemalloc.start()
    solve(net, g)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def four_products(net, g):
    """The products that a solve cannot avoid, in each memory order. The fastest is the baseline."""
    W, (n, m) = net.W, net.W.shape
    V, small = g[: n * m].reshape(m, n).T, np.random.default_rng(1).normal(size=(m, m))
    Wc, Vc = np.ascontiguousarray(W), np.ascontiguousarray(V)
    return [
        (lambda: (W.T @ W, W.T @ V, V @ small, W @ small), 1),
        (lambda: (W.T @ W, W.T @ V, small @ V.T, small @ W.T), 1),
        (lambda: (Wc.T @ Wc, Wc.T @ Vc, Vc @ small, Wc @ small), 1),
    ]


def against_dense(n=1_000, m=8):
    net, g = problem(np, n, m)
    dense = damp(ngd.fisher(net).to_dense())
    calls = (lambda: solve(net, g), 1001), (lambda: cholesky_solve(dense, g), 1)
    ours, baseline = in_turns(*calls, turns=5)
    yield f"{ours * 1e3:.3f} ms; dense Cholesky {baseline * 1e3:,.0f} ms"
    yield f"{baseline / ours:,.0f} times faster (target 5,000); residual {residual(net, g):.0e}"


def tall(n=1_000_000, m=32):
    (net, g), single, tenth = (
        problem(np, size, m, dtype=dtype)
        for size, dtype in ((n, "float64"), (n, "float32"), (n // 10, "float64"))
    )
    calls = [(lambda case=case: solve(*case), 1) for case in ((net, g), single, tenth)]
    ours, float32, shorter, *products = in_turns(*calls, *four_products(net, g))
    peak = allocated(net, g)
    yield f"{ours * 1e3:.0f} ms; the four products {min(products) * 1e3:.0f} ms"
    yield f"{ours / min(products):.2f} times as long (target 1.3); residual {residual(net, g):.0e}"
    yield f"extra memory {peak / net.W.nbytes:.2f} times W (target 3)"
    yield f"float32 is {ours / float32:.2f} times faster (target 1.5)"
    yield (
        f"ten times n took {ours / shorter:.1f} times the time and "
        f"{peak / allocated(*tenth):.1f} times the memory (target 12)"
    )


def wide(n=10_000, m=256):
    net, g = problem(np, n, m)
    ours, *products = in_turns((lambda: solve(net, g), 1), *four_products(net, g))
    yield f"{ours * 1e3:.0f} ms; the four products {min(products) * 1e3:.0f} ms"
    yield f"{ours / min(products):.2f} times as long (target 5); residual {residual(net, g):.0e}"


def widest(n=10_000, m=1_024):
    script = f"""
import resource, numpy as np
from benchmarks.suites.harness import problem, solve
solve(*problem(np, {n}, {m}))
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
    # A child inherits its parent's peak, so it is started by way of a small process.
    relay = "import subprocess, sys; subprocess.run(sys.argv[1:], check=True)"
    peak = int(subprocess.check_output([sys.executable, "-c", relay, sys.executable, "-c", script]))
    peak *= 1 if sys.platform == "darwin" else 1024
    net, g = problem(np, n, m)
    yield f"{median_seconds(lambda: solve(net, g), 3):.2f} s; residual {residual(net, g):.0e}"
    yield f"the whole process peaked at {peak / 1e9:.2f} GB (target 4)"


def batch(networks=4_096, n=32, m=4):
    net, g = problem(np, n, m, batch=(networks,))
    dense = ngd.fisher(net).to_dense() + DAMPING * np.eye(g.shape[-1])
    ours, baseline = in_turns(
        (lambda: solve(net, g), 1), (lambda: np.linalg.solve(dense, g[..., None]), 1)
    )
    time.sleep(1)  # BLAS's idle threads spin for a while, and would count as work
    cpu, wall = time.process_time(), time.perf_counter()
    for _ in range(5):
        solve(net, g)
    cores = (time.process_time() - cpu) / (time.perf_counter() - wall)
    yield f"{ours * 1e3:.0f} ms on {cores:.2f} cores; numpy.linalg.solve {baseline * 1e3:.0f} ms"
    yield f"{baseline / ours:.1f} times faster (target 1); residual {residual(net, g):.0e}"


def sharp_tables(n=4, m=32):
    net, _ = problem(np, n, m, norm=10.0)
    yield f"{median_seconds(lambda: ngd.fisher(net), 15) * 1e3:.1f} ms (target 50)"


def new_process():
    script = NewProcess().timeraw_first_solve() + "import time; print(time.time())"
    times = []
    for _ in range(7):
        start = time.time()
        times.append(float(subprocess.check_output([sys.executable, "-c", script])) - start)
    yield f"{np.median(times):.2f} s from its launch to its first solution (target 1.5)"


CASES = {
    "n = 1,000, m = 8": against_dense,
    "n = 1,000,000, m = 32": tall,
    "n = 10,000, m = 256": wide,
    "n = 10,000, m = 1,024": widest,
    "4,096 networks of n = 32, m = 4": batch,
    "the tables at norms near 10, n = 4, m = 32": sharp_tables,
    "a new process with a warm cache": new_process,
}

if __name__ == "__main__":
    print(machine())
    for title, case in CASES.items():
        print(title, *case(), sep="\n    ", flush=True)
