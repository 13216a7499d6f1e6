"""The cone, the time series, the firing patterns and the perceptron, against their definitions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal

import ngd_xp as ngd
from ngd_xp import singular as sg
from tests.reference import singular as reference
from tests.singular.models import FIRING, erf_units

SERIES = [(1, [0.6, 0.3]), (2, [0.5, -0.3, -0.4, 0.2, 0.1]), (0, [0.95]), (3, [0.2, 0.1, -0.5])]


def test_the_cones_geometry():
    k, xi, angle = 0.8, 0.7, 1.1
    metric = [1, k * xi**2, k * xi**2 * np.sin(angle) ** 2]
    assert_allclose(sg.Cone(2, 2).fisher([xi, angle, 2.0]), np.diag(metric), atol=1e-15)
    cone, A, point = sg.Cone(2, 1), 1 - k + k * np.cos(angle), [xi, angle]
    assert_allclose(cone.kl([1.5, 0], point), (xi**2 + 1.5**2) / 2 - xi * 1.5 * A)
    for natural, turn in ((False, k * xi * 1.5), (True, 1.5 / xi)):
        field = sg.mean_field(cone, point, truth=[1.5, 0], natural=natural)
        assert_allclose(field, [xi - 1.5 * A, turn * np.sin(angle)])


@pytest.mark.parametrize("d", [1, 2])
def test_the_cones_fit_is_its_nearest_point(d):
    cone, data = sg.Cone(1.5, d), np.random.default_rng(0).normal(size=(20, 2, d + 2))
    fit, grid = cone.fit(data), reference.cone_grid(1.5, d, "uniform", 3, 400)[0]
    assert_allclose(cone.score(fit, data).sum(axis=1), 0, atol=1e-14)
    for mean, best in zip(data.mean(axis=1), cone.mean(fit), strict=True):
        assert np.linalg.norm(best - mean) <= np.linalg.norm(grid - mean, axis=1).min()


def test_arma_one_one():
    model, a, b = sg.ARMA(1, 1), 0.6, 0.3
    assert_allclose(np.linalg.det(model.fisher([a, b])), 0.229823, atol=5e-7)
    for a, b in [(0.6, 0.3), (1 - 2.0**-20, -0.999), (0.5, 0.5 + 2.0**-24)]:
        G = np.array([[1 / (1 - a * a), -1 / (1 - a * b)], [-1 / (1 - a * b), 1 / (1 - b * b)]])
        assert_allclose(model.fisher([a, b]), G, rtol=1e-9)
        variances = np.array([1 - a * a, 1 - b * b]) * ((1 - a * b) / (a - b)) ** 2
        assert_allclose(sg.standard_errors(model, [a, b]) ** 2, variances, rtol=1e-6)


@pytest.mark.parametrize("roots", [(0.999, 0.9, 0.5), (0.99, 0.98, 0.97, 0.96, 0.95)])
def test_a_shared_root_near_the_unit_circle_gets_no_bound(roots):
    p = (len(roots) + 1) // 2
    theta = -np.concat([np.poly(roots[:p])[1:], np.poly([roots[0], *roots[p:]])[1:]])
    with pytest.raises(ngd.SingularFisherError):
        sg.standard_errors(sg.ARMA(p, p), theta)


def test_a_double_root_near_the_unit_circle_has_its_bound():
    a, b = 1.998, -0.998001
    exact = [[1 - b * b, -a * (1 + b)], [-a * (1 + b), 1 - b * b]]
    assert_allclose(sg.covariance_bound(sg.ARMA(2, 0), [a, b]), exact, rtol=1e-6)


@pytest.mark.parametrize(("p", "theta"), SERIES)
def test_arma_against_its_spectrum_and_its_covariance(p, theta):
    model, theta = sg.ARMA(p, len(theta) - p), np.array(theta)
    assert_allclose(model.fisher(theta), reference.spectral_fisher(theta, p), atol=1e-12)
    ratio = reference.spectrum(theta, p) / reference.spectrum(theta / 2, p)
    assert_allclose(model.kl(theta, theta / 2), np.mean(ratio - 1 - np.log(ratio)) / 2, rtol=1e-12)
    x = np.random.default_rng(0).normal(size=120)
    for steps in (1, 2, 120):
        exact = multivariate_normal(cov=reference.series_covariance(theta, p, steps))
        assert_allclose(model.log_prob(theta, x)[:steps].sum(), exact.logpdf(x[:steps]), 1e-11)


def test_an_arma_series_is_stationary_from_its_first_step():
    theta = [0.9, -0.5, -0.4]
    series = sg.ARMA(2, 1).sample(np.tile(theta, (600, 1)), 3, rng=0)
    white = np.linalg.solve(np.linalg.cholesky(reference.series_covariance(theta, 2, 3)), series.T)
    assert_allclose(white @ white.T / 600, np.eye(3), atol=4 * (2 / 600) ** 0.5)


def test_arma_information_is_the_limit_per_step():
    theta = np.array([0.6, 0.3])

    def covariance(step):
        return reference.series_covariance(theta + step, 1, 400)

    slopes = [(covariance(e) - covariance(-e)) / 2e-5 for e in 1e-5 * np.eye(2)]
    white = [np.linalg.solve(covariance(0), slope) for slope in slopes]
    exact = [[np.sum(A * B.T) / 800 for A in white] for B in white]
    assert_allclose(sg.ARMA(1, 1).fisher(theta), exact, rtol=0.005)


def test_firing_rates_and_mixed_coordinates():
    model, (patterns, p, products) = sg.NeuralFiring(3), reference.firing(FIRING, 3)
    assert_allclose(model.log_prob(FIRING, patterns), np.log(p))
    assert_allclose(model.expectations(FIRING)[:3], [0.438366, 0.575910, 0.637456], atol=5e-7)
    G = np.cov(products.T, aweights=p, ddof=0)
    assert_allclose(model.fisher(FIRING), G, atol=1e-15)
    for order, k in enumerate((0, 3, 6, 7)):
        chart = model.mixed_chart(order)
        point = chart.from_model(FIRING)
        assert_allclose(point, [*(p @ products)[:k], *FIRING[k:]])
        assert_allclose(chart.to_model(point), FIRING, atol=1e-12)
        blocks = np.zeros((7, 7))
        blocks[:k, :k] = np.linalg.inv(G[:k, :k])
        blocks[k:, k:] = np.linalg.inv(np.linalg.inv(G)[k:, k:])
        assert_allclose(chart.fisher(point), blocks, atol=1e-10)
        if order == 2:
            assert_allclose([blocks[6, 6], 1 / np.sum(1 / p)], 0.01122706, atol=5e-9)


def test_the_orthogonal_decomposition():
    model = sg.NeuralFiring(3)
    first, second = model.project(FIRING, 1), model.project(FIRING, 2)
    assert not first[3:].any()
    assert_allclose(model.expectations(second)[:6], model.expectations(FIRING)[:6], rtol=1e-13)
    whole, parts = model.kl(FIRING, first), model.decompose(FIRING)
    assert_allclose([whole, *parts[1:]], [0.0964903, 0.0883535, 0.0081368], atol=5e-8)
    assert_allclose(whole, model.kl(FIRING, second) + model.kl(second, first), atol=1e-12)
    assert_allclose(parts.sum(), model.kl(FIRING, np.zeros(7)), atol=1e-12)


def test_strong_interactions_and_rare_spikes_are_solved():
    model = sg.NeuralFiring(4)
    thetas = np.random.default_rng(0).normal(size=(20, 15)) * 1.5 - 4 * (np.arange(15) < 4)
    chart = model.mixed_chart(2)
    assert_allclose(chart.to_model(chart.from_model(thetas)), thetas, atol=1e-8)


def test_central_moments_are_not_orthogonal():
    model, (patterns, p, _) = sg.NeuralFiring(3), reference.firing(FIRING, 3)

    def raw(m):
        a, b, c, ab, ac, bc, abc = m
        triple = abc + a * bc + b * ac + c * ab + a * b * c
        return np.array([a, b, c, ab + a * b, ac + a * c, bc + b * c, triple])

    def jacobian(m):
        return np.column_stack([raw(m + 1e-20j * e).imag * 1e20 for e in np.eye(7)])

    a, b, c = (patterns - p @ patterns).T
    point = [*(p @ patterns), *(p @ x for x in (a * b, a * c, b * c, a * b * c))]
    G = sg.Chart(model.mixed_chart(3), list("abcdefg"), raw, jacobian).fisher(point)
    cross = (G / np.sqrt(np.outer(G.diagonal(), G.diagonal())))[:3, 3:6]
    assert_allclose(np.abs(cross).max(), 0.24, atol=0.005)


def test_the_perceptron_has_its_closed_forms():
    model, (theta, truth) = erf_units(2), np.random.default_rng(0).normal(size=(2, 6))
    ours = model.kl(truth, theta), model.kl_grad(truth, theta), model.fisher(theta)
    for got, exact in zip(ours, reference.erf_network(theta, truth), strict=True):
        assert_allclose(got, exact, atol=1e-10)
    assert_allclose(model.network([theta, truth]).parameters, [theta, truth])


def test_the_critical_line_holds_saddles_and_minima():
    model, truth = erf_units(2), [1, 0, 0, 1, 1, 1]
    narrow = ngd.Perceptron(np.full((2, 1), 6**-0.5), [2.0], activation="erf")
    line = model.critical_line(narrow, [0.3, 0.5, -0.5, 1.5])
    assert_allclose(model.kl(truth, line), 0.01161084, atol=5e-9)
    assert_allclose(model.kl_grad(truth, line), 0, atol=1e-14)
    least = np.linalg.eigvalsh(sg.loss_hessian(model, line, truth=truth))[:, 0]
    assert least[0] < -0.01
    assert_allclose(least[1], -0.06575, atol=5e-6)
    assert_allclose(least[2:], 0, atol=1e-9)


def test_a_split_unit_keeps_the_output():
    narrow, x = ngd.Perceptron.random(3, 2, rng=0), np.ones((1, 3))
    model = sg.PerceptronModel(ngd.Perceptron.random(3, 3, rng=1))
    theta = model.critical_line(narrow, 0.3, unit=1)
    assert_allclose(model.network(theta)(x), narrow(x))
    assert [key for key, x in model.singular_distances(theta).items() if x == 0] == ["w2 = w3"]


def test_busy_neurons_decompose_as_their_sparse_mirror_does():
    model, busy = sg.NeuralFiring(3), [12, 12, 12, 0.5, 0.5, 0.5, 1]
    sparse = [-14, -14, -14, 1.5, 1.5, 1.5, -1]
    assert_allclose(model.decompose(busy), model.decompose(sparse), rtol=1e-6)
    assert_allclose(model.project(busy, 1)[:3], -model.project(sparse, 1)[:3], rtol=1e-12)
    uneven = [3, -2, 1, 0.5, -0.4, 0.3, 1]
    near = model.project(uneven, 2)
    assert near[6] == 0
    assert_allclose(*model.expectations([near, uneven])[:, :6], rtol=1e-12)
