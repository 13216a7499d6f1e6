"""The estimators beside scikit-learn's MLP, default against default, over five seeds.

The MLP has the same width and activation, and standardised inputs and targets. Of its solvers adam
and lbfgs, the one with the better mean test score stands for it. The estimators get the raw table.
All run on one BLAS thread: with two, SciPy's and NumPy's contend, and lbfgs is five times slower.
"""

import functools
import time
import warnings

import numpy as np
from sklearn import datasets
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

import ngd_xp as ngd
from ngd_xp.estimators import NaturalGradientClassifier, NaturalGradientRegressor

from .common import machine

UNITS, SEEDS, ROWS = 16, 5, 6_667  # three quarters of the rows are for training


def borehole(seed):
    """The flow of water through a borehole, a standard test of surrogate models."""
    low = [0.05, 100, 63_070, 990, 63.1, 700, 1_120, 9_855]
    high = [0.15, 50_000, 115_600, 1_110, 116, 820, 1_680, 12_045]
    x = np.random.default_rng(seed).uniform(low, high, (ROWS, 8))
    radius, reach, upper, upper_head, lower, lower_head, length, conductivity = x.T
    log = np.log(reach / radius)
    drag = 1 + 2 * length * upper / (log * radius**2 * conductivity) + upper / lower
    return x, 2 * np.pi * upper * (upper_head - lower_head) / (log * drag)


def rand_health_insurance(seed):
    from statsmodels.datasets import randhie

    table = randhie.load_pandas()
    return table.exog.to_numpy(), table.endog.to_numpy()


SMOOTH = {
    "Friedman 1": lambda seed: datasets.make_friedman1(ROWS, noise=0.1, random_state=seed),
    "Friedman 2": lambda seed: datasets.make_friedman2(ROWS, noise=1.0, random_state=seed),
    "teacher": lambda seed: ngd.dynamics.draw(
        ngd.Perceptron.random(20, 8, 100 + seed), ROWS, 0.02, seed
    ),
    "borehole": borehole,
}
REAL = {
    "diabetes": lambda seed: datasets.load_diabetes(return_X_y=True),
    "RAND health insurance": rand_health_insurance,
}
CLASSES = {
    "digits": lambda seed: datasets.load_digits(return_X_y=True),
    "breast cancer": lambda seed: datasets.load_breast_cancer(return_X_y=True),
    "wine": lambda seed: datasets.load_wine(return_X_y=True),
}


def baseline(classifies, solver, seed):
    kind = MLPClassifier if classifies else MLPRegressor
    mlp = kind(hidden_layer_sizes=(UNITS,), activation="tanh", solver=solver, random_state=seed)
    model = make_pipeline(StandardScaler(), mlp)
    return model if classifies else TransformedTargetRegressor(model, transformer=StandardScaler())


def trial(model, split):
    """The test score, and the least time of three whole fits, or of fewer if they are long."""
    x, test_x, y, test_y = split
    seconds = []
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        while len(seconds) < 3 and sum(seconds) < 1.5:
            start = time.perf_counter()
            model.fit(x, y)
            seconds.append(time.perf_counter() - start)
    return model.score(test_x, test_y), min(seconds)


def seconds_to(score, make, split, iterations):
    """The time of the shortest whole fit that reaches this test score, or infinity."""
    x, test_x, y, test_y = split
    model = make(max_iter=1, warm_start=True)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        for count in range(1, iterations + 1):
            if model.fit(x, y).score(test_x, test_y) >= score:
                reached, seconds = trial(make(max_iter=count), split)
                assert reached >= score
                return seconds
    return np.inf


def compare(name, seeds=SEEDS):
    """Arrays over the seeds: (score, seconds) for each side, and our seconds to their score."""
    load, classifies = (SMOOTH | REAL | CLASSES)[name], name in CLASSES
    kind = NaturalGradientClassifier if classifies else NaturalGradientRegressor
    splits = [train_test_split(*load(seed), random_state=seed) for seed in range(seeds)]
    theirs = {
        solver: np.array(
            [trial(baseline(classifies, solver, seed), split) for seed, split in enumerate(splits)]
        )
        for solver in ("adam", "lbfgs")
    }
    solver = max(theirs, key=lambda solver: theirs[solver][:, 0].mean())
    ours, reached = [], []
    for seed, split in enumerate(splits):
        make = functools.partial(kind, UNITS, random_state=seed)
        model = make()
        ours.append((*trial(model, split), model.n_iter_))
        if name in SMOOTH:
            reached.append(seconds_to(theirs[solver][seed, 0], make, split, model.n_iter_))
    return solver, theirs[solver], np.array(ours), np.array(reached)


@threadpool_limits.wrap(1)
def main():
    print(machine())
    for name in SMOOTH | REAL | CLASSES:
        solver, theirs, ours, reached = compare(name)
        (their_score, their_time), (score, seconds, iterations) = theirs.mean(0), ours.mean(0)
        if name in SMOOTH:
            gains = theirs[:, 1] / reached
            scores = f"1 − R² {1 - their_score:.1e} and {1 - score:.1e}"
            low, middle, high = np.sort(gains)[[0, len(gains) // 2, -1]]
            scores += f"; its score {middle:.1f} times sooner ({low:.1f} to {high:.1f})"
        else:
            scores = f"score {their_score:.3f} and {score:.3f}"
        times = f"{their_time:.2f} s and {seconds:.2f} s in {iterations:.0f} iterations"
        print(f"{name}, {solver} and ours: {times}; {scores}", flush=True)


if __name__ == "__main__":
    main()
