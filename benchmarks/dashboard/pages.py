"""Changes to the site that asv has written."""

import json
import re
import shutil
from pathlib import Path

HERE = Path(__file__).parent
RELEASES = HERE.parents[1] / "releases.txt"

# Each file that asv's page takes from the internet, and its place in package.json's packages.
SOURCES = {
    "jquery-3.3.1.min.js": "jquery/dist/jquery.min.js",
    "jquery.flot.min.js": "flot/jquery.flot.js",
    "jquery.flot.time.min.js": "flot/jquery.flot.time.js",
    "jquery.flot.selection.min.js": "flot/jquery.flot.selection.js",
    "jquery.flot.categories.min.js": "flot/jquery.flot.categories.js",
    "jquery.flot.orderBars.js": "flot-orderbars/js/jquery.flot.orderBars.js",
    "stupidtable.min.js": "stupid-table-plugin/stupidtable.min.js",
    "md5.min.js": "blueimp-md5/js/md5.min.js",
    "bootstrap.min.js": "bootstrap/dist/js/bootstrap.min.js",
    "bootstrap.min.css": "bootstrap/dist/css/bootstrap.min.css",
}
_OUTSIDE = re.compile(r'(<(?:script|link)\b[^>]*?(?:src|href)=)"(?:https?:)?//[^"]*/([^"/]+)"')


def releases():
    """Each release's commit, by its name."""
    return dict(line.split() for line in RELEASES.read_text().splitlines() if line[:1].isdigit())


def bundle(site, packages):
    """Copies the scripts into the site, with their licences, and points its page at them."""

    def local(found):
        tag, name = found.groups()
        if name not in SOURCES:
            raise LookupError(f"asv's page loads {name} from the internet. Add it to SOURCES.")
        source = packages / SOURCES[name]
        package = SOURCES[name].partition("/")[0]
        (folder := site / "vendor" / package).mkdir(parents=True, exist_ok=True)
        for file in source, *(packages / package).glob("LICENSE*"):
            shutil.copy(file, folder)
        return f'{tag}"vendor/{package}/{source.name}"'

    page = site / "index.html"
    html = _OUTSIDE.sub(local, page.read_text())
    html = re.sub(r' (integrity|crossorigin)="[^"]*"', "", html)  # those of the internet's copies
    html = html.replace("right: 20px", "right: 50px")  # room for the last commit's name
    shutil.copy(HERE / "names.js", site)
    page.write_text(html.replace("</head>", '<script src="names.js"></script></head>'))


def drop_empty(site):
    """Leaves out the benchmarks with no number at any commit, such as a card's on a CPU."""

    def measured(name):
        summary = site / "graphs" / "summary" / f"{name}.json"
        return summary.exists() and any(y is not None for _, y in json.loads(summary.read_text()))

    index = json.loads((path := site / "index.json").read_text())
    kept = {name: entry for name, entry in sorted(index["benchmarks"].items()) if measured(name)}
    path.write_text(json.dumps(index | {"benchmarks": kept}))
    for path in site.glob("graphs/**/summary.json"):
        rows = json.loads(path.read_text())
        path.write_text(json.dumps([row for row in rows if row["last_value"] is not None]))


def last_apart(detect_steps):
    """A step detector that fits the history without its last value, which is a step of its own.

    Given few values, asv's fits one level to them all: it finds no regression in 1, 0.7, 2.
    """

    def detect(values, weights):
        known = [at for at, value in enumerate(values) if value is not None and value == value]
        if len(known) < 2:
            return detect_steps(values, weights)
        at, last = known[-1], values[known[-1]]
        return [*detect_steps(values[:at], weights[:at]), (at, at + 1, last, last, 0.0)]

    return detect
