"""What every model must satisfy, and how it meets bad input."""

import pickle

import array_api_strict as strict
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ngd_xp as ngd
from ngd_xp import singular as sg
from tests.singular.models import CASES, MIXTURE, Normal, Poisson, Z, erf_units, log_scale


@pytest.fixture(params=CASES)
def case(request):
    model, theta = CASES[request.param]
    return model, np.array(theta)


def differences(f, theta, h=1e-5):
    return np.stack([(f(theta + e) - f(theta - e)) / (2 * h) for e in h * np.eye(len(theta))], -1)


def test_the_score_has_mean_zero_and_covariance_g(case):
    model, theta = case
    n = 20_000
    scores = model.score(theta, model.sample(theta, n, np.random.default_rng(0)))
    products = scores[:, :, None] * scores[:, None, :]
    assert (np.abs(scores.mean(0)) < 4.5 * scores.std(0) / n**0.5).all()
    assert (np.abs(products.mean(0) - model.fisher(theta)) < 4.5 * products.std(0) / n**0.5).all()


def test_kl_is_half_the_squared_length_of_a_small_step(case):
    model, theta = case
    step = np.random.default_rng(0).normal(size=model.dim)
    step *= 1e-3 / np.linalg.norm(step)
    assert_allclose(model.kl(theta, theta + step), step @ model.fisher(theta) @ step / 2, rtol=0.01)
    assert abs(model.kl(theta, theta)) < 1e-14


def test_derivatives_match_differences_and_kl_its_definition(case):
    model, truth = case
    theta, data = 0.9 * truth + 0.03, model.sample(truth, 20_000, np.random.default_rng(1))
    slopes = differences(lambda point: model.log_prob(point, data[:9]), theta)
    assert_allclose(model.score(theta, data[:9]), slopes, atol=1e-7)
    slopes = differences(lambda point: model.kl(truth, point), theta)
    assert_allclose(model.kl_grad(truth, theta), slopes, atol=1e-8)
    ratios = model.log_prob(truth, data) - model.log_prob(theta, data)
    assert abs(ratios.mean() - model.kl(truth, theta)) < 4.5 * ratios.std() / len(data) ** 0.5


def test_the_bound_inverts_g_and_the_hessian_is_g(case):
    model, theta = case
    G = model.fisher(theta)
    assert_allclose(sg.covariance_bound(model, theta, 4) @ G, np.eye(model.dim) / 4, atol=1e-9)
    assert_allclose(sg.loss_hessian(model, theta, truth=theta), G, atol=1e-7 * G.max())


@pytest.mark.parametrize("name", [name for name in CASES if name != "a user's chart"])
def test_a_batch_is_its_members(name):
    model, truth = CASES[name]
    thetas = np.array([[0.9], [1.0]])[..., None] * truth
    own = model.sample(thetas, 3, rng=0)
    assert own.shape == (2, 1, 3, *model.event_shape)
    for i in range(2):
        one = thetas[i, 0]
        pairs = [
            (model.log_prob(thetas, own), model.log_prob(one, own[i, 0])),
            (model.score(thetas, own[0, 0]), model.score(one, own[0, 0])),
            (model.score(thetas, own[0, 0, 0]), model.score(one, own[0, 0])[0]),
            (model.fisher(thetas), model.fisher(one)),
            (model.kl(truth, thetas), model.kl(truth, one)),
            (model.kl_grad(truth, thetas), model.kl_grad(truth, one)),
        ]
        for many, single in pairs:
            assert_allclose(many[i, 0], single, atol=1e-12)
    none = np.empty((0, model.dim))
    assert sg.standard_errors(model, none).shape == model.kl_grad(truth, none).shape == none.shape
    assert model.score(truth, model.sample(truth, 0)).shape == none.shape
    assert_allclose(pickle.loads(pickle.dumps(model)).fisher(truth), model.fisher(truth))


def test_a_users_model_follows_from_its_density():
    assert_allclose(Poisson().fisher([[3.0], [1e-4]]).ravel(), [1 / 3, 1e4], rtol=1e-9)
    assert_allclose(Poisson().kl([3.0], [2.0]), 3 * np.log(1.5) - 1, rtol=1e-13)
    assert_allclose(Poisson().kl_grad([3.0], [2.0]), [-0.5], rtol=1e-9)


def test_a_users_singular_model_gets_no_bound():
    class Product(Poisson):
        names, bounds = ("a", "b"), {}

        def log_prob(self, theta, data):
            return super().log_prob([theta[0] * theta[1]], data)

    with pytest.raises(ngd.SingularFisherError, match="some change of a, b"):
        sg.covariance_bound(Product(), [1.3, 2.1])


class Bare(sg.Model):
    names = ("m",)


class Unweighted(Poisson):
    def quadrature(self, theta):
        return np.arange(5.0), np.ones(5)


class Summed(Poisson):
    def log_prob(self, theta, data):
        return super().log_prob(theta, data).sum()


FIRING, CONE, NET = sg.NeuralFiring(2), sg.Cone(), ngd.Perceptron([[1.0]])
BAD = [
    (lambda: MIXTURE.fisher([1.2, 0, 1]), ValueError, r"v must lie in \[0, 1\], got 1.2"),
    (lambda: MIXTURE.kl([-1, 0, 1], [0, 0, 1]), ValueError, "truth is outside.* v must"),
    (lambda: MIXTURE.fisher([[0, 0, 1], [2, 0, 1]]), ValueError, "theta at batch index 1"),
    (lambda: MIXTURE.fisher([0, 1]), ValueError, r"\(\.\.\., 3\), for \(v, w1, w2\)"),
    (lambda: MIXTURE.fisher([0.3, np.nan, 1]), ValueError, "theta contains NaN"),
    (lambda: MIXTURE.fisher([0.0, 0, 35]), ValueError, "not finite in float64"),
    (lambda: MIXTURE.fisher(strict.ones(3)), TypeError, "NumPy alone"),
    (lambda: MIXTURE.score([0.3, 0, 1], np.ones((4, 1))), ValueError, "data must have shape"),
    (lambda: MIXTURE.kl(np.ones((2, 3)), np.ones((3, 3))), ValueError, "never broadcast"),
    (lambda: MIXTURE.separation_chart().fisher([0, 1, 2]), ValueError, "v must lie"),
    (lambda: MIXTURE.logit_chart().fisher([40, 0, 1]), ValueError, "logit_v = 40"),
    (lambda: MIXTURE.logit_chart().from_model([0, 0, 1]), ValueError, "no logit"),
    (lambda: sg.GaussianMixture(3).fisher([0.6, 0.6, 0, 1, 2]), ValueError, r"v2 \+ v3 must"),
    (lambda: sg.GaussianMixture(3).separation_chart(), ValueError, "two components"),
    (lambda: sg.PopulationCode(Z, correlation=1), ValueError, "correlation must"),
    (lambda: sg.PopulationCode(Z, synchrony=2), ValueError, "synchrony must"),
    (lambda: sg.PopulationCode(Z, synchrony="unknown").mean([0, 0, 0, 2]), ValueError, "alpha"),
    (lambda: sg.Cone(0), ValueError, "c must be"),
    (lambda: CONE.fit(np.ones((0, 3))), ValueError, "N ≥ 1"),
    (lambda: CONE.posterior(np.ones((1, 3)), "flat"), ValueError, "prior must be one of"),
    (lambda: sg.ARMA(1, 1).fisher([1, 0]), ValueError, r"\(a1\) = \[1.0\] is not stationary"),
    (lambda: sg.ARMA(0, 2).fisher([0.6, 0.5]), ValueError, r"\(b1, b2\).* not invertible"),
    (lambda: sg.ARMA(0, 0), ValueError, "no parameter"),
    (lambda: sg.NeuralFiring(13), ValueError, "at most 12"),
    (lambda: FIRING.log_prob([0, 0, 0], [[1, -1]]), ValueError, "only 0 and 1"),
    (lambda: FIRING.mixed_chart(1).fisher([0.5, 1, 0]), ValueError, "eta_2 must lie"),
    (lambda: FIRING.mixed_chart(2).fisher([0.3, 0.5, 0.4]), ValueError, "eta_1_2 = 0.4"),
    (lambda: FIRING.mixed_chart(2).fisher([0.3, 0.5, 0.3]), ValueError, "eta_1_2 = 0.3"),
    (lambda: FIRING.project([0, 0, 0], 3), ValueError, "order must be"),
    (lambda: sg.PerceptronModel(NET).singular_distances([1]), ValueError, "odd|activation"),
    (lambda: erf_units(2).critical_line(NET, 0.5), ValueError, "narrow must be like"),
    (lambda: sg.standard_errors(NET, [1]), TypeError, "PerceptronModel"),
    (lambda: sg.flow(CONE, np.ones((2, 2)), [1], truth=[1, 0]), ValueError, "one start"),
    (lambda: sg.mean_field(CONE, [1, 1], truth=[1, 0], damping=1.0), ValueError, "natural=True"),
    (lambda: sg.sample_errors(CONE, lambda x: [1, 0], 5, truth=[1, 0]), ValueError, "each data"),
    (lambda: sg.aic(0.1, 2, 0), ValueError, "n_samples"),
    (lambda: Poisson().fisher([0.0]), ValueError, r"rate must lie in \(0, inf\), got 0"),
    (lambda: sg.Model().fisher([0.0]), NotImplementedError, "must define names"),
    (lambda: Bare().sample([0.0], 1), NotImplementedError, "Bare must define sample"),
    (lambda: Bare().score([0.0], [1]), NotImplementedError, "Bare must define log_prob"),
    (lambda: Bare().fisher([0.0]), NotImplementedError, "Bare must define quadrature"),
    (lambda: Unweighted().fisher([1.0]), ValueError, "must sum to 1"),
    (lambda: Summed().score([1.0], [1, 2]), TypeError, r"log_prob must return shape \(2,\)"),
    (lambda: log_scale(lambda a: np.eye(2)).fisher([0, 1]), ValueError, "∂scale/∂log_scale"),
    (lambda: log_scale().from_model([0, 1]), NotImplementedError, "from_model="),
    (lambda: sg.Chart(Normal(), "ab", abs, abs), TypeError, "names must be"),
]


@pytest.mark.parametrize(("call", "error", "words"), BAD)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


HUGE, MANY = 10**12, np.ones((10**5, 1))
TOO_LARGE = [
    *(lambda case=case: case[0].sample(case[1], HUGE) for case in CASES.values()),
    lambda: sg.GaussianMixture(HUGE),
    lambda: sg.Cone(1, HUGE),
    lambda: sg.ARMA(1, HUGE),
    lambda: CONE.sample(MANY * [1, 0], 10**5),
    lambda: MIXTURE.log_prob(MANY * [0.3, 0, 1], MANY[:, 0]),
    lambda: sg.GaussianMixture(10**4).log_prob(np.zeros(19_999), MANY[:, 0]),
    lambda: sg.GaussianMixture(10**4).fisher(np.zeros(19_999)),
    lambda: sg.GaussianMixture(2000).fisher(np.zeros(3999)),
    lambda: sg.GaussianMixture(2000).kl(np.zeros(3999), np.zeros(3999)),
    lambda: sg.Cone(1, 20_000).kl_grad(np.ones(20_001), np.ones(20_001)),
    lambda: sg.loss_hessian(sg.Cone(1, 20_000), np.ones(20_001), truth=np.ones(20_001)),
    lambda: sg.ARMA(300, 0).log_prob(np.zeros(300), [1.0]),
    lambda: sg.NeuralFiring(10).score(np.zeros(1023), np.zeros((3 * 10**5, 10))),
    lambda: sg.PopulationCode(Z, synchrony=1).mean(np.zeros((10**6, 3))),
    lambda: CONE.posterior(np.ones((3000, 1, 3))).log_density(MANY * [1, 0]),
    lambda: sg.sample_errors(CONE, CONE.fit, HUGE, truth=[0, 0]),
    lambda: sg.sample_errors(CONE, CONE.fit, 1, truth=[0, 0], trials=HUGE),
    lambda: sg.flow(sg.Cone(1, 3000), np.ones(3001), np.arange(10**5), truth=np.ones(3001)),
]


@pytest.mark.parametrize("call", TOO_LARGE)
@pytest.mark.usefixtures("small_machine")
def test_a_size_past_the_limit_is_refused_at_once(call):
    with pytest.raises(ValueError, match=r"the limit is|must be at most") as caught:
        call()
    assert isinstance(caught.value, MemoryError)
