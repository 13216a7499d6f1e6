"""How the bounds of the mixture and the population code grow towards the singularity."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ngd_xp as ngd
from ngd_xp import singular as sg
from tests.reference import singular as reference
from tests.singular.models import MIXTURE, Z, erf_units

CHART = MIXTURE.separation_chart()
U = np.geomspace(0.01, 0.1, 7)


def slopes(model, points):
    return np.polyfit(np.log(U), np.log(sg.standard_errors(model, points)), 1)[0]


def along(*rest):
    return [[0.0, u, *rest] for u in U]


def test_the_mixture_meets_its_limits():
    u, v = 0.01, 0.3
    s, point = v * (1 - v), [0.0, u, v]
    assert_allclose(1 / np.linalg.det(sg.covariance_bound(CHART, point)), s**2 * u**8 / 12, 1e-3)
    by_u = np.sqrt(6 * (1 - 2 * v) ** 2 + 2 * (1 - 6 * s) ** 2 * u**2) / (s * u**2)
    assert_allclose(sg.standard_errors(CHART, point), [1, by_u, 24**0.5 / u**3], rtol=1e-3)
    means = sg.standard_errors(MIXTURE, CHART.to_model(point))[1:]
    assert_allclose(means, 6**0.5 / u**2 / np.array([1 - v, v]), rtol=1e-3)
    assert_allclose(sg.standard_errors(CHART, [0, 1, v]), [1.1, 6.369816, 6.122741], atol=1e-6)


@pytest.mark.parametrize("beta", [None, 0.0, 0.5])
@pytest.mark.parametrize(("v", "by_u"), [(0.3, -1.999), (0.5, -0.999)])
def test_slopes(beta, v, by_u):
    model = MIXTURE if beta is None else sg.PopulationCode(Z, correlation=beta)
    chart = model.separation_chart()
    assert_allclose(slopes(chart, along(v)), [0, by_u, -2.999], atol=0.01)
    assert_allclose(slopes(model, chart.to_model(along(v)))[1:], -1.998, atol=0.01)
    assert_allclose(chart.from_model(chart.to_model(along(v))), along(v), atol=1e-16)


def test_slopes_of_three_components():
    points = [[0.3, 0.5, -u, 0.2 * u, u] for u in U]
    assert_allclose(slopes(sg.GaussianMixture(3), points), 2 * [-4.99] + 3 * [-3.99], atol=0.01)


@pytest.mark.parametrize(("u", "tolerance"), [(1e-2, 1e-10), (1e-3, 1e-8), (1e-4, 1e-6)])
def test_digits_kept_near_the_singularity(u, tolerance):
    point = [0.2, u, 0.3]
    theta = CHART.to_model(point)
    exact = reference.mixture_deviations(point, separation=True)
    assert_allclose(sg.standard_errors(CHART, point), exact, rtol=tolerance)
    assert_allclose(
        sg.standard_errors(MIXTURE, theta), reference.mixture_deviations(theta), rtol=tolerance
    )
    exact = reference.population_deviations(Z[::8], theta)
    assert_allclose(sg.standard_errors(sg.PopulationCode(Z[::8]), theta), exact, rtol=tolerance)


def test_a_light_component_and_distant_ones():
    exact = reference.mixture_deviations([1e-30, 0, 6], reach=24, density=8)
    assert_allclose(sg.standard_errors(MIXTURE, [1e-30, 0, 6]), exact, rtol=1e-9)
    assert_allclose(MIXTURE.fisher([0, 0, 10])[0, 0], np.expm1(100), rtol=1e-12)
    assert_allclose(MIXTURE.fisher([0.3, -1e6, 1e6]), np.diag([1 / 0.21, 0.7, 0.3]), atol=1e-8)


@pytest.mark.parametrize("chart", [False, True])
def test_a_bound_is_right_or_says_so(chart):
    outcomes = []
    for u in 10.0 ** -np.arange(3, 20, 0.5):
        model, point = (CHART, [0, u, 0.3]) if chart else (MIXTURE, [0.3, -0.3 * u, 0.7 * u])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                by_v = sg.standard_errors(model, point)[2 if chart else 0]
            except ngd.SingularFisherError:
                outcomes.append(2)
                continue
        outcomes.append(len(caught))
        assert all(each.category is ngd.IllConditionedWarning for each in caught)
        assert_allclose(by_v, 24**0.5 / u**3, rtol=1e-2 if caught else 1e-5)
    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {0, 1, 2}


@pytest.mark.parametrize(
    ("model", "theta", "rank"),
    [
        (MIXTURE, [0.3, 1, 1], 1),
        (MIXTURE, [0, 0, 1], 2),
        (MIXTURE, [1, 0, 1], 2),
        (CHART, [0.1, 0, 0.3], 1),
        (sg.GaussianMixture(3), [0.7, 0.3, 0, 1, 2], 4),
        (sg.PopulationCode(Z), [0.3, 1, 1], 1),
        (sg.PopulationCode(Z).separation_chart(), [0, 1, 0], 2),
        (sg.PopulationCode([0.0, 1.0]), [0.3, 0.2, 0.7], 2),
        (sg.Cone(1, 2), [0, 1, 1], 1),
        (sg.Cone(1, 2), [1, np.pi, 1], 2),
        (sg.ARMA(1, 1), [0.4, 0.4], 1),
        (sg.ARMA(2, 1), [0.7, -0.1, 0.2], 2),
        (sg.NeuralFiring(2), [0, 0, -800], 2),
        (erf_units(1), [1, 0.5, 0], 1),
        (erf_units(1), [0, 0, 1], 2),
        (erf_units(2), [1, 0.2, -0.3, 0.8, 0, 1], 4),
        (erf_units(2), [1, 0.2, 1, 0.2, 0.4, 1], 3),
        (erf_units(2), [1, 0.2, -1, -0.2, 0.4, 1], 3),
        (erf_units(2), [1, 0.2, 0, 0, 0.4, 1], 5),
    ],
)
def test_singular_points_have_their_rank_and_no_bound(model, theta, rank):
    assert np.linalg.matrix_rank(model.fisher(theta), tol=1e-12) == rank
    with pytest.raises(ngd.SingularFisherError, match="is singular"):
        sg.standard_errors(model, theta)
    if isinstance(model, sg.PerceptronModel):
        assert min(model.singular_distances(theta).values()) == 0


def test_the_singular_member_of_a_batch_is_named():
    with pytest.raises(ngd.SingularFisherError, match=r"index 1 .* rounding level.* of theta1"):
        sg.covariance_bound(sg.Cone(), [[1, 1], [0, 1]])


def test_the_population_code():
    chart = sg.PopulationCode(Z, correlation=0.5).separation_chart()
    assert_allclose(sg.standard_errors(chart, [0, 0.1, 0.3]), [1.32919, 506.650, 5303.07], 1e-5)


@pytest.mark.parametrize(("beta", "determinant"), [(0.0, 15.9125), (0.5, 0.0545898)])
def test_synchrony_resolves_the_singularity(beta, determinant):
    def code(synchrony):
        return sg.PopulationCode(Z, correlation=beta, synchrony=synchrony)

    H = (1 - beta) * np.eye(161) + beta * np.exp(-((Z[:, None] - Z) ** 2) / 2)
    F0, F1 = (f @ np.linalg.solve(H, f) for f in (np.exp(-(Z**2) / 2), Z * np.exp(-(Z**2) / 2)))
    exact, chart = 2 * 0.6**4 * 0.21**2 * F0 * F1**2, code(0.8).separation_chart()
    assert float(f"{exact:.6g}") == determinant
    assert_allclose(np.linalg.det(chart.fisher([0, 0, 0.3])), exact, rtol=1e-12)
    assert_allclose(np.linalg.det(code(0.8).fisher([0.3, 0, 0])), exact, rtol=1e-12)
    assert_allclose(slopes(chart, along(0.3)), 0, atol=0.01)
    assert_allclose(slopes(code(0.5).separation_chart(), along(0.3)), [0, -2, -3], atol=0.01)
    unknown = code("unknown").separation_chart()
    assert_allclose(slopes(unknown, along(0.3, 0.8)), [0, -1, -2, -2], atol=0.01)
    phases = code(0.8).mean([0.3, -1, 1]).reshape(2, 161)
    assert_allclose(phases.sum(axis=0), code(None).mean([0.3, -1, 1]), rtol=1e-14)


@pytest.mark.parametrize(("b", "finite"), [(1.3, True), (1.5, False)])
def test_smooth_noise_can_leave_infinite_information(b, finite):
    codes = (
        sg.PopulationCode(Z, correlation=1 - x, correlation_width=b) for x in (1e-4, 1e-6, 1e-8)
    )
    first, second = np.diff([code.fisher([0, 0, 0])[1, 1] for code in codes])
    assert (second < first) == finite


def test_a_chart_far_from_the_origin_is_right_or_says_so():
    near = sg.standard_errors(CHART, [0, 1e-4, 0.3])
    assert_allclose(sg.standard_errors(CHART, [1e4, 1e-4, 0.3]), near, rtol=1e-6)
    codes = ((sg.PopulationCode(Z + w).separation_chart(), [w, 1e-4, 0.3]) for w in (5000, 0))
    assert_allclose(*(sg.standard_errors(*each) for each in codes), rtol=1e-6)
    with pytest.warns(ngd.IllConditionedWarning, match="u is so small beside w"):
        assert_allclose(sg.standard_errors(CHART, [1e8, 1e-4, 0.3]), near, rtol=1e-3)
    with pytest.raises(ngd.SingularFisherError, match="u is so small beside w"):
        sg.standard_errors(CHART, [1e11, 1e-4, 0.3])
    regular = sg.PopulationCode(Z, synchrony=0.8).separation_chart()
    assert_allclose(*sg.standard_errors(regular, [[1, 1e-20, 0.3], [1, 0, 0.3]]))


def test_a_light_first_component_matches_its_mirror_or_says_so():
    logits = MIXTURE.logit_chart()
    heavy, light = sg.standard_errors(logits, [[21, 0, 2], [-21, 2, 0]])
    assert_allclose(heavy, light[[0, 2, 1]], rtol=1e-6)
    with pytest.warns(ngd.IllConditionedWarning, match="heavier one first"):
        sg.standard_errors(logits, [27, 0, 2])
