"""The command line, also as installed from a wheel and from a git URL."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ngd_xp as ngd
from ngd_xp._cli import main

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_info(capsys):
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    assert re.search(rf"ngd-xp +{ngd.__version__}", text)
    assert re.search(r"numpy +works \(Numba", text)
    assert re.search(r"array_api_strict +works", text)


@pytest.mark.parametrize("arguments", [[], ["fit"], ["demo", "--seed", "-1"]])
def test_bad_arguments(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "usage: ngd-xp" in capsys.readouterr().err


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_the_installed_demo_runs_outside_the_checkout(tmp_path, route):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("ngd_xp", "kernels"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip, offline = (
        (sys.executable, "-m", "pip"),
        ("--no-deps", "--no-build-isolation", "--no-index"),
    )
    if route == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, source)
        (package,) = tmp_path.glob(f"ngd_xp-{ngd.__version__}-*.whl")
    else:
        git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid")
        for step in (("init",), ("add", "."), ("commit", "--no-gpg-sign", "-m", "test")):
            run(*git, *step)
        package = f"git+{source.as_uri()}"
    run(*pip, "install", *offline, "--target", site, package)

    environment = os.environ | {"PYTHONPATH": str(site), "NUMBA_CACHE_DIR": ""}
    text = run(site / "bin" / "ngd-xp", "demo", cwd=tmp_path, env=environment)
    assert any(site.rglob("*.nbi")), "the installed kernels did not run"
    rows = re.findall(r"gradient.*? ([\d,]+) +[\d.]+ +([\d.]+) +(\S+e\S+)", text)
    natural, ordinary = ([float(cell.replace(",", "")) for cell in row] for row in rows)
    bound = float(re.search(r"Cramér-Rao bound +(\S+)", text)[1])
    assert natural[0] < ordinary[0] / 10
    assert natural[1] <= ordinary[1]
    assert bound / 5 < natural[2] < 5 * bound
    assert float(re.search(r"differ by (\S+)\.", text)[1]) < 1e-10
