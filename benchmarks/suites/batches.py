"""One damped solve for each of many small networks."""

from .harness import BACKENDS, Timed, problem, solve


class SmallNetworks(Timed):
    """Each has 32 inputs and 4 units."""

    params = (BACKENDS, [64, 4_096])
    param_names = ("backend", "networks")

    @staticmethod
    def prepare(xp, networks):
        net, g = problem(xp, 32, 4, batch=(networks,))
        return lambda: solve(net, g)

    def time_solve(self, *params):
        self.call()
