"""The library's optimizers on statistical models."""

import pickle
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ngd_xp as ngd
from ngd_xp import optim
from ngd_xp import singular as sg
from tests.singular.models import CASES, MIXTURE, Normal, Poisson

ONLINE = [
    optim.GradientDescent(0.01),
    optim.NaturalGradient(0.02, damping=0.1, refresh=2),
    optim.AdaptiveNaturalGradient(0.01),
]


@pytest.mark.parametrize("name", CASES)
def test_the_default_finds_a_maximum_of_the_likelihood(name):
    model, truth = CASES[name]
    data = model.sample(truth, 1000, np.random.default_rng(0))
    result = sg.learn(model, truth, data, tol=1e-6)
    assert result.converged
    assert np.abs(model.score(result.parameters, data).mean(axis=0)).max() < 1e-4
    assert_allclose(result.loss[-1], -model.log_prob(result.parameters, data).mean())


@pytest.mark.parametrize("name", ["logits", "cone", "arma", "least of a user's"])
@pytest.mark.parametrize("rule", ["ordinary", "natural", "adaptive"])
def test_online_steps_follow_their_rule(name, rule):
    model, start = CASES[name]
    data = model.sample(start, 8, np.random.default_rng(0))
    theta, estimate = np.array(start), np.eye(model.dim)
    for t in range(8):
        score = model.score(theta, data)[t]
        estimate = 0.9 * estimate + 0.1 * np.outer(score, score)
        G = {"ordinary": np.eye(model.dim), "natural": model.fisher(theta), "adaptive": estimate}
        theta = theta + 0.001 * np.linalg.solve(G[rule], score)
    optimizer = {
        "ordinary": optim.GradientDescent(0.001),
        "natural": optim.NaturalGradient(0.001),
        "adaptive": optim.AdaptiveNaturalGradient(0.001, epsilon=0.1, damping=0),
    }[rule]
    options = {"optimizer": optimizer, "batch_size": 1, "epochs": 1, "shuffle": False}
    assert_allclose(sg.learn(model, start, data, **options).parameters, theta, atol=1e-11)


def test_minibatches_of_a_series_see_their_past():
    model, start = CASES["arma"]
    data, rate = model.sample(start, 400, rng=0), 1e-8
    descent = optim.GradientDescent(rate)
    end = sg.learn(model, start, data, optimizer=descent, batch_size=8, epochs=1, rng=0).parameters
    assert_allclose((end - start) * 8 / rate, model.score(start, data).sum(axis=0), atol=1e-3)


def test_online_natural_gradient_meets_the_bound():
    cone, truth, runs, n = sg.Cone(1, 1), [2.0, 0.0], 1000, 100
    data = cone.sample(np.tile(truth, (runs, 1)), n, rng=0)
    natural, starts = optim.NaturalGradient(cap=0.5), np.tile([1.5, 0.5], (runs, 1))
    ends = sg.learn(cone, starts, data, optimizer=natural, batch_size=1, epochs=1, rng=1).parameters
    errors = np.sqrt(np.mean((ends - truth) ** 2, axis=0))
    assert_allclose(errors, sg.standard_errors(cone, truth, n), rtol=0.1)


@pytest.mark.parametrize("optimizer", ONLINE, ids=lambda x: type(x).__name__)
def test_a_run_resumes_and_a_batch_is_its_members(optimizer):
    model, starts = MIXTURE.logit_chart(), np.array([[0, -1, 1], [1, 0, 2.0]])
    data = model.sample(starts, 12, rng=0)
    options = {"optimizer": optimizer, "batch_size": 4}
    whole = sg.learn(model, starts, data, epochs=2, rng=1, **options)
    half = pickle.loads(pickle.dumps(sg.learn(model, starts, data, epochs=1, rng=1, **options)))
    rest = sg.learn(model, half.parameters, data, epochs=1, state=half.state, **options)
    assert_array_equal(rest.parameters, whole.parameters)
    rng = np.random.default_rng(1)
    order = rng.permuted(np.tile(np.arange(12), (2, 1)), axis=1)[1]
    single = sg.learn(model, starts[1], data[1, order], epochs=1, shuffle=False, **options)
    assert_allclose(single.parameters, half.parameters[1], atol=1e-13)


@pytest.mark.parametrize(
    ("model", "start", "words"),
    [
        (Poisson(), [[3.0], [0.5]], "rate must lie"),
        (Normal(), [[0, 9], [0, 0.5]], "scale must be positive"),
    ],
)
def test_a_step_out_of_the_domain_is_named_and_undone(model, start, words):
    descent = optim.GradientDescent(lambda t: 0.0 if t < 3 else 1.0)
    with pytest.raises(
        ngd.DivergenceError, match=f"Step 3 at batch index 1 left .*{words}"
    ) as info:
        sg.learn(model, start, np.zeros(5), optimizer=descent, batch_size=1)
    assert info.value.step == 3
    assert_array_equal(info.value.parameters, start)
    assert_array_equal(info.value.result.parameters, start)


def test_the_default_stays_inside_and_converges_at_a_negative_loss():
    data = np.random.default_rng(0).normal(0, 1e-3, 100)
    result = sg.learn(Normal(), [0.0, 1.0], data)
    assert result.converged
    assert result.loss[-1] < 0
    assert_allclose(result.parameters, [data.mean(), data.std()], rtol=1e-6)
    assert 0 < sg.learn(Poisson(), [3.0], np.zeros(5)).parameters[0] < 1e-6


def test_a_singular_start_needs_damping():
    with pytest.raises(ngd.SingularFisherError, match="damping="):
        sg.learn(MIXTURE, [0.3, 1, 1], [0.0, 1.0], optimizer=optim.NaturalGradient())


def test_a_run_stuck_at_the_edge_has_not_converged():
    model, truth = sg.GaussianMixture(3), [0.3, 0.5, -3, 0, 3]
    data, start = model.sample(truth, 1000, 0), [1 / 3, 1 / 3, 0.38, -0.4, 1.92]
    result = sg.learn(model, [truth, start], data)
    assert result.converged.tolist() == [True, False]
    assert re.search(r"1 of 2 runs.* index 1: v\d = .* edge .*logit_chart", result.reason)
    again = sg.learn(model, result.parameters, data, state=result.state)
    assert (again.converged.tolist(), again.reason) == ([True, False], result.reason)
    edge = sg.learn(Poisson(), [3.0], np.zeros(5))
    assert not edge.converged
    assert re.match("Stuck: rate = .* edge", edge.reason)


def test_a_run_whose_steps_vanish_has_not_converged():
    result = sg.learn(Normal(), [0, 1], [2.0, 3.0], optimizer=optim.GradientDescent(1e-14))
    assert not result.converged
    assert "still lowers the loss" in result.reason


@pytest.mark.parametrize("scale", [1e-3, 0.24, 1e3])
@pytest.mark.parametrize(("rate", "worse"), [(1.0, False), (2.5, True)])
def test_worse_than_the_start_does_not_depend_on_units(scale, rate, worse):
    descent, data = optim.GradientDescent(rate * scale**2), scale * np.array([-0.99, 0.99])
    result = sg.learn(Normal(), [scale / 7, scale], data, optimizer=descent, epochs=1)
    assert result.reason.startswith("Diverged") == worse


def test_runs_that_try_steps_outside_the_domain_leave_the_others_alone():
    data = np.random.default_rng(0).normal(size=(5, 30)) * [[1], [1e-3], [1], [1], [1e-2]]
    result = sg.learn(Normal(), np.tile([0.0, 1.0], (5, 1)), data, tol=1e-13)
    assert result.converged.all()
    assert_allclose(result.parameters.T, [data.mean(axis=1), data.std(axis=1)], rtol=1e-5)


@pytest.mark.usefixtures("small_machine")
def test_a_fault_at_the_start_or_in_size_is_no_divergence():
    with pytest.raises(ValueError, match=r"^scale must be positive"):
        sg.learn(Normal(), [0, -1], [1.0])
    with pytest.raises(MemoryError, match="the limit is"):
        sg.learn(sg.ARMA(100, 0), np.zeros((100, 100)), np.zeros(30_000))
