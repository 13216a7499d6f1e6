"""The examples in the README and the manual run, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

import ngd_xp as ngd
from ngd_xp import estimators

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    text = page.read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    for figure in re.findall(r"\]\(([\w/.-]+\.(?:png|svg))\)", text):
        assert (page.parent / figure).is_file()
    for target, anchor in re.findall(r"\]\(([\w/.-]+\.md)(?:#([\w-]+))?\)", text):
        linked = (page.parent / target).read_text(encoding="utf-8")
        headings = re.findall(r"^#+ (.*)", linked, re.MULTILINE)
        assert anchor in (
            "",
            *(heading.lower().replace(" ", "-").replace("'", "") for heading in headings),
        )


def test_every_public_name_is_in_the_manual():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    modules = (ngd, ngd.dynamics, estimators, ngd.optim, ngd.paper, ngd.preprocessing, ngd.singular)
    for name in (name for module in modules for name in module.__all__):
        assert re.search(rf"[`.]{name}\b", text), name
