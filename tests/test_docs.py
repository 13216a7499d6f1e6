"""The manual's examples run, and its reference lists the public interface.

`make docs` checks the manual's links.
"""

import inspect
import json
import re
from pathlib import Path

import pytest

from tests.releases import surface

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"


def code(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


@pytest.mark.parametrize(
    "page",
    list(filter(code, [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))])),
    ids=lambda page: page.relative_to(ROOT).as_posix(),
)
def test_examples_run(page):
    names = {}
    exec(compile(code(page), page, "exec"), names)
    if page.parent.name == "tutorials":
        assert names["figure"].axes
        assert f"(../figures/tutorials/{page.stem}.png)" in page.read_text("utf-8")


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md"])
def test_links_outside_the_site_lead_somewhere(name):
    targets = re.findall(r"\]\((?!https:)([^)]+)\)", (ROOT / name).read_text("utf-8"))
    assert targets
    assert [target for target in targets if not (ROOT / target.split("#")[0]).exists()] == []


def listed():
    """Each name in the reference, with the members that are listed under it."""
    names = {}
    for page in DOCS.glob("reference/*.md"):
        directives = re.findall(
            r"^\.\. (\w+):: ([\w.]+).*((?:\n .*)*)", page.read_text("utf-8"), re.MULTILINE
        )
        for kind, name, options in directives:
            if kind == "currentmodule":
                module = name
            else:
                names[f"{module}.{name}"] = re.findall(r"\w+", options.partition(":members:")[2])
    return names


def test_the_reference_lists_the_public_interface():
    reference, public = listed(), dict(surface.public())
    assert reference.keys() == public.keys()
    reference["ngd_xp.FisherInverse"] = reference["ngd_xp.Fisher"]  # as its page says
    for release in (ROOT / "tests/releases").glob("*/interface.json"):
        for name, record in json.loads(release.read_text()).items():
            if "members" not in record:
                continue
            cls = public[name]
            family = [each for each, base in public.items() if base in cls.__mro__]
            if name.startswith("ngd_xp.optim."):
                family.append("ngd_xp.optim.Optimizer")
            shown = {member for each in family for member in reference[each]}
            text = " ".join(inspect.getdoc(public[each]) for each in family)
            hidden = record["members"].keys() - shown - set(re.findall(r"\w+", text))
            assert hidden <= {"__array__"}, name
