"""The GPU report with NumPy in CuPy's place, and the search for a card with a stand-in driver."""

import ctypes
import os
import re
import time
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import card, gpu
from benchmarks.suites import harness

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the report signals process groups")


class Trouble(harness.Timed):
    param_names = ("backend", "kind")

    @staticmethod
    def prepare(xp, kind):
        return {
            "raises": lambda: xp.ones(2) + xp.ones(3),
            "dies": lambda: os._exit(1),
            "hangs": lambda: time.sleep(600),
            "works": lambda: None,
        }[kind]

    def time_it(self, *params):
        self.call()


def trouble(*kinds):
    return [gpu.Case(Trouble, "time_it", (kind,)) for kind in kinds]


def pytest_on(folder, body):
    (folder / "test_one.py").write_text(f"import time\ndef test_one():\n    {body}\n")
    return ["-p", "no:hypothesispytest", "--rootdir", str(folder), str(folder)]


def test_report(tmp_path):
    chosen = gpu.cases(r"Entries.*= 1\)|Targets|DenseBatch|Crossover.*1000, 32")
    page = tmp_path / "new" / "report.md"
    sound = gpu.report(
        page, "numpy", trouble("raises") + chosen, pytest_on(tmp_path, "pass"), limit=900
    )
    text = page.read_text()
    assert not sound
    assert text.startswith("# NumPy on a CPU, with no card\n")
    assert f"The tests passed. Of {len(chosen) + 1} benchmarks, 1 failed" in text
    assert "| kind = raises | **failed** | ValueError: operands could not" in text
    assert "| norm = 1 | 1e-12 | relative error |" in text
    residuals = [float(found) for found in re.findall(r" ms \| residual ([^; ]+)", text)]
    assert len(residuals) == 4  # the small target, and three methods
    assert 0 < min(residuals) <= max(residuals) < 1e-9
    assert "(1, 10000000, 32) | n/a | this size is for a card" in text
    assert "1 passed" in text


def test_the_report_has_every_case_on_cupy():
    found = gpu.cases()
    assert [case.values[0] for case in found[:4]] == [
        (1, 1_000, 8),
        (1, 10**7, 32),
        (1, 10**5, 1_024),
        (100_000, 32, 4),
    ]
    wanted = {"Minibatches", "Simulation", "WithMeanAndCov", "Dynamics", "Preprocessing", "Files"}
    assert wanted < {case.suite.__name__ for case in found}
    assert len(set(found)) == len(found)


def test_a_wrong_solve_gets_no_time():
    call, note = harness.solving(*harness.problem(np, 5, 2))
    with pytest.raises(FloatingPointError, match="The residual is 1e-03"):
        note(1.001 * call(), 1.0)


def test_cases_past_the_deadline_are_listed():
    [(_, outcome)] = gpu.outcomes(trouble("works"), "numpy", time.monotonic())
    assert outcome == ("**not run**", "the time ran out", False)


@pytest.mark.slow
def test_a_crash_or_a_hang_loses_one_case(tmp_path):
    page, tests = tmp_path / "report.md", pytest_on(tmp_path, "time.sleep(600)")
    assert not gpu.report(page, "numpy", trouble("dies", "hangs", "works"), tests, limit=60)
    text = page.read_text()
    dies, hangs, works = re.findall(r"^\| kind = \w+ \| (.*?) \|", text, re.MULTILINE)
    assert (dies, hangs, works[-3:]) == ("**failed**", "**stopped**", " ms")
    assert "**Stopped** after 30 s" in text
    assert "KeyboardInterrupt" in text


def install_driver(monkeypatch, version=13_000, capability=(9, 0), status=0):
    def answer(value):
        return lambda pointer, *arguments: pointer.__setitem__(0, value(*arguments))

    driver = SimpleNamespace(
        cuInit=lambda flags: status,
        cuDeviceGet=answer(lambda ordinal: 7),
        cuDeviceGetName=lambda name, size, device: setattr(name, "value", b"Card %d" % device),
        cuDeviceGetAttribute=answer(lambda part, device: capability[part - 75]),
        cuDriverGetVersion=answer(lambda: version),
    )
    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver)
    monkeypatch.delenv("CUDA", raising=False)


@pytest.mark.parametrize(
    ("version", "capability", "extra"),
    [(13_000, (9, 0), "cu13"), (12_080, (9, 0), "cu12"), (13_000, (7, 0), "cu12")],
)
def test_a_card_gets_the_extra_that_it_can_run(monkeypatch, version, capability, extra):
    install_driver(monkeypatch, version, capability)
    assert card.find() == ("Card 7", capability, (version // 1_000, version % 1_000 // 10))
    assert card.requirement("a.whl") == f"a.whl[{extra}]"
    monkeypatch.setenv("CUDA", "cu12")
    assert card.requirement("a.whl") == "a.whl[cu12]"


def test_with_no_card(monkeypatch, tmp_path):
    install_driver(monkeypatch, status=100)
    assert card.requirement("a.whl") == "a.whl"
    with pytest.raises(SystemExit, match=r"needs an NVIDIA card.*cuInit gave error 100"):
        gpu.main([f"--page={tmp_path / 'report.md'}"])
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("option", ["--minutes=0", "--minutes=nan", "--bench=(", "--bench=nothing"])
def test_bad_options(option, capsys):
    with pytest.raises(SystemExit):
        gpu.main([option])
    assert f"{option.split('=')[0]} must" in capsys.readouterr().err
