"""One damped solve from new weights, by the shape of the network."""

import numpy as np

from .harness import BACKENDS, DIRECT_LIMIT, METHODS, Timed, needs_card, problem, require, solving


class OverN(Timed):
    """Eight units."""

    params = (BACKENDS, ["float64", "float32"], [1_000, 100_000, 1_000_000])
    param_names = ("backend", "dtype", "n")

    @staticmethod
    def prepare(xp, dtype, n):
        return solving(*problem(xp, n, 8, dtype=dtype))

    def time_solve(self, *params):
        self.call()


class OverM(Timed):
    """A thousand inputs."""

    params = (BACKENDS, METHODS, [4, 16, 48, 256])
    param_names = ("backend", "method", "m")

    @staticmethod
    def prepare(xp, method, m):
        if method == "schur" and m > DIRECT_LIMIT:
            raise NotImplementedError("past the size limit of the direct method")
        require(method, m)
        return solving(*problem(xp, 1_000, m), method)

    def time_solve(self, *params):
        self.call()


class MoreUnitsThanInputs(Timed):
    """Sixteen inputs. The weight vectors are dependent, which is the hard case for CG."""

    params = (BACKENDS, [24, 96])
    param_names = ("backend", "m")

    @staticmethod
    def prepare(xp, m):
        return solving(*problem(xp, 16, m))

    def time_solve(self, *params):
        self.call()


class SmallNetworks(Timed):
    """A batch. Each network has 32 inputs and 4 units."""

    params = (BACKENDS, [64, 4_096])
    param_names = ("backend", "networks")

    @staticmethod
    def prepare(xp, networks):
        return solving(*problem(xp, 32, 4, batch=(networks,)))

    def time_solve(self, *params):
        self.call()


class WithMeanAndCov(Timed):
    """Eight units, on inputs with a mean and a dense covariance."""

    params = (BACKENDS, [300, 2_000])
    param_names = ("backend", "n")

    @staticmethod
    def prepare(xp, n):
        needs_card(xp, n > 300)
        index = xp.arange(n)
        mean, cov = xp.cos(index) / np.sqrt(n), 1 / (1 + abs(index - index[:, None]))
        return solving(*problem(xp, n, 8), mean=mean, cov=cov)

    def time_solve(self, *params):
        self.call()
