"""A user's own models: the checks on their methods, and the score from differences."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ngd_xp import singular as sg
from tests.singular.models import Normal, Poisson


def density(x, mean, scale):
    return np.exp(-(((x - mean) / scale) ** 2) / 2) / scale


def of(log_prob):
    members = {"names": ("t",), "log_prob": staticmethod(lambda theta, x: log_prob(theta[0], x))}
    return type("Own", (sg.Model,), members)()


def test_overrides_are_checked():
    model = Poisson()
    assert_array_equal(model.sample([3], 4, rng=0), np.random.default_rng(0).poisson(3, 4))
    assert_allclose(pickle.loads(pickle.dumps(model.log_prob))([3], 0), -3)
    for call in (
        lambda: model.sample([-1], 2),
        lambda: model.log_prob([-1], [2]),
        lambda: model.quadrature([-1]),
    ):
        with pytest.raises(ValueError, match="rate must lie"):
            call()
    with pytest.raises(ValueError, match="one theta"):
        model.quadrature([[1], [2]])
    assert of(lambda t, x: np.log(t * x)).log_prob([1], [0, 1]).tolist() == [-np.inf, 0]
    with pytest.raises(ValueError, match="not finite"):
        of(lambda t, x: np.log(t * x)).log_prob([1], [-1])


def test_super_and_mixins_run_once():
    class Doubled:
        def fisher(self, theta):
            return 2 * super().fisher(theta)

    class Own(Doubled, Normal):
        pass

    class BuiltIn(Doubled, sg.Cone):
        pass

    points = [[1, 2], [3, 4]]
    assert_allclose(Own().fisher(points), 2 * Normal().fisher(points))
    assert_allclose(BuiltIn().fisher(points), 2 * sg.Cone().fisher(points))


def test_a_new_density_does_not_inherit_old_formulas():
    def log_prob(self, theta, data):
        return Normal.log_prob(self, theta, data - 1)

    with pytest.raises(TypeError, match="built-in model"):
        type("Shifted", (sg.GaussianMixture,), {"log_prob": log_prob})
    with pytest.raises(TypeError, match="inherits Normal's score"):
        type("Shifted", (Normal,), {"log_prob": log_prob})
    kept = {name: getattr(Normal, name) for name in ("fisher", "kl", "kl_grad")}
    model = type("Shifted", (Normal,), {"log_prob": log_prob, "score": sg.Model.score, **kept})()
    assert_allclose(model.score([0, 2], [4]), Normal().score([0, 2], [3]), rtol=1e-9)


@pytest.mark.parametrize("scale", [1e-9, 1e-5, 1e-2, 1, 1e4, 1e9, 1e18])
def test_differences_find_a_parameters_scale(scale):
    model = of(lambda t, x: np.log(0.9 * density(x, t, scale) + 0.1 * density(x, 0, 10 * scale)))
    peak, rest = 0.9 * density(1, 0, 1), 0.1 * density(1, 0, 10)
    assert_allclose(model.score([0], scale), peak / (peak + rest) / scale, rtol=1e-8)


def test_a_wide_normal_has_its_bound():
    class Wide(sg.Model):
        names, log_prob = Normal.names, Normal.log_prob

        def quadrature(self, theta):
            z, weights = np.polynomial.hermite_e.hermegauss(9)
            return theta[0] + theta[1] * z, weights / weights.sum()

    assert_allclose(sg.standard_errors(Wide(), [0, 1e9]), [1e9, 1e9 / 2**0.5], rtol=1e-8)


def test_differences_at_a_kink_and_with_no_effect():
    assert_allclose(of(lambda t, x: -abs(x - t)).score([1], [0, 1, 2]).ravel(), [-1, 0, 1], 0, 1e-9)
    assert of(lambda t, x: -x).score([1], 2) == 0
