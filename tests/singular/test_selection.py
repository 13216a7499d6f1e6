"""Generalisation and training error on the cone, for the likelihood's maximum and for Bayes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from ngd_xp import singular as sg
from tests.reference import singular as reference

slow = pytest.mark.slow

CONE, APEX = sg.Cone(1, 1), [0.0, 0.0]
PRIORS = ["uniform", "smooth", "jeffreys"]
TABLE = [(1, 1, 2.5), (2, 1, 2.6), (1, 2, 3.273), (1, 5, 5.375), (1, 20, 14.613)]


@pytest.mark.parametrize("trials", [10_000, pytest.param(10**6, marks=slow)])
@pytest.mark.parametrize(("c", "d", "expected"), TABLE)
def test_errors_at_the_apex(c, d, expected, trials):
    cone = sg.Cone(c, d)
    assert_allclose(6 * np.array(cone.apex_errors(3)), [expected, -expected], atol=5e-4)
    new, old = sg.sample_errors(cone, cone.fit, 3, truth=np.zeros(d + 1), trials=trials, rng=0)
    assert_allclose(new, -old, atol=1e-13)
    assert abs(6 * new.mean() - expected) < (0.02 if trials == 10**6 else 24 * new.std() / 100)


@slow
def test_errors_at_a_regular_point():
    errors = sg.sample_errors(CONE, CONE.fit, 100, truth=[2, 0], trials=400_000, rng=0)
    # √N·x̄ is N(μ, I) with ‖μ‖ = 20, and the estimate is its projection on the cone.
    (z, w), mu = np.polynomial.hermite_e.hermegauss(20), 200**0.5 * np.array([1, 1, 0])
    x = mu + np.stack(np.meshgrid(z, z, z), axis=-1).reshape(-1, 3)
    weights, rho = np.einsum("i,j,k", w, w, w).ravel() / w.sum() ** 3, np.hypot(*x.T[1:])
    fit = ((x[:, 0] + rho) / 2)[:, None] * np.column_stack([rho, x[:, 1:]]) / rho[:, None]
    new, old = ((fit - mu) ** 2).sum(axis=1), ((fit - x) ** 2 - (mu - x) ** 2).sum(axis=1)
    exact = weights @ new, weights @ old
    assert_allclose(exact, [2, -2], atol=0.005)
    assert_allclose(200 * np.mean(errors, axis=1), exact, atol=0.01)


@slow
def test_half_a_cone_and_the_choices_of_the_criteria():
    def half(data):
        mean = data.mean(axis=1)
        xi = np.maximum(mean[:, 0] + np.hypot(*mean.T[1:]), 0) / 2**0.5
        return np.column_stack([xi, np.arctan2(mean[:, 2], mean[:, 1])])

    new, _ = sg.sample_errors(CONE, half, 1, truth=APEX, trials=10**6, rng=0)
    assert_allclose(2 * new.mean(), 1.459, atol=0.02)
    _, old = sg.sample_errors(CONE, CONE.fit, 100, truth=APEX, trials=300_000, rng=0)
    assert_allclose(np.mean(sg.aic(old, 2, 100) < sg.aic(0, 0, 100)), 0.187, atol=0.003)
    assert_allclose(np.mean(sg.mdl(old, 2, 100) < sg.mdl(0, 0, 100)), 0.014, atol=0.003)
    regular = -np.random.default_rng(0).chisquare(2, 10**6) / 200
    assert_allclose(np.mean(sg.aic(regular, 2, 100) < 0), 0.135, atol=0.003)


@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize(("c", "d"), [(1, 1), (2, 2)])
def test_the_posterior_against_a_grid(c, d, prior):
    cone, rng = sg.Cone(c, d), np.random.default_rng(0)
    data, new = rng.normal(0.2, size=(2, 6, d + 2)), rng.normal(size=d + 2)
    posterior, (mu, masses) = cone.posterior(data, prior), reference.cone_grid(c, d, prior)
    weights = masses * np.exp(data.sum(axis=1) @ mu.T - 3 * (mu**2).sum(axis=1))
    evidence = weights.sum(axis=1)
    assert_allclose(posterior.log_evidence, np.log(evidence), atol=1e-10)
    assert_allclose(posterior.mean, weights @ mu / evidence[:, None], atol=1e-10)
    density = np.exp(-((new - mu) ** 2).sum(axis=1) / 2) / (2 * np.pi) ** (d / 2 + 1)
    assert_allclose(posterior.log_predictive(new), np.log(weights @ density / evidence), atol=1e-10)


@pytest.mark.parametrize(
    ("prior", "error", "mean"),
    [("uniform", 0.9531, 0.16906), ("smooth", 0.7522, 0.15211), ("jeffreys", 1.9062, 0.29334)],
)
def test_the_three_priors(prior, error, mean):
    posterior = CONE.posterior(10 * [[0.3, 0.2, -0.1]], prior)
    assert_allclose(posterior.mean[0], mean, atol=1e-5)
    assert_allclose(20 * CONE.apex_errors(10, prior)[0], error, atol=1e-4)
    xi, angle = np.meshgrid(np.arange(-2000, 2000) / 500, np.arange(24) * np.pi / 12)
    density = np.exp(posterior.log_density(np.stack([xi, angle], axis=-1)))
    assert_allclose(density.mean() * 8, 1, rtol=1e-5)


@pytest.mark.parametrize(("c", "d"), [(1, 1), (1, 2), (2, 5)])
def test_power_priors_have_a_closed_form_at_the_apex(c, d):
    for prior, p in (("uniform", 0), ("jeffreys", d)):
        assert_allclose(sg.Cone(c, d).apex_errors(10, prior)[0], (p + 1) / 2 * np.log(1.1))


@pytest.mark.parametrize(("prior", "expected"), [("uniform", -2.195), ("jeffreys", -2.616)])
def test_the_predictives_training_error(prior, expected):
    assert_allclose(2e6 * CONE.apex_errors(10**6, prior)[1], expected, atol=5e-4)


@pytest.mark.parametrize("prior", PRIORS)
def test_the_predictives_errors_against_simulation(prior):
    data = CONE.sample(np.zeros((4000, 2)), 3, rng=0)
    ratios = (CONE.log_prob(APEX, data.reshape(-1, 3)).reshape(-1, 3)).mean(axis=1)
    ratios -= CONE.posterior(data, prior).log_predictive(data).mean(axis=1)
    assert abs(ratios.mean() - CONE.apex_errors(3, prior)[1]) < 4 * ratios.std() / 4000**0.5

    posterior, truth = CONE.posterior(data[0], prior), [1.2, 0.7]
    z, w = np.polynomial.hermite_e.hermegauss(20)
    x = CONE.mean(truth) + np.stack(np.meshgrid(z, z, z), axis=-1).reshape(-1, 3)
    weights = np.einsum("i,j,k", w, w, w).ravel() / w.sum() ** 3
    exact = weights @ (CONE.log_prob(truth, x) - posterior.log_predictive(x))
    assert_allclose(posterior.kl(truth), exact, rtol=1e-7)


@pytest.mark.parametrize("d", [1, 40])
def test_a_sharp_posterior_is_laplaces(d):
    cone, n = sg.Cone(1, d), 10_000
    truth = np.array([30.0, *np.ones(d)])
    posterior = cone.posterior(np.tile(cone.mean(truth), (n, 1)), "jeffreys")
    assert_allclose(posterior.mean, cone.mean(truth), atol=1e-3)
    assert_allclose(
        posterior.log_predictive(cone.mean(truth)),
        -(d + 2) / 2 * np.log(2 * np.pi) - (d + 1) / 2 * np.log1p(1 / n),
        atol=1e-6,
    )
