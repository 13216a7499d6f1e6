"""The estimators beside scikit-learn's MLP and SciPy's `least_squares`, over five seeds.

The others have the same width and activation, and standardised inputs and targets. The estimators
get the raw table. Times are CPU seconds on one BLAS thread, with the two sides taking turns.
"""

import functools
import time
import warnings

import numpy as np
from scipy.optimize import least_squares
from sklearn.base import BaseEstimator, RegressorMixin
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
from .estimator_tables import HELD_OUT, NOISE_FREE, SMOOTH, TUNED_ON

UNITS, SEEDS, ITERATIONS = 16, 5, 200


class LeastSquares(RegressorMixin, BaseEstimator):
    """SciPy's default method, with the exact Jacobian, from a start like the estimators'."""

    def __init__(self, seed):
        self.seed = seed

    def fit(self, x, y):
        normal, n, m = np.random.default_rng(self.seed).normal, x.shape[1], UNITS
        W, a, b = normal(0, 0.5 / n**0.5, (n, m)), normal(0, 1.5 / m**0.5, m), normal(0, 0.5, m)
        start = ngd.Perceptron(W, a, b, 0.0)
        at = start.with_parameters
        found = least_squares(
            lambda theta: at(theta)(x) - y,
            start.parameters,
            lambda theta: at(theta).jacobian(x),
            max_nfev=ITERATIONS,
        )
        self.net_ = at(found.x)
        return self

    def predict(self, x):
        return self.net_(x)


def baseline(classifies, rival, seed):
    kind = MLPClassifier if classifies else MLPRegressor
    mlp = kind(hidden_layer_sizes=(UNITS,), activation="tanh", solver=rival, random_state=seed)
    model = make_pipeline(StandardScaler(), LeastSquares(seed) if rival == "least_squares" else mlp)
    return model if classifies else TransformedTargetRegressor(model, transformer=StandardScaler())


def trial(model, split):
    """The test score, and the least time of three whole fits, or of fewer if they are long."""
    x, test_x, y, test_y = split
    seconds = []
    while len(seconds) < 3 and sum(seconds) < 0.2:
        start = time.process_time()
        model.fit(x, y)
        seconds.append(time.process_time() - start)
    return model.score(test_x, test_y), min(seconds)


def seconds_to(score, make, split, iterations):
    """The time of the shortest whole fit that reaches this test score, or infinity."""
    x, test_x, y, test_y = split
    model = make(max_iter=1, warm_start=True)
    for count in range(1, iterations + 1):
        if model.fit(x, y).score(test_x, test_y) >= score:
            reached, seconds = trial(make(max_iter=count), split)
            assert reached >= score
            return seconds
    return np.inf


def compare(load, rival, seeds=SEEDS):
    """Arrays over the seeds: (score, seconds) for each side, and our seconds to their score."""
    theirs, ours, reached = [], [], []
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        for seed in range(seeds):
            split = train_test_split(*load(seed), random_state=seed)
            classifies = split[2].dtype.kind != "f"
            kind = NaturalGradientClassifier if classifies else NaturalGradientRegressor
            make = functools.partial(kind, UNITS, random_state=seed)
            theirs.append(trial(baseline(classifies, rival, seed), split))
            ours.append(trial(model := make(), split))
            if rival != "adam":
                reached.append(seconds_to(theirs[-1][0], make, split, model.n_iter_))
    return np.array(theirs), np.array(ours), np.array(reached)


def beside_the_default():
    print("Test score of adam and ours, their seconds, and the ratio of those")
    ratios = []
    for name, load in (SMOOTH | TUNED_ON | HELD_OUT).items():
        theirs, ours = (side.mean(axis=0) for side in compare(load, "adam")[:2])
        ratios.append(ours[1] / theirs[1])
        times = f"{theirs[1]:.2f} | {ours[1]:.2f} | {ratios[-1]:.2f}"
        print(f"| {name} | {theirs[0]:.4f} | {ours[0]:.4f} | {times} |", flush=True)
    print(f"The median ratio is {np.median(ratios):.2f}, and the greatest {max(ratios):.2f}.")


def race(rival, tables):
    print(f"Median √(1 − R²) of {rival} and ours, their seconds, and times sooner to its error")
    for name, load in tables.items():
        theirs, ours, reached = compare(load, rival)
        (their_score, their_time), (score, seconds) = np.median([theirs, ours], axis=1)
        low, middle, high = np.quantile(theirs[:, 1] / reached, [0, 0.5, 1])
        errors = f"{(1 - their_score) ** 0.5:.1e} | {(1 - score) ** 0.5:.1e}"
        times = f"{their_time:.2f} | {seconds:.2f} | {middle:.1f} ({low:.1f} to {high:.1f})"
        print(f"| {name} | {errors} | {times} |", flush=True)


@threadpool_limits.wrap(1)
def main():
    print(machine())
    beside_the_default()
    race("lbfgs", SMOOTH)
    race("least_squares", NOISE_FREE)


if __name__ == "__main__":
    main()
