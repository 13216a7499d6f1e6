"""Redraw each tutorial's figure by running the tutorial's own code."""

import re
from pathlib import Path

FIGURES = Path(__file__).parent

for page in sorted(FIGURES.parent.glob("tutorials/*.md")):
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)), names)
    if page.stem != "index":
        names["figure"].savefig(FIGURES / "tutorials" / f"{page.stem}.png", dpi=100)
