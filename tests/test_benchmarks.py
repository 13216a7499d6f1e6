"""Every benchmark runs once at its smallest size. Nothing here depends on a timing."""

import itertools
import json
import math
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from asv_runner.discovery import disc_benchmarks, get_benchmark_from_name, update_sys_path

import ngd_xp as ngd
from benchmarks.dashboard import pages
from benchmarks.side_by_side import comparison, problem, scaling
from benchmarks.side_by_side.__main__ import main
from benchmarks.suites import harness, online, precision

SUITES = str(Path(harness.__file__).parent)
ONCE = {"number": 1, "repeat": 1, "warmup_time": 0, "min_run_count": 1}
CHOICES = {"backend", "parts", "method", "activation", "dtype", "call"}  # any other is a size


def smallest_cases():
    """asv's own names, for every choice at the first value of each size."""
    update_sys_path(SUITES)
    for benchmark in disc_benchmarks(SUITES):
        for index, values in enumerate(itertools.product(*benchmark.params)):
            case = dict(zip(benchmark.param_names, values, strict=True))
            firsts = zip(benchmark.param_names, benchmark.params, strict=True)
            if all(name in CHOICES or case[name] == options[0] for name, options in firsts):
                label = f"{benchmark.name}({', '.join(values)})"
                yield pytest.param(f"{benchmark.name}-{index}", values, id=label)


@pytest.mark.parametrize(("name", "values"), list(smallest_cases()))
def test_benchmark(name, values):
    benchmark = get_benchmark_from_name(SUITES, name, ONCE)
    assert benchmark.check(SUITES)
    benchmark = get_benchmark_from_name(SUITES, name, ONCE)  # the check resets the parameters
    benchmark.do_setup_cache()
    if benchmark.do_setup():
        assert "'cupy'" in values, "skipped for no reason"
        return
    result = benchmark.do_run()
    [value] = result["samples"] if benchmark.type == "time" else [result]
    assert 0 < value < (1e-8 if benchmark.unit == "relative error" else math.inf)


def test_a_failure_is_not_taken_for_a_missing_feature(monkeypatch):
    def broken(*args, **kwargs):
        raise ValueError("shapes do not match")

    monkeypatch.setattr(ngd.Fisher, "inverse", broken)
    with pytest.raises(ValueError, match="shapes do not match"):
        harness.require("cg", 4)


@pytest.mark.parametrize("track", ["track_residual", "track_closed_form"])
def test_accuracy_tracks_see_a_wrong_step(monkeypatch, track):
    suite = precision.Step()
    suite.setup("numpy", "auto")
    monkeypatch.setattr(precision, "solve", lambda *args: 1.001 * harness.solve(*args))
    assert getattr(suite, track)("numpy", "auto") == pytest.approx(1e-3, rel=1e-4)
    monkeypatch.setattr(precision, "solve", lambda net, g, method: g * np.nan)
    with pytest.raises((FloatingPointError, ValueError)):
        getattr(suite, track)("numpy", "auto")


def test_side_by_side(tmp_path, capsys, monkeypatch):
    for module in comparison.__name__, main.__module__:
        monkeypatch.setattr(f"{module}.has_curvlinops", lambda: False)
    path = tmp_path / "new" / "scaling.svg"
    main(["--n=16", "--m=2", "--largest-n=1000", "--seconds=0", f"--plot={path}"])
    out = capsys.readouterr().out
    errors = re.findall(r"^(?:ngd_xp,|dense Cholesky).* (\S+)$", out, re.MULTILINE)
    assert len(errors) == 2
    assert all(0 < float(error) < 1e-9 for error in errors)
    assert "curvlinops is not installed" in out
    _, dense = re.findall(r"^slope +(\S+)", out, re.MULTILINE)
    assert f"dense Cholesky, slope {dense}" in ElementTree.parse(path).getroot().itertext()


def test_memory_grows_as_the_paper_says():
    structured, dense = scaling.measure(2, 1_000_000, 200, budget=0).values()
    assert structured.n.tolist() == [100, 1_000, 10_000, 100_000, 1_000_000]
    assert dense.storage.tolist() == [8 * (2 * n + 4) ** 2 for n in (12, 25, 50, 100, 200)]
    for cost in "storage", "working":
        assert structured.slope(cost) == pytest.approx(1, abs=0.2)
        assert dense.slope(cost) == pytest.approx(2, abs=0.2)


@pytest.mark.parametrize(
    "option", ["--n=3", "--n=9999", "--m=0", "--largest-n=99", "--plot=plot.txt"]
)
def test_side_by_side_refuses_before_it_measures(option, capsys):
    with pytest.raises(SystemExit):
        main([option])
    out, err = capsys.readouterr()
    assert f"{option.split('=')[0]} must" in err
    assert not out


@pytest.mark.skipif(not comparison.has_curvlinops(), reason="curvlinops is not installed")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*:DeprecationWarning")
def test_curvlinops_is_given_the_same_system():
    """With a wrong scale, damping or order of parameters, more samples would not help."""
    from benchmarks.side_by_side import sampled

    net, g = problem.problem(10, 2)
    exact = problem.population_answer(net, g)

    def error(samples):
        step = sampled.gauss_newton_solve(sampled.empirical_risk(net, samples), g)
        return np.linalg.norm(step - exact) / np.linalg.norm(exact)

    assert error(50_000) < min(0.05, error(500) / 4)


@pytest.mark.parametrize("method", online.SCHEDULES)
def test_the_plain_loop_makes_the_same_run(method):
    assert online.section_6_1(method, 1, 300)[0] == pytest.approx(online.plain_loop(method, 300))


def test_the_inverse_leads():
    update_sys_path(SUITES)
    assert min(benchmark.name for benchmark in disc_benchmarks(SUITES)).startswith("inverse.")


def test_each_release_has_its_commit():
    releases = pages.releases()
    assert releases["0.1.0"].startswith("2d5c30f")
    assert all(re.fullmatch("[0-9a-f]{40}", commit) for commit in releases.values())


def test_the_site_takes_nothing_from_outside(tmp_path):
    packages, page = tmp_path / "packages", tmp_path / "index.html"
    for source in *pages.SOURCES.values(), "flot/LICENSE.txt":
        (packages / source).parent.mkdir(parents=True, exist_ok=True)
        (packages / source).write_text(source)
    tags = [f'<script src="https://a.invalid/1/{name}" integrity="x">' for name in pages.SOURCES]
    page.write_text("".join(tags) + "</head>")
    pages.bundle(tmp_path, packages)
    *copies, names = re.findall('src="(.*?)">', page.read_text())
    assert [(tmp_path / copy).read_text() for copy in copies] == list(pages.SOURCES.values())
    assert (tmp_path / names).exists()
    assert (tmp_path / "vendor/flot/LICENSE.txt").exists()
    declared = json.loads((pages.HERE / "package.json").read_text())["dependencies"]
    assert {folder.name for folder in packages.iterdir()} == set(declared)

    page.write_text('<link rel="stylesheet" href="https://a.invalid/new.css">')
    with pytest.raises(LookupError, match=r"loads new\.css from the internet"):
        pages.bundle(tmp_path, packages)


def test_the_last_value_is_never_smoothed_away():
    def one_level(values, weights):
        return [(0, len(values), np.median(values), min(values), 0.0)]

    steps = pages.last_apart(one_level)([1.0, 0.5, 2.0, None], [1.0] * 4)
    assert steps == [(0, 2, 0.75, 0.5, 0.0), (2, 3, 2.0, 2.0, 0.0)]
