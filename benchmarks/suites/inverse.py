"""One damped solve from new weights, by the shape of the network."""

from .harness import BACKENDS, DIRECT_LIMIT, METHODS, Timed, problem, require, solve


class OverN(Timed):
    """Eight units."""

    params = (BACKENDS, ["float64", "float32"], [1_000, 100_000, 1_000_000])
    param_names = ("backend", "dtype", "n")

    @staticmethod
    def prepare(xp, dtype, n):
        net, g = problem(xp, n, 8, dtype=dtype)
        return lambda: solve(net, g)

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
        net, g = problem(xp, 1_000, m)
        return lambda: solve(net, g, method)

    def time_solve(self, *params):
        self.call()


class MoreUnitsThanInputs(Timed):
    """Sixteen inputs. The weight vectors are dependent, which is the hard case for CG."""

    params = (BACKENDS, [24, 96])
    param_names = ("backend", "m")

    @staticmethod
    def prepare(xp, m):
        net, g = problem(xp, 16, m)
        return lambda: solve(net, g)

    def time_solve(self, *params):
        self.call()
