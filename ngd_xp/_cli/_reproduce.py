"""``ngd-xp reproduce``: run experiments, and write a figure and its numbers for each."""

import functools
import importlib.util
import json
import math
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from .. import __version__
from .._experiments import EXPERIMENTS


def _plain(value: Any) -> Any:
    """`value` as strict JSON, in which null stands for infinity."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{key} {_shown(each)}" for key, each in value.items())
    if isinstance(value, list):
        return ", ".join(map(_shown, value))
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def _problem(names: list[str], out: Path) -> str | None:
    """Why the run could not finish, found before it starts."""
    needs = {"matplotlib": "matplotlib"} | ({"sklearn": "scikit-learn"} if "iris" in names else {})
    if missing := [name for module, name in needs.items() if not importlib.util.find_spec(module)]:
        return (
            f"this needs {' and '.join(missing)}. In a clone of ngd_xp, run: "
            'pip install ".[reproduce]"'
        )
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        return f"cannot write to {out} ({error.strerror}). Pass another folder as --out."
    return None


def reproduce(name: str, out: Path, quick: bool) -> int:
    names = list(EXPERIMENTS) if name == "all" else [name]
    if problem := _problem(names, out):
        print(f"ngd-xp reproduce: {problem}", file=sys.stderr)
        return 1
    from matplotlib.figure import Figure
    from tqdm import tqdm

    # Rounding must not carry the count past the total.
    total, layout = (
        sum(EXPERIMENTS[each].seconds for each in names) + 1e-6,
        "{l_bar}{bar}| {elapsed}",
    )
    with tqdm(total=total, bar_format=layout, leave=False, miniters=0, disable=None) as bar:

        def advance(weight: float, share: float) -> None:
            bar.update(min(weight * share, total - bar.n))

        for each in names:
            bar.set_description(each)
            start, experiment = time.monotonic(), EXPERIMENTS[each]
            title = experiment.title
            numbers = experiment.run(quick, functools.partial(advance, experiment.seconds))
            record = {"title": title, "version": __version__, "quick": quick} | _plain(numbers)
            text = json.dumps(record, indent=1, ensure_ascii=False)
            (out / f"{each}.json").write_text(text + "\n", encoding="utf-8")
            figure = Figure(layout="constrained")
            experiment.plot(numbers, figure)
            figure.savefig(out / f"{each}.png", dpi=100)
            lines = [f"{out / each}.png and .json, in {time.monotonic() - start:.0f} s. {title}"]
            lines += [f"  {key}: {_shown(value)}" for key, value in record["summary"].items()]
            bar.write("\n".join(lines))
    return 0
