"""The estimators' error bars: their formulas, and how well they cover."""

import pickle
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax

import ngd_xp as ngd
from ngd_xp.estimators import NaturalGradientClassifier as Classifier
from ngd_xp.estimators import NaturalGradientRegressor as Regressor
from ngd_xp.estimators import _base, _error_bars
from ngd_xp.estimators._table import Table
from tests.estimators.test_estimators import table, unsettled
from tests.reference import definition


@pytest.mark.parametrize("units", [2, *(pytest.param(m, marks=pytest.mark.slow) for m in (5, 16))])
def test_intervals_cover_the_truth(units):
    covered = []
    for seed in range(40):
        (x, y), (new, truth) = table(400, seed, 0.1), table(200, 100 + seed, 0)
        model = Regressor(units, random_state=seed).fit(x, y)
        mean, std = model.predict(new, return_std=True, include_noise=False)
        observed, wide = table(200, 100 + seed, 0.1)[1], model.predict(new, return_std=True)[1]
        covered.append([abs(mean - truth) < 1.96 * std, abs(mean - observed) < 1.96 * wide])
    assert_allclose(np.mean(covered, axis=(0, 2)), 0.95, atol=0.03)


@pytest.mark.parametrize(
    ("rows", "largest"), [(200, 2500), (8, 16), (4000, 3)], ids=["primal", "dual", "sample-free"]
)
@pytest.mark.parametrize("lags", [False, True])
def test_error_bars_follow_their_formula(monkeypatch, rows, largest, lags):
    monkeypatch.setattr(_error_bars, "_LARGEST", largest)
    rng, alpha, exact = np.random.default_rng(0), 0.3, largest > 3
    parts = [rng.normal(size=shape) for shape in ((3, 3), (3, 2), (3,), (2,))]
    x, new = (
        rng.normal(size=(count, 3)) @ [[1, 0.5, 0], [0, 0.8, 0], [0, 0, 1]] for count in (rows, 5)
    )
    weights = rng.integers(1, 4, rows).astype(float)
    misses = rng.normal(size=(rows, 2)) * [0.1, 0.5 if exact else 0.1]
    fitted = Table(x, definition.forward(*parts, x) + misses, weights)
    bars = _error_bars.ErrorBars(ngd.Perceptron(*parts), fitted, alpha, lags=lags)

    J, j = definition.jacobian(*parts, x), definition.jacobian(*parts, new)
    grams = np.einsum("t,tkd,tke->kde", weights, J, J)
    inverse = np.linalg.inv(grams.sum(0) + alpha * np.eye(20))
    lag = lags * inverse @ np.einsum("t,tkd,tk->d", weights, J, misses)
    noise = (
        weights @ (misses - J @ lag) ** 2 / (weights.sum() - np.trace(inverse @ grams.sum(0)) / 2)
    )
    covariance = (
        inverse @ (np.tensordot(noise, grams, 1) + noise.mean() * alpha * np.eye(20)) @ inverse
    )
    covariance += np.outer(lag, lag)
    assert_allclose(bars.noise, noise, rtol=1e-9 if exact else 1e-3)
    assert_allclose(
        bars(new), np.einsum("tkd,de,tke->tk", j, covariance, j), rtol=1e-8 if exact else 0.15
    )


def test_the_noise_is_found_where_no_matrix_is_formed(monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 30))
    y = np.tanh(x @ rng.normal(size=(30, 2)) / 30**0.5).sum(1) + 0.3 * rng.normal(size=600)
    model = Regressor(random_state=0, n_iter_no_change=3).fit(x, y)
    exact = model.noise_std_
    monkeypatch.setattr(_error_bars, "_LARGEST", 100)  # 513 parameters, of which few are used
    model.fit(x, y)
    assert model.noise_std_ == pytest.approx(exact, rel=0.03)
    assert model.noise_std_ == pytest.approx(0.3, rel=0.1)


@unsettled
@pytest.mark.parametrize(("rows", "largest"), [(90, 2500), (5, 16)], ids=["primal", "dual"])
@pytest.mark.parametrize("task", ["two", "three", "several"])
def test_those_of_probabilities_follow_their_formula(monkeypatch, task, rows, largest):
    monkeypatch.setattr(_error_bars, "_LARGEST", largest)
    x, y = table(rows)
    x, new = (x - x.mean(axis=0)) / x.std(axis=0), table(6, 1)[0]
    labels = {"two": y > np.median(y), "three": y.argsort().argsort() % 3, "several": x > 0}[task]
    model = Classifier(4, alpha=0.5, max_iter=3, random_state=0).fit(x, labels)
    parts = [getattr(model.net_, name) for name in "Wabc"]

    def slopes(x):
        """J, and the Jacobian of the probabilities."""
        J, f = definition.jacobian(*parts, x), definition.forward(*parts, x).reshape(len(x), -1)
        q = softmax(f, axis=1) if task == "three" else expit(f)
        S = q[:, :, None] * (np.eye(f.shape[1]) - q[:, None, :])
        return J, (S if task == "three" else S * np.eye(f.shape[1])) @ J

    H, j = np.einsum("tkd,tke->de", *slopes(x)), slopes(new)[1]
    variance = np.einsum("tkd,de,tke->tk", j, np.linalg.inv(H + 0.5 * np.eye(len(H))), j)
    chances, std = model.predict_proba(new, return_std=True)
    assert_array_equal(chances, model.predict_proba(new))
    assert_allclose(std, np.broadcast_to(np.sqrt(variance), chances.shape), rtol=1e-8)


@pytest.mark.parametrize("rows", [2000, pytest.param(8000, marks=pytest.mark.slow)])
def test_a_streams_intervals_cover_while_it_still_learns(rows):
    covered = []
    for seed in range(6):
        (x, y), (new, truth) = table(rows, seed, 0.1), table(200, 100 + seed, 0)
        model = Regressor(5, random_state=seed)
        for some in np.split(np.arange(rows), rows // 100):
            model.partial_fit(x[some], y[some])
        mean, std = model.predict(new, return_std=True, include_noise=False)
        covered.append(abs(mean - truth) < 1.96 * std)
        assert model.noise_std_ == pytest.approx(0.1, rel=0.3)
    assert 0.9 < np.mean(covered) < 0.99


@unsettled
def test_the_sample_free_matrix_is_factored_once(monkeypatch):
    monkeypatch.setattr(_error_bars, "_LARGEST", 3)
    monkeypatch.setattr(_error_bars, "fisher", spy := mock.Mock(wraps=ngd.fisher))
    x, y = table(50)
    model = Regressor(2, max_iter=1, random_state=0).fit(x, y)
    assert_array_equal(model.predict(x, return_std=True), model.predict(x, return_std=True))
    assert spy.call_count == 1


@unsettled
def test_a_pickle_holds_no_rows_and_a_large_classifiers_no_matrix(monkeypatch):
    x, y = table(50)
    model = Regressor(2, max_iter=1).fit(x, y).partial_fit(x, y)
    assert x[7].tobytes() not in pickle.dumps(model)
    monkeypatch.setattr(_base, "_MOST_PICKLED", 3)
    model = Classifier(2, max_iter=1).fit(x, y > 0)
    with pytest.raises(ValueError, match="pickled without its error bars"):
        pickle.loads(pickle.dumps(model)).predict_proba(x, return_std=True)
    expected = model.predict_proba(x, return_std=True)
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict_proba(x, True), expected)
    monkeypatch.setattr(_error_bars, "_LARGEST", 3)
    with pytest.raises(MemoryError, match="at most 3 parameters"):
        model.fit(x, y > 0).predict_proba(x, return_std=True)
