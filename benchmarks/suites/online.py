"""Online learning, one example a step, and the experiments."""

import functools
import subprocess
import sys
import tempfile
import time

import numpy as np

import ngd_xp as ngd

from .harness import Timed, problem

TEACHER = np.array([-1.1043, 0.4302, 1.1978, 1.5317, -2.2946, -0.7866, 0.4428])
SCHEDULES = {"natural": (0.05, 1.0), "ordinary": (1.25, 8.75)}
NOISE = 0.2


def _require():
    if not hasattr(ngd, "dynamics"):
        raise NotImplementedError("this commit has no online learning")


def _least_seconds(*calls, turns=3):
    """Each call's best time. They are taken in turns, so that noise falls on all alike."""

    def seconds(call):
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return np.min([[seconds(call) for call in calls] for _ in range(turns)], axis=0)


def section_6_1(method, runs, steps):
    """The final weights of the paper's single perceptrons. Drawing the examples is included."""
    teacher = ngd.Perceptron(np.tile(TEACHER[:, None], (runs, 1, 1)), activation="bipolar")
    kind = ngd.optim.NaturalGradient if method == "natural" else ngd.optim.GradientDescent
    optimizer = kind(ngd.optim.search_then_converge(*SCHEDULES[method]))
    start, stream = (
        teacher.with_parameters(0 * teacher.parameters),
        ngd.dynamics.stream(teacher, steps, NOISE, 0),
    )
    return ngd.train(
        start, stream, optimizer=optimizer, batch_size=1, progress=False
    ).net.parameters


def plain_loop(method, steps):
    """One such run in NumPy, with d₁ and d₂ by the trapezoid rule. It draws all at once."""
    normal = np.random.default_rng(0).standard_normal((steps, 8))
    x, (eta, c), w = normal[:, :7], SCHEDULES[method], np.zeros(7)
    z = np.tanh(x @ TEACHER / 2) + NOISE * normal[:, 7]
    nodes, spacing = np.linspace(-10, 10, 801, retstep=True)
    weights = (
        spacing * np.exp(-(nodes**2) / 2) / np.sqrt(2 * np.pi) * np.stack([nodes**0, nodes**2])
    )
    for t in range(1, steps + 1):
        f = np.tanh(w @ x[t - 1] / 2)
        step = (z[t - 1] - f) * (1 - f * f) / 2 * x[t - 1]
        if method == "natural":
            square = w @ w
            d1, d2 = weights @ ((1 - np.tanh(np.sqrt(square) / 2 * nodes) ** 2) / 2) ** 2
            step = step / d1 + (1 / d2 - 1 / d1) * (w @ step) / max(square, 1e-300) * w
        w = w + eta * (1 + c / eta * t) / (1 + c / eta * t + t * t) * step
    return w


class SinglePerceptron:
    """The paper's section 6.1: 400 runs."""

    params = (list(SCHEDULES), [100, 50_000])
    param_names = ("method", "steps")
    unit = "plain NumPy steps a step"
    timeout = Timed.timeout

    def setup(self, method, steps):
        _require()
        section_6_1(method, 2, 10)

    def track_cost(self, method, steps):
        ours, plain = _least_seconds(
            lambda: section_6_1(method, 400, steps), lambda: plain_loop(method, steps)
        )
        return ours / 400 / plain


@functools.cache
def _passes(n):
    net = problem(np, n, 8)[0]
    stream = [ngd.dynamics.draw(net, 2 * n, NOISE, rng=0)]
    fit = functools.partial(ngd.train, net, stream, batch_size=1, epochs=5, progress=False)
    rules = {
        "ordinary": ngd.optim.GradientDescent(1e-4),
        "natural": ngd.optim.NaturalGradient(1e-5, damping=1e-4, refresh=100),
    }
    calls = {name: functools.partial(fit, optimizer=rule) for name, rule in rules.items()}
    _least_seconds(*calls.values(), turns=1)
    return calls


class Steps:
    """10n steps of one network of 8 units. The matrix is refreshed every 100."""

    params = ([10, 1_000],)
    param_names = ("n",)
    timeout = Timed.timeout

    def setup(self, n):
        _require()
        self.calls = _passes(n)

    def time_ordinary(self, n):
        self.calls["ordinary"]()

    def time_natural(self, n):
        self.calls["natural"]()

    def track_cost(self, n):
        ordinary, natural = _least_seconds(*self.calls.values(), turns=7)
        return natural / ordinary

    track_cost.unit = "ordinary steps a natural step"


class Reproduce:
    """The command, in a process of its own."""

    params = (["figure3", "all --quick", "all"],)
    param_names = ("arguments",)
    number = repeat = rounds = 1
    warmup_time = 0
    timeout = 1_200

    def setup(self, arguments):
        _require()

    def time_reproduce(self, arguments):
        with tempfile.TemporaryDirectory() as out:
            code = "import sys; from ngd_xp._cli import main; sys.exit(main())"
            command = [sys.executable, "-c", code, "reproduce", *arguments.split(), "--out", out]
            subprocess.run(command, check=True, capture_output=True)
