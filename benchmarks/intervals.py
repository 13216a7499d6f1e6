"""How often the regressor's 95% intervals cover the truth: at a teacher's width, and in streams."""

import functools
from unittest import mock

import numpy as np

import ngd_xp as ngd
from ngd_xp.estimators import NaturalGradientRegressor, _starts


def two_units(rows, seed, noise):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 3))
    return x, np.tanh(x[:, 0] - x[:, 1]) + np.tanh(x[:, 2] + 0.5) + noise * rng.normal(size=rows)


def fixed_teacher(seed):
    return two_units(400, seed, 0.1), two_units(200, 100 + seed, 0)


def random_teacher(m, n, rows, noise, seed):
    rng = np.random.default_rng(seed)
    W, a = rng.normal(size=(n, m)) * 1.5 / n**0.5, rng.uniform(0.5, 1.5, m) * rng.choice([-1, 1], m)
    teacher = ngd.Perceptron(W, a, rng.normal(size=m) / 2)
    x, new = np.split(rng.normal(size=(rows + 200, n)), [rows])
    return (x, teacher(x) + noise * rng.normal(size=rows)), (new, teacher(new))


def covered(model, x, y, *, noisy=False):
    mean, std = model.predict(x, return_std=True, include_noise=noisy)
    return np.mean(abs(mean - y) < 1.96 * std)


def at_the_teachers_width(m, draw, seed):
    table, new = draw(seed)
    return covered(NaturalGradientRegressor(m, random_state=seed).fit(*table), *new)


def in_a_stream(rows, seed):
    (x, y), model = two_units(rows, seed, 0.1), NaturalGradientRegressor(5, random_state=seed)
    for some in np.split(np.arange(rows), rows // 100):
        model.partial_fit(x[some], y[some])
    return [covered(model, *two_units(300, 100 + seed, s), noisy=bool(s)) for s in (0, 0.1)]


def main():
    cases = [(2, fixed_teacher, 40)]
    for *shape, seeds in (3, 5, 500, 0.1, 30), (5, 8, 1000, 0.05, 20), (8, 12, 2000, 0.05, 10):
        cases.append((shape[0], functools.partial(random_teacher, *shape), seeds))
    for m, draw, seeds in cases:
        with mock.patch.object(_starts, "_ATTEMPTS", 0):
            alone = np.mean([at_the_teachers_width(m, draw, seed) for seed in range(seeds)])
        pruned = np.mean([at_the_teachers_width(m, draw, seed) for seed in range(seeds)])
        print(f"{m} units: {alone:.0%} for the first fit, {pruned:.0%} with widening and pruning")
    for rows in (300, 1000, 2000, 8000):
        truth, observed = np.mean([in_a_stream(rows, seed) for seed in range(6)], axis=0)
        print(f"A stream of {rows} rows: {truth:.0%} of outputs, {observed:.0%} of observations")


if __name__ == "__main__":
    main()
