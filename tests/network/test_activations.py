"""The built-in activations on arrays, and the checks on a user's own."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ngd_xp as ngd
from tests.problems import assert_close, build, draw, two_units
from tests.reference import definition
from tests.reference.activations import ACTIVATIONS


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_value_and_slope_keep_relative_accuracy(arrays, name):
    sizes = np.array([0, 1e-12, 1e-3, 0.3, 0.7, 0.71, 2, 9, 25])
    h = np.concatenate([sizes, -sizes])
    net = build(arrays, {"W": np.zeros((len(h), 1, 1)), "b": h[:, None]}, activation=name)
    value, slope, _ = ACTIVATIONS[name]
    x = arrays.put([1.0])
    assert_allclose(arrays.get(net(x)), value(h), rtol=1e-12)
    assert_allclose(
        arrays.get(net.gradient(x, 100.0))[:, 0], (value(h) - 100) * slope(h), rtol=1e-11
    )


def test_own_activation_on_every_back_end(arrays):
    xp = arrays.xp
    parts = draw(3, 3, "Wabc", p=2)
    net = build(arrays, parts, activation=ngd.Activation(xp.sin, xp.cos))
    expected = definition.fisher(**parts, activation=(np.sin, np.cos, []))
    assert_close(arrays.get(ngd.fisher(net).to_dense()), expected)


@pytest.mark.parametrize(("gain", "shift"), [(50, 0), (20, 3.0), (1, 20.0), (0.01, 0)])
@pytest.mark.parametrize("angle", [0.003, 0.2, 1.0])
def test_a_sharp_or_shifted_activation_is_resolved(gain, shift, angle):
    """φ(h) = tanh(gain·(h − shift)) is a tanh network in other coordinates."""
    own = ngd.Activation(
        lambda h: np.tanh(gain * (h - shift)),
        lambda h: gain * (1 - np.tanh(gain * (h - shift)) ** 2),
    )
    W, b = two_units(25, 20, angle), np.array([2.0, -1.0])
    G = ngd.fisher(ngd.Perceptron(W / gain, b=b / gain + shift, activation=own))
    assert_close(G.to_dense(), gain**2 * definition.fisher(W, b=b))


@pytest.mark.parametrize(
    ("activation", "message"),
    [
        (ngd.Activation(np.tanh, np.cos), "derivative does not match"),
        (ngd.Activation(np.sin, lambda h: np.cos(h) * 1.000001), "derivative does not match"),
        (ngd.Activation(lambda h: np.clip(h, -1, 1), lambda h: abs(h) < 1), r"h = -?1\. .*kinks="),
        (ngd.Activation(np.sign, np.zeros_like), "jumps at h = 0"),
        (ngd.Activation(np.sqrt, lambda h: 0.5 / np.sqrt(h)), "not finite"),
        (ngd.Activation(np.sum, np.cos), "elementwise"),
        (ngd.Activation(lambda h: np.sin(h.astype("f4")), np.cos), "float64"),
    ],
)
def test_a_faulty_activation_is_refused(activation, message):
    with pytest.raises(ValueError, match=message):
        ngd.fisher(ngd.Perceptron(**draw(3, 2), activation=activation))


def test_an_activation_may_work_in_place():
    own = ngd.Activation(lambda h: np.tanh(h, out=h), lambda h: np.cosh(h, out=h) ** -2)
    ours, builtin = (ngd.Perceptron(**draw(3, 2), activation=kind) for kind in (own, "tanh"))
    assert_close(ours.gradient([1, 2, 3], 4), builtin.gradient([1, 2, 3], 4))
    assert_close(ngd.fisher(ours).to_dense(), ngd.fisher(builtin).to_dense())


def test_bad_arguments():
    with pytest.raises(TypeError, match="derivative must be a function"):
        ngd.Activation(np.tanh, 1.0)
    with pytest.raises(ValueError, match="kinks contains NaN"):
        ngd.Activation(np.tanh, np.cos, kinks=[np.nan])
    with pytest.raises(ValueError, match=r"'tanh'.*got 'sigmoid'"):
        ngd.Perceptron([[1.0]], activation="sigmoid")
    with pytest.raises(TypeError, match=r"ngd\.Activation"):
        ngd.Perceptron([[1.0]], activation=np.tanh)
