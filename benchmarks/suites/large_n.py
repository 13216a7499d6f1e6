"""What a step costs at large n, as ratios within one run. Student and teacher have 4 erf units."""

import functools

import numpy as np

import ngd_xp as ngd

from .harness import Timed, offered, problem
from .online import NOISE, least_seconds

PARTS = {"committee": {}, "trained": {"a": [1.0, -1.0, 0.5, 2.0], "b": [0.1, 0.2, -0.3, 0.0]}}


def simulation(kind, n, steps, runs=None, parts="committee"):
    """The call, already compiled."""
    simulate = offered(offered(ngd, "dynamics"), "simulate")
    pair = ngd.dynamics.random_pair(n, 4, rng=0, runs=runs, activation="erf", student=PARTS[parts])
    options = {"n_inputs": n, "noise_std": NOISE, "rng": 0, "progress": False}
    call = functools.partial(simulate, *pair, kind(0.1 / n), **options)
    call([1])
    return functools.partial(call, [steps])


class Reduced:
    params = ([100, 1_000_000],)
    param_names = ("steps",)
    timeout = Timed.timeout

    def setup(self, steps):
        self.ordinary = simulation(ngd.optim.GradientDescent, 10**6, steps)

    def track_speedup(self, steps):
        draw = functools.partial(np.random.default_rng(0).standard_normal, 10**6)
        ours, theirs = least_seconds(self.ordinary, draw, turns=5)
        return ours / steps / theirs

    track_speedup.unit = "NumPy draws of one example of 10⁶ inputs, an ordinary step"

    def track_larger_n(self, steps):
        larger = simulation(ngd.optim.GradientDescent, 10**9, steps)
        return np.divide(*least_seconds(larger, self.ordinary, turns=5))

    track_larger_n.unit = "steps at n = 10⁶, a step at n = 10⁹"

    def track_many_runs(self, steps):
        many = simulation(ngd.optim.GradientDescent, 10**6, steps // 50, runs=50)
        return np.divide(*least_seconds(many, self.ordinary, turns=5))

    track_many_runs.unit = "steps of a lone run, a step among 50 runs"


class Natural:
    """With a new G at every step."""

    params = (list(PARTS), [100, 50_000])
    param_names = ("parts", "steps")
    unit = "ordinary steps a natural step"
    timeout = Timed.timeout

    def setup(self, parts, steps):
        kinds = (ngd.optim.NaturalGradient, 1), (ngd.optim.GradientDescent, 10)
        self.calls = [simulation(kind, 10**6, k * steps, parts=parts) for kind, k in kinds]

    def track_cost(self, parts, steps):
        return 10 * np.divide(*least_seconds(*self.calls))


class WideTable:
    """`train` with one row and a new G a step, for 16 units and 512 rows."""

    params = ([300, 100_000],)
    param_names = ("n",)
    unit = "ordinary steps in plain NumPy, a natural step"
    timeout = Timed.timeout

    def setup(self, n):
        offered(offered(ngd, "dynamics"), "simulate")  # without the chunks it takes minutes
        self.net = problem(np, n, 16)[0]
        self.x = np.random.default_rng(1).standard_normal((512 if n > 300 else 4, n))

    def track_cost(self, n):
        x, z, net = self.x, np.tanh(self.x[:, 0]), self.net
        natural = ngd.optim.NaturalGradient(0.01 / n, damping=1e-3)

        def plain():
            W, a, b = net.W.T.copy(), net.a.copy(), net.b.copy()
            for row, target in zip(x, z, strict=True):
                hidden = np.tanh(W @ row + b)
                miss = 0.01 / n * (a @ hidden - target)
                delta = miss * a * (1 - hidden**2)
                W -= np.outer(delta, row)
                a, b = a - miss * hidden, b - delta

        def ours():
            ngd.train(net, [(x, z)], optimizer=natural, batch_size=1, progress=False)

        return np.divide(*least_seconds(ours, plain))
