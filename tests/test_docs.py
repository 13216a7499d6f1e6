"""The examples in the README and the manual run, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

import ngd_xp as ngd

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    text = page.read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    for target, anchor in re.findall(r"\]\(([\w/.-]+\.md)(?:#([\w-]+))?\)", text):
        linked = (page.parent / target).read_text(encoding="utf-8")
        headings = re.findall(r"^#+ (.*)", linked, re.MULTILINE)
        assert anchor in ("", *(heading.lower().replace(" ", "-") for heading in headings))


def test_every_public_name_is_in_the_manual():
    text = (ROOT / "docs" / "interface.md").read_text(encoding="utf-8")
    for name in (*ngd.__all__, *ngd.optim.__all__, *ngd.paper.__all__):
        assert re.search(rf"[`.]{name}\b", text), name
