"""Record a release: its interface, its documented examples and its pickles.

Run it once, from the root of a checkout of the release: ``python -m tests.releases.record``.
It writes a folder named for the version beside this file, and never replaces one.
"""

import doctest
import inspect
import json
import pickle
import re
import zipfile
from pathlib import Path

import ngd_xp
from tests.releases import surface
from tests.releases.pickled import CASES


def pages(root):
    for page in [root / "README.md", *sorted((root / "docs").rglob("*.md"))]:
        if blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
            yield page.relative_to(root).as_posix(), "\n".join(blocks)


def docstrings():
    seen = set()
    for name, value in surface.public():
        members = surface.member_names(value) if inspect.isclass(value) else []
        owners = {name: value} | {f"{name}.{each}": getattr(value, each, None) for each in members}
        for path, owner in owners.items():
            examples = doctest.DocTestParser().get_examples(inspect.getdoc(owner) or "")
            text = "".join(
                ">>> "
                + each.source[:-1].replace("\n", "\n... ")
                + "\n"
                + re.sub(r"^\n", "<BLANKLINE>\n", each.want, flags=re.MULTILINE)
                for each in examples
            )
            if text and text not in seen:
                seen.add(text)
                yield path, text


def main():
    folder = Path(__file__).parent / ngd_xp.__version__
    folder.mkdir()
    interface = {name: surface.describe(value) for name, value in surface.public()}
    for name, record in {"interface": interface, "commands": surface.commands()}.items():
        (folder / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n", "utf-8")
    root = Path(ngd_xp.__file__).parent.parent
    for name, sections in {"pages": pages(root), "docstrings": docstrings()}.items():
        text = "".join(f"=== {title}\n{body}" for title, body in sections)
        (folder / f"{name}.txt").write_text(text, "utf-8")
    with zipfile.ZipFile(folder / "pickles.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, (make, use) in CASES.items():
            pickled = pickle.dumps(make())
            archive.writestr(f"{name}.pickle", pickled)
            values = json.dumps(use(pickle.loads(pickled)), default=lambda array: array.tolist())
            archive.writestr(f"{name}.json", values)


if __name__ == "__main__":
    main()
