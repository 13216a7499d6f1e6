"""Takes the place of ``asv publish``, and prints the regressions."""

import json
import sys
from pathlib import Path
from unittest import mock

from asv import step_detect
from asv.commands.publish import Publish
from asv.config import Config
from asv.graph import GraphSet
from asv.repo import get_repo
from asv.results import get_existing_hashes

from . import pages


def publish(config, packages):
    repository, site = get_repo(config), Path(config.html_dir)
    measured = get_existing_hashes(config.results_dir)
    names = {repository.get_hash_from_name("HEAD"): "HEAD"}
    names |= {commit: name for name, commit in pages.releases().items()}
    tags = {name: commit for commit, name in names.items() if commit in measured}
    detector = pages.last_apart(step_detect.detect_steps)
    with (
        mock.patch.object(type(repository), "get_tags", side_effect=tags.copy),
        mock.patch.object(step_detect, "detect_steps", detector),
        # Each graph then finds its steps when asked, in this process, which has the detector.
        mock.patch.object(GraphSet, "detect_steps"),
    ):
        Publish.run(config, pull=False)
    pages.bundle(site, packages)
    pages.drop_empty(site)
    return json.loads((site / "regressions.json").read_text())["regressions"]


if __name__ == "__main__":
    config = Config.load()
    if not Path(config.results_dir, "benchmarks.json").exists():
        sys.exit(f"{config.results_dir} has no results. `make dashboard` measures some.")
    regressions = publish(config, Path(".asv/node_modules"))
    for name, *_, last, best, _ in sorted(regressions, key=lambda row: row[0]):
        print(f"Regression: {name} is {last:.3g}, and was {best:.3g}")
    print(f"Regressions: {len(regressions)}. `asv preview` serves the site, {config.html_dir}.")
