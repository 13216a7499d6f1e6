"""A user's own models: the checks on their methods, and the score from differences."""

import abc
import dataclasses
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ngd_xp import optim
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
    with pytest.raises(ValueError, match="one point"):
        model.quadrature([[1], [2]])
    assert of(lambda t, x: np.log(t * x)).log_prob([1], [0, 1]).tolist() == [-np.inf, 0]
    same = sg.Chart(of(lambda t, x: np.log(t * x)), ["s"], lambda a: a, lambda a: [[1]])
    assert same.log_prob([1], 0) == -np.inf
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


def test_a_mixin_keeps_its_place_in_a_diamond():
    class Doubled:
        def fisher(self, theta):
            return 2 * super().fisher(theta)

    @dataclasses.dataclass(slots=True)  # which builds the class a second time
    class Left(Doubled, Normal):
        pass

    class Right(Doubled, Normal):
        def fisher(self, theta):
            return 3 * super().fisher(theta)

    both = type("Both", (Left, Right), {})()
    assert_allclose(both.fisher([[0, 1]]), [np.diag([6, 12])])
    assert_allclose(sg.standard_errors(Left(), [0, 1]), [2**-0.5, 0.5])


def test_a_subclass_of_a_built_in_keeps_the_rest_of_it():
    class Narrow(sg.ARMA):
        bounds = {"a1": (0, 0.5)}  # noqa: RUF012

        def kl(self, truth, theta):
            return super().kl(theta, truth)

    model, plain, start = Narrow(), sg.ARMA(), [0.4, 0.1]
    assert model.kl(start, [[0.2, 0.3]]) == plain.kl([0.2, 0.3], start)
    for theta, words in (([0.6, 0], "a1 must lie"), ([0.2, 2], "not invertible")):
        with pytest.raises(ValueError, match=words):
            sg.standard_errors(model, theta)
    options = {"optimizer": optim.AdaptiveNaturalGradient(1e-3), "batch_size": 4, "epochs": 1}
    ends = (sg.learn(x, start, x.sample(start, 8, 0), rng=0, **options) for x in (model, plain))
    assert_array_equal(*(end.parameters for end in ends))


def test_abstract_methods_and_late_ones():
    class Abstract(sg.Model, abc.ABC):
        @abc.abstractmethod
        def log_prob(self, theta, data): ...

    with pytest.raises(TypeError, match="abstract"):
        Abstract()
    late = type("Late", (Poisson,), {})
    late.fisher = lambda self, theta: [[4.0]]
    assert sg.standard_errors(late(), [3.0]) == 0.5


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


def test_a_model_of_a_notebook_travels_by_value():
    cloudpickle = pytest.importorskip("cloudpickle")
    model = pickle.loads(cloudpickle.dumps(of(lambda t, x: -((x - t) ** 2) / 2)))
    assert_allclose(model.score([[0], [1]], 3), [[3], [2]])
