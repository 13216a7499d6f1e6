"""Runs the tests and benchmarks that use a card, in a limited time, and writes one page."""

import argparse
import contextlib
import functools
import importlib
import itertools
import multiprocessing
import os
import pkgutil
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import ngd_xp as ngd

from . import card, suites
from .common import machine, seconds
from .suites.harness import Noted, namespace
from .suites.on_card import Targets

ROOT = Path(__file__).parents[1]
SAMPLES, SAMPLING_SECONDS = 9, 0.5
GRACE = 15  # seconds in which an interrupted pytest may sum up


class Case(NamedTuple):
    """One benchmark of a suite, and its parameters after the back end."""

    suite: type
    method: str
    values: tuple

    @property
    def title(self):
        return f"{self.suite.__module__.rpartition('.')[2]}.{self.suite.__name__}.{self.method}"

    @property
    def label(self):
        pairs = zip(self.suite.param_names[1:], self.values, strict=True)
        return ", ".join(f"{name} = {value}" for name, value in pairs)


class Outcome(NamedTuple):
    value: str
    note: str = ""
    sound: bool = True


def cases(pattern=""):
    """The suites' cases that take a back end and match the pattern, the targets first."""
    found = []
    for entry in pkgutil.iter_modules(suites.__path__, f"{suites.__name__}."):
        for suite in vars(importlib.import_module(entry.name)).values():
            if isinstance(suite, type) and "backend" in getattr(suite, "param_names", ())[:1]:
                methods = [name for name in dir(suite) if name.startswith(("time_", "track_"))]
                sizes = itertools.product(*suite.params[1:])
                found += [Case(suite, *pair) for pair in itertools.product(methods, sizes)]
    found.sort(key=lambda case: case.suite is not Targets)
    return [case for case in found if re.search(pattern, f"{case.title}({case.label})")]


def measure(case, backend):
    suite, params = case.suite(), (backend, *case.values)
    try:
        suite.setup(*params)
    except NotImplementedError as error:  # asv's way to skip
        return Outcome("n/a", str(error))
    call = functools.partial(getattr(suite, case.method), *params)
    if case.method.startswith("track_"):
        return Outcome(f"{call():.3g}", getattr(call.func, "unit", getattr(suite, "unit", "")))
    samples = []
    while len(samples) < SAMPLES and sum(samples) < SAMPLING_SECONDS:
        samples.append(seconds(call))
    median, work = statistics.median(samples), getattr(suite, "work", None)
    note = work.note(suite.call(), median) if isinstance(work, Noted) else ""
    return Outcome(f"{1e3 * median:,.3f} ms", note)


def outcomes(chosen, backend, deadline):
    """Each case and its outcome.

    The cases share a process, until one fails: a fault on a card spoils every later call. A case
    may take a quarter of the time that is left, so that a slow one leaves time for the others.
    """
    waiting = list(chosen)
    while waiting and time.monotonic() < deadline:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            worker, outcome = pool.submit(os.getpid).result(), Outcome("")
            try:
                while waiting and outcome.sound and (left := deadline - time.monotonic()) > 0:
                    case, limit = waiting.pop(0), max(left / 4, min(left, 2))
                    try:
                        outcome = pool.submit(measure, case, backend).result(limit)
                    except TimeoutError:
                        outcome = Outcome("**stopped**", f"it took over {limit:.0f} s", False)
                    except Exception as error:
                        traceback.print_exception(error)
                        outcome = Outcome("**failed**", f"{type(error).__name__}: {error}", False)
                    yield case, outcome
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(worker, signal.SIGKILL)
    for case in waiting:
        yield case, Outcome("**not run**", "the time ran out", False)


def run_tests(arguments, limit):
    """Whether they all ran and passed, and the page's section on them."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--color=no", *arguments]
    options = {"cwd": ROOT, "env": os.environ | {"OPENBLAS_NUM_THREADS": "1", "COLUMNS": "200"}}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        tests = subprocess.Popen(command, stdout=log, stderr=log, process_group=0, **options)
        try:
            verdict = "All passed." if tests.wait(limit) == 0 else "**Failed.**"
        except subprocess.TimeoutExpired:
            verdict = f"**Stopped** after {limit:.0f} s, before all had run."
            os.killpg(tests.pid, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                tests.wait(GRACE)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(tests.pid, signal.SIGKILL)
            tests.wait()
        log.seek(0)
        output = log.read().strip()
    print(output, flush=True)
    tail = "\n".join(output.splitlines()[-40:])
    section = f"## Tests\n\n`pytest {' '.join(arguments)}`. {verdict}\n\n````text\n{tail}\n````"
    return verdict == "All passed.", section


def heading(backend):
    """What the report runs on."""
    git = ["git", "describe", "--always", "--dirty"]
    commit = subprocess.run(git, cwd=ROOT, capture_output=True, text=True).stdout.strip()
    lines = [f"ngd_xp {ngd.__version__}, commit {commit or 'unknown'}, {time.strftime('%F')}"]
    lines.append(f"Host: {machine()}")
    title = "NumPy on a CPU, with no card"
    if backend == "cupy":
        title, capability, cuda = card.find()
        lines.append("Compute capability {}.{}; a driver for CUDA {}.{}".format(*capability, *cuda))
        lines.append(f"CuPy {namespace(backend).__version__}, numba-cuda {version('numba-cuda')}")
    return f"# {title}\n\n" + "\n".join(f"- {line}" for line in lines)


def tables(rows):
    yield (
        f"## Benchmarks\n\nA time is the median of {SAMPLES} calls, or of those that fill "
        f"{SAMPLING_SECONDS} s. It follows a warm-up, and includes the wait for the device."
    )
    for (title, suite), group in itertools.groupby(rows, lambda row: (row[0].title, row[0].suite)):
        lines = ["| Case | Result | Note |", "|---|--:|---|"]
        for case, outcome in group:
            note = " ".join(outcome.note.replace("|", r"\|").split())[:300]
            lines.append(f"| {case.label} | {outcome.value} | {note} |")
        yield from filter(None, (f"### {title}", suite.__doc__, "\n".join(lines)))


def report(path, backend, chosen, tests, limit):
    """Writes the page anew after each case, and returns whether all was well.

    The tests may take half the time. They go first, as their workers compile side by side.
    """
    start, top, rows = time.monotonic(), heading(backend), []
    path.parent.mkdir(parents=True, exist_ok=True)

    def write(status, *sections):
        path.write_text("\n\n".join([top, status, *sections]) + "\n", encoding="utf-8")

    write("**Unfinished.**")
    passed, section = run_tests(tests, limit / 2)
    write("**Unfinished.**", section)
    for case, outcome in outcomes(chosen, backend, start + limit):
        print(f"{case.title}({case.label}): {outcome.value}  {outcome.note}", flush=True)
        rows.append((case, outcome))
        write("**Unfinished.**", *tables(rows), section)
    faults = sum(not outcome.sound for _, outcome in rows)
    status = (
        f"The tests {'passed' if passed else '**did not pass**'}. Of {len(rows)} benchmarks, "
        f"{faults} failed or ran out of time. It took {time.monotonic() - start:.0f} s."
    )
    write(status, *tables(rows), section)
    print(f"{status} The page is {path}.")
    return passed and not faults


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--page", type=Path, default=ROOT / "build" / "gpu-report.md")
    parser.add_argument("--minutes", type=float, default=9, help="the limit on the whole run")
    parser.add_argument("--bench", default="", help="a regular expression on the cases' names")
    parser.add_argument("tests", nargs="*", help="arguments for pytest, after --")
    options = parser.parse_args(arguments)
    if not 0 < options.minutes < float("inf"):
        parser.error(f"--minutes must be positive; got {options.minutes}.")
    try:
        chosen = cases(options.bench)
    except re.error as error:
        parser.error(f"--bench must be a regular expression: {error}.")
    if not chosen:
        parser.error(f"--bench must match a case, as 'Targets' does; got {options.bench!r}.")
    try:
        extra = card.find().extra
        namespace("cupy")
    except card.NoCardError as error:
        sys.exit(str(error))
    except NotImplementedError as error:
        sys.exit(f"CuPy cannot use the card: {error}. Run `pip install '.[test,{extra}]'`.")
    tests = ["--cuda=cupy", "-n", "auto", "--maxprocesses=8", *(options.tests or ["tests"])]
    return 0 if report(options.page, "cupy", chosen, tests, 60 * options.minutes) else 1


if __name__ == "__main__":
    sys.exit(main())
