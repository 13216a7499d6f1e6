"""Times to the truth and on the plateau, for the ordinary and the natural flow."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ngd_xp as ngd
from ngd_xp import singular as sg
from tests.singular.models import MIXTURE, erf_units

slow = pytest.mark.slow

LOGITS, PAIR = MIXTURE.logit_chart(), erf_units(2)
TRUTH, TEACHER = [0.3, -0.5, 1.0], [1, 0, 0, 1, 1, 1]


def near_line(e):
    return [0.3 + e, 0.3 - e, 0.3 - e, 0.3 + e, 0.5, 0.5]


def arrival(model, start, truth, level=1e-6, end=5000, **options):
    path = sg.flow(model, start, [0, end], truth=truth, stop_loss=level, **options)
    return path.times[-1] if path.stopped else np.inf


def cone(delta, *expected):
    return sg.Cone(1, 1), [1, np.pi - delta], [1, 0], (0.51, 0.49), *expected


def around(level):
    return 1.05 * level, 0.95 * level


def pair(e, *expected):
    # From ε = 0.01 the natural flow passes a reciprocal condition of 1e-11, and says so.
    marks = [slow, pytest.mark.filterwarnings("ignore::ngd_xp.IllConditionedWarning")]
    return pytest.param(PAIR, near_line(e), TEACHER, around(0.01161084), *expected, marks=marks)


UNIT = erf_units(1), [0, 0.01, 0.01], [1, 0, 1], around(1 / 6)
FLOWS = [
    cone(0.3, (36.9, 7.63), (11.7, 0.047)),
    pytest.param(*cone(0.1, (172.1, 7.93), (146.7, 0.065)), marks=slow),
    pytest.param(*cone(0.03, (1665, 8.19), (1639, 0.086)), marks=slow),
    (MIXTURE, [0.5, -0.06, -0.04], TRUTH, around(0.046065), (173.0, 5.179), (9.83, 0.018)),
    pytest.param(*UNIT, (150.4, 6.01), (7.41, 0.026), marks=slow),
    pair(0.1, (118.6, 5.90), (1.24, 0.050)),
    pair(0.01, (269.9, 5.90), (32.4, 0.050)),
    pair(0.001, (349.9,), (67.3,)),
]


@pytest.mark.parametrize(("model", "start", "truth", "band", "times", "plateaus"), FLOWS)
def test_times(model, start, truth, band, times, plateaus):
    for natural, time, plateau in zip((False, True), times, plateaus, strict=False):
        theta, spans = start, []
        for level in (*band, 1e-6):  # the field does not depend on t, so a flow may be taken up
            options = {"natural": natural, "stop_loss": level, "tol": 1e-6}
            path = sg.flow(model, theta, [5000], truth=truth, **options)
            theta = path.parameters[-1]
            spans.append(path.times[-1])
        assert_allclose(sum(spans), time, rtol=0.02)
        assert_allclose(spans[1], plateau, rtol=0.05)


def test_a_wide_cone_traps_the_ordinary_flow():
    model, start = sg.Cone(2, 1), [1, np.pi - 0.1]
    path = sg.flow(model, start, [500], truth=[1, 0], tol=1e-6)
    assert_allclose([path.parameters[-1, 0], path.loss[-1]], [-0.6, 0.32], atol=1e-6)
    assert_allclose(arrival(model, start, [1, 0], natural=True, tol=1e-5), 7.46, rtol=0.02)


@slow
@pytest.mark.parametrize(
    ("start", "ordinary", "natural"),
    [([0.5, -0.06, -0.04], 586.0, 5.179), ([0.5, 1.9, 2.1], 218.4, 7.478)],
)
def test_the_mixture_in_logits(start, ordinary, natural):
    points = LOGITS.from_model([start, TRUTH])
    assert_allclose(arrival(LOGITS, *points), ordinary, rtol=0.02)
    assert_allclose(arrival(LOGITS, *points, natural=True), natural, rtol=1e-3)


def test_a_flow_out_of_the_domain_names_the_parameter():
    with pytest.raises(ngd.ConvergenceError, match=r"past t = .*v must lie in \[0, 1\]") as info:
        arrival(MIXTURE, [0.5, 1.9, 2.1], TRUTH)
    assert "=" not in str(info.value).partition(":")[2]
    with pytest.raises(ngd.ConvergenceError, match=r"steps\. End it earlier"):
        arrival(MIXTURE, [0.5, 1.9, 2.1], TRUTH, max_steps=2)


def test_the_natural_flow_needs_damping_at_the_apex():
    case = sg.Cone(1, 3), [0, 1, 1, 1], [1, 2, 2, 2]
    with pytest.raises(ngd.SingularFisherError, match="damping="):
        arrival(*case, natural=True)
    assert arrival(*case, natural=True, damping=1e-3, tol=1e-4) < 10


def test_the_natural_flow_of_an_exponential_family_is_straight_in_eta():
    model, start, truth = sg.NeuralFiring(2), [1, -1, 0.5], [-0.5, 0.3, -1]
    end = sg.flow(model, start, [1.0], truth=truth, natural=True).parameters[-1]
    first, last = model.expectations([start, truth])
    assert_allclose(model.expectations(end), last + (first - last) / np.e, rtol=1e-6)


@slow
def test_a_minimum_on_the_critical_line_traps():
    start = 6**-0.5 * np.array([1, 1, 1, 1, 0, 0]) + [0.01, -0.01, -0.01, 0.01, 3, -1]
    assert_allclose(sg.flow(PAIR, start, [5000], truth=TEACHER).loss[-1], 0.01161084, rtol=1e-4)


@slow
@pytest.mark.parametrize(
    ("model", "start", "truth", "counts"),
    [
        (sg.Cone(1, 1), [1, np.pi - 0.1], [1, 0], (1741, 77)),
        (MIXTURE, [0.5, -0.06, -0.04], TRUTH, (1730, 49)),
        (PAIR, near_line(0.01), TEACHER, (2700, 57)),
    ],
)
def test_euler_steps(model, start, truth, counts):
    def steps(**options):
        theta, count = np.array(start), 0
        while model.kl(truth, theta) > 1e-6 and count < 5000:
            theta = theta - 0.1 * sg.mean_field(model, theta, truth=truth, **options)
            count += 1
        return count

    assert_allclose([steps(), steps(natural=True, damping=1e-3)], counts, rtol=0.02)
    if model is MIXTURE:
        with pytest.raises(ValueError, match="v must lie"):
            steps(natural=True)


@slow
@pytest.mark.filterwarnings("ignore::ngd_xp.IllConditionedWarning")
def test_damping_rescues_the_natural_flow_from_random_starts():
    def times(**options):
        found = []
        for start in np.random.default_rng(0).normal(0, 0.5, (20, 6)):
            try:
                found.append(arrival(PAIR, start, TEACHER, **options))
            except (ngd.SingularFisherError, ngd.ConvergenceError):
                found.append(np.inf)
        return np.array(found)

    ordinary, bare = times(), times(natural=True)
    little, damped = (times(natural=True, damping=x) for x in (1e-6, 1e-3))
    counts = [np.isfinite(x).sum() for x in (bare, little, damped, ordinary)]
    assert_allclose(counts[:2], [11, 16], atol=1)  # rounding decides a pass close to a singularity
    assert counts[2:] == [20, 20]
    assert_allclose([np.median(ordinary), np.median(damped)], [389, 6.41], rtol=0.02)
