"""Estimators and preprocessing maps in files."""

import copy
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ngd_xp as ngd
from ngd_xp import preprocessing
from ngd_xp.estimators import NaturalGradientClassifier as Classifier
from ngd_xp.estimators import NaturalGradientRegressor as Regressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = np.random.default_rng(0).normal(size=(60, 3)) * [1, 2, 0.5] + 1
Y, FRAME = np.sin(X[:, 0]) + X[:, 2], pd.DataFrame(X, columns=list("uvw"))
WORDS = np.array(["low", "mid", "top"])[np.digitize(Y, [1, 2])]
DATA = Path(__file__).parents[1] / "data"
MAPS = {
    "Whitener": preprocessing.Whitener,
    "OnlineWhitener": lambda x: preprocessing.OnlineWhitener(x, 1e-3),
    "Gaussianizer": preprocessing.Gaussianizer,
    "OnlineGaussianizer": preprocessing.OnlineGaussianizer,
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.npz"


def answers(model, x):
    predict = getattr(model, "predict_proba", model.predict)
    return [model.predict(x), *predict(x, return_std=True), model.net_.parameters]


@pytest.mark.parametrize("name", MAPS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_map_comes_back_on_any_device(arrays, path, name, dtype):
    x = arrays.put(X.astype(dtype))
    ngd.save(path, f := MAPS[name](x))
    loaded = ngd.load(path, like=x)
    assert repr(loaded) == repr(f)
    assert_allclose(ngd.load(path)(X.astype(dtype)), arrays.get(f(x)), atol=1e-6)
    if hasattr(f, "update"):
        f, loaded = f.update(x), loaded.update(x)
    assert_array_equal(arrays.get(loaded(x)), arrays.get(f(x)), strict=True)


@pytest.mark.parametrize(
    ("kind", "x", "y", "options"),
    [
        (Regressor, FRAME, Y, {"random_state": np.random.RandomState(0)}),
        (Regressor, np.float32(X), np.float32(X[:, :2] ** 2), {"alpha": np.float64(0.5)}),
        (Regressor, X, Y, {"activation": ngd.Activation(np.sin, np.cos), "hidden_units": 2}),
        (Classifier, X, WORDS, {"random_state": np.random.default_rng(0)}),
        (Classifier, FRAME, WORDS.astype(object), {}),
        (Classifier, X, Y > 1, {}),
        (Classifier, X, X > 1, {}),
    ],
)
def test_an_estimator_predicts_and_goes_on_as_it_would_have(path, kind, x, y, options):
    options = {"hidden_units": 3, "random_state": 0} | copy.deepcopy(options)
    model = kind(max_iter=3, warm_start=True, **options).fit(x, y)
    for method in ("fit", "partial_fit", "partial_fit"):
        ngd.save(path, model)
        loaded = ngd.load(path, activation=options.get("activation"))
        assert vars(loaded).keys() == model.__getstate__().keys()
        for mine, theirs in zip(answers(loaded, x), answers(model, x), strict=True):
            assert_array_equal(mine, theirs, strict=True)
        ends = [getattr(each, method)(x, y) for each in (loaded, model)]
        assert_array_equal(*(each.net_.parameters for each in ends))
        assert loaded.loss_curve_ == model.loss_curve_


@pytest.mark.parametrize("name", ["Regressor", "Classifier", *MAPS])
def test_files_of_format_2_keep_opening(name):
    loaded = ngd.load(DATA / f"v2-{name}.npz")
    found = loaded(X[:2]) if name in MAPS else np.stack(answers(loaded, X[:2])[1:3])
    assert_allclose(found, json.loads((DATA / "v2-fitted.json").read_text())[name], rtol=1e-9)


@pytest.mark.parametrize("name", ["Regressor", "Classifier", *MAPS])
def test_an_array_of_another_shape_is_refused(path, name):
    with np.load(DATA / f"v2-{name}.npz") as file:
        members = dict(file)
    for key, array in members.items():
        if array.size > 1:
            np.savez(path, **members | {key: array[..., :-1]})
            if key != "state.white.W":  # whitening may leave any number of inputs
                with pytest.raises(ValueError, match="inconsistent"):
                    ngd.load(path)


def test_what_cannot_be_saved(path):
    with pytest.raises(ValueError, match="not fitted"):
        ngd.save(path, Regressor())
    with pytest.raises(ValueError, match="activation changed"):
        ngd.save(path, Regressor(2, max_iter=1).fit(X, Y).set_params(activation="relu"))
    with pytest.raises(TypeError, match="library's estimators or maps; got Own"):
        ngd.save(path, type("Own", (Regressor,), {})(2, max_iter=1).fit(X, Y))
