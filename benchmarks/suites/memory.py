"""The host memory of one damped solve."""

import tracemalloc

import numpy as np

from .harness import Timed, problem, require, solve


class Solve:
    params = ([(10_000, 8), (1_000_000, 8), (10_000, 256)],)
    param_names = ("n, m",)
    timeout = Timed.timeout

    def setup_cache(self):
        # The compiler's memory must not count, so this process fills the cache on disk.
        for n, m in (10_000, 8), (64, 32):
            solve(*problem(np, n, m))

    def setup(self, shape):
        n, m = shape
        require("auto", m)
        self.net, self.g = problem(np, n, m)

    def peakmem_process(self, shape):
        """The whole process: interpreter, libraries, inputs and solve."""
        solve(self.net, self.g)

    def track_allocated(self, shape):
        """The most that the solve holds at once in arrays, the result included."""
        solve(self.net, self.g)
        tracemalloc.start()
        try:
            solve(self.net, self.g)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    track_allocated.unit = "bytes"
