"""A student learns a noisy teacher with 20 inputs and 4 units."""

import numpy as np

import ngd_xp as ngd

from .harness import BACKENDS, Timed, weights


def _lesson(xp, rows):
    """The student, the inputs and the targets."""
    rng = np.random.default_rng(0)
    teacher, student = ((weights(rng, 20, 4), *rng.uniform(0.5, 1.0, (2, 4))) for _ in range(2))
    x = rng.standard_normal((rows, 20))
    z = ngd.Perceptron(*teacher)(x) + 0.1 * rng.standard_normal(rows)
    return ngd.Perceptron(*map(xp.asarray, student)), xp.asarray(x), xp.asarray(z)


class Epochs(Timed):
    """The cost of the whitening and ten steps."""

    params = (BACKENDS, [1_000, 100_000])
    param_names = ("backend", "rows")

    @staticmethod
    def prepare(xp, rows):
        lesson = _lesson(xp, rows)
        return lambda: ngd.train(*lesson, epochs=10, progress=False)

    def time_train(self, *params):
        self.call()


class Convergence:
    """The number of steps that the default optimizer needs on 10,000 rows."""

    unit = "epochs"
    timeout = Timed.timeout

    def track_epochs(self):
        result = ngd.train(*_lesson(np, 10_000), progress=False)
        if not result.converged:
            raise RuntimeError(result.reason)
        return len(result.loss) - 1
