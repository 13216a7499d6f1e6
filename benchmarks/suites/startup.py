"""What a new process waits for."""

from .harness import Timed

_FIRST_SOLVE = """
import numpy as np
import ngd_xp as ngd

net = ngd.Perceptron.random(1_000, 8, rng=0)
ngd.fisher(net).solve(np.ones(net.parameters.shape), damping=1e-4)
"""


class NewProcess:
    repeat = 3
    warmup_time = 0
    timeout = Timed.timeout

    def setup_cache(self):
        exec(_FIRST_SOLVE, {})  # leaves the compiled kernels on disk

    def timeraw_import(self):
        return "import ngd_xp"

    def timeraw_first_solve(self):
        """The imports, loading the cached kernels and one solve."""
        return _FIRST_SOLVE
