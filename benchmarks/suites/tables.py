"""`fisher(net)` on so few inputs that the integrals are all of its cost."""

import ngd_xp as ngd

from .harness import BACKENDS, Timed, problem


class Series(Timed):
    """Norms near 1 on 64 inputs, where the series serves every pair."""

    params = (BACKENDS, ["tanh", "relu"], [8, 128])
    param_names = ("backend", "activation", "m")

    @staticmethod
    def prepare(xp, activation, m):
        net, _ = problem(xp, 64, m, activation=activation)
        return lambda: ngd.fisher(net)

    def time_fisher(self, *params):
        self.call()


class SharpPairs(Timed):
    """Norms near 10 on four inputs, where nearly parallel pairs are integrated on their plane."""

    params = (BACKENDS, [12, 32])
    param_names = ("backend", "m")

    @staticmethod
    def prepare(xp, m):
        net, _ = problem(xp, 4, m, norm=10.0)
        return lambda: ngd.fisher(net)

    def time_fisher(self, *params):
        self.call()
